"""gcc, clang, TinyCC and MSVC, as Triton and Inductor use them."""

import sys
import sysconfig
from pathlib import Path

from gpuguard._core.fixes import Run, SetVariable
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice

from .entries import Cause, ErrorPattern, Evidence, Weight
from .places import COMPILING, GENERATED_CODE, INDUCTOR_WRAPPERS, TRITON_FRAMES

TITLE = "Host compilers"
_BUILD_TOOLS = 'Visual Studio Build Tools with "Desktop development with C++"'
_WORKLOAD = "--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"
_INSTALL_BUILD_TOOLS = Run(("winget", "install", "Microsoft.VisualStudio.2022.BuildTools", "--override", _WORKLOAD))
_NATIVE_PROMPT = '"x64 Native Tools Command Prompt"'


def _refuted_off_windows(here: MachineInfo, evidence: Evidence) -> bool | None:
    return None if sys.platform == "win32" else False


def _lacks_headers(here: MachineInfo, evidence: Evidence) -> bool | None:
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else True


def _install_headers(here: MachineInfo, evidence: Evidence) -> Advice:
    python = "{}.{}".format(*sys.version_info)
    if sys.platform == "win32":
        return [f"Copy the `include` and `libs` folders of a full Python {python} into {Path(sys.executable).parent}."]
    return ["Install Python's headers; on Debian and Ubuntu:", Run(("apt-get", "install", f"python{python}-dev"))]


CAUSES = (
    Cause(
        "no-compiler",
        "No C or C++ compiler is found.",
        "Triton builds a small C launcher for its kernels, and Inductor builds C++ for the CPU. Slim container "
        "images and a fresh Windows have no compiler. The CUDA toolkit does not bring one. Under the guard, kernels "
        "for the card stay compiled without it, and graphs with work for the CPU run eagerly.",
        "`gcc --version` and `g++ --version` fail, or on Windows `cl`",
        linux=(
            "Install gcc and g++, and see that CC and CXX, if set, name them:",
            Run(("apt-get", "install", "build-essential")),
        ),
        lasting=True,
        windows=(
            f"Install {_BUILD_TOOLS}, and start the job from its {_NATIVE_PROMPT}:",
            _INSTALL_BUILD_TOOLS,
            "For GPU kernels alone, triton-windows 3.2.0.post13 or later is enough: it bundles a compiler.",
        ),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "msvc-broken",
        "MSVC is found, but its environment is incomplete.",
        "cl.exe finds its headers and libraries through INCLUDE and LIB, which a developer prompt sets. Adding its "
        "folder to PATH is not enough. A missing Windows SDK, a 32-bit prompt and an unquoted space in a path fail "
        "in the same way.",
        "the compiler is cl.exe, and the job did not start from an x64 developer prompt",
        lasting=True,
        confirm=_refuted_off_windows,
        fix=(
            f"On Windows, install {_BUILD_TOOLS} and a Windows SDK:",
            _INSTALL_BUILD_TOOLS,
            f"Start the job from its {_NATIVE_PROMPT}, or remove CC, so that triton-windows uses its own compiler.",
        ),
        raised_as=("TypeError", "IndexError", "KeyError"),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "python-headers-missing",
        "Python's headers or its import library are absent.",
        "Triton and Inductor build Python extension modules, which need Python.h, and on Windows python3XX.lib. "
        "Linux distributions package them apart, and the embedded Python of portable applications has neither. "
        "Under the guard, kernels for the card stay compiled without them.",
        "Python's include folder has no Python.h, as in an embedded Python",
        linux=(
            "Install the headers of this very Python version, for example:",
            Run(("apt-get", "install", "python3-dev")),
        ),
        windows=("Copy the `include` and `libs` folders of a full Python of the same version beside python.exe.",),
        lasting=True,
        confirm=_lacks_headers,
        exact_fix=_install_headers,
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "libcuda-not-found",
        "The build of Triton's launcher cannot find libcuda, or finds the wrong one.",
        "Triton links against the driver's library, which it looks up with ldconfig. Containers, Colab, WSL and NixOS "
        "may keep it where ldconfig does not look, lack the name libcuda.so, or offer a stub or a 32-bit copy first.",
        "`ldconfig -p` lists no 64-bit libcuda.so, although nvidia-smi works",
        linux=(
            "Name the folder that holds the driver's libcuda.so.1 (under WSL, /usr/lib/wsl/lib):",
            SetVariable("TRITON_LIBCUDA_PATH", "/usr/lib/x86_64-linux-gnu"),
            "If the linker still fails, link libcuda.so to libcuda.so.1 in that folder and run ldconfig.",
        ),
        windows=("Use triton-windows 3.2.0.post11 or later, which bundles cuda.lib, or set `CUDA_PATH` to a toolkit.",),
        fix=("Then delete Triton's cache (.triton/cache in your home folder), which keeps the bad build.",),
        raised_as=("AssertionError",),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "host-compile-failed",
        "The C or C++ compiler failed.",
        "The compiler ran and gave up on code that Triton or Inductor generated. It may be too old, have been killed "
        "for lack of memory, or have printed its reason only to the console.",
        "the compiler's own output names no missing header or library",
        fix=("To see all that the compiler says, run with `GPUGUARD_MODE=off`, and read from above the traceback.",),
        linux=(
            "If it is old, name a newer one in CC and CXX. If it was killed, compile one file at a time:",
            SetVariable("TORCHINDUCTOR_COMPILE_THREADS", "1"),
        ),
        windows=(f"Use Visual Studio 2022 or later, and start the job from its {_NATIVE_PROMPT}.",),
        avoidable=True,
        symptoms=COMPILING,
    ),
)


_TRITON_BUILD = "triton/{runtime/build|common/build|compiler}.py in _build"
_BUILD_CODE = (_TRITON_BUILD, "_inductor/cpp_builder.py")
_ANY_REASON = "no-compiler msvc-broken python-headers-missing libcuda-not-found cache-unusable path-too-long"
_FOR_TRITON = ("{triton|cuda_utils|-lcuda|cuda.lib|/wd4819}",)
_ABSENT = "'{: No such file| not found| file not found}"
_MSVC_HEADERS = (
    "{algorithm|array|atomic|cmath|cstddef|cstdint|string|vector|omp.h|stdio.h|stdlib.h|stddef.h|stdbool.h|assert.h"
    "|io.h|malloc.h|corecrt.h|crtdbg.h|crtdefs.h|vcruntime.h|basetsd.h|windows.h|excpt.h}"
)
_MSVC_LIBRARIES = "{kernel32|libcmt|libcpmt|msvcrt|msvcprt|libucrt|ucrt|vcruntime|uuid|oldnames|vcomp}.lib"
_OTHER_BUILDS = ("Building wheel", "running build_ext", "subprocess-exited-with-error", "CMakeFiles")

_MISSING = (
    ErrorPattern(
        "no-compiler",
        *messages.NO_C_COMPILER,
        "No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, '{compiler}')",
        "No working C++ compiler found",
        "InvalidCxxCompiler: ",
        "Compiler: {compiler} is not found",
        "Command '['where', 'cl']' returned non-zero",
        "MSVC is required to load C++ extensions",
        "Cannot find compiler 'cl.exe' in PATH",
    ),
    ErrorPattern("no-compiler", "Error checking compiler version for cl: [WinError 2]", weight=Weight.WARNING),
    ErrorPattern("no-compiler", "[Errno {2|8}]", "[WinError {2|193}]", raised_in=_BUILD_CODE),
    ErrorPattern("no-compiler", "[Errno 13]", raised_in=(_TRITON_BUILD,)),
    ErrorPattern(
        "no-compiler",
        "No such file or directory: '{PATH}{gcc|g++|-cc|c++|clang|clang++|cl.exe}{SUFFIX}'{END}",
        "No such file or directory: '{cc|cl}'{END}",
        "cannot execute '{cc1|cc1plus|as}'",
        "error trying to exec '{cc1|cc1plus|as}'",
        near=GENERATED_CODE,
    ),
    ErrorPattern("no-compiler msvc-broken ptxas-missing", "[WinError 2]", raised_in=TRITON_FRAMES),
    ErrorPattern("no-compiler msvc-broken ptxas-missing", "[WinError 2]", after=INDUCTOR_WRAPPERS, needs_facts=True),
    ErrorPattern(
        "python-headers-missing",
        f"{{Python|pyconfig}}.h{_ABSENT}",
        "C1083: ... {Python|pyconfig}.h",
        "LNK{1104|1181}: ... python3{SUFFIX}.lib",
        "library 'python3{SUFFIX}' not found",
        "cannot find -lpython3",
        "tcc: error: undefined symbol '{Py|_Py}",
        unless=_OTHER_BUILDS,
    ),
    ErrorPattern(
        "python-headers-missing", "Failed to find Python libs", "Can't find Python.h in", weight=Weight.WARNING
    ),
    ErrorPattern(
        "libcuda-not-found",
        "cannot find -l{cuda|:libcuda.so.1}{END}",
        "unable to find library -lcuda{END}",
        "libcuda.so{|.1} cannot {found|be found}",
        "skipping incompatible {PATH}libcuda.so",
        "No such file or directory: '{/sbin/|}ldconfig'",
        "ldconfig', '-p']' {returned non-zero|died with}",
        "library 'cuda' not found",
        "LNK{1104|1181}: ... cuda.lib",
    ),
    ErrorPattern(
        "libcuda-not-found cache-corrupt driver-too-old",
        "undefined symbol: cu{Module|Launch|Func|Ctx|Device|Get|Pointer|Occupancy|TensorMap}",
        after=("cuda_utils", "__triton_launcher", "triton_"),
    ),
    ErrorPattern(
        "libcuda-not-found driver-unavailable",
        "libcuda.so{|.1}: cannot open shared object file",
        "Failed to open libcuda.so",
        near=GENERATED_CODE,
    ),
    ErrorPattern("libcuda-not-found host-compile-failed", f"cuda.h{_ABSENT}", near=GENERATED_CODE),
)

_MSVC = (
    ErrorPattern(
        "msvc-broken",
        f"C1083: ... {_MSVC_HEADERS}{{MARK}}: No such file",
        f"LNK{{1104|1181}}: ... {_MSVC_LIBRARIES}",
        "{C1034|LNK1112|LNK4272}: ",
        f"{{corecrt|vcruntime|crtdefs}}.h{_ABSENT}",
        unless=_OTHER_BUILDS,
    ),
    ErrorPattern("msvc-broken", "LNK1181: ... .obj", near=GENERATED_CODE),
    ErrorPattern(
        "msvc-broken host-compile-failed",
        "{LNK1104|LNK1181|LNK1158|C1083}: ",
        near=GENERATED_CODE,
        explained_by=_ANY_REASON,
    ),
    ErrorPattern(
        "msvc-broken",
        "unsupported operand type(s) for /: 'WindowsPath' and 'NoneType'",
        "{IndexError|TypeError|KeyError}: ",
        raised_in=("triton/windows_utils.py",),
    ),
    ErrorPattern(
        "msvc-broken",
        "Failed to find Windows SDK",
        "Environment variable {VCINSTALLDIR|WindowsSdkDir} is set to ... but",
        weight=Weight.WARNING,
    ),
    ErrorPattern("msvc-broken no-compiler", "Failed to find MSVC", weight=Weight.WARNING),
)

_FAILED = (
    ErrorPattern(
        "host-compile-failed",
        "Killed signal terminated program cc1",
        "internal compiler error",
        "unrecognized command{ |-}line option",
        "'for' loop initial declarations are only allowed in C99",
        f"{{stdatomic|omp|stdlib|stdio|crypt|dlfcn|alloca}}.h{_ABSENT}",
        "tcc: error: ",
        near=GENERATED_CODE,
        explained_by=_ANY_REASON,
    ),
    ErrorPattern(
        "host-compile-failed",
        "CppCompileError: ",
        "C++ compile error Command: ",
        "due to torch.compile only support MSVC-like CLI",
        explained_by=_ANY_REASON,
    ),
    ErrorPattern("host-compile-failed", "C++ compile error", after=INDUCTOR_WRAPPERS, explained_by=_ANY_REASON),
    ErrorPattern(
        "host-compile-failed msvc-broken python-headers-missing",
        "{main|cuda_utils|__triton_launcher|nvidia/driver}.{c|cpp}', '{/nologo|/LD|/O2}",
        near=_FOR_TRITON,
        explained_by=_ANY_REASON,
    ),
    ErrorPattern(
        "host-compile-failed python-headers-missing libcuda-not-found",
        "{main|cuda_utils|__triton_launcher|nvidia/driver}.{c|cpp}', '{-O3|-shared}",
        "tcc.exe', ... returned non-zero exit status {status}",
        near=_FOR_TRITON,
        explained_by=_ANY_REASON,
    ),
    ErrorPattern(
        "host-compile-failed python-headers-missing libcuda-not-found",
        "CalledProcessError: ",
        raised_in=_BUILD_CODE,
        unless=("', '/nologo",),
        explained_by=_ANY_REASON,
    ),
)

PATTERNS = (*_MISSING, *_MSVC, *_FAILED)
