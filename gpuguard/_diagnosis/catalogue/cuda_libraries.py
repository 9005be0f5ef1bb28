"""torch's own native libraries, and the CUDA libraries that it loads."""

import re

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Install, Note, Run, SetVariable
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._diagnosis.redundant_steps import WithTheGuard

from .advice import INSTALL_VC_RUNTIME, cuda_of_torch, reinstall_torch, torch_of
from .entries import Cause, ErrorPattern, Evidence
from .places import TORCH_IMPORT

TITLE = "Native libraries"


_NAMED = re.compile(
    r"(cudnn|cublas|cusparselt|cusparse|cusolver|cufft|curand|cupti|cufile|nccl|nvjitlink|nvshmem|nvtoolsext|nvrtc|cudart|npp)"
    r"(?:[\w-]{0,30}?(?:\.so\.|64_)(\d\d?))?"
)
_MISSING = re.compile(r"cannot open|not found|failed to open|could not locate|unable to load any|invalid handle")
_FIRST_WITH_CUDNN_9 = Release(2, 4)
_WHEELS = {"cublas": "cublas", "cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc", "nvjitlink": "nvjitlink", "npp": "npp"}


def _library_clues(text: str) -> Evidence:
    found = _NAMED.search(text[:300])
    if not found:
        return {}
    is_missing = _MISSING.search(text[:300]) and not re.search("undefined symbol|^version", text[:300])
    return {"cuda_library": found[1], "major": found[2] or "", "state": "missing" if is_missing else "another version"}


def _supply(library: str, major: str, evidence: Evidence, shell: Shell) -> Advice:
    """The version in the name of these libraries is CUDA's own, except for cuDNN."""
    path, folder = ("PATH", "bin") if shell.is_windows else ("LD_LIBRARY_PATH", "lib")
    if library == "cudnn" and major == "8":
        opening = Note("torch 2.4 and later bring cuDNN 9. For faster-whisper and WhisperX, CTranslate2 4.5 uses that:")
        return [opening, Install(("ctranslate2>=4.5.0",)), "Any other package needs cuDNN 8's folder on " + path + "."]
    cuda, torch = cuda_of_torch(evidence), torch_of(evidence)
    if library == "cudnn" and torch and Release.parse(torch) < _FIRST_WITH_CUDNN_9 and not shell.is_windows:
        return [
            Note(f"torch {torch} pins cuDNN 8. For faster-whisper, CTranslate2 4.4 uses that:"),
            Install(("ctranslate2==4.4.0",)),
        ]
    if library == "cudnn" and cuda and cuda.major != 12 and not shell.is_windows:  # that wheel would overwrite torch's
        return [f"torch brings cuDNN 9. Put its folder, `site-packages/nvidia/cudnn/lib`, on `{path}`."]
    if library == "cudnn":
        wheel = "nvidia-cudnn-cu12==9.*"
    else:
        wheel = f"nvidia-{_WHEELS[library]}{f'-cu{major}' if int(major) < 13 else ''}=={major}.*"
    return [
        Note(
            f"{evidence.get('package', 'A package')} needs {library} {major or 9}, whichever CUDA torch is built for:"
        ),
        Install((wheel,)),
        f"Put that wheel's {folder} folder, which is in site-packages/nvidia, on `{path}`.",
        WithTheGuard("A job that is started with `gpuguard run` finds it there by itself."),
    ]


def _fix_library(evidence: Evidence, shell: Shell) -> Advice:
    library, major = evidence.get("cuda_library", ""), evidence.get("major", "")
    reinstall = reinstall_torch(evidence)
    if evidence.get("state") == "missing":
        if library == "cudnn" or (library in _WHEELS and major in ("11", "12", "13")):
            return _supply(library, major, evidence, shell)
        return [Note(f"The wheel that holds torch's {library} is absent or damaged. torch brings it back:"), *reinstall]
    name = library or "CUDA library"
    if shell.is_windows:
        shadowed: Advice = [f"Another {name} may be loaded before torch's: take CUDA's and cuDNN's folders off `PATH`."]
    else:
        shadowed = [Note(f"Another {name} may be loaded before torch's:"), SetVariable("LD_LIBRARY_PATH", None)]
    replaced = [Note(f"If a package has replaced the {name} that torch pins, torch brings it back:"), *reinstall]
    return [*replaced, *shadowed] if library == "nccl" else [*shadowed, *replaced]


def _fix_torch(evidence: Evidence, shell: Shell) -> Advice:
    if not shell.is_windows:
        mkl: Advice = [Note("For iJIT_NotifyEvent, in conda's torch:"), Run(("conda", "install", "mkl==2024.0"))]
        path: Advice = [Note("Run without other torch and MKL folders:"), SetVariable("LD_LIBRARY_PATH", None)]
        return [
            *(mkl if evidence.get("symbol") == "iJIT" else path),
            Note("Otherwise reinstall torch:"),
            *reinstall_torch(evidence),
        ]
    if evidence.get("winerror") == "1455":
        return ["Enlarge the paging file in `SystemPropertiesPerformance`, or start fewer DataLoader workers."]
    if evidence.get("file", "").lower() == "fbgemm.dll":
        return [
            Note("torch 2.4.0 needs an OpenMP library that it does not bring:"),
            *reinstall_torch({"torch": "2.4.1+cu124"}),
        ]
    return [
        Note("Install the current Visual C++ runtime:"),
        INSTALL_VC_RUNTIME,
        "Import torch before PyQt and the like, which load an older one. Take other CUDA and cuDNN DLLs off `PATH`.",
        Note("Otherwise reinstall torch:"),
        *reinstall_torch(evidence),
    ]


def _loader_clues(text: str) -> Evidence:
    if found := re.match(r"\[winerror (\d+)", text):
        return {"winerror": found[1]}
    return {"symbol": "iJIT"} if "ijit_" in text[:40] else {}


CAUSES = (
    Cause(
        "torch-dll-load-failed",
        "torch's own native libraries do not load.",
        "The error names the library that torch asked for, not the one that is missing. On Windows that is usually "
        "the Visual C++ runtime, or an older DLL of the same name that another package or PATH supplied first.",
        '`python -c "import torch"` fails',
        tailored_fix=_fix_torch,
        clues=_loader_clues,
    ),
    Cause(
        "cuda-library-conflict",
        "A CUDA library is missing, or another version of it is loaded first.",
        "torch's wheels bring their own cuDNN, cuBLAS, NCCL and nvJitLink. A system toolkit on the library path, or "
        "a package that replaced one of the nvidia-* wheels, mixes versions that do not work together.",
        "the library path names a CUDA or cuDNN folder, or `pip check` complains of an nvidia-* package",
        tailored_fix=_fix_library,
        clues=_library_clues,
        raised_as=("ValueError",),
        symptoms=("{cudnn|cublas|cusparse|cusolver|nvrtc|nvjitlink}",),
    ),
)


_CUDA_LIBRARIES = "{cudnn|cublas|cusparse|cusolver|cufft|curand|cupti|cufile|nccl|nvJitLink|nvshmem|nvToolsExt|npp}"

PATTERNS = (
    ErrorPattern(
        "cuda-library-conflict",
        "Could not {load library|locate} {|lib}{cudnn|cublas|zlibwapi}",
        "Unable to load any of {PATH}libcudnn",
        "{Invalid handle. Cannot load symbol|Could not load symbol} {cudnn|cublas}",
        "cuDNN version incompatibility",
        "CUDNN_STATUS_{SUBLIBRARY_VERSION_MISMATCH|SUBLIBRARY_LOADING_FAILED|VERSION_MISMATCH}",
        "Loaded runtime CuDNN library: ... but source was compiled with",
        f"lib{_CUDA_LIBRARIES}{{PATH}}: cannot open shared object file",
        f"lib{_CUDA_LIBRARIES}{{PATH}} not found in the system path",
        f"undefined symbol: {{|_|__}}{_CUDA_LIBRARIES}",
        f"version lib{_CUDA_LIBRARIES}{{PATH}} not defined in file",
        f"version `lib{_CUDA_LIBRARIES}{{PATH}}' not found",
        "failed to open {|lib}nvrtc-builtins",
        "which depends on '{cudnn|cublas|cudart|cufft|curand}{PATH}' which is missing",
        "Could not find module '{nvrtc|cufft|curand|cusparse|cusolver}{PATH}.dll",
        "Failed to create CUDAExecutionProvider. Require cuDNN",
        "Could not {load|find} {|module '}{|lib}{cudnn|cublas|cudart}{PATH}.dll",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE",
        "Library {libcublas|cublas|libcudnn|cudnn}{PATH} is not found or cannot be loaded",
        unless=("dso_loader.cc",),  # TensorFlow's harmless search for its own libraries
    ),
    ErrorPattern(
        "cuda-library-conflict",
        "undefined symbol: ",
        after=(f"lib{_CUDA_LIBRARIES}{{PATH}}: undefined", "lib{torch|c10}_cuda.so: undefined symbol: cuda"),
    ),
    ErrorPattern(
        "cuda-library-conflict dtype-unsupported-on-gpu torch-lacks-gpu-arch",
        "{GET|FIND} was unable to find an engine to execute this computation",
        needs_facts=True,
    ),
    ErrorPattern("cuda-library-conflict", "CUDNN_STATUS_NOT_INITIALIZED", unless=("out of memory",), needs_facts=True),
    ErrorPattern("torch-dll-load-failed", "DLL load failed", after=("from torch._C import *",)),
    ErrorPattern(
        "torch-dll-load-failed",
        "Error loading ... torch/lib/{file}' or one of its dependencies",
        "Error loading ... {c10|c10_cuda|fbgemm|shm|torch_cpu|torch_cuda|torch_python|caffe2_nvrtc|asmjit}.dll",
        "Microsoft Visual C++ Redistributable is not installed, this may lead to the DLL load failure",
        "Failed to load PyTorch C extensions",
        "libtorch_{cpu|global_deps}.so: cannot {open shared object file|enable executable stack}",
        "undefined symbol: iJIT_",
    ),
    ErrorPattern(
        "torch-dll-load-failed cuda-library-conflict",
        "undefined symbol: ",
        after=("libtorch_{cpu|cuda|python}.so: undefined",),
    ),
    ErrorPattern(
        "torch-dll-load-failed",
        "DLL load failed",
        "[WinError {126|127|182|193|1114|1455}]",
        "lib{mkl|gomp|iomp|mpi|openblas|omp|shm}{PATH}: cannot open shared object file",
        "version `{GLIBC|GLIBCXX|CXXABI}_{wanted}' not found",
        ".so{PATH}: {file too short|invalid ELF header|failed to map segment}",
        raised_in=TORCH_IMPORT,
    ),
    ErrorPattern("torch-dll-load-failed", "[WinError {126|127|182|193|1114}] ... Error loading ... /torch/lib/"),
    ErrorPattern(
        "cuda-library-conflict", "LoadLibrary failed with error {126|127|1114} ... _providers_{cuda|tensorrt}.dll"
    ),
)
