"""What neither Wine nor a CI machine can be relied on to have: the limit on paths, a card, and a translated MSVC."""

import contextlib
import errno
import json
import os
import subprocess
import sysconfig
from pathlib import Path

from tests.jobs.repairs_support import failing, new_folder

TINYCC = Path(sysconfig.get_path("platlib"), "triton", "runtime", "tcc", "tcc.exe")

# As the Chinese cl.exe does, it answers in code page 936. It compiles nothing.
CL = r"""
#include <stdio.h>
#include <string.h>
int main(int count, char **arguments) {
    puts("\xd3\xc3\xd3\xda x64 \xb5\xc4 Microsoft (R) C/C++");
    if (count > 1 && !strcmp(arguments[1], "/help")) return 0;
    puts("a.cpp(1): error C2065: \xce\xb4\xc9\xf9\xc3\xf7");
    return 2;
}
"""
VSWHERE = "#include <stdio.h>\nint main(void) { puts(%s); return 0; }"
NVML = r"""
#include <string.h>
#define ANSWER __declspec(dllexport) int
ANSWER nvmlInitWithFlags(unsigned flags) { return 0; }
ANSWER nvmlShutdown(void) { return 0; }
ANSWER nvmlSystemGetCudaDriverVersion(int *version) { *version = 13000; return 0; }
ANSWER nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "581.29"); return 0; }
ANSWER nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
ANSWER nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = card; return 0; }
ANSWER nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) { *major = 12; *minor = 0; return 0; }
ANSWER nvmlDeviceGetName(void *card, char *text, unsigned size) { strcpy(text, "GeForce RTX 5080"); return 0; }
ANSWER nvmlDeviceGetUUID(void *card, char *text, unsigned size) { strcpy(text, "GPU-1"); return 0; }
"""


def build(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.with_suffix(".c").write_text(source)
    kind = ["-shared"] if target.suffix == ".dll" else []
    subprocess.run([TINYCC, *kind, f"{target.stem}.c", "-o", target.name], cwd=target.parent, check=True)


def uninstall_msvc():
    """For this process. Return the empty folder that it now takes for Program Files."""
    folder = new_folder() / "Program Files"
    os.environ.update(dict.fromkeys(["ProgramFiles", "ProgramFiles(x86)", "ProgramW6432"], str(folder)))
    for variable in ("INCLUDE", "LIB", "VCINSTALLDIR"):
        os.environ.pop(variable, None)
    return folder


def install_msvc(*, in_program_files=True):
    """A stand-in, off PATH as a real one is. Return the folder of its cl.exe."""
    studio = uninstall_msvc() / "Microsoft Visual Studio"
    home = (studio / "2022" / "BuildTools" if in_program_files else new_folder() / "my tools") / "VC"
    if not in_program_files:
        build(VSWHERE % json.dumps(str(home.parent)), studio / "Installer" / "vswhere.exe")
    tools, script = home / "Tools" / "MSVC" / "14.44", home / "Auxiliary" / "Build" / "vcvars64.bat"
    build(CL, tools / "bin" / "cl.exe")
    for folder in (tools / "include", tools / "cmake", script.parent):
        folder.mkdir(parents=True)
    settings = [rf"PATH={tools}\bin;{tools}\cmake;%PATH%", rf"INCLUDE={tools}\include"]
    script.write_text("".join(f'@set "{setting}"\n' for setting in settings), encoding="oem")
    return tools / "bin"


@contextlib.contextmanager
def limited_paths():
    """Fail as Windows does with long paths off."""

    def refuse_from(length):
        def refuse(path, *_):
            is_too_long = not isinstance(path, int) and len(os.path.abspath(path)) >= length
            if is_too_long and not os.fsdecode(path).startswith("\\\\?\\"):
                return FileNotFoundError(errno.ENOENT, "No such file or directory", os.fspath(path))
            return None

        return refuse

    with failing("open", refuse_from(260)), failing("os.mkdir", refuse_from(248)):
        yield


def folder_of_length(length):
    parent = new_folder()
    return parent / ("d" * (length - len(str(parent)) - 1))
