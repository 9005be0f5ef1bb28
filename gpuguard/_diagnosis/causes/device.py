"""torch's own build, CUDA's libraries, the driver and the card."""

from . import Cause

_RIGHT_TORCH = (
    "`gpuguard doctor` prints the command that installs the right torch for this card and driver. Keep its "
    "`--index-url`: with `--extra-index-url`, pip may choose another build."
)

CAUSES = (
    Cause(
        "torch-missing",
        "torch is not installed.",
        "gpuguard never installs torch, because the right build depends on the card and the driver.",
        fix=(_RIGHT_TORCH,),
    ),
    Cause(
        "torch-lacks-gpu-arch",
        "This build of torch has no code for the card.",
        "Each wheel holds code for a fixed list of architectures. The RTX 50 series needs torch 2.7 or later for CUDA "
        "12.8 or later. Maxwell and Pascal need a build for CUDA 12.6 or earlier. Neither installing a toolkit nor "
        "setting TORCH_CUDA_ARCH_LIST changes a wheel.",
        '`torch.ones(1, device="cuda") + 1` fails too',
        fix=(_RIGHT_TORCH,),
    ),
    Cause(
        "cpu-only-torch",
        "This build of torch cannot use CUDA.",
        "On Windows a plain `pip install torch` gets a CPU build, and so does any package that pins another torch "
        "than the one installed. The card, the driver and the toolkit are not at fault.",
        "`torch.version.cuda` is None, or the version ends in +cpu",
        fix=(_RIGHT_TORCH,),
    ),
    Cause(
        "torch-dll-load-failed",
        "torch's own native libraries do not load.",
        "The error names the library that torch asked for, not the one that is missing. On Windows that is usually "
        "the Visual C++ runtime, or an older DLL of the same name that another package or PATH supplied first.",
        '`python -c "import torch"` fails',
        linux=("Take other torch and MKL folders out of LD_LIBRARY_PATH, and do not mix conda's torch with pip's.",),
        windows=(
            "Install the current Visual C++ Redistributable (x64), and import torch before PyQt and the like.",
            "For fbgemm.dll in torch 2.4.0, upgrade to 2.4.1. For error 1455, enlarge the paging file. For a CUDA or "
            "cuDNN DLL, take other copies of it off PATH.",
        ),
        fix=("Otherwise reinstall torch, in a fresh environment if you can.",),
    ),
    Cause(
        "cuda-library-conflict",
        "A CUDA library is missing, or another version of it is loaded first.",
        "torch's wheels bring their own cuDNN, cuBLAS, NCCL and nvJitLink. A system toolkit on the library path, or "
        "a package that replaced one of the nvidia-* wheels, mixes versions that do not work together.",
        "the library path names a CUDA or cuDNN folder, or `pip check` complains of an nvidia-* package",
        linux=("Run without the system's CUDA folders:", "unset LD_LIBRARY_PATH"),
        windows=("Take other CUDA and cuDNN folders off PATH.",),
        fix=("Then see whether an nvidia-* package is missing or replaced, and if so reinstall torch:", "{pip check}"),
    ),
    Cause(
        "driver-too-old",
        "The NVIDIA driver is older than this torch or this kernel needs.",
        "Code built with CUDA 12 needs driver 525 or later, and with CUDA 13, 580 or later. PTX that the driver must "
        "compile needs a driver as new as the toolkit that wrote it. Triton's bundled ptxas counts too, even under a "
        "torch for CUDA 11.",
        "the CUDA version that nvidia-smi shows is below `torch.version.cuda`, or below that of Triton's ptxas",
        fix=(
            "Update the driver: 525 or later for CUDA 12 (528.33 on Windows), 580 or later for CUDA 13.",
            "If you cannot, install a torch built for an older CUDA; `gpuguard doctor` prints the command.",
        ),
    ),
    Cause(
        "driver-library-mismatch",
        "The driver's kernel module and its libraries are of different versions.",
        "An update replaced the libraries while the old module stayed loaded, or a container brings a libcuda of its "
        "own, often in a `compat` folder.",
        "nvidia-smi fails too, or the driver was updated since the last boot",
        linux=(
            "Reboot. If it stays, remove all but one driver installation.",
            "In a container, take /usr/local/cuda/compat off the library path.",
        ),
        windows=("Restart. If it stays, reinstall the driver, and delete stray copies of nvml.dll and nvcuda.dll.",),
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
        windows=("Make nvidia-smi work first: install the NVIDIA driver and restart.",),
    ),
    Cause(
        "device-not-visible",
        "The card is hidden from this process, or its index does not exist.",
        "CUDA_VISIBLE_DEVICES hides cards and numbers the rest from 0; an empty or invalid value hides all. A "
        "launcher that starts more processes than there are cards, and a checkpoint saved from another card, also "
        "ask for an index that is not there.",
        "nvidia-smi lists more cards than `torch.cuda.device_count()`, or the index is not below that count",
        fix=(
            "Correct or remove CUDA_VISIBLE_DEVICES, and count devices from cuda:0 within it.",
            "Start no more processes than there are cards, and load checkpoints with `map_location`.",
        ),
    ),
)
