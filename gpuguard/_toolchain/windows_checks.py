"""The faults that only Windows has."""

from collections.abc import Iterator

from gpuguard._compat.toolkits import Release
from gpuguard._compat.windows import MAX_PATH
from gpuguard._core.fixes import Note, Run, SetVariable, Step
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.catalogue.caches import ENABLE_LONG_PATHS
from gpuguard._diagnosis.checks.findings import WITHOUT_TRITON, Finding, for_all, for_kernels
from gpuguard._diagnosis.checks.machine_info import MachineInfo

from .compiler_checks import compiles_kernels

# What Triton puts between its cache and a kernel's name, and after that name.
_AROUND_THE_NAME = len(rf"\{'K' * 52}\tmp.pid_12345_{'u' * 36}\.source")
_LONGEST_NAME = 150
_ORDINARY_NAME = 40  # triton_poi_fused_add_mul_relu_sigmoid_12
# MSVC 14.40 changed std::mutex, and its programs crash as they load on any older runtime.
_MUTEX_CHANGE = Release(14, 40)
_FIRST_USABLE_TOOLKIT = Release(12, 0)
_INSTALL_RUNTIME = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))


def check_vc_runtime(machine: MachineInfo) -> Iterator[Finding]:
    windows, linked_by = machine.host.windows, machine.triton.linked_by
    if windows is None or machine.torch is None:
        return
    if missing := [name for name, dll in windows.vc_runtime.items() if dll is None]:
        summary = "The Visual C++ runtime is missing; neither torch nor Triton loads without it."
        fix = machine.shell.fix(_INSTALL_RUNTIME)
        fault = describe("torch-dll-load-failed", summary=summary, fix=fix, missing=" ".join(missing))
        yield Finding(fault, for_all("fails"))
        return
    dll = windows.vc_runtime["msvcp140.dll"]
    if dll and dll.version and linked_by and dll.version < _MUTEX_CHANGE <= linked_by:
        steps: list[Step] = [_INSTALL_RUNTIME]
        if dll.path.parent != windows.system_folder:
            steps.append(Note("Then replace this Python's own copies, which are loaded first:"))
            for name in windows.vc_runtime:
                steps.append(Run(("copy", str(windows.system_folder / name), str(dll.path.parent))))
        summary = f"Triton was built with MSVC {linked_by}, but the Visual C++ runtime in use is {dll.version}."
        fault = describe("libtriton-load-failed", summary=summary, fix=machine.shell.fix(*steps), runtime=dll.path)
        yield Finding(fault, WITHOUT_TRITON)


def check_long_paths(machine: MachineInfo) -> Iterator[Finding]:
    windows, triton = machine.host.windows, machine.triton
    if windows is None or windows.has_long_paths or triton.takes_long_paths or not compiles_kernels(machine):
        return
    room = MAX_PATH - 1 - len(str(windows.cache_root)) - _AROUND_THE_NAME
    steps = (
        "As an administrator; then restart:",
        ENABLE_LONG_PATHS,
        "Without those rights, a short cache leaves room for most names:",
        SetVariable("TRITON_CACHE_DIR", rf"{windows.cache_root.drive or 'C:'}\tc"),
    )
    fault = describe(
        "path-too-long",
        summary=f"Long paths are off. The cache leaves {max(room, 0)} characters for a kernel's name, and Inductor's "
        f"reach {_LONGEST_NAME}.",
        fix=machine.shell.fix(*steps),
        severity="warning" if room >= _ORDINARY_NAME else None,
        cache=windows.cache_root,
    )
    yield Finding(fault, for_kernels("repaired"))


def check_cuda_path(machine: MachineInfo) -> Iterator[Finding]:
    libraries = machine.libraries
    release = libraries.cuda_path_release
    if machine.host.windows and compiles_kernels(machine) and release and release < _FIRST_USABLE_TOOLKIT:
        summary = f"CUDA_PATH names CUDA {release}, whose files triton-windows takes before those that it bundles."
        fix = machine.shell.fix(Note("It needs CUDA 12 or later. Remove the variable:"), SetVariable("CUDA_PATH", None))
        yield Finding(
            describe(
                "cuda-library-conflict", summary=summary, fix=fix, severity="warning", CUDA_PATH=libraries.cuda_path
            )
        )
