"""The doctor predicts the faults of the packages around torch, and imports none of them."""

import importlib.metadata
import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from gpuguard._cli import main
from gpuguard._compat.toolkits import Release
from gpuguard._core import containment
from gpuguard._core.fixes import package_changes
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Finding
from gpuguard._doctor import predictions
from gpuguard._doctor.report import conclude
from gpuguard._integrations.companions.survey import Surroundings
from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import installed_distributions
from gpuguard._machine.nvcc import HostCompiler, Nvcc, read_nvcc
from gpuguard._packages.ctranslate2.doctor import Needs
from tests.companions.sites import install, needs_linux, write
from tests.device.machines import TORCH_2_6, linux, windows
from tests.support.overlays import overlay


def having(*packages, others=None, **facts):
    surroundings = Surroundings({package.name: package for package in packages}, **facts)
    return defaultdict(lambda: None, companions=surroundings, **others or {})


def building(cuda, host=None, builder=None, **facts):
    nvcc = cuda and Nvcc(PurePosixPath("/opt/cuda/bin/nvcc"), Release.parse(cuda), host=host)
    return having(builders=(Package("flashinfer-python", "1.0", **builder or {}),), nvcc=nvcc, **facts)


TORCHAUDIO = Package("torchaudio", "2.8.0", needs="torchcodec")
TOOLKITS = (Nvcc(PurePosixPath("/usr/local/cuda-12.8/bin/nvcc"), Release(12, 8)),)
OLD_XFORMERS = Package("xformers", "0.0.29.post3", moved_triton_api="JITFunction.src")
ABI, AO, NVCC = "extension-abi-mismatch", "torchao-version-mismatch", "nvcc-version-mismatch"
# A machine, and the code, the outcome and a pattern of the fix.
FAULTS = {
    "torchvision for another torch, on Windows": (
        windows(86, packages=having(Package("torchvision", "0.21.0", "==2.6.0"))),
        (ABI, "falls back", r"torchvision==0\.23\.0\+cu128 --index-url \S+/cu128"),
    ),
    "torchvision for another CUDA": (
        linux(86, packages=having(Package("torchvision", "0.23.0+cu118", "==2.8.0", Release(11, 8)))),
        (ABI, "falls back", r"torchvision==0\.23\.0\+cu128"),
    ),
    "an extension with an unknown symbol": (
        linux(86, packages=having(Package("mamba-ssm", "2.2.4", why_unloadable="lacks a symbol"))),
        (ABI, "falls back", r"--no-build-isolation .* mamba-ssm==2\.2\.4"),
    ),
    "torchao older than peft allows": (
        linux(
            packages=having(Package("torchao", "0.10.0"), Package("peft", "0.19.1", accepts={"torchao": ">=0.16.0"}))
        ),
        (AO, "falls back", r"torchao==0\.17\.0"),
    ),
    "no torchcodec": (linux(86, packages=having(TORCHAUDIO)), ("torchcodec-missing", "fails", r"torchcodec==0\.7\.0$")),
    "no FFmpeg": (
        windows(86, packages=having(TORCHAUDIO, Package("torchcodec", "0.7.0", missing_ffmpeg=(4, 5, 6, 7)))),
        ("torchcodec-missing", "fails", '"shared" build of FFmpeg 7'),
    ),
    "bitsandbytes without a library for this CUDA": (
        linux(86, packages=having(Package("bitsandbytes", "0.45.1", cuda_builds=(Release(12, 4),)))),
        (ABI, "fails", r"bitsandbytes==0\.48\.2"),
    ),
    "the right xformers and a stray Triton": (
        linux(86, torch=TORCH_2_6, packages=having(OLD_XFORMERS)),
        ("triton-version-mismatch", "repaired", r"triton==3\.2\.0"),
    ),
    "no cuBLAS 12": (
        windows(86, packages=having(others={"ctranslate2": Needs(("cublas64_12.dll", "cudnn_ops64_9.dll"))})),
        ("cuda-library-conflict", "fails", r"nvidia-cublas-cu12==\S+ nvidia-cudnn-cu12==9\S+$"),
    ),
    "no nvcc": (linux(86, packages=building(None)), ("nvcc-missing", "fails", "cuda-toolkit-12-8")),
    "nvcc of another major release": (
        linux(86, packages=building("13.0", toolkits=TOOLKITS)),
        (NVCC, "repaired", r"^export CUDA_HOME=/usr/local/cuda-12\.8$"),
    ),
    "nvcc older than the card": (linux(120, packages=building("12.6")), (NVCC, "fails", "cuda-toolkit-12-8")),
    "nvcc without FlashInfer's flag": (
        linux(86, packages=building("12.4", builder={"nvcc_flags_follow_torch": True})),
        (NVCC, "fails", "cuda-toolkit-12-8"),
    ),
    "nvcc older than FlashInfer wants for the card": (
        linux(120, packages=building("12.8", builder={"nvcc_for_sm_12x": Release(12, 9)})),
        (NVCC, "fails", "cuda-toolkit-12-9"),
    ),
    "gcc too new": (linux(86, packages=building("12.6", HostCompiler("gcc", 14, 13))), (NVCC, "fails", "CC=gcc-13")),
    "MSVC too new": (
        windows(86, packages=building("12.8", HostCompiler("MSVC", 1950, 1949))),
        (NVCC, "fails", r"-vcvars_ver=14\.4"),
    ),
    "cudaMallocAsync": (
        linux(86, packages=having(allocator_settings={"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync,a:1"})),
        ("cudagraphs-allocator-conflict", "works", "^export PYTORCH_ALLOC_CONF=a:1$"),
    ),
    "ComfyUI": (
        linux(86, packages=having(others={"comfyui": "1.28.0"})),
        ("cudagraphs-allocator-conflict", "works", "--disable-cuda-malloc"),
    ),
}
SOUND = {
    "a patch release apart": linux(86, packages=having(Package("torchvision", "0.23.0", "==2.8.1", Release(12, 6)))),
    "a pin that the symbols belie": linux(86, packages=having(Package("kornia-rs", "1.0", "==2.6.0"))),
    "nvcc of another minor release": linux(86, packages=building("12.4", HostCompiler("gcc", 13, 13))),
    "no nvcc and no card": linux(packages=building(None)),
}


@pytest.mark.parametrize(("described", "expected"), FAULTS.values(), ids=FAULTS)
def test_faults(described, expected):
    code, outcome, fix = expected
    result = conclude(described, predictions.find_faults(described))
    assert result.predictions["companions"].outcome == outcome
    assert any(diagnosis.code == code and re.search(fix, diagnosis.fix) for diagnosis in result.diagnoses)


@pytest.mark.parametrize("described", SOUND.values(), ids=SOUND)
def test_no_false_alarm(described):
    assert [finding for finding in predictions.find_faults(described) if finding.outcome_for("companions")] == []


def test_no_package_is_removed_unasked_for_want_of_a_build():
    (finding,) = predictions.find_faults(FAULTS["an extension with an unknown symbol"][0])
    assert package_changes(finding.diagnosis.fix) == ()


@needs_linux
def test_real_releases(machine, tmp_path):
    releases = ("torchvision==0.21.0", "torchaudio==2.6.0", "torchao==0.18.0", "bitsandbytes==0.44.1")
    kernels = {"splat/__init__.py": "from torch.utils.cpp_extension import load", "splat/draw.cu": ""}
    overlays = [
        *map(overlay, (*releases, "xformers==0.0.29.post3")),
        install(tmp_path, "splat", "1", kernels, ["torch"]),
    ]
    script = """if True:
        import gpuguard, json, sys
        print(json.dumps([f"{each.code}: {each.summary} {each.evidence}" for each in gpuguard.check()]))
        assert not {"torch", "torchvision", "torchaudio", "torchao", "bitsandbytes", "xformers"} & {*sys.modules}
    """
    found = json.loads(
        machine(gpu="rtx3060", overlays=overlays, env={"CUDA_HOME": tmp_path}).python("-c", script).output
    )
    for pattern in (
        f"{ABI}: torchvision 0.21.0 was built for torch 2.6.0.*needs the symbol _Z",
        f"{ABI}: torchaudio 2.6.0 was built for torch 2.6.0",
        f"{AO}: torchao 0.18.0 needs torch 2.10",
        f"{ABI}: bitsandbytes 0.44.1 has no library for CUDA 12.8",
        "triton-version-mismatch: bitsandbytes 0.44.1 imports triton.ops",
        "triton-version-mismatch: xformers 0.0.29.post3 assigns JITFunction.src",
        "nvcc-missing: splat 1 builds CUDA code at run time, and CUDA_HOME leads to no nvcc",
    ):
        assert any(re.match(pattern, line) for line in found), pattern


@needs_linux
def test_the_host_compilers_limit_is_read_from_the_toolkit(tmp_path, monkeypatch):
    scripts = {"bin/nvcc": "echo Cuda compilation tools, release 12.6, V12.6.85", "gcc-15": "echo 15.1.0"}
    for name, line in scripts.items():
        (write(tmp_path, {name: f"#!/bin/sh\n{line}"}) / name).chmod(0o755)
    (tmp_path / "include").symlink_to(overlay("nvidia-cuda-nvcc-cu12==12.6.85") / "nvidia/cuda_nvcc/include")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "gcc-15"))
    assert read_nvcc() == (tmp_path / "bin/nvcc", (12, 6), "CUDA_HOME", ("gcc", 15, 13))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-allow-unsupported-compiler")
    assert read_nvcc().host is None


@pytest.mark.parametrize("part", ["checks", "read"])
def test_a_rule_that_crashes_reads_as_unknown_and_fails_the_command(monkeypatch, capsys, part):
    def crash(machine):
        raise KeyError("a bug")

    row = predictions.ROWS["companions"]
    doctor = replace(row.doctor, **{part: [crash] if part == "checks" else crash})
    monkeypatch.delenv(containment.RAISE_OWN_BUGS)
    monkeypatch.setattr(predictions, "MachineInfo", lambda: linux(86))
    monkeypatch.setattr(predictions, "PARTS", [row._replace(doctor=doctor)])
    monkeypatch.setattr(predictions, "ROWS", {"companions": row})
    assert main(["doctor", "--json"]) == 1
    document = json.loads(capsys.readouterr().out)
    assert document["features"]["companions"]["outcome"] == "unknown"
    assert {diagnosis["code"] for diagnosis in document["diagnoses"]} == {"guard-error"}


@pytest.mark.parametrize("feature", predictions.ROWS)
def test_no_row_works_after_a_crash_in_any_rule_and_earlier_findings_are_kept(monkeypatch, feature):
    found = Finding(describe("driver-unavailable", severity="info"))

    def crash(machine):
        yield found
        raise KeyError("a bug")

    row = predictions.ROWS[feature]
    monkeypatch.delenv(containment.RAISE_OWN_BUGS)
    monkeypatch.setattr(predictions, "PARTS", [row._replace(doctor=replace(row.doctor, checks=[crash]))])
    result = conclude(linux(86), predictions.find_faults(linux(86)))
    assert {each.outcome for each in result.predictions.values()} <= {"unknown", "absent"}
    assert result.predictions[feature].outcome == "unknown"
    assert result.is_incomplete
    assert found.diagnosis in result.diagnoses


READERS = {
    row.integration.package.rpartition(".")[2]: row.doctor.feature for row in predictions.PARTS if row.doctor.read
}


@pytest.mark.parametrize(("crashed", "feature"), READERS.items())
def test_a_row_whose_reader_crashed_is_unknown_and_not_absent(monkeypatch, crashed, feature):
    described = linux(86).but(packages=dict.fromkeys(READERS.keys() - {crashed}))
    monkeypatch.delenv(containment.RAISE_OWN_BUGS)
    assert conclude(described, predictions.find_faults(described)).predictions[feature].outcome == "unknown"


def test_the_inventory_agrees_with_the_standard_library(tmp_path, monkeypatch):
    files = {"old.egg-info/PKG-INFO": "Name: old\nVersion: 1.5\n", "a_b-2-py3.egg/EGG-INFO/PKG-INFO": "Version: 2\n"}
    monkeypatch.syspath_prepend(write(tmp_path, files))
    monkeypatch.syspath_prepend(tmp_path / "a_b-2-py3.egg")
    found = installed_distributions()
    assert {"torch", "pytest", "old", "a-b"} <= found.keys()
    for name, distribution in found.items():
        expected = importlib.metadata.distribution(name.replace("-", "_"))
        assert (distribution.version, distribution.requirement_lines()) == (expected.version, expected.requires or [])
