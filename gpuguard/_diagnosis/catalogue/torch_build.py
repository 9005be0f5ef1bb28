"""torch's own build, against the card."""

import re

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Note
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import ASK_THE_DOCTOR, arch_of, torch_for_gpu
from .entries import AMPERE, Cause, ErrorPattern, Evidence, Weight
from .places import USING_THE_GPU

TITLE = "torch's build"
_RIGHT_TORCH = (
    "`gpuguard doctor` prints the command that installs the right torch for this card and driver. Keep its "
    "`--index-url`: with `--extra-index-url`, pip may choose another build."
)


def _refuted_by_torch_check(here: MachineInfo, evidence: Evidence) -> bool | None:
    return False if here.archs and here.torch and here.torch.targets else None


def _lacks_cuda(here: MachineInfo, evidence: Evidence) -> bool | None:
    return here.torch.cuda is None if here.torch else None


def _is_below_ampere(here: MachineInfo, evidence: Evidence) -> bool | None:
    return here.archs[0] < AMPERE if here.archs else None


def _install_torch(evidence: Evidence, shell: Shell) -> Advice:
    """With `--extra-index-url` in the place of `--index-url`, pip may choose another build."""
    if arch := arch_of(evidence):
        return [Note(f"Install a build for sm_{arch}:"), *torch_for_gpu(arch, evidence, shell)]
    return [
        Note("For an RTX 50, and for other cards from the RTX 20 on:"),
        *torch_for_gpu(120, evidence, shell, Release(12, 8)),
        Note("For a GTX 10, a P40 or a V100:"),
        *torch_for_gpu(61, evidence, shell),
        ASK_THE_DOCTOR,
    ]


def _dtype_clues(text: str) -> Evidence:
    return {"feature": "float8"} if re.search(r"\bf(?:p|loat)?8|e4m3|e5m2|scaled_mm", text[:200]) else {}


def _use_another_dtype(evidence: Evidence, shell: Shell) -> Advice:
    if evidence.get("feature") == "float8":
        return ["Use weights in `torch.bfloat16` or `torch.float16`. Below sm_89, Triton takes only `float8_e5m2`."]
    return ["Load and run the model with `dtype=torch.float16` or `torch.float32`, and set `bf16=False`."]


CAUSES = (
    Cause(
        "torch-changed-on-disk",
        "torch was replaced on the disk after this process had imported it.",
        "torch imports much of itself late, and its companions are made for one release. Whatever is imported now "
        "belongs to the new torch, and meets the old one in memory.",
        fix=("Restart this program, or in a notebook the kernel.",),
    ),
    Cause(
        "torch-missing",
        "torch is not installed.",
        "gpuguard never installs torch, because the right build depends on the card and the driver.",
        tailored_fix=_install_torch,
    ),
    Cause(
        "torch-lacks-gpu-arch",
        "This build of torch has no code for the card.",
        "Each wheel holds code for a fixed list of architectures. The RTX 50 series needs torch 2.7 or later for CUDA "
        "12.8 or later. Maxwell and Pascal need a build for CUDA 12.6 or earlier. Neither installing a toolkit nor "
        "setting TORCH_CUDA_ARCH_LIST changes a wheel.",
        '`torch.ones(1, device="cuda") + 1` fails too',
        prechecks=("torch",),
        confirm=_refuted_by_torch_check,
        tailored_fix=_install_torch,
        symptoms=USING_THE_GPU,
    ),
    Cause(
        "cpu-only-torch",
        "This build of torch cannot use CUDA.",
        "On Windows a plain `pip install torch` gets a CPU build, and so does any package that pins another torch "
        "than the one installed. The card, the driver and the toolkit are not at fault.",
        "`torch.version.cuda` is None, or the version ends in +cpu",
        prechecks=("torch",),
        confirm=_lacks_cuda,
        tailored_fix=_install_torch,
        symptoms=USING_THE_GPU,
        raised_as=("AssertionError", "AttributeError", "ValueError", "TypeError"),
    ),
    Cause(
        "dtype-unsupported-on-gpu",
        "The card has no hardware for this data type.",
        "bfloat16 and TF32 need sm_80 (RTX 30, A100). float8 e4m3 needs sm_89 (RTX 40, H100). float4 needs sm_100. "
        "Reinstalling cannot change this.",
        "the tensors are bfloat16 and the card is below sm_80, or float8 and it is below sm_89",
        confirm=_is_below_ampere,
        tailored_fix=_use_another_dtype,
        clues=_dtype_clues,
        feature="bfloat16",
        avoidable=True,
        symptoms=("{bfloat16|bf16|fp8|float8}",),
        raised_as=("AssertionError", "ValueError", "IndexError"),
    ),
)


PATTERNS = (
    ErrorPattern(
        "torch-lacks-gpu-arch",
        "with CUDA capability {arch} is not compatible with the current PyTorch installation",
        "is not compatible with the current PyTorch installation",
        "The current PyTorch install supports CUDA capabilities",
        "Minimum and Maximum cuda capability supported by this version of PyTorch",
        "PyTorch no longer supports this GPU because it is too old",
        "The minimum cuda capability supported by this library is",
        "Found GPU{N} {card} which is of {cuda capability|compute capability (CC)} {capability}",
        "does not include kernels for this GPU",
        "No published PyTorch CUDA builds for release",
        weight=Weight.WARNING,
    ),
    ErrorPattern(
        "torch-lacks-gpu-arch",
        "nvrtc: error: invalid value for --gpu-architecture",
        *messages.CUDNN_LACKS_GPU,
    ),
    ErrorPattern(
        "cpu-only-torch",
        "Torch not compiled with CUDA enabled",
        "module 'torch._C' has no attribute '_cuda_{setDevice|getDevice|getCurrent|init|reset|emptyCache|memoryStats}",
        "PyTorch {was compiled without CUDA support|is not linked with support for cuda devices}",
        "without ATen_cuda library",
        "module 'torch._C' has no attribute '_CUDA{Graph|Stream|Event}",
        "Tried to instantiate dummy base class {Event|Stream|CUDAGraph}",
        "type torch.cuda.{NAME} not available. Torch not compiled",
    ),
    ErrorPattern(
        "cpu-only-torch",
        "Could not run 'aten::empty{_strided|.memory_format}' with arguments from the 'CUDA' backend",
    ),
    ErrorPattern("cpu-only-torch", "with CUDA {N} (you have {PATH}+cpu)", weight=Weight.WARNING),
    ErrorPattern(
        "cpu-only-torch driver-unavailable device-not-visible",
        "cannot find any torch accelerator",
        "No NVIDIA GPU found",
        "Unsloth currently only works on NVIDIA",
        "Torch is not able to use GPU",
        "Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False",
        "torch.cuda.is_available() should be True but is False",
        "Cannot access accelerator device when none is available",
        "ProcessGroupNCCL is only supported with GPUs, no GPUs found",
        "No supported gpu backend found",
        "Failed to infer device type",
        "CUDA is required but not available for bitsandbytes",
        "{FP16|BF16} Mixed precision training with AMP or APEX ... can only be used on CUDA",
        "No GPU {found. A GPU is needed|or XPU found. A GPU or XPU is needed} for",
        "Flash Attention {N} is not available on CPU",
        "FlashAttention{N} is not available on CPU",
        "Invalid CUDA 'device={PATH}' requested",
        explained_by="driver-too-old driver-library-mismatch",
    ),
    # The launchers that print these have installed a torch for CUDA themselves.
    ErrorPattern(
        "driver-too-old cpu-only-torch driver-unavailable",
        "PyTorch is not able to access {CUDA|GPU|the GPU|any compute device}",
        "Your device does not support the current version of Torch/CUDA",
        "Please update your GPU driver to support cu1",
        explained_by="driver-library-mismatch device-not-visible",
    ),
    ErrorPattern(
        "cpu-only-torch driver-unavailable driver-too-old",
        "{Error|Exception}: {CUDA|GPU} {is not available|not available|unavailable}",
        "{AssertionError|RuntimeError}: No {CUDA|GPU}{| device| devices} {found|available|detected}",
        explained_by="driver-library-mismatch device-not-visible",
        needs_facts=True,
    ),
    ErrorPattern(
        "cpu-only-torch driver-unavailable device-not-visible",
        "User provided device_type of 'cuda', but CUDA is not available",
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu",
        "torch._scaled_mm is only supported on CUDA devices with compute capability",
        "Current CUDA Device does not support bfloat16",
        "Bfloat16 is only supported on GPUs with compute capability",
        "Your setup doesn't support bf16/gpu",
        "BFloat16 gemm in CUDA requires Ampere or later GPU",
        "The quantization method {NAME} is not supported for the current GPU",
        "Quantization scheme is not supported for ... the current GPU",
        "compute type, but the target device or backend do not support efficient",
        "quantization is only supported on CUDA>=8.9",
        "Please use '{fp4|int4}' quantization for {Blackwell|Turing}",
        "{FP8|float8} {is not supported on|is only supported on|requires} {this GPU|GPUs with|compute capability}",
        "{tf32|TF32} requires Ampere or a newer GPU",
        "Device compute capability {capability} or higher required for FP8",
        "{FP8|MXFP4} quantized models is only supported on GPUs with compute capability",
        "bf16 mixed precision requires PyTorch >= 1.10 and a supported device",
        "{bf16|bfloat16|BF16} is not supported on {this|your|the current} {GPU|device|hardware}",
    ),
    ErrorPattern("dtype-unsupported-on-gpu", "does not support bfloat16 compilation natively", weight=Weight.WARNING),
    ErrorPattern(
        "dtype-unsupported-on-gpu torch-lacks-gpu-arch",
        "CUBLAS_STATUS_ARCH_MISMATCH",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu cuda-library-conflict",
        "CUBLAS_STATUS_NOT_SUPPORTED when calling ... CUDA_R_{16BF|8F}",
        needs_facts=True,
    ),
)
