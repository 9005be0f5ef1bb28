"""Triton's and Inductor's caches. The errors are Python's own, so only their place tells."""

import os
import re
import tempfile
from pathlib import Path

from gpuguard._compat.windows import MAX_PATH
from gpuguard._core.fixes import Run, SetVariable
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice
from gpuguard._diagnosis.redundant_steps import WithTheGuard

from .entries import Cause, ErrorPattern, Evidence, Reader
from .places import (
    CACHE_FOLDERS,
    COMPILING,
    INDUCTOR_FRAMES,
    INDUCTOR_WRAPPERS,
    NO_FRAME,
    TOOLCHAIN,
    TRITON_FRAMES,
    quoted_path,
)

TITLE = "Compiler caches"
_FILE_SYSTEM_KEY = r"HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
ENABLE_LONG_PATHS = Run(("reg", "add", _FILE_SYSTEM_KEY, "/v", "LongPathsEnabled", "/t", "REG_DWORD", "/d", "1", "/f"))
_DRIVE = re.compile(r"(\\?\?\\?)?[a-z]:", re.IGNORECASE)


def _clear_caches(here: MachineInfo, evidence: Evidence) -> Advice:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    triton = os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), "torchinductor_*")
    return ["Stop the job, and empty these caches, which will be built again:", str(triton), str(inductor)]


def _is_too_long(here: MachineInfo, evidence: Evidence) -> bool | None:
    return True if _DRIVE.match(path := evidence.get("path", "")) and len(path) >= MAX_PATH else None


CAUSES = (
    Cause(
        "cache-corrupt",
        "An entry in a compiler cache is damaged, or was built for another Python or Triton.",
        "A job that was killed, or a full disk, leaves half-written files. Older Tritons also reuse modules that "
        "were built before Python, the compiler or Triton changed. Everything in these caches can be built again.",
        "the job runs with TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR set to empty folders",
        fix=("If TRITON_CACHE_DIR or TORCHINDUCTOR_CACHE_DIR is set, the cache is there instead.",),
        exact_fix=_clear_caches,
        linux=("Stop the job, and delete `~/.triton/cache` and `/tmp/torchinductor_$USER`.",),
        windows=(r"Stop the job, and delete `%USERPROFILE%\.triton\cache` and `%TEMP%\torchinductor_%USERNAME%`.",),
        raised_as=("ValueError", "KeyError", "EOFError", "PickleError", "AttributeError", "SyntaxError", "SystemError"),
        symptoms=COMPILING,
    ),
    Cause(
        "cache-unusable",
        "A compiler cache's folder cannot be created, written or executed from.",
        "Triton and Inductor write compiled modules to disk and load them from there. The folder may be read-only, "
        "full, another user's or mounted noexec; in a container, the user may have no name or home.",
        "you cannot create a file in that folder, or its file system is full or mounted noexec",
        linux=(
            "Choose folders that you own, on a local disk with room:",
            SetVariable("TRITON_CACHE_DIR", "/var/tmp/my-cache/triton"),
            SetVariable("TORCHINDUCTOR_CACHE_DIR", "/var/tmp/my-cache/inductor"),
        ),
        windows=(
            "Choose folders that you own, on a local disk with room:",
            SetVariable("TRITON_CACHE_DIR", r"C:\cache\triton"),
            SetVariable("TORCHINDUCTOR_CACHE_DIR", r"C:\cache\inductor"),
        ),
        raised_as=("KeyError",),
        symptoms=COMPILING,
    ),
    Cause(
        "cache-race",
        "Processes collided in a shared compiler cache, or Windows refused to replace a file in it.",
        "Cache files are written under a temporary name and then renamed. On NFS and other network file systems, one "
        "rank can replace a file that another is reading. On Windows a rename fails if the target is open, or, in "
        "older releases of torch, merely exists.",
        "several processes share the cache, and the failure comes and goes",
        linux=("Point `TRITON_CACHE_DIR` and `TORCHINDUCTOR_CACHE_DIR` at a local disk, with a folder for each rank.",),
        windows=(
            r"Delete `%TEMP%\torchinductor_%USERNAME%`, and give each job its own `TORCHINDUCTOR_CACHE_DIR`.",
            WithTheGuard("Under `gpuguard run`, a rename that fails because the file exists is repaired."),
        ),
        raised_as=("KeyError", "AttributeError"),
        symptoms=COMPILING,
    ),
    Cause(
        "path-too-long",
        "The path of a cache file is longer than the system allows.",
        "Windows reports a path of 260 characters or more as a missing file. Triton's hashes, temporary folders and "
        "Inductor's long kernel names reach that easily. On Linux, an encrypted home can limit names to 143 bytes.",
        "the path in the error has 260 characters or more",
        windows=(
            "Turn long paths on, as an administrator, and restart:",
            ENABLE_LONG_PATHS,
            "Without those rights, a short cache folder is often enough:",
            SetVariable("TORCHINDUCTOR_CACHE_DIR", r"C:\ti"),
        ),
        confirm=_is_too_long,
        linux=("Point `TRITON_CACHE_DIR` and `TORCHINDUCTOR_CACHE_DIR` at a file system that takes long names.",),
        symptoms=COMPILING,
    ),
)


# Code that touches only cache files, and calls nothing of the user's.
_JSON_READERS = (
    "triton/runtime/cache.py",
    "triton/runtime/autotuner.py in check_disk_cache",
    "_inductor/{remote_cache|runtime/autotune_cache}.py",
    "triton_heuristics.py in load_cached_autotuning",
)
_CACHE_MANAGERS = (
    *_JSON_READERS,
    "_inductor/{triton_bundler|runtime/cache_dir_utils}.py",
    "_inductor/{utils|runtime/runtime_utils}.py in cache_dir",
    "_inductor/codecache.py in {write|cache_dir|get_lock_dir|get_local_cache|_lookup_graph|iterate_over_candidates}",
    "_aot_autograd/autograd_cache.py",
)
# This code can also be handed a file of the user's.
_CACHE_CODE = (
    *_CACHE_MANAGERS,
    "triton/{compiler/compiler|compiler/make_launcher|compiler|runtime/build}.py",
    "triton/backends/nvidia/driver.py in compile_module_from_src",
    "_inductor/{codecache|runtime/compile_tasks}.py",
)
_LAUNCHERS = ("cuda_utils", "__triton_launcher", *CACHE_FOLDERS)
_DAMAGED_DATA = (
    "{JSONDecodeError|UnpicklingError}: ",
    "{Expecting value|Extra data}: line {N} column",
    "EOFError: Ran out of input",
    "source code {string |}cannot contain null bytes",
)

# MAX_PATH is 260 with the final NUL. A pasted path has often lost its user's name or its backslashes, so somewhat
# less counts too.
_NEARLY_MAX_PATH = 225


def _read_missing_file(text: str) -> tuple[str, ...]:
    path = quoted_path(text)
    if not _DRIVE.match(path):
        return ("cache-race", "cache-corrupt", "path-too-long" if "\\" in path or not path else "cache-unusable")
    if len(path) >= _NEARLY_MAX_PATH:
        return ("path-too-long",)
    return ("path-too-long", "cache-race", "cache-corrupt")


def _file_errors(codes: str, *phrases: str, read: Reader | None = None) -> tuple[ErrorPattern, ...]:
    """These errors count in the cache's own code, or on a path that is a cache's."""
    hashed = (*CACHE_FOLDERS, "{HASH}")
    return (
        ErrorPattern(codes, *phrases, raised_in=_CACHE_MANAGERS, read=read),
        ErrorPattern(codes, *phrases, raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES), about=hashed, read=read),
        ErrorPattern(codes, *phrases, about=CACHE_FOLDERS, read=read, needs_facts=True),
    )


PATTERNS = (
    ErrorPattern("cache-unusable", "getpwuid(): uid not found", "No username set in the environment", near=TOOLCHAIN),
    ErrorPattern("cache-unusable", "No module named 'pwd'", raised_in=INDUCTOR_FRAMES),
    ErrorPattern("cache-unusable", "No usable temporary directory found", raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES)),
    ErrorPattern("cache-unusable", "Could not create or locate cache dir", "is on a filesystem mounted with noexec"),
    ErrorPattern("cache-unusable", *messages.NOT_EXECUTABLE_HERE, after=_LAUNCHERS),
    ErrorPattern("cache-unusable", *messages.NOT_EXECUTABLE_HERE, raised_in=_CACHE_CODE),
    *_file_errors("path-too-long", "[WinError 206]", "[Errno 36]"),
    *_file_errors("cache-race cache-unusable", "[WinError 5] ... ' -> '"),
    *_file_errors("cache-unusable", "[Errno {1|13|20|28|30|122}]", "[WinError {5|19|112|267}]"),
    ErrorPattern("cache-unusable", "[Errno {28|122}]", raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES)),
    ErrorPattern("cache-unusable", "[Errno {28|30|122}]", after=INDUCTOR_WRAPPERS, needs_facts=True),
    *_file_errors("cache-race", "[Errno {16|17|26|39|116}]", "[WinError {32|145|183}]"),
    ErrorPattern("cache-race", *messages.STALE_HANDLE, raised_in=_CACHE_CODE),
    ErrorPattern("cache-race", *messages.STALE_HANDLE, after=(*_LAUNCHERS, *INDUCTOR_WRAPPERS)),
    ErrorPattern("cache-race", *messages.STALE_HANDLE, near=_CACHE_CODE, needs_facts=True),
    *_file_errors(
        "path-too-long cache-race cache-corrupt cache-unusable", "[Errno 2]", "[WinError 3]", read=_read_missing_file
    ),
    ErrorPattern(
        "cache-race cache-corrupt",
        ".so: cannot open shared object file",
        after=("{cuda_utils|__triton_launcher}", "torchinductor_{PATH}/c{HASH}"),
        unless=("libcuda.so",),
    ),
    ErrorPattern("cache-corrupt", *_DAMAGED_DATA, raised_in=_CACHE_CODE),
    ErrorPattern(
        "cache-corrupt",
        *_DAMAGED_DATA,
        after=INDUCTOR_WRAPPERS,
        raised_in=(NO_FRAME, "torch/_{dynamo|functorch}/", *INDUCTOR_FRAMES, *TRITON_FRAMES),
        needs_facts=True,
    ),
    ErrorPattern("cache-corrupt", "codec can't decode", after=("'utf-{8|16|32}",), raised_in=_JSON_READERS),
    ErrorPattern(
        "cache-corrupt locale-encoding",
        "codec can't decode",
        after=("'utf-{8|16|32}",),
        raised_in=("triton/compiler/compiler.py",),
    ),
    ErrorPattern(
        "cache-corrupt locale-encoding", "codec can't decode", after=("'utf-{16|32}",), near=TOOLCHAIN, needs_facts=True
    ),
    ErrorPattern("cache-corrupt", ".so: {file too short|invalid ELF header}", after=_LAUNCHERS),
    ErrorPattern("cache-corrupt", ".so: {file too short|invalid ELF header}", raised_in=_CACHE_CODE),
    ErrorPattern(
        "cache-corrupt cache-race",
        "Group file {PATH} does not exist from group",
        "Unknown key: '{cubin|ptx}'",
        "module 'torch._inductor.{runtime.compile_tasks|codecache}.{NAME}' has no attribute '{triton_|call}",
    ),
    ErrorPattern("cache-corrupt cache-race", "KeyError: '{cubin|ptx}'", raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES)),
    ErrorPattern(
        "cache-corrupt python-headers-missing libcuda-not-found",
        "DLL load failed while importing {cuda_utils|__triton_launcher}",
        "does not define module export function (PyInit_{cuda_utils|__triton_launcher}",
    ),
    ErrorPattern(
        "cache-corrupt",
        "undefined symbol: {_Py|Py}",
        "version `GLIBC_{wanted}' not found (required by {PATH}{cuda_utils|__triton_launcher}",
        "Module use of python3{N}.dll conflicts",
        near=("cuda_utils", "__triton_launcher"),
    ),
    ErrorPattern(
        "cache-corrupt python-headers-missing triton-version-mismatch",
        "PY_SSIZE_T_CLEAN macro must be defined",
        near=(*TOOLCHAIN, "triton", "{sage attention|sageatt}"),
    ),
)
