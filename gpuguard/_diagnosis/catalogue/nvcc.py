"""The CUDA toolkit, for libraries that build CUDA code at run time."""

import re

from gpuguard._compat.toolkits import Release, first_toolkit, last_toolkit
from gpuguard._core.fixes import Note, Run, SetVariable, Step, one_of
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import arch_of, cuda_of_torch
from .entries import Cause, ErrorPattern, Evidence, Weight

TITLE = "The CUDA toolkit"

_EXAMPLE = Release(12, 8)
_NEEDED = re.compile(r"(?:requires cuda|nvcc version should be) >= ?(\d\d\.\d)")
_TORCHS_CUDA = re.compile(r"(?:compile ?pytorch \(|torch was compiled with )(\d\d\.\d)")
_NEWEST_GCC = re.compile(r"gcc versions later than (\d\d?)\b|adequate version of [^<]{1,60}< ?(\d\d?)\.")


def _clues(text: str) -> Evidence:
    if found := _NEWEST_GCC.search(text):
        return {"newest_gcc": found[1] or str(int(found[2]) - 1)}
    if re.match(r"unsupported microsoft|stl1002|unexpected compiler version", text):
        return {"rejected": "MSVC"}
    if found := _NEEDED.search(text) or _TORCHS_CUDA.search(text):
        return {"needs_cuda": found[1]}
    if text.startswith("unknown option") and "static-global-template-stub" in text:
        return {"needs_cuda": "12.8"}
    found = re.search(r"architecture '?(?:compute|sm)_(\d{2,3})", text)
    return {"arch": f"sm_{found[1]}"} if found else {}


def _wanted_toolkit(evidence: Evidence) -> Release | None:
    if needed := evidence.get("needs_cuda"):
        return Release.parse(needed)
    torch, arch = cuda_of_torch(evidence), arch_of(evidence)
    if arch and (last := last_toolkit(arch)):
        return min(torch or last, last)
    return max(filter(None, (torch, first_toolkit(arch) if arch else None)), default=None)


def install_toolkit(evidence: Evidence, shell: Shell) -> Advice:
    wanted = _wanted_toolkit(evidence)
    cuda = wanted or _EXAMPLE
    what = f"CUDA {cuda}" if wanted else f"the CUDA that `torch.version.cuda` shows; for {cuda}"
    opening = Note(f"Install the toolkit of {what}:")
    if shell.is_windows:
        install = Run(("winget", "install", "--exact", "--id", "Nvidia.CUDA", "--version", str(cuda)))
        return [
            opening,
            install,
            SetVariable("CUDA_HOME", rf"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{cuda}"),
        ]
    conda = [Run(("conda", "install", "-c", "conda-forge", f"cuda-toolkit={cuda}"))]
    system: list[Step] = [
        Note("Or, from NVIDIA's own package repository:"),
        Run(("apt-get", "install", f"cuda-toolkit-{cuda.major}-{cuda.minor}")),
        SetVariable("CUDA_HOME", f"/usr/local/cuda-{cuda}"),
    ]
    return [opening, one_of(conda, system)]


def _match_toolkit(evidence: Evidence, shell: Shell) -> Advice:
    if gcc := evidence.get("newest_gcc"):
        names = (SetVariable("CC", f"gcc-{gcc}"), SetVariable("CXX", f"g++-{gcc}"))
        return [Note(f"This nvcc takes gcc up to {gcc}:"), Run(("apt-get", "install", f"g++-{gcc}")), *names]
    if evidence.get("rejected") == "MSVC":
        cuda = max(cuda_of_torch(evidence) or _EXAMPLE, Release(12, 4))
        return [
            Note("MSVC 14.40 (Visual Studio 2022 17.10) and later need CUDA 12.4 or later, and a torch built for it."),
            *install_toolkit({"needs_cuda": str(cuda)}, shell),
            "Or add the MSVC 14.39 tools in the Visual Studio Installer, and run `vcvars64.bat -vcvars_ver=14.39`.",
        ]
    return install_toolkit(evidence, shell)


CAUSES = (
    Cause(
        "build-lock-stale",
        "An extension's build waits for a lock that a killed build has left.",
        "torch.utils.cpp_extension marks a build with a file named `lock`, and removes it at the end. Older releases "
        "wait for that file to go, for ever and without a word.",
        "the job hangs in `file_baton.py`, and no build is running",
        fix=("If no other build is running, delete the file named `lock` in its folder under `torch_extensions`.",),
    ),
    Cause(
        "nvcc-missing",
        "A library builds CUDA code at run time, and finds no CUDA toolkit.",
        "torch's wheels bring CUDA's libraries, but not nvcc or all its headers. FlashInfer, DeepSpeed, DeepGEMM and "
        "`torch.utils.cpp_extension` look for those in CUDA_HOME, on PATH and in /usr/local/cuda.",
        "`nvcc --version` fails, or CUDA_HOME names a folder without bin/nvcc",
        tailored_fix=install_toolkit,
        raised_as=("AssertionError", "ValueError", "TypeError"),
        avoidable=True,
        symptoms=("{nvcc|ninja|flashinfer|cpp_extension|op_builder}",),
    ),
    Cause(
        "nvcc-version-mismatch",
        "The toolkit's nvcc does not fit torch, the card, the library's flags or the host compiler.",
        "nvcc must be of torch's major CUDA version, know the card, and accept the installed gcc or MSVC. With an nvcc "
        "before 12.9, FlashInfer drops an RTX 50 from its list of cards, and then says that it needs sm75.",
        "`nvcc --version` differs from `torch.version.cuda`, or is older than the card (12.9 for an RTX 50)",
        tailored_fix=_match_toolkit,
        clues=_clues,
        raised_as=("AssertionError", "ValueError"),
        avoidable=True,
        symptoms=("{nvcc|ninja|flashinfer|cpp_extension|op_builder}",),
    ),
)

_BUILDING = ("{nvcc|ninja|flashinfer|deepspeed|cpp_extension|deep_gemm|torch_extensions|tilelang|cupy}",)
_TOOLKIT_HEADERS = (
    "{cuda_runtime|cuda_runtime_api|cuda_fp16|cuda_bf16|cuda_fp8|cublas_v2|cublasLt|cusparse|cusolverDn|curand"
    "|curand_kernel|nvrtc|crt/host_config|crt/host_defines|thrust/complex}.h"
)

PATTERNS = (
    ErrorPattern(
        "nvcc-version-mismatch",
        "The detected CUDA version ({PATH}) mismatches the version that was used to compile",
        "Installed CUDA version {found} does not match the version torch was compiled with",
        "Cuda extensions are being compiled with a version of Cuda that does not match",
        "{CUDAMismatchException|Unsupported gpu architecture 'compute_|Unsupported gpu architecture 'sm_}",
        "unsupported {GNU|Microsoft Visual Studio|clang} version",
        "{STL1002: |Unexpected compiler version, expected CUDA}",
        "is {greater than the maximum|less than the minimum} required version by CUDA",
        "CUDA compiler and {|CUDA }toolkit headers are incompatible",
        "NVCC version {should|must} be",
        "CUDA versions below {N} are not supported",
        "CUDA {found} or {higher|later|newer} is required {for compute capability|to build}",
        "is only supported on CUDA {found} and above",
        "nvcc fatal{| }: Value '{NAME}' is not defined for option",
        "nvcc fatal{| }: {Unsupported|Unknown arch|Host compiler targets unsupported OS}",
    ),
    ErrorPattern("nvcc-version-mismatch", "Unknown option '-", after=("nvcc {fatal|error}",)),
    ErrorPattern(
        "nvcc-version-mismatch",
        "parameter packs not expanded with '...'",
        "identifier '{_Float32|_Float64|_Float128|__builtin_dynamic_object_size|__nv_fp8_e8m0|__nv_fp4}",
        "exception specification is incompatible with that of previous function '{cospi|sinpi|rsqrt}",
        "'cudafe++' died with status",
        near=(*_BUILDING, ".cu", "mathcalls.h"),
    ),
    ErrorPattern("nvcc-version-mismatch", "SM {N}.x requires CUDA >= {wanted}", weight=Weight.WARNING),
    ErrorPattern(
        "nvcc-version-mismatch attention-kernel-wrong-arch",
        "FlashInfer requires {|GPUs with }sm{N}",
        "No supported CUDA architectures found for major versions",
        unless=("Tesla {V100|P40|P100}", "GTX 10", "sm_{60|61|70}"),
    ),
    ErrorPattern("nvcc-version-mismatch", "Unknown CUDA arch ({PATH}) or GPU not supported"),
    ErrorPattern(
        "nvcc-missing",
        "{Could not find|Cannot find|Unable to find|Failed to find|Couldn't find|Can't find} {|the }nvcc",
        "CUDA_HOME {does not exist|environment variable is not set|is not set|is None|not found}",
        "{MissingCUDAException|CUDA_HOME or CUDA_PATH|CUDA was not found on the system, please set}",
        "nvcc{|.exe}{: not found|: command not found|: No such file| not found| was not found| is not installed}",
        "nvcc{|.exe}' is not recognized as",
        "{No such file or directory|Permission denied|Not a directory}: '{PATH}nvcc{|.exe}'{END}",
        "Command '['{which|where}', 'nvcc']' returned non-zero",
        "{Cannot find|Could not find|Failed to find|Unable to find} {|a |the }CUDA {toolkit|installation|path|home}",
        "assert cuda_home is not None",
        "std::filesystem::exists(nvcc_path",
        "Cannot find any available NVCC compiler",
        "No CUDA toolkit {found|was found}",
    ),
    ErrorPattern(
        "nvcc-missing",
        f"{_TOOLKIT_HEADERS}{{MARK}}: No such file",
        "nv/target{MARK}: No such file",
        "cannot find -l{cudart|curand|cublas|nvrtc}{END}",
        "{cicc|cudafe++|fatbinary|nvlink}: {not found|No such file|command not found}",
        unless=("{cuda_utils|__triton_launcher}",),
    ),
    ErrorPattern("nvcc-missing", "[WinError 2]", "[Errno 2]", raised_in=("in installed_cuda_version",)),
    ErrorPattern("nvcc-missing", "AssertionError", raised_in=("in _find_cuda_home",)),
)
