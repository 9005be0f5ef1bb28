"""What attention libraries and other compiled extensions print."""

import re

from . import Weight, sign
from .places import EXTENSIONS

NO_KERNEL_IMAGE = ("no kernel image is available", "cudaErrorNoKernelImageForDevice", "CUDA_ERROR_NO_BINARY_FOR_GPU")

_REJECTION = re.compile(r"(\S{1,60}) is not supported because:")
_OBSTACLES = (
    ("attention-inputs-unsupported", re.compile(r"device=(?:cpu|mps|meta|privateuseone)")),
    ("extension-abi-mismatch", re.compile(r"wasn'?t buil[dt] with cuda")),
    ("dtype-unsupported-on-gpu", re.compile(r"bf16 is only supported on")),
    ("attention-kernel-wrong-arch", re.compile(r"\(too (?:new|old)\)|requires (?:a )?gpu with sm|requires a100")),
    ("extension-abi-mismatch", re.compile(r"operator wasn'?t built")),
)


def _read_rejections(text: str) -> tuple[str, ...]:
    """xformers lists every operator's objections. Those of CUTLASS, the one that takes most inputs, decide."""
    names_and_reasons = _REJECTION.split(text)[1:]
    reasons: dict[str, str] = {}
    for name, reason in zip(names_and_reasons[::2], names_and_reasons[1::2], strict=True):
        if name in reasons:  # the next error has begun
            break
        reasons[name] = reason
    general = [reason for name, reason in reasons.items() if re.match("'?cutlass[fb](?!-blackwell)", name)]
    if not reasons:
        return ("attention-inputs-unsupported", "extension-abi-mismatch", "attention-kernel-wrong-arch")
    for code, obstacle in _OBSTACLES:
        if all(obstacle.search(reason) for reason in general or reasons.values()):
            return (code,)
    if general:
        return ("attention-inputs-unsupported",)
    seen = (code for code, obstacle in _OBSTACLES if obstacle.search(text))
    return tuple(dict.fromkeys((*seen, "attention-inputs-unsupported")))[:3]


_ATTENTION = (
    sign(
        "attention-inputs-unsupported extension-abi-mismatch attention-kernel-wrong-arch dtype-unsupported-on-gpu",
        "No operator found for `memory_efficient_attention",
        "No operator found for this attention",
        read=_read_rejections,
    ),
    sign(
        "attention-kernel-wrong-arch",
        "FATAL: kernel ... is for sm{N}-sm{N}, but was built for {arch}",
        "FlashAttention only supports {Ampere|Turing|Hopper}",
        "Unsupported CUDA architecture: {arch}",
        "launch_template.h:{N}): no kernel image is available",
    ),
    sign("attention-kernel-wrong-arch attention-inputs-unsupported", "launch_template.h:{N}): invalid argument"),
    sign(
        "attention-inputs-unsupported attention-kernel-wrong-arch",
        "Expected is_sm{80|90|8x|75} ... to be true, but got false",
    ),
    sign(
        "dtype-unsupported-on-gpu attention-kernel-wrong-arch attention-inputs-unsupported",
        "cutlass{F|B}: no kernel found to launch",
    ),
    sign(
        "attention-inputs-unsupported",
        "No available kernel. Aborting execution",
        "No viable backend for scaled_dot_product_attention",
        "No execution plans support the graph",
        "FlashAttention backward for head dim",
        "FlashAttention {forward |backward |}only supports head dimension at most {limit}",
    ),
    sign(
        "xformers-dependency",
        "Requires Flash-Attention {2 |}version ... but got {found}",
        "module 'xformers.ops' has no attribute 'memory_efficient_attention",
        "cannot import name 'memory_efficient_attention ... from 'xformers.ops'",
        "mslk could not be imported",
        "No module named 'mslk",
    ),
)

_EXTENSIONS = (
    sign(
        "extension-abi-mismatch",
        "undefined symbol: _Z{N|NK|TIN|TVN}{2at|3c10|5torch|6caffe2}",
        "operator {torchvision|torchaudio|xformers}::{name} does not exist",
        "Could not run '{torchvision|xformers}::{name}' with arguments from the 'CUDA' backend",
        "No such operator {torchvision|xformers|torchaudio}::{name}",
        "Couldn't load custom C++ ops",
        "were compiled with different CUDA {major |}versions",
        "SM{N} kernel is not available",
    ),
    sign("extension-abi-mismatch", "xFormers can't load C++/CUDA extensions", weight=Weight.WARNING),
    sign(
        "extension-abi-mismatch",
        "version `{GLIBC|GLIBCXX|CXXABI}_{wanted}' not found",
        "DLL load failed while importing {module}",
        near=(*EXTENSIONS, "_C_flashattention"),
    ),
    sign(
        "extension-lacks-gpu-arch",
        "error in {name}: no kernel image is available",
        "Error no kernel image is available for execution on the device at line",
        explained_by="torch-lacks-gpu-arch",
    ),
    sign(
        "extension-lacks-gpu-arch torch-lacks-gpu-arch attention-kernel-wrong-arch",
        *NO_KERNEL_IMAGE,
        raised_in=EXTENSIONS,
    ),
)

SIGNS = (*_ATTENTION, *_EXTENSIONS)
