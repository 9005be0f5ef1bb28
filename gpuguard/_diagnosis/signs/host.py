"""What the C and C++ compilers print, and how the caches fail."""

import re

from . import sign
from .places import (
    BUILD_CODE,
    CACHE_CODE,
    CACHE_FOLDERS,
    GENERATED_CODE,
    INDUCTOR_FRAMES,
    INDUCTOR_WRAPPERS,
    PTXAS_CODE,
    TOOLCHAIN,
    TRITON_FRAMES,
)

_ANY_REASON_FOR_A_BUILD = (
    "no-compiler msvc-broken python-headers-missing libcuda-not-found cache-unusable path-too-long"
)
_SYSTEM_HEADERS = (
    "{algorithm|vector|string|cstddef|cstdint|cmath|atomic|omp.h|stdio.h|stdlib.h|stddef.h|stdbool.h|assert.h|io.h"
    "|corecrt.h|crtdbg.h|crtdefs.h|vcruntime.h|basetsd.h|windows.h|excpt.h}"
)
_BUILD_FAILED = "... returned non-zero exit status {status}"
_DAMAGED_DATA = (
    "JSONDecodeError",
    "UnpicklingError",
    "EOFError: Ran out of input",
    "UnicodeDecodeError: 'utf-{16|32}",
    "source code {string |}cannot contain null bytes",
)
_UNWRITABLE = ("[Errno {13|20|28|30|122}]", "[WinError {5|19|112|267}]", "[Errno 1] Operation not permitted")
_COLLISIONS = ("[Errno {16|17|26|39|116}]", "[WinError {32|145|183}]", "Stale file handle")
_MISSING_FILE = ("[Errno 2]", "[WinError 3]")
_WRONG_CODE_PAGE = "codec can't {decode|encode} {byte|character}"

# MAX_PATH is 260 with the final NUL, and a folder must leave room for a name of 12. A pasted path has often lost its
# user's name or its backslashes, so a little less counts too.
_NEARLY_MAX_PATH = 225
_QUOTED_PATH = re.compile(r"'([^']{3,1000})")


def _read_missing_file(text: str) -> tuple[str, ...]:
    quoted = _QUOTED_PATH.search(text[:1200])
    path = quoted[1] if quoted else ""
    if not re.match(r"(\\\?\\)?[a-z]:", path):
        return ("cache-race", "cache-corrupt", "cache-unusable")
    if len(path) >= _NEARLY_MAX_PATH or re.search(r"tmp\.pid_.{30,60}triton_\w{30}", path):
        return ("path-too-long",)
    return ("path-too-long", "cache-race", "cache-corrupt")


_COMPILERS = (
    sign(
        "no-compiler",
        "Failed to find {C|a C|C++} compiler",
        "No working C++ compiler found",
        "InvalidCxxCompiler",
        "Compiler: {compiler} is not found",
        "Command '['where', 'cl']' returned non-zero",
        "Error checking compiler version for cl",
        explained_by="locale-encoding",
    ),
    sign("no-compiler", "{[Errno 2]|[WinError 2]}", raised_in=BUILD_CODE, unless=("tmp.pid_",), read=None),
    sign(
        "no-compiler",
        "No such file or directory: '{/usr/bin/|/usr/local/bin/|}{gcc|g++|cc|c++|clang|clang++|cl}'",
        "cannot execute '{cc1|cc1plus|as}'",
        "error trying to exec '{cc1|cc1plus}'",
        near=GENERATED_CODE,
    ),
    sign(
        "python-headers-missing",
        "{Python|pyconfig}.h'{: No such file| not found| file not found}",
        "C1083: ... {Python|pyconfig}.h",
        "LNK{1104|1181}: ... python3{N}{t|}.lib",
        "LNK{1104|1181}: ... python3.lib",
        "library 'python3{NAME}' not found",
        "library 'python3' not found",
        "cannot find -lpython3",
    ),
    sign(
        "libcuda-not-found",
        "cannot find -l{cuda|:libcuda.so.1}{:| }",
        "libcuda.so cannot {found|be found}",
        "skipping incompatible ... libcuda.so",
        "No such file or directory: '{/sbin/|}ldconfig'",
        "ldconfig', '-p']' returned non-zero",
        "library 'cuda' not found",
        "LNK{1104|1181}: ... 'cuda.lib",
        explained_by="driver-unavailable",
    ),
    sign(
        "libcuda-not-found cache-corrupt driver-too-old",
        "{cuda_utils|__triton_launcher} ... undefined symbol: cu{Module|Launch|Func|Ctx|Device|Get|Pointer|Occupancy}",
    ),
    sign(
        "libcuda-not-found host-compile-failed",
        "cuda.h'{: No such file| not found| file not found}",
        "libcuda.so: cannot open shared object file",
        near=GENERATED_CODE,
    ),
    sign(
        "msvc-broken",
        f"C1083: ... '{_SYSTEM_HEADERS}': No such file",
        "fatal error C1034",
        "LNK{1104|1181}: ... {kernel32|libcmt|libcpmt|msvcrt|msvcprt|libucrt|ucrt|uuid|oldnames|vcomp}.lib",
        "LNK{1112|4272}",
        near=GENERATED_CODE,
    ),
    sign("msvc-broken host-compile-failed", "error LNK{1104|1181|1158}", "error C1083", near=GENERATED_CODE),
    sign(
        "host-compile-failed",
        "Killed signal terminated program cc1",
        "internal compiler error",
        "unrecognized command{ |-}line option",
        "'for' loop initial declarations are only allowed in C99",
        "{stdatomic.h|omp.h|stdlib.h|stdio.h|crypt.h}'{: No such file| file not found}",
        near=GENERATED_CODE,
        explained_by="msvc-broken",
    ),
    sign(
        "host-compile-failed",
        "CppCompileError",
        "C++ compile error",
        explained_by=_ANY_REASON_FOR_A_BUILD,
    ),
    sign(
        "host-compile-failed msvc-broken python-headers-missing",
        "cl.exe', ... {main|cuda_utils|__triton_launcher}.c', '",
        explained_by=_ANY_REASON_FOR_A_BUILD,
    ),
    sign(
        "host-compile-failed python-headers-missing libcuda-not-found",
        "{main|cuda_utils|__triton_launcher}.c', '{-O3|/nologo}",
        explained_by=_ANY_REASON_FOR_A_BUILD,
    ),
    sign(
        "host-compile-failed python-headers-missing libcuda-not-found",
        "CalledProcessError",
        raised_in=BUILD_CODE,
        explained_by=_ANY_REASON_FOR_A_BUILD,
    ),
)

_CACHES = (
    sign("cache-unusable", "getpwuid(): uid not found", "No username set in the environment", near=TOOLCHAIN),
    sign(
        "cache-unusable",
        "failed to map segment from shared object",
        near=("cuda_utils", "__triton_launcher", *CACHE_FOLDERS),
    ),
    sign("cache-unusable", "Could not create or locate cache dir"),
    sign("path-too-long", "[WinError 206]", "[Errno 36]", raised_in=CACHE_CODE),
    sign("path-too-long", "[WinError 206]", "[Errno 36]", near=CACHE_FOLDERS),
    sign("cache-race cache-unusable", "[WinError 5] ... {tmp.pid_|.tmp} ... ' -> '", near=CACHE_FOLDERS),
    sign("cache-unusable", *_UNWRITABLE, raised_in=CACHE_CODE),
    sign("cache-unusable", *_UNWRITABLE, near=CACHE_FOLDERS, needs_facts=True),
    sign("cache-race", *_COLLISIONS, raised_in=CACHE_CODE),
    sign("cache-race", *_COLLISIONS, near=CACHE_FOLDERS, needs_facts=True),
    sign(
        "path-too-long cache-race cache-corrupt cache-unusable",
        *_MISSING_FILE,
        raised_in=CACHE_CODE,
        read=_read_missing_file,
    ),
    sign(
        "path-too-long cache-race cache-corrupt cache-unusable",
        *_MISSING_FILE,
        near=CACHE_FOLDERS,
        read=_read_missing_file,
        needs_facts=True,
    ),
    sign("cache-corrupt", *_DAMAGED_DATA, raised_in=CACHE_CODE),
    sign("cache-corrupt cache-race", *_DAMAGED_DATA, near=INDUCTOR_WRAPPERS, needs_facts=True),
    sign(
        "cache-corrupt libcuda-not-found python-headers-missing",
        "DLL load failed while importing {cuda_utils|__triton_launcher}",
    ),
    sign("cache-corrupt triton-version-mismatch triton-install-conflict", "PY_SSIZE_T_CLEAN macro", near=TOOLCHAIN),
    sign("cache-corrupt", ".so: {file too short|invalid ELF header}", near=CACHE_FOLDERS),
    sign("cache-corrupt", ".so: {file too short|invalid ELF header}", raised_in=CACHE_CODE),
)

_PLATFORM = (
    sign("locale-encoding", _WRONG_CODE_PAGE, raised_in=(*BUILD_CODE, *PTXAS_CODE, *TRITON_FRAMES, *INDUCTOR_FRAMES)),
    sign("locale-encoding cache-corrupt", _WRONG_CODE_PAGE, near=INDUCTOR_WRAPPERS, needs_facts=True),
    sign(
        "compile-unsupported-platform",
        "Windows not yet supported for torch.compile",
        "{Dynamo|torch.compile} is not supported on Python {python}",
        "torch.compile is not supported on Python",
        "Python {python}+ not yet supported for torch.compile",
    ),
    sign(
        "windows-launcher-overflow",
        "Python int too large to convert to C long",
        raised_in=("static_{cuda|triton}_launcher.py",),
    ),
    sign(
        "windows-launcher-overflow",
        "Python int too large to convert to C long",
        near=("static_{cuda|triton}_launcher", "_launch_kernel", *TOOLCHAIN, "torchinductor_"),
        needs_facts=True,
    ),
)

SIGNS = (*_COMPILERS, *_CACHES, *_PLATFORM)
