"""A compiled extension that was built for another torch or another card."""

from __future__ import annotations

import re

from gpuguard._core.fixes import Install, Note, Run, SetVariable
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import (
    arch_of,
    install_for_torch,
    rebuild,
    replace_misfit,
    torch_of,
)
from .entries import Cause, ErrorPattern, Evidence, Weight
from .places import (
    ATTENTION_LIBRARIES,
    EXTENSIONS,
    TORCH_IMPORT,
)

TITLE = "Compiled extensions"


_FLASH_FOR_OLD_GLIBC = "flash-attn==2.7.4.post1"  # later wheels need glibc 2.32


def _build_clues(text: str) -> Evidence:
    if found := re.match(r"version '?(glibc(?:xx)?|cxxabi)_([\d.]{1,10})", text):
        return {"needs": f"{found[1].upper()} {found[2]}"}
    found = re.match(r"lib(?:cudart|nvrtc)\.so\.(1\d)", text)
    return {"needs": f"CUDA {found[1]}"} if found else {}


def _package_of(evidence: Evidence) -> str | None:
    return evidence.get("package") or ("vllm" if evidence.get("application") == "vLLM" else None)


def _for_this_linux(package: str | None, needs: str, evidence: Evidence) -> Advice:
    if not needs.startswith("GLIBC "):
        update = Run(("conda", "install", "-c", "conda-forge", "libstdcxx-ng>=13"))
        return [Note(f"The libstdc++ in use lacks {needs}. In a conda environment:"), update]
    if package == "flash-attn":
        older = Run(("pip", "install", "--no-build-isolation", "--no-deps", _FLASH_FOR_OLD_GLIBC))
        opening = Note(f"This wheel needs {needs}, a newer Linux. Up to torch 2.7, an earlier one does not:")
        return [opening, older, Note("For a later torch:"), *rebuild(package, evidence)]
    return [Note(f"The wheel needs {needs}, a newer Linux."), *rebuild(package, evidence)]


def _match_build(evidence: Evidence, shell: Shell) -> Advice:
    package, needs = _package_of(evidence), evidence.get("needs", "")
    if needs and not needs.startswith("CUDA"):
        return _for_this_linux(package, needs, evidence)
    if package == "bitsandbytes":
        return [
            Note("bitsandbytes has a binary only for the CUDA releases of its time:"),
            Install(("bitsandbytes>=0.48.2",), upgrade=True, no_deps=True),
            "If the newest still lacks yours, set `BNB_CUDA_VERSION` to an earlier one of that major version, as 130.",
        ]
    if package in ("vllm", "sgl-kernel"):
        name = "vllm" if package == "vllm" else "sglang"
        opening = Note(
            f"{name} pins its torch, and both must be built for {needs or 'one CUDA'}. Install them together:"
        )
        return [opening, Run(("uv", "pip", "install", "--reinstall", name, "--torch-backend=auto"))]
    if package and (steps := install_for_torch(package, evidence, shell)):
        return steps
    torch = f"torch {torch_of(evidence)}" if torch_of(evidence) else "the installed torch"
    if package == "sageattention":  # the index has only version 1, which is not compiled
        opening = Note(f"SageAttention 2 needs a wheel built for {torch} and its CUDA. Version 1 runs on any:")
        return [opening, Run(("pip", "install", "--force-reinstall", "--no-deps", "sageattention==1.0.6"))]
    if package:
        return rebuild(package, evidence)
    culprit = evidence.get("library") or "the file that fails to load"
    return [
        Note(f"`gpuguard doctor`, run in that environment, names the package that holds {culprit}."),
        *rebuild(None, evidence),
    ]


def _build_for_gpu(evidence: Evidence, shell: Shell) -> Advice:
    arch, package = arch_of(evidence), _package_of(evidence)
    if package == "bitsandbytes":
        return [Install(("bitsandbytes>=0.48.2",), upgrade=True, no_deps=True)]
    culprit = package or "The package that the traceback ends in"
    if arch is None:  # without the variable, torch builds for the cards that it sees
        unset = SetVariable("TORCH_CUDA_ARCH_LIST", None)
        return [Note(f"{culprit} must be built on the machine with the card."), unset, *rebuild(package, evidence)]
    return [Note(f"{culprit} must be built for sm_{arch}."), *rebuild(package, evidence, [arch])]


CAUSES = (
    Cause(
        "extension-abi-mismatch",
        "A compiled extension was built for another torch, CUDA or C library.",
        "xformers, flash-attn, SageAttention, torchvision and the like link against the internals of one torch "
        "release and one CUDA variant. Changing torch afterwards, or installing a wheel from another index, breaks "
        "them.",
        "torch itself imports and uses the card, and only the extension fails",
        tailored_fix=_match_build,
        exact_fix=replace_misfit,
        clues=_build_clues,
        avoidable=True,
        raised_as=("AssertionError", "AttributeError", "NameError", "ValueError"),
        symptoms=("{operator|_C'|extension|memory_efficient}",),
    ),
    Cause(
        "extension-lacks-gpu-arch",
        "An extension has no code for the card, although torch has.",
        "An extension holds code only for the architectures that it was built for, by default those of the machine "
        "that built it. Some extensions only print this error and go on, with wrong results.",
        '`torch.ones(1, device="cuda") + 1` works',
        tailored_fix=_build_for_gpu,
        avoidable=True,
        symptoms=("CUDA error",),
    ),
)


_NO_KERNEL_IMAGE = (
    *messages.NO_KERNEL_IMAGE,
    "cudaError{NoKernelImageForDevice|InvalidDeviceFunction}",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "{CUDA error|failed |cuda runtime error (8) }: invalid device function",
)
_WHOSE_KERNEL = "torch-lacks-gpu-arch extension-lacks-gpu-arch"
_MISSING_RUNTIME = "lib{cudart|nvrtc}.so.{cuda}: cannot open shared object file"
_OLD_LINUX = "version `{GLIBC|GLIBCXX|CXXABI}_{wanted}' not found"
_NOT_LOADED = ("DLL load failed while importing {module}", "[WinError {126|127}]", "undefined symbol: ")

_BUILDS = (
    ErrorPattern(
        "extension-abi-mismatch",
        "undefined symbol: _Z{N|NK|NR|TIN|TVN}{2at|3c10|5torch|6caffe2}",
        "undefined symbol: {aoti_torch_|torch_library_impl|torch_list_|torch_dtype_}",
        "undefined symbol: {torch_from_blob|torch_call_dispatcher|THPVariable|_Z16THPVariable}",
        "Symbol not found: __Z{N|NK}{2at|3c10|5torch}",
        "operator {torchvision|torchaudio|xformers}::{name} does not exist",
        "Could not run '{torchvision|torchaudio|xformers}::{name}' with arguments from the 'CUDA' backend",
        "No such operator {torchvision|xformers|torchaudio}::{name}",
        "'_OpNamespace' '{torchvision|torchaudio|xformers|_C|_moe_C|_C_cache_ops}' object has no attribute",
        "'_OpNamespace' '{sageattention|sgl_kernel|_vllm_fa|flash_attn|torchao|torchcodec|fbgemm}{PATH}' object has no",
        "name '{_qattn_sm80|_qattn_sm89|_qattn_sm90|selective_scan_cuda|causal_conv1d_cuda}' is not defined",
        "partially initialized module '{torchvision|torchaudio}' ... has no attribute '{extension|lib}'",
        "Couldn't load custom C++ ops",
        "Failed to load custom C++ ops",
        "_cuda.cpython{PATH}.so: undefined symbol",
        "were compiled with different CUDA {|major }versions",
        "Tried to instantiate class '{_core_C|_C|torchaudio|torchtext|quantized}.{NAME}', but it does not exist",
        "xformers::efficient_attention_{name}() {expected at most|is missing value for argument}",
        "lib{torch_cuda_cu|torch_cuda_cpp|torch_cuda|c10_cuda|c10|torch_hip|c10_hip}.so: cannot open shared object",
        "DLL load failed while importing {_C_flashattention|flash_attn|_fused|_qattn|selective_scan|causal_conv1d}",
        "DLL load failed while importing {exllama|awq_|_torchaudio|nvdiffrast|custom_rasterizer|fused_}",
        "xFormers wasn't build with CUDA support",
        "{Configured CUDA binary not found at|Could not find the bitsandbytes CUDA binary at}",
        "{CUDA Setup failed despite GPU being available|Required library version not found: libbitsandbytes}",
        "Attempted to use bitsandbytes native library functionality but it's not available",
        "not available in CPU-only version of bitsandbytes",
        "libbitsandbytes_cpu.so: undefined symbol",
        "object has no attribute '{cquantize_blockwise|cdequantize_blockwise|cget_col_row_stats|cadam32bit}",
        "Could not load any common_ops library",
        "No module named '{vllm._C|mmcv._ext|xformers._C}'{END}",
        unless=("No operator found for",),
    ),
    ErrorPattern(
        "extension-abi-mismatch",
        "xFormers can't load C++/CUDA extensions",
        "Failed to load image Python extension: {PATH}: undefined symbol",
        "The installed version of bitsandbytes was compiled without GPU support",
        "Your Flash Attention 2 installation seems to be broken",
        weight=Weight.WARNING,
    ),
    ErrorPattern("extension-abi-mismatch", "name '_C' is not defined", raised_in=EXTENSIONS),
    # A package that was made for a newer torch can fail in its Python, before any binary loads.
    ErrorPattern(
        "extension-abi-mismatch",
        "module 'torch{PATH}' has no attribute '{name}",
        "cannot import name '{name}' from 'torch{'|.}",
        "No module named 'torch.{module}",
        raised_in=("{torchvision|torchaudio|torchcodec|xformers|flash_attn|bitsandbytes}/{PATH}.py in <module>",),
    ),
    ErrorPattern("extension-abi-mismatch", "module 'torch.library' has no attribute 'register_fake'", needs_facts=True),
    ErrorPattern(
        "extension-abi-mismatch",
        "{fwd|bwd|varlen_fwd|varlen_bwd|fwd_kvcache|causal_conv1d_fwd}(): incompatible function arguments",
        needs_facts=True,
    ),
    ErrorPattern("extension-abi-mismatch attention-kernel-wrong-arch", "SM{N} kernel is not available"),
    ErrorPattern("extension-abi-mismatch cuda-library-conflict", _MISSING_RUNTIME, raised_in=EXTENSIONS),
    ErrorPattern("extension-abi-mismatch cuda-library-conflict", _MISSING_RUNTIME, after=EXTENSIONS),
    ErrorPattern(
        "extension-abi-mismatch cuda-library-conflict", _MISSING_RUNTIME, near=EXTENSIONS, unless=TORCH_IMPORT
    ),
    ErrorPattern("cuda-library-conflict extension-abi-mismatch", _MISSING_RUNTIME),
    ErrorPattern("extension-abi-mismatch", *_NOT_LOADED, raised_in=(*EXTENSIONS, "torch/_ops.py in load_library")),
    ErrorPattern("extension-abi-mismatch", "undefined symbol: ", after=EXTENSIONS),
    ErrorPattern(
        "extension-abi-mismatch",
        "Could not {load this library:|find module} ... /{torchaudio|torchvision|torchtext|xformers}/",
    ),
    ErrorPattern("extension-abi-mismatch", _OLD_LINUX, raised_in=EXTENSIONS),
    ErrorPattern(
        "extension-abi-mismatch",
        _OLD_LINUX + " (required by {PATH}{flash_attn|xformers|sageatt|bitsandbytes|vllm|mmcv|_cuda.cpython}",
    ),
    ErrorPattern(
        "extension-abi-mismatch",
        "The procedure entry point {PATH}{c10|at|torch}@@",
        "Not compiled with {GPU|CUDA} support",
        "implementation for device cuda:{N} not found",
        near=(*EXTENSIONS, "entry point", "_impl: implementation"),
    ),
    ErrorPattern("extension-abi-mismatch torch-dll-load-failed", "DLL load failed while importing _C{END}"),
)

_ARCHITECTURES = (
    ErrorPattern(
        "extension-lacks-gpu-arch dtype-unsupported-on-gpu cuda-library-conflict",
        "cuBLAS failed with status CUBLAS_STATUS_NOT_SUPPORTED",  # CTranslate2's int8 on a card newer than itself
    ),
    ErrorPattern(
        "extension-lacks-gpu-arch",
        "error in {name}: {no kernel image is available|invalid device function}",
        "Error {no kernel image is available for execution on the device|named symbol not found} at line",
        "Error invalid device function at line",
        "CUDA kernel failed : {no kernel image is available|invalid device function}",
        explained_by="torch-lacks-gpu-arch",
    ),
    ErrorPattern("extension-lacks-gpu-arch", "No compiled {cutlass_scaled_mm|nvfp4} ... {capability|kernel}"),
    ErrorPattern(
        "extension-lacks-gpu-arch attention-kernel-wrong-arch torch-lacks-gpu-arch",
        "Arch conditional MMA instruction used without targeting",
        unless=(*ATTENTION_LIBRARIES, "flash-attention"),
    ),
    ErrorPattern(
        "attention-kernel-wrong-arch extension-lacks-gpu-arch torch-lacks-gpu-arch",
        *_NO_KERNEL_IMAGE,
        explained_by=_WHOSE_KERNEL,
        raised_in=ATTENTION_LIBRARIES,
    ),
    ErrorPattern(
        "extension-lacks-gpu-arch torch-lacks-gpu-arch attention-kernel-wrong-arch",
        *_NO_KERNEL_IMAGE,
        explained_by=_WHOSE_KERNEL,
        raised_in=EXTENSIONS,
    ),
    ErrorPattern(
        "extension-lacks-gpu-arch torch-lacks-gpu-arch attention-kernel-wrong-arch",
        *_NO_KERNEL_IMAGE,
        explained_by=_WHOSE_KERNEL,
        near=("{/csrc/|ggml|cupy|onnxruntime|_cuda.fwd|_cuda.forward}",),
        unless=("torch/csrc",),
    ),
    ErrorPattern(
        "triton-too-old-for-gpu extension-lacks-gpu-arch torch-lacks-gpu-arch",
        *_NO_KERNEL_IMAGE,
        explained_by=_WHOSE_KERNEL,
        after=("Triton Error [CUDA]",),
    ),
    ErrorPattern(
        "torch-lacks-gpu-arch extension-lacks-gpu-arch attention-kernel-wrong-arch",
        *_NO_KERNEL_IMAGE,
        explained_by=_WHOSE_KERNEL,
    ),
)

PATTERNS = (*_BUILDS, *_ARCHITECTURES)
