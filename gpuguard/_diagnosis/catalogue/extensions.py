"""A compiled extension that was built for another torch or another card."""

import re

from gpuguard._core.fixes import Note, Run, SetVariable
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._packages import COMPANIONS

from .advice import arch_of, install_for_torch, own_fix, package_of, rebuild, replace_misfit
from .entries import Cause, ErrorPattern, Evidence
from .places import ATTENTION_LIBRARIES, COMPANION, COMPILED, EXTENSIONS, NO_FRAME, TORCH_IMPORT

TITLE = "Compiled extensions"


def _build_clues(text: str) -> Evidence:
    if found := re.match(r"version '?(glibc(?:xx)?|cxxabi)_([\d.]{1,10})", text):
        return {"needs": f"{found[1].upper()} {found[2]}"}
    found = re.match(r"lib(?:cudart|nvrtc)\.so\.(1\d)", text)
    return {"needs": f"CUDA {found[1]}"} if found else {}


def _for_this_linux(package: str | None, needs: str, evidence: Evidence, shell: Shell) -> Advice:
    if not needs.startswith("GLIBC "):
        update = Run(("conda", "install", "-c", "conda-forge", "libstdcxx-ng>=13"))
        return [Note(f"The libstdc++ in use lacks {needs}. In a conda environment:"), update]
    opening = Note(f"The wheel needs {needs}, a newer Linux.")
    return own_fix(package, "old glibc", evidence, shell) or [opening, *rebuild(package, evidence)]


def _match_build(evidence: Evidence, shell: Shell) -> Advice:
    package, needs = package_of(evidence), evidence.get("needs", "")
    if needs and not needs.startswith("CUDA"):
        return _for_this_linux(package, needs, evidence, shell)
    if package:
        own = own_fix(package, "extension-abi-mismatch", evidence, shell)
        return own or install_for_torch(package, evidence, shell) or rebuild(package, evidence)
    culprit = evidence.get("library") or "the file that fails to load"
    return [
        Note(f"`gpuguard doctor`, run in that environment, names the package that holds {culprit}."),
        *rebuild(None, evidence),
    ]


def _build_for_gpu(evidence: Evidence, shell: Shell) -> Advice:
    arch, package = arch_of(evidence), package_of(evidence)
    if own := own_fix(package, "extension-lacks-gpu-arch", evidence, shell):
        return own
    culprit = package or "The package that the traceback ends in"
    if arch is None:  # without the variable, torch builds for the cards that it sees
        unset = SetVariable("TORCH_CUDA_ARCH_LIST", None)
        return [Note(f"{culprit} must be built on the machine with the card."), unset, *rebuild(package, evidence)]
    return [Note(f"{culprit} must be built for sm_{arch}."), *rebuild(package, evidence, [arch])]


CAUSES = (
    Cause(
        "extension-abi-mismatch",
        "A compiled extension was built for another torch, CUDA or C library.",
        "A package with compiled kernels links against the internals of one torch release and one CUDA variant. "
        "Changing torch afterwards, or installing a wheel from another index, breaks it.",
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
_NOT_LOADED = ("DLL load failed while importing {module}", "[WinError {126|127|182|193|1114}]", "undefined symbol: ")

_BUILDS = (
    ErrorPattern(
        "extension-abi-mismatch",
        "undefined symbol{:|} _Z{N|NK|NR|TIN|TVN}{2at|3c10|5torch|6caffe2}",
        "undefined symbol: {aoti_torch_|torch_library_impl|torch_list_|torch_dtype_}",
        "undefined symbol: {torch_from_blob|torch_call_dispatcher|THPVariable|_Z16THPVariable}",
        "Symbol not found: __Z{N|NK}{2at|3c10|5torch}",
        f"operator {{{COMPANION}}}::{{name}} does not exist",
        f"Could not run '{{{COMPANION}}}::{{name}}' with arguments from the 'CUDA' backend",
        f"No such operator {{{COMPANION}}}::{{name}}",
        f"'_OpNamespace' '{{{COMPILED}|fbgemm}}{{PATH}}' object has no",
        "name '{selective_scan_cuda|causal_conv1d_cuda}' is not defined",
        f"partially initialized module '{{{COMPANION}}}' ... has no attribute '{{extension|lib}}'",
        "_cuda.cpython{PATH}.so: undefined symbol",
        "were compiled with different CUDA {|major }versions",
        f"Tried to instantiate class '{{_core_C|_C|{COMPANION}|torchtext|quantized}}.{{NAME}}', but it does not exist",
        "lib{torch_cuda_cu|torch_cuda_cpp|torch_cuda|c10_cuda|c10|torch_hip|c10_hip}.so: cannot open shared object",
        f"DLL load failed while importing {{|_}}{{{COMPILED}|nvdiffrast|custom_rasterizer|fused_}}",
        unless=("No operator found for",),
    ),
    # A package that was made for a newer torch can fail in its Python, before any binary loads.
    ErrorPattern(
        "extension-abi-mismatch",
        "module 'torch{PATH}' has no attribute '{name}",
        "cannot import name '{name}' from 'torch{'|.}",
        "No module named 'torch.{module}",
        raised_in=tuple(f"{name}/{{PATH}}.py in <module>" for name in (*COMPANIONS, *ATTENTION_LIBRARIES)),
    ),
    ErrorPattern("extension-abi-mismatch", "module 'torch.library' has no attribute 'register_fake'", needs_facts=True),
    ErrorPattern(
        "extension-abi-mismatch",
        "{fwd|bwd|varlen_fwd|varlen_bwd|fwd_kvcache|causal_conv1d_fwd}(): incompatible function arguments",
        needs_facts=True,
    ),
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
        f"Could not {{load this library:|find module}} ... /{{{COMPANION}|torchtext}}/",
    ),
    ErrorPattern("extension-abi-mismatch", _OLD_LINUX, raised_in=EXTENSIONS),
    ErrorPattern(
        "extension-abi-mismatch",
        f"{_OLD_LINUX} (required by {{PATH}}{{{COMPILED}|_cuda.cpython}}",
    ),
    ErrorPattern("extension-abi-mismatch", "{The procedure entry point|Entry Point Not Found} ... {c10|at|torch}@@"),
    ErrorPattern(
        "extension-abi-mismatch",
        f"Could not {{find module|load this library:}} ... site-packages/{{{COMPILED}}}{{PATH}}.{{pyd|dll|so}}",
        "Could not {find module|load this library:} ... {_cuda|_cpu|/_C}.{pyd|so}",
        "DLL load failed while importing {NAME}_{cuda|kernels}:",
        "Could not find module ... _pytorch_{torch}.dll",
        "DLL load failed while importing _ext:",
    ),
    # An excerpt of one line. The number stays when Windows translates the words.
    ErrorPattern(
        "extension-abi-mismatch torch-dll-load-failed",
        "OSError: [WinError 127]",
        raised_in=(NO_FRAME,),
        unless=("Error loading",),
        needs_facts=True,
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
        "GPU{| }assert: {no kernel image is available|invalid device function}",
        "CUDA kernel failed : {no kernel image is available|invalid device function}",
        explained_by="torch-lacks-gpu-arch",
    ),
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
        near=("{/csrc/|ggml|cupy|onnxruntime|_cuda.fwd|_cuda.forward}", ".{cu|cuh}{ |:|(| Line }{N}"),
        unless=("torch/csrc", "{aten/src|/ATen/|/THC|c10/cuda}"),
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
