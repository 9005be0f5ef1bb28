"""The driver and the cards, as CUDA's runtime, NVML and nvidia-smi report them."""

import os
import re

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Note, SetVariable
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import arch_of, torch_for_gpu
from .entries import AMPERE, Cause, ErrorPattern, Evidence, Weight
from .places import NO_FRAME, USING_THE_GPU

TITLE = "The driver"


def _has_no_driver(here: MachineInfo, evidence: Evidence) -> bool | None:
    return True if here.nvml.driver is None else None


def _hides_every_gpu(here: MachineInfo, evidence: Evidence) -> bool | None:
    return True if here.nvml.gpus and "CUDA_VISIBLE_DEVICES" in os.environ and not here.archs else None


def _update_driver(evidence: Evidence, shell: Shell) -> Advice:
    update = "Update the driver: 525 or later for CUDA 12 (528.33 on Windows), 580 or later for CUDA 13."
    if not (found := re.fullmatch(r"(1\d)0(\d)0", evidence.get("driver_cuda", ""))):
        return [update, "If you cannot, `gpuguard doctor` prints the command for a torch that runs on this driver."]
    driver = Release(int(found[1]), int(found[2]))
    keep = Note(f"Or keep it, and install a torch that runs on CUDA {driver}:")
    return [update, keep, *torch_for_gpu(arch_of(evidence) or AMPERE, evidence, shell, driver)]


CAUSES = (
    Cause(
        "driver-too-old",
        "The NVIDIA driver is older than this torch or this kernel needs.",
        "Code built with CUDA 12 needs driver 525 or later, and with CUDA 13, 580 or later. PTX that the driver must "
        "compile needs a driver as new as the toolkit that wrote it. Triton's bundled ptxas counts too, even under a "
        "torch for CUDA 11.",
        "the CUDA version that nvidia-smi shows is below `torch.version.cuda`, or below that of Triton's ptxas",
        prechecks=("torch", "toolchain"),
        tailored_fix=_update_driver,
        symptoms=USING_THE_GPU,
    ),
    Cause(
        "driver-library-mismatch",
        "The driver's kernel module and its libraries are of different versions.",
        "An update replaced the libraries while the old module stayed loaded, or a container brings a libcuda of its "
        "own, often in a `compat` folder.",
        "nvidia-smi fails too, or the driver was updated since the last boot",
        prechecks=("torch",),
        linux=(
            "Reboot. If it stays, remove all but the driver that `cat /proc/driver/nvidia/version` shows.",
            "In a container, take /usr/local/cuda/compat out of `LD_LIBRARY_PATH` and /etc/ld.so.conf.d.",
        ),
        windows=(
            "Restart. If it stays, reinstall the driver, and delete the stray copies that `where nvcuda.dll` lists.",
        ),
        symptoms=USING_THE_GPU,
    ),
    Cause(
        "driver-unavailable",
        "There is no NVIDIA driver, or it is not working.",
        "The machine has no card or no driver, the container was started without the GPU, or the driver has failed, "
        "as it can after a suspend or a kernel update.",
        "nvidia-smi fails, or is not there",
        linux=(
            "Make nvidia-smi work first: install the driver, or reboot. Start a container with `--gpus all`.",
            "For error 802 on a machine with NVSwitch, start nvidia-fabricmanager, at the driver's version.",
        ),
        prechecks=("torch",),
        confirm=_has_no_driver,
        windows=("Make `nvidia-smi` work first: install the NVIDIA driver and restart.",),
        symptoms=USING_THE_GPU,
        raised_as=("AssertionError", "ValueError"),
    ),
    Cause(
        "device-not-visible",
        "The card is hidden from this process, or its index does not exist.",
        "CUDA_VISIBLE_DEVICES hides cards and numbers the rest from 0; an empty or invalid value hides all. A "
        "launcher that starts more processes than there are cards, and a checkpoint saved from another card, also "
        "ask for an index that is not there.",
        "nvidia-smi lists more cards than `torch.cuda.device_count()`, or the index is not below that count",
        prechecks=("torch",),
        confirm=_hides_every_gpu,
        fix=(
            Note("Let the job see every card:"),
            SetVariable("CUDA_VISIBLE_DEVICES", None),
            "Start no more processes than there are cards, and load checkpoints with `map_location`.",
        ),
        symptoms=USING_THE_GPU,
        raised_as=("AssertionError", "ValueError"),
    ),
)


PATTERNS = (
    ErrorPattern(
        "driver-too-old",
        "The NVIDIA driver on your system is too old (found version {driver_cuda})",
        "The NVIDIA driver on your system is too old",
        "CUDA driver version is insufficient for CUDA runtime version",
        *messages.PTX_TOO_NEW_FOR_DRIVER,
        "API call is not supported in the installed CUDA driver",
        "cudaError{InsufficientDriver|UnsupportedPtxVersion|CallRequiresNewerDriver}",
        "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        "unsatisfied condition: cuda>={cuda}",
    ),
    ErrorPattern("driver-too-old cache-corrupt ptxas-too-old-for-gpu", "device kernel image is invalid"),
    ErrorPattern(
        "driver-too-old libcuda-not-found",
        "undefined symbol: cu{TensorMap|LaunchKernelEx|GetProcAddress|Library|GreenCtx}",
        "Failed to retrieve cu{TensorMap|LaunchKernelEx|Occupancy}{PATH} from",
    ),
    ErrorPattern(
        "driver-library-mismatch",
        "Driver/library version mismatch",
        "NVML{Error_LibRmVersionMismatch|_ERROR_LIB_RM_VERSION_MISMATCH}",
        "RM has detected an NVML/RM version mismatch",
        "system has unsupported display driver / cuda driver combination",
        "{cudaErrorSystemDriverMismatch|CUDA_ERROR_SYSTEM_DRIVER_MISMATCH}",
        "API mismatch: the client has the version",
        "kernel version {found} does not match DSO version",
    ),
    ErrorPattern(
        "driver-library-mismatch driver-too-old",
        "forward compatibility was attempted on non supported HW",
        "{cudaErrorCompatNotSupportedOnDevice|CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE}",
    ),
    ErrorPattern(
        "driver-library-mismatch driver-unavailable", "nvmlInit_v2_() INTERNAL ASSERT FAILED", "nvmlInit_v2() failed"
    ),
    ErrorPattern("libcuda-not-found cuda-library-conflict driver-unavailable", "CUDA driver is a stub library"),
    ErrorPattern(
        "driver-unavailable",
        "Found no NVIDIA driver on your system",
        "system not yet initialized",
        "{cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY}",
        "couldn't communicate with the NVIDIA driver",
        "NVML Shared Library Not Found",
        "NVML{Error_DriverNotLoaded|Error_LibraryNotFound}",
        "{Failed to initialize NVML|nvml error}: {Unknown Error|Driver Not Loaded|GPU access blocked}",
        "GPU has fallen off the bus",
        "Unable to determine the device handle for GPU",
        'could not select device driver "" with capabilities: [[gpu]]',
        "could not select device driver 'nvidia' with capabilities",
        "libnvidia-ml.so.1: cannot open shared object file",
        "cuda driver can't be loaded, is cuda enabled?",
    ),
    ErrorPattern("driver-unavailable libcuda-not-found", "libcuda.so{|.1}: cannot open shared object file"),
    ErrorPattern(
        "driver-unavailable",
        " 0 active drivers",
        "Triton is not supported on current platform",
        explained_by="cpu-only-torch driver-too-old driver-library-mismatch device-not-visible",
    ),
    ErrorPattern(
        "driver-unavailable device-not-visible driver-library-mismatch",
        "CUDA unknown error - this may be due to an incorrectly set up environment",
        "CUDA driver initialization failed, you might not have a CUDA gpu",
        "Unexpected error from cudaGetDeviceCount(). ... Error {2|3|101|304|500|999}: ",
        "CUDA-capable device(s) is/are busy or unavailable",
        "all CUDA-capable devices are busy or unavailable",
        explained_by="driver-too-old",
    ),
    ErrorPattern(
        "driver-unavailable driver-library-mismatch",
        "Can't initialize NVML",
        weight=Weight.NOTICE,
    ),
    ErrorPattern("device-not-visible", "invalid device ordinal", unless=("Unexpected error from cudaGetDeviceCount",)),
    ErrorPattern(
        "device-not-visible",
        "Attempting to deserialize object on CUDA device {N} but torch.cuda.device_count() is",
        "device {N} is not visible (CUDA_VISIBLE_DEVICES=",
        "device >= 0 && device < num_gpus INTERNAL ASSERT FAILED",
        "Duplicate GPU detected : rank",
        "GPU device may be out of range, do you have enough GPUs?",
        "You requested {gpu|GPUs}: ... But your machine only has",
    ),
    ErrorPattern("device-not-visible", "Invalid device id", raised_in=("torch/cuda/", NO_FRAME)),
    ErrorPattern(
        "device-not-visible driver-unavailable",
        "No CUDA GPUs are available",
        "no CUDA-capable device is detected",
        "{cudaErrorNoDevice|CUDA_ERROR_NO_DEVICE}",
    ),
)
