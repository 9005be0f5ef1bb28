"""Fact records of machines that the tests describe, with no machine behind them."""

from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

from gpuguard._compat.architectures import parse_targets
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.gpus import Driver, Gpu, NvmlInfo
from gpuguard._machine.host import VC_RUNTIME, Compiler, Dll, Host, Windows
from gpuguard._machine.libraries import Libraries
from gpuguard._machine.packages import installed_version
from gpuguard._machine.torch_build import TorchBuild
from gpuguard._machine.triton_package import TritonPackage

UP_TO_HOPPER = parse_targets("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
FROM_VOLTA = parse_targets("sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")
TORCH_2_6 = TorchBuild("2.6.0+cu124", Release(12, 4), UP_TO_HOPPER)
TORCH_2_8 = TorchBuild("2.8.0+cu128", Release(12, 8), FROM_VOLTA)
CPU_TORCH = TorchBuild("2.8.0+cpu", None)
NEW_DRIVER, OLD_DRIVER = Driver("595.45", Release(13, 2)), Driver("551.61", Release(12, 4))

SYSTEM = PureWindowsPath(r"C:\Windows\System32")
PYTHON_HOME = PureWindowsPath(r"C:\Users\张 伟\ComfyUI\python_embeded")
CMD, POWERSHELL = (Shell(dialect, str(PYTHON_HOME / "python.exe")) for dialect in ("cmd", "powershell"))


def linux(
    *archs,
    torch=TORCH_2_8,
    driver=NEW_DRIVER,
    python=(3, 12),
    companions=None,
    xformers=None,
    ptxas_statuses=(),
    **changes,
):
    """A healthy machine, unless told otherwise."""
    gpus = tuple(Gpu(index, f"Card {index}", arch) for index, arch in enumerate(archs))
    compiler = Compiler(PurePosixPath("/usr/bin/gcc"))
    installed = (torch.version, torch.cuda) if torch else (None, None)
    described = MachineInfo(
        nvml=NvmlInfo(gpus, driver),
        gpus=gpus,
        driver_fault=None,
        torch=torch,
        torch_folder=None,
        torch_damage=None,
        triton=TritonPackage("3.4.0", {"triton": "3.4.0"}),
        toolchains=[],
        packages=defaultdict(
            lambda: None, xformers=xformers, triton=ptxas_statuses
        ),  # no other guarded library is installed
        host=Host(compiler, compiler, Release(*python), PurePosixPath("/usr")),
        libraries=Libraries(),
        constraints=InstallConstraints(archs, driver.cuda, "linux", Release(*python), *installed, companions or {}),
        shell=Shell("posix"),
    )
    return described.but(**changes)


def windows(*archs, host=None, system=None, **changes):
    """`host` and `system` change fields of the Host and Windows records."""
    triton = TritonPackage("3.4.0", {"triton-windows": "3.4.0.post21"}, linked_by=Release(14, 44))
    described = linux(*archs, **{"triton": triton, "shell": CMD, **changes})
    runtime = {name: Dll(SYSTEM / name, Release(14, 44)) for name in VC_RUNTIME}
    healthy = Windows(
        True, PureWindowsPath(r"C:\Users\me\AppData\Local\Temp\torchinductor_me\triton\0"), SYSTEM, runtime
    )
    new_host = replace(described.host, python_home=PYTHON_HOME, windows=replace(healthy, **system or {}), **host or {})
    return described.but(host=new_host, constraints=replace(described.constraints, platform="windows"))


def card_without_code():
    """A simulated card that the installed torch has no code for."""
    return "p40" if Release.parse(installed_version("torch")) >= Release(2, 8) else "rtx5080"
