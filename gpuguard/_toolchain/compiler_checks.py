"""Whether Triton can build its launcher, and Inductor its kernels for the CPU."""

from collections.abc import Iterator
from pathlib import PurePath

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Run
from gpuguard._core.record import Severity
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Feature, Finding, Outcome, for_kernels
from gpuguard._diagnosis.checks.host_fixes import compiler_steps, header_steps
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Shell
from gpuguard._launcher import FIRST_DRIVER, FIRST_TRITON, LAST_TRITON


def compiles_kernels(machine: MachineInfo) -> bool:
    return machine.has_usable_gpu and machine.triton.version is not None


def _without_its_launcher(machine: MachineInfo) -> Outcome:
    """What becomes of kernels for the card when Triton cannot build its C modules."""
    triton, driver = Release.parse(machine.triton.version or "0.0"), machine.nvml.driver
    if triton < FIRST_TRITON or (driver and driver.cuda and driver.cuda < FIRST_DRIVER):
        return "falls back"
    return "repaired" if triton <= LAST_TRITON else "unknown"


def check_compilers(machine: MachineInfo) -> Iterator[Finding]:
    host, shell = machine.host, machine.shell
    lacks_c, lacks_cxx = compiles_kernels(machine) and not host.c.path, not host.cxx.path
    if not (lacks_c or lacks_cxx):
        return
    variable, compiler = ("CC", host.c) if lacks_c else ("CXX", host.cxx)
    needs = "Triton needs to build its launchers" if lacks_c else "torch.compile needs for tensors on the CPU"
    vcvars = host.windows.vcvars if host.windows and not compiler.named else None
    fix: str | None
    if compiler.named:
        summary = f"{variable} names a compiler that is not there, which {needs}."
        fix = f"Correct {variable}, or remove it from the environment."
    elif vcvars:
        summary, fix = f"MSVC is installed, but cl is not on PATH, which {needs}.", _enter_msvc(vcvars, shell)
    else:
        name = "C" if lacks_c else "C++"
        summary, fix = f"No {name} compiler is found, which {needs}.", shell.fix(*compiler_steps(shell)) or None
    outcome: Outcome = "repaired" if vcvars else _without_its_launcher(machine) if lacks_c else "falls back"
    is_beside_the_point = machine.has_usable_gpu and not lacks_c
    outcomes: dict[Feature, Outcome] = for_kernels(outcome) if lacks_c else {"torch.compile": outcome}
    severity: Severity = "warning" if is_beside_the_point else "error"
    fault = describe("no-compiler", summary=summary, fix=fix, severity=severity, **{variable: compiler.named})
    yield Finding(fault, {} if is_beside_the_point else outcomes)


def _enter_msvc(vcvars: PurePath, shell: Shell) -> str:
    if shell.dialect == "cmd":
        return shell.fix(Run(("call", str(vcvars))))
    script = vcvars.parents[3] / "Common7" / "Tools" / "Launch-VsDevShell.ps1"
    # Windows PowerShell's default policy runs no script. This lifts it for the one window.
    allow = Run(("Set-ExecutionPolicy", "-Scope", "Process", "RemoteSigned", "-Force"))
    return shell.fix(allow, Run((str(script), "-Arch", "amd64", "-SkipAutomaticLocation")))


def check_python_headers(machine: MachineInfo) -> Iterator[Finding]:
    host = machine.host
    if not host.python_lacks:
        return
    fix = machine.shell.fix(*header_steps(machine.shell, host.python, host.python_home, host.python_lacks))
    if host.windows:
        folders = " and ".join(host.python_lacks)
        summary = f"This Python lacks {folders}, as an embedded Python does, so no kernel's launcher can be built."
        if folders == "libs" and compiles_kernels(machine) and host.c.path and host.c.path.stem == "tcc":
            summary = "This Python lacks libs, which TinyCC does without, but torch.compile needs for the CPU."
            yield Finding(describe("python-headers-missing", summary=summary, fix=fix, severity="warning"))
            return
    else:
        summary = "Python.h is not installed, so no kernel's launcher can be built."
    outcomes = for_kernels(_without_its_launcher(machine) if compiles_kernels(machine) else "falls back")
    if not compiles_kernels(machine):
        del outcomes["triton"]
    yield Finding(describe("python-headers-missing", summary=summary, fix=fix), outcomes)


def check_caches(machine: MachineInfo) -> Iterator[Finding]:
    caches = dict(machine.host.unusable_caches)
    if not compiles_kernels(machine):
        caches.pop("TRITON_CACHE_DIR", None)
    if caches:
        outcomes = for_kernels("repaired")
        if "TRITON_CACHE_DIR" not in caches:
            del outcomes["triton"]
        yield Finding(describe("cache-unusable", summary=None, fix=None, severity=None, **caches), outcomes)
