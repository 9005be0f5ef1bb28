"""The doctor's rules, over described machines."""

from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

import pytest

from gpuguard._compat.architectures import parse_targets
from gpuguard._compat.toolkits import Release
from gpuguard._core.policy import Settings
from gpuguard._diagnosis.catalogue import describe
from gpuguard._doctor.predictions import find_faults, predict_outcomes
from gpuguard._integrations.triton.doctor import PtxasStatus
from gpuguard._machine.gpus import NvmlInfo
from gpuguard._machine.host import VC_RUNTIME, Compiler, Dll
from gpuguard._machine.libraries import Libraries, LibraryFolder
from gpuguard._machine.ptxas import Ptxas
from gpuguard._machine.triton_package import TritonPackage
from gpuguard._packages.xformers.package import XformersPackage
from tests.device.machines import CPU_TORCH, OLD_DRIVER, POWERSHELL, PYTHON_HOME, SYSTEM, TORCH_2_8, linux, windows

PIP = rf'"{PYTHON_HOME}\python.exe" -m pip'
VCVARS = PureWindowsPath(r"C:\Program Files\Microsoft Visual Studio\2022\Community\VC\Auxiliary\Build\vcvars64.bat")
TOOLKIT = PureWindowsPath(r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v12.6")
TOOLKIT_PTXAS = Ptxas(TOOLKIT / "bin" / "ptxas.exe", Release(12, 6), Release(8, 5), frozenset({86}))
NONE = Compiler()


def triton_windows(version, **facts):
    return TritonPackage(version, {"triton-windows": version}, **facts)


def runtime_in(folder, version):
    return {"vc_runtime": {name: Dll(folder / name, Release(*version)) for name in VC_RUNTIME}}


def library_path(*folders, **facts):
    return Libraries((LibraryFolder("/my libs"), *folders), **facts)


def libcuda(path):
    return LibraryFolder(str(PurePosixPath(path).parent), libcuda=PurePosixPath(path))


HEALTHY = {
    "linux": linux(89),
    "windows": windows(89),
    "two kinds of card": linux(86, 120),
    "no card, CPU build": linux(torch=CPU_TORCH, triton=TritonPackage()),
    "a Triton that takes long paths": windows(
        89, triton=triton_windows("3.4.0", takes_long_paths=True), system={"has_long_paths": False}
    ),
    "a runtime a little older than Triton's": windows(89, system=runtime_in(SYSTEM, (14, 40))),
    "a recent CUDA_PATH": windows(89, libraries=Libraries(cuda_path=TOOLKIT, cuda_path_release=Release(12, 6))),
    "forward compatibility": linux(90, driver=OLD_DRIVER, libraries=library_path(libcuda("/compat/libcuda.so.580.65"))),
    "WSL's own libcuda": linux(89, libraries=library_path(libcuda("/usr/lib/wsl/lib/libcuda.so.1"), is_wsl=True)),
    "torch and Triton newer than the table": linux(
        89, torch=replace(TORCH_2_8, version="2.30.0"), triton=TritonPackage("4.2.0", {"triton": "4.2.0"})
    ),
    "xformers on the stable ABI": linux(89, xformers=XformersPackage("0.0.35", "2.10.0", has_stable_abi=True)),
}

# The machine; its one diagnosis and that one's severity; what torch.compile does; lines of the fix.
FAULTY = {
    "two Tritons": (
        windows(120, triton=TritonPackage("3.4.0", {"triton": "3.4.0", "triton-windows": "3.4.0.post21"})),
        ("triton-install-conflict", "error", "falls back"),
        [f"{PIP} uninstall -y triton triton-windows", f'{PIP} install "triton-windows>=3.4,<3.5"'],
    ),
    "a file called triton.py": (
        linux(89, triton=TritonPackage(None, {"triton": "3.4.0"}, PurePosixPath("/job/triton.py"), "==3.4.0")),
        ("triton-install-conflict", "error", "falls back"),
        ["python -m pip install triton==3.4.0"],
    ),
    "triton-windows too new": (
        windows(89, triton=triton_windows("3.8.0")),
        ("triton-version-mismatch", "error", "falls back"),
        [f'{PIP} install "triton-windows>=3.4,<3.5"'],
    ),
    "triton-windows too old": (
        windows(89, triton=triton_windows("3.3.1"), shell=POWERSHELL),
        ("triton-version-mismatch", "warning", "works"),
        [rf"& '{PYTHON_HOME}\python.exe' -m pip install 'triton-windows>=3.4,<3.5'"],
    ),
    "no triton-windows for this torch": (
        windows(89, torch=replace(TORCH_2_8, version="2.15.0+cu132"), triton=TritonPackage()),
        ("triton-missing", "error", "falls back"),
        [
            f"{PIP} install torch==2.14.1+cu130 --index-url https://download.pytorch.org/whl/cu130",
            f'{PIP} install "triton-windows>=3.8,<3.9"',
        ],
    ),
    "no VC runtime": (
        windows(89, system={"vc_runtime": dict.fromkeys(VC_RUNTIME)}),
        ("torch-dll-load-failed", "error", "fails"),
        ["winget install --exact --id Microsoft.VCRedist.2015+.x64"],
    ),
    "an old VC runtime beside python.exe": (
        windows(120, system=runtime_in(PYTHON_HOME, (14, 29))),
        ("libtriton-load-failed", "error", "falls back"),
        [rf'copy {SYSTEM}\msvcp140.dll "{PYTHON_HOME}"'],
    ),
    "embedded Python": (
        windows(89, host={"python_lacks": ("include", "libs")}),
        ("python-headers-missing", "error", "repaired"),
        [f"Copy include and libs from a full Python 3.12 into {PYTHON_HOME}"],
    ),
    "no cl, beside TinyCC": (windows(89, host={"cxx": NONE}), ("no-compiler", "warning", "works"), []),
    "no cl and no card": (windows(torch=CPU_TORCH, host={"cxx": NONE}), ("no-compiler", "error", "falls back"), []),
    "MSVC off PATH": (
        windows(89, host={"c": NONE, "cxx": NONE}, system={"vcvars": VCVARS}),
        ("no-compiler", "error", "repaired"),
        [f'call "{VCVARS}"'],
    ),
    "MSVC off PATH, in PowerShell": (
        windows(89, host={"c": NONE}, system={"vcvars": VCVARS}, shell=POWERSHELL),
        ("no-compiler", "error", "repaired"),
        [rf"& '{VCVARS.parents[3]}\Common7\Tools\Launch-VsDevShell.ps1' -Arch amd64 -SkipAutomaticLocation"],
    ),
    "CC names nothing": (
        windows(89, host={"c": Compiler(None, "gcc-99")}, system={"vcvars": VCVARS}),
        ("no-compiler", "error", "repaired"),
        ["Correct CC, or remove it from the environment."],
    ),
    "long paths off": (
        windows(89, system={"has_long_paths": False}),
        ("path-too-long", "warning", "repaired"),
        [r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f"],
    ),
    "long paths off, and a deep cache": (
        windows(89, system={"has_long_paths": False, "cache_root": PureWindowsPath("D:/", *["folder"] * 18)}),
        ("path-too-long", "error", "repaired"),
        [r'set "TRITON_CACHE_DIR=D:\tc"'],
    ),
    "a ptxas from CUDA_PATH": (
        windows(
            86,
            ptxas_statuses=(PtxasStatus(TOOLKIT_PTXAS, "TRITON_PTXAS_PATH", describe("ptx-version-too-new"), True),),
            libraries=Libraries(cuda_path=TOOLKIT),
        ),
        ("ptx-version-too-new", "error", "repaired"),
        [f'{PIP} install --upgrade "triton-windows>=3.4,<3.5"'],
    ),
    "an old CUDA_PATH": (
        windows(86, libraries=Libraries(cuda_path=TOOLKIT, cuda_path_release=Release(11, 8))),
        ("cuda-library-conflict", "warning", "works"),
        ['set "CUDA_PATH="'],
    ),
    "the ptxas variable's old name": (
        windows(
            86,
            ptxas_statuses=(PtxasStatus(TOOLKIT_PTXAS, "TRITON_PTXAS.EXE_PATH"),),
            libraries=Libraries(ptxas_variables={"TRITON_PTXAS_PATH": r"D:\my cuda\ptxas.exe"}),
            shell=POWERSHELL,
        ),
        ("ptxas-variable-ignored", "warning", "works"),
        [r"${env:TRITON_PTXAS.EXE_PATH} = 'D:\my cuda\ptxas.exe'"],
    ),
    "the ptxas variable's new name": (
        windows(
            86,
            ptxas_statuses=(PtxasStatus(TOOLKIT_PTXAS, "TRITON_PTXAS_PATH"),),
            libraries=Libraries(ptxas_variables={"TRITON_PTXAS.EXE_PATH": r"D:\ptxas.exe"}),
        ),
        ("ptxas-variable-ignored", "warning", "works"),
        [r'set "TRITON_PTXAS_PATH=D:\ptxas.exe"'],
    ),
    "another cuDNN on the library path": (
        linux(89, libraries=library_path(LibraryFolder("/usr/local/cuda/lib64", ("libcudnn.so.9",)))),
        ("cuda-library-conflict", "warning", "works"),
        ["export LD_LIBRARY_PATH='/my libs'"],
    ),
    "a stub of libcuda": (
        linux(89, libraries=Libraries((libcuda("/usr/local/cuda/lib64/stubs/libcuda.so"),))),
        ("driver-library-mismatch", "error", "fails"),
        ["unset LD_LIBRARY_PATH"],
    ),
    "a container's stale libcuda": (
        linux(89, libraries=library_path(libcuda("/usr/local/cuda/compat/libcuda.so.535.54.03"))),
        ("driver-library-mismatch", "error", "fails"),
        ["export LD_LIBRARY_PATH='/my libs'"],
    ),
    "a Linux driver under WSL": (
        linux(89, libraries=library_path(libcuda("/usr/lib/x86_64-linux-gnu/libcuda.so.595.45"), is_wsl=True)),
        ("driver-library-mismatch", "error", "fails"),
        ["export LD_LIBRARY_PATH='/my libs'"],
    ),
    "a driver updated since the boot": (
        linux(nvml=NvmlInfo(problem="mismatch"), driver_fault="driver-library-mismatch"),
        ("driver-library-mismatch", "error", "fails"),
        [],
    ),
    "hidden cards": (linux(89, gpus=()), ("device-not-visible", "warning", "works"), []),
    "no torch": (
        linux(89, torch=None),
        ("torch-missing", "error", "fails"),
        ["python -m pip install torch==2.16.0+cu132 --index-url https://download.pytorch.org/whl/cu132"],
    ),
    "xformers for another torch": (
        linux(89, xformers=XformersPackage("0.0.30", "2.7.0+cu126")),
        ("extension-abi-mismatch", "error", "works"),
        ["python -m pip install --no-deps --force-reinstall xformers==0.0.32.post2"],
    ),
    "xformers with another generation's CUTLASS": (
        linux(89, xformers=XformersPackage("0.0.23", targets=parse_targets("7.5+PTX"), operators=("cutlass",))),
        ("attention-kernel-wrong-arch", "error", "works"),
        [],
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(name):
    assert find_faults(HEALTHY[name]) == []


@pytest.mark.parametrize("name", FAULTY)
def test_one_fault_gives_one_diagnosis_and_its_fix(name):
    described, expected, lines = FAULTY[name]
    (finding,) = findings = find_faults(described)
    verdict = predict_outcomes(described, findings, Settings())["torch.compile"]
    assert (finding.diagnosis.code, finding.diagnosis.severity, verdict.outcome) == expected
    assert set(lines) <= set(finding.diagnosis.fix.splitlines()), finding.diagnosis.fix


def test_cpu_wheel_beside_a_p40_on_windows():
    described = windows(
        61, torch=CPU_TORCH, driver=OLD_DRIVER, triton=TritonPackage(), companions={"torchvision": "0.23"}
    )
    wheel, inductor = (finding.diagnosis for finding in find_faults(described))
    assert (wheel.code, inductor.code) == ("cpu-only-torch", "gpu-too-old-for-triton")
    index = "https://download.pytorch.org/whl/cu126"
    assert wheel.fix == f"{PIP} install torch==2.8.0+cu126 torchvision==0.23.0+cu126 --index-url {index}"


@pytest.mark.parametrize(
    ("changes", "outcomes"),
    [
        ({}, ("repaired", "falls back")),
        ({"mode": "repair"}, ("repaired", "fails")),
        ({"mode": "strict"}, ("fails", "fails")),
        ({"disabled": frozenset({"compile"})}, ("fails", "falls back")),
    ],
)
def test_verdicts_follow_the_settings(changes, outcomes):
    settings = Settings()
    vars(settings).update(changes)
    described = windows(89, system={"has_long_paths": False}, xformers=XformersPackage("0.0.36", lacks_mslk=True))
    verdicts = predict_outcomes(described, find_faults(described), settings)
    assert (verdicts["torch.compile"].outcome, verdicts["xformers"].outcome) == outcomes
    assert verdicts["eager"].outcome == "works"
