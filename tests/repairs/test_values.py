"""Each way round a ptxas or a Triton that does not fit the card gives the values of float64."""

import sys
from typing import NamedTuple

import pytest

from tests.support import overlays

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the simulator")

BUNDLED = "triton/backends/nvidia/bin/ptxas"
ARCHITECTURES = {"v100": 70, "rtx3060": 86, "rtx4090": 89, "b300": 103, "rtx5080": 120}


class Case(NamedTuple):
    code: str
    triton: str
    gpu: str
    ptxas: str | None = None  # the CUDA release of the one that Triton is told to use, or what is wrong with it
    by_driver: bool = False  # no other ptxas is there
    driver: str = "595.45.04"

    def __str__(self):
        return f"{self.code}-{self.triton}-{self.gpu}" + "-by-driver" * self.by_driver

    @property
    def ptx_arch(self):
        return 89 if self.code == "triton-too-old-for-gpu" else ARCHITECTURES[self.gpu]


def broken_machine(machine, tmp_path, case):
    triton, env = overlays.overlay(f"triton=={case.triton}"), {"CUDA_HOME": overlays.ptxas("12.8").parents[1]}
    if case.ptxas == "missing":
        triton = overlays.altered(triton, tmp_path / "without", {BUNDLED: None})
    elif case.ptxas == "crashing":
        env["TRITON_PTXAS_PATH"] = crashing = tmp_path / "crashing"
        crashing.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {triton / BUNDLED} "$@"\nkill -SEGV $$\n')
        crashing.chmod(0o755)
    elif case.ptxas == "blackwell":
        env["TRITON_PTXAS_PATH"] = triton / f"{BUNDLED}-blackwell"
    elif case.ptxas:
        env["TRITON_PTXAS_PATH"] = overlays.ptxas(case.ptxas)
    return machine(gpu=case.gpu, driver=case.driver, overlays=[triton], env=env)


def assert_repaired(outcome, case):
    assert outcome.actions == {(case.code, "repaired")}
    assert outcome.value == [["ptx", case.ptx_arch] if case.by_driver else ["cubin", ARCHITECTURES[case.gpu]]]


def thorough(*fields, **named):
    return pytest.param(Case(*fields, **named), marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    "case",
    [
        Case("ptx-version-too-new", "3.1.0", "rtx3060", "12.6"),
        Case("triton-too-old-for-gpu", "3.2.0", "rtx5080"),
        thorough("triton-too-old-for-gpu", "3.2.0", "rtx5080", by_driver=True),
        thorough("triton-too-old-for-gpu", "3.5.0", "b300", by_driver=True),
        thorough("toolkit-newer-than-triton", "3.2.0", "rtx4090", "12.8"),
        thorough("ptxas-too-old-for-gpu", "3.4.0", "rtx5080", "12.6"),
        thorough("ptxas-too-old-for-gpu", "3.4.0", "rtx5080", "12.6", by_driver=True),
        thorough("ptxas-missing", "3.4.0", "rtx3060", "missing"),
        thorough("ptxas-failed", "3.4.0", "rtx3060", "crashing", by_driver=True),
        thorough("driver-too-old", "3.9.0", "rtx5080", driver="570.26"),
        thorough("gpu-too-old-for-triton", "3.9.0", "v100", "blackwell"),
    ],
    ids=str,
)
def test_hand_written_kernels(machine, tmp_path, case):
    outcome = broken_machine(machine, tmp_path, case).run("repairs_values:kernels", case.ptx_arch, case.by_driver)
    assert_repaired(outcome, case)


@pytest.mark.parametrize(
    "case",
    [
        thorough("ptxas-too-old-for-gpu", "3.4.0", "rtx5080", "12.6"),
        thorough("ptxas-missing", "3.4.0", "rtx4090", "missing", by_driver=True),
        pytest.param(Case("toolkit-newer-than-triton", "3.2.0", "rtx4090", "12.8"), marks=pytest.mark.stack("2.6")),
    ],
    ids=str,
)
def test_inductors_kernels(machine, tmp_path, case):
    assert_repaired(broken_machine(machine, tmp_path, case).run("repairs_values:model", case.by_driver), case)
