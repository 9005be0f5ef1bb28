"""The host's compilers, and the caches that they write to."""

from . import Cause

_BUILD_TOOLS = 'Visual Studio Build Tools with "Desktop development with C++"'
_NATIVE_PROMPT = '"x64 Native Tools Command Prompt"'

CAUSES = (
    Cause(
        "no-compiler",
        "No C or C++ compiler is found.",
        "Triton builds a small C launcher for its kernels, and Inductor builds C++ for the CPU. Slim container "
        "images and a fresh Windows have no compiler. The CUDA toolkit does not bring one.",
        "`gcc --version` and `g++ --version` fail, or on Windows `cl`",
        linux=("Install gcc and g++, and see that CC and CXX, if set, name them:", "apt-get install build-essential"),
        windows=(
            f"Install {_BUILD_TOOLS}, and start the job from its {_NATIVE_PROMPT}.",
            "For GPU kernels alone, triton-windows 3.2.0.post13 or later is enough: it bundles a compiler.",
        ),
    ),
    Cause(
        "msvc-broken",
        "MSVC is found, but its environment is incomplete.",
        "cl.exe finds its headers and libraries through INCLUDE and LIB, which a developer prompt sets. Adding its "
        "folder to PATH is not enough. A missing Windows SDK, a 32-bit prompt and an unquoted space in a path fail "
        "in the same way.",
        "the compiler is cl.exe, and the job did not start from an x64 developer prompt",
        fix=(
            f"On Windows, install {_BUILD_TOOLS} and a Windows SDK, and start the job from its {_NATIVE_PROMPT}.",
            "Or remove CC, so that triton-windows uses the compiler that it bundles.",
        ),
    ),
    Cause(
        "python-headers-missing",
        "Python's headers or its import library are absent.",
        "Triton and Inductor build Python extension modules, which need Python.h, and on Windows python3XX.lib. "
        "Linux distributions package them apart, and the embedded Python of portable applications has neither.",
        "Python's include folder has no Python.h, as in an embedded Python",
        linux=("Install the headers of this very Python version, for example:", "apt-get install python3-dev"),
        windows=("Copy the `include` and `libs` folders of a full Python of the same version beside python.exe.",),
    ),
    Cause(
        "libcuda-not-found",
        "The build of Triton's launcher cannot find libcuda, or finds the wrong one.",
        "Triton links against the driver's library, which it looks up with ldconfig. Containers, Colab, WSL and NixOS "
        "may keep it where ldconfig does not look, lack the name libcuda.so, or offer a stub or a 32-bit copy first.",
        "`ldconfig -p` lists no 64-bit libcuda.so, although nvidia-smi works",
        linux=(
            "Name the folder that holds the driver's libcuda.so.1 (under WSL, /usr/lib/wsl/lib):",
            "{set TRITON_LIBCUDA_PATH /usr/lib/x86_64-linux-gnu}",
            "If the linker still fails, link libcuda.so to libcuda.so.1 in that folder and run ldconfig.",
        ),
        windows=("Upgrade triton-windows, which bundles cuda.lib and cuda.h, or set CUDA_PATH to a full toolkit.",),
        fix=("Then delete Triton's cache (.triton/cache in your home folder), which keeps the bad build.",),
    ),
    Cause(
        "host-compile-failed",
        "The C or C++ compiler failed.",
        "The compiler ran and gave up on code that Triton or Inductor generated. It may be too old, have been killed "
        "for lack of memory, or have printed its reason only to the console.",
        "the compiler's own output names no missing header or library",
        fix=("To see all that the compiler says, run with GPUGUARD_MODE=off, and read from above the traceback.",),
        linux=(
            "If it is old, name a newer one in CC and CXX. If it was killed, compile one file at a time:",
            "{set TORCHINDUCTOR_COMPILE_THREADS 1}",
        ),
        windows=(f"Update Visual Studio, and start the job from its {_NATIVE_PROMPT}.",),
    ),
    Cause(
        "cache-corrupt",
        "An entry in a compiler cache is damaged, or was built for another Python or Triton.",
        "A job that was killed, or a full disk, leaves half-written files. Older Tritons also reuse modules that "
        "were built before Python, the compiler or Triton changed. Everything in these caches can be built again.",
        "the job runs with TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR set to empty folders",
        linux=("Stop the job, and delete ~/.triton/cache and /tmp/torchinductor_$USER.",),
        windows=(r"Stop the job, and delete %USERPROFILE%\.triton\cache and %TEMP%\torchinductor_%USERNAME%.",),
        fix=("If TRITON_CACHE_DIR or TORCHINDUCTOR_CACHE_DIR is set, the cache is there instead.",),
    ),
    Cause(
        "cache-unusable",
        "A compiler cache's folder cannot be created, written or executed from.",
        "Triton and Inductor write compiled modules to disk and load them from there. The folder may be read-only, "
        "full, another user's or mounted noexec; in a container, the user may have no name or home.",
        "you cannot create a file in that folder, or its file system is full or mounted noexec",
        linux=(
            "Choose folders that you own, on a local disk with room:",
            "{set TRITON_CACHE_DIR /var/tmp/my-cache/triton}",
            "{set TORCHINDUCTOR_CACHE_DIR /var/tmp/my-cache/inductor}",
        ),
        windows=(
            "Choose folders that you own, on a local disk with room:",
            r"{set TRITON_CACHE_DIR C:\cache\triton}",
            r"{set TORCHINDUCTOR_CACHE_DIR C:\cache\inductor}",
        ),
    ),
    Cause(
        "cache-race",
        "Processes collided in a shared compiler cache, or Windows refused to replace a file in it.",
        "Cache files are written under a temporary name and then renamed. On NFS and other network file systems, one "
        "rank can replace a file that another is reading. On Windows a rename fails if the target is open, or, in "
        "older releases of torch, merely exists.",
        "several processes share the cache, and the failure comes and goes",
        linux=("Point TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR at a local disk, with a folder for each rank.",),
        windows=("Upgrade torch, delete %TEMP%\\torchinductor_%USERNAME%, and give each job its own cache folder.",),
    ),
    Cause(
        "path-too-long",
        "The path of a cache file is longer than the system allows.",
        "Windows reports a path of 260 characters or more as a missing file. Triton's hashes, temporary folders and "
        "Inductor's long kernel names reach that easily. On Linux, an encrypted home can limit names to 143 bytes.",
        "the path in the error has 260 characters or more",
        linux=("Point TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR at a file system that takes long names.",),
        windows=(
            "Turn long paths on, as an administrator, and restart:",
            r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f",
            "Without those rights, a short cache folder is often enough:",
            r"{set TORCHINDUCTOR_CACHE_DIR C:\ti}",
        ),
    ),
    Cause(
        "locale-encoding",
        "A compiler's output or a source file was decoded with the wrong code page.",
        "A translated MSVC prints in the system's code page, which some torch releases read as UTF-8. The other way "
        "round, torch and Triton open some UTF-8 files with the system's code page.",
        "the system's language is not English, and the traceback reads a source file or a compiler's output",
        linux=("{set LC_ALL C.UTF-8}",),
        windows=(
            "If the codec is 'utf-8', add the English language pack in the Visual Studio Installer, and:",
            "{set VSLANG 1033}",
            "For any other codec:",
            "{set PYTHONUTF8 1}",
        ),
    ),
    Cause(
        "compile-unsupported-platform",
        "This torch has no torch.compile for this system or this Python.",
        "Dynamo reads Python's bytecode, so it follows each new Python late: 3.11 needs torch 2.1, 3.12 needs 2.4, "
        "3.13 needs 2.6 and 3.14 needs 2.10. Early releases also refuse Windows.",
        fix=("Upgrade torch, use an older Python, or leave out the call to torch.compile.",),
    ),
    Cause(
        "windows-launcher-overflow",
        "Inductor's static launcher passes a 64-bit value as a C long, which has 32 bits on Windows.",
        "torch 2.8 launches Inductor's kernels through a launcher of its own, which overflows on the handle of a "
        "CUDA stream. The model and its sizes are not at fault.",
        fix=("Upgrade torch, or turn that launcher off:", "{set TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER 0}"),
    ),
)
