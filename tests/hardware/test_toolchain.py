"""The rules, held against what real ptxas and Triton releases do."""

import functools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuguard._compat import toolkits
from gpuguard._compat.architectures import Target, covers, parse_targets
from gpuguard._compat.toolkits import Release
from gpuguard._diagnosis.checks.routes import choose_route
from gpuguard._diagnosis.checks.toolchain import read_toolchain
from gpuguard._diagnosis.checks.toolchain_faults import check_toolchain
from gpuguard._machine import programs, ptxas
from gpuguard._machine.gpus import Driver
from gpuguard._machine.triton_install import read_triton
from tests.support import overlays

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux builds")


@functools.cache
def ask(triton):
    return read_triton(overlays.overlay(f"triton=={triton}") / "triton", 86)


def toolchain_of(triton, arch, cuda=None):
    """With this ptxas as the only one that Triton finds."""
    return read_toolchain(replace(ask(triton), arch=arch, ptxas_candidates=[overlays.ptxas(cuda)] if cuda else []))


@pytest.mark.parametrize(
    ("built", "runs", "fails"),
    [
        ("sm_86", [86, 89], [80, 87, 90]),
        ("sm_60", [60, 61], [62, 70]),
        ("compute_80", [80, 87, 120], [75]),
        ("sm_90a", [90], [100]),
        ("compute_120a", [120], [121]),
        ("sm_100f", [100, 103, 107], [101, 110, 120]),
        ("compute_120f", [120, 121], [130]),
        ("sm_101", [101, 110], [103]),
        ("7.5;8.0+PTX 9.0a", [75, 86, 120], [70]),
        ("gfx90a", [], [90]),
    ],
)
def test_which_code_runs_on_which_card(built, runs, fails):
    assert [card for card in runs + fails if covers(parse_targets(built), card)] == runs


@pytest.mark.stack("2.16")
def test_the_cubin_rule_agrees_with_torchs_own(machine):
    script = """
import torch
from gpuguard._compat.architectures import Target
from gpuguard._compat.toolkits import Release
archs = list(torch.cuda.DEVICE_REQUIREMENT)
for torch.version.cuda in ("12.6", "13.1", "13.2", "13.5"):
    for built in archs:
        ours = [gpu for gpu in archs if Target(built).runs_on(gpu, Release.parse(torch.version.cuda))]
        assert ours == [gpu for gpu in archs if gpu in torch.cuda._device_requirement(built)], (built, ours)
"""
    machine().python("-c", script)


def test_orin_takes_other_cards_cubins_from_cuda_13_2():
    assert [covers(parse_targets("sm_80"), 87, Release(13, minor)) for minor in (1, 2)] == [False, True]
    assert not covers(parse_targets("sm_87"), 89, Release(13, 2))


@on_linux
@pytest.mark.parametrize("target", [Target(89, "", True), Target(90, "a", True), Target(100, "a", True)], ids=str)
def test_the_ptx_rule_agrees_with_ptxas(target, tmp_path):
    source = tmp_path / "empty.ptx"
    source.write_text(f".version 8.7\n.target sm_{target.arch}{target.suffix}\n.address_size 64\n.entry k() {{ ret; }}")
    for card in (86, 90, 100, 120):
        name = f"sm_{card}{'a' if card >= 90 else ''}"
        done = subprocess.run(
            [overlays.ptxas("12.8"), "-arch", name, source, "-o", tmp_path / "k"], capture_output=True
        )
        assert (done.returncode == 0) == target.runs_on(card), done.stderr


@on_linux
@pytest.mark.parametrize("cuda", ["12.1", "12.6", "12.8"])
def test_the_table_agrees_with_ptxas(cuda):
    found = ptxas.inspect_ptxas(overlays.ptxas(cuda))
    assert (str(found.cuda), found.newest_ptx) == (cuda, toolkits.newest_ptx(found.cuda))
    for arch in (35, 61, 75, 89, 90, 100, 103, 120, 121):
        is_listed = toolkits.first_toolkit(arch) <= found.cuda <= (toolkits.last_toolkit(arch) or found.cuda)
        assert (arch in found.architectures) == is_listed


@on_linux
@pytest.mark.parametrize(
    ("triton", "cuda", "arch", "code"),
    [
        ("3.1.0", "12.1", 86, None),
        ("3.1.0", "12.6", 86, "ptx-version-too-new"),
        ("3.2.0", "12.6", 61, None),
        ("3.2.0", "12.8", 89, "toolkit-newer-than-triton"),
        ("3.2.0", "12.8", 120, "triton-too-old-for-gpu"),
        ("3.4.0", "12.6", 120, "ptxas-too-old-for-gpu"),
        ("3.4.0", "12.8", 120, None),
        ("3.4.0", "12.8", 37, "gpu-too-old-for-triton"),
        ("3.4.0", None, 86, "ptxas-missing"),
        ("3.9.0", "12.1", 86, "ptxas-failed"),
        ("3.9.0", "12.6", 86, None),
    ],
)
def test_each_mismatch_is_named(triton, cuda, arch, code):
    diagnosis = check_toolchain(toolchain_of(triton, arch, cuda))
    assert (diagnosis and diagnosis.code) == code


@on_linux
@given(
    arch=st.sampled_from([61, 75, 86, 89, 90, 100, 120, 121]),
    knows=st.booleans(),
    driver=st.sampled_from([Release(11, 4), Release(12, 2), Release(12, 8), Release(13, 9)]),
    others=st.lists(st.sampled_from(["12.1", "12.6", "12.8"]), unique=True),
)
def test_every_route_can_be_followed_by_the_card_and_the_driver(arch, knows, driver, others):
    why = None if knows or arch <= 90 else "it aborts"
    chain = replace(toolchain_of("3.4.0", arch), driver=Driver("", driver), why_gpu_is_unknown=why)
    route = choose_route(chain, [ptxas.inspect_ptxas(overlays.ptxas(cuda)) for cuda in others])
    if route is None:
        assert toolkits.first_toolkit(89 if why else arch) > driver
        return
    assert Target(route.ptx_arch, "a" if route.ptx_arch >= 90 else "", is_ptx=True).runs_on(arch)
    assert route.ptx_version >= toolkits.first_ptx(route.ptx_arch)
    if route.ptxas:
        assert arch in route.ptxas.architectures
        assert route.ptxas.cuda.major <= driver.major
    else:
        assert route.ptx_version <= toolkits.newest_ptx_for_driver(driver)


@on_linux
def test_no_route_loses_a_flag_that_triton_passes():
    old, new = (ptxas.inspect_ptxas(overlays.ptxas(cuda)) for cuda in ("12.1", "12.6"))
    chain = toolchain_of("3.9.0", 86)
    assert choose_route(chain, [old, new]).ptxas == new
    assert choose_route(replace(chain, driver=Driver("", Release(12, 8))), [old]).ptxas is None
    assert choose_route(replace(chain, driver=Driver("", Release(13, 0))), [old]) is None


@on_linux
def test_a_driver_whose_compiler_is_turned_off_is_no_route(monkeypatch):
    chain = replace(toolchain_of("3.4.0", 86), driver=Driver("", Release(12, 8)))
    assert choose_route(chain, [])
    monkeypatch.setenv("CUDA_DISABLE_PTX_JIT", "1")
    assert choose_route(chain, []) is None


@on_linux
@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("exec sleep 60", "ptxas-missing"),
        ('[ "$1" = trial.ptx ] && exec sleep 60; exec {real} "$@"', "ptxas-failed"),
        ('[ "$1" = trial.ptx ] && kill -SEGV $$; exec {real} "$@"', "ptxas-failed"),
    ],
    ids=["hangs at once", "hangs on input", "crashes on input"],
)
def test_a_ptxas_that_hangs_or_crashes_is_routed_round(body, code, tmp_path, monkeypatch):
    broken = tmp_path / "ptxas"
    broken.write_text("#!/bin/sh\n" + body.format(real=overlays.ptxas("12.8")))
    broken.chmod(0o755)
    good = ptxas.inspect_ptxas(overlays.ptxas("12.8"))
    with monkeypatch.context() as patch:
        patch.setattr(ptxas, "ANSWER_SECONDS", 2)
        chain = read_toolchain(replace(ask("3.4.0"), ptxas_candidates=[broken, good.path]))
    assert check_toolchain(chain).code == code
    assert choose_route(chain, [good]).ptxas == good


@on_linux
def test_no_program_is_taken_from_the_working_directory(tmp_path, monkeypatch):
    for planted in (tmp_path / "ptxas", tmp_path / "bin" / "ptxas"):
        planted.parent.mkdir(exist_ok=True)
        planted.write_text(f"#!/bin/sh\n: > {tmp_path}/ran")
        planted.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ":.")
    monkeypatch.setenv("CUDA_HOME", ".")
    assert programs.on_path("ptxas") is None
    assert list(ptxas.other_assemblers())
    assert not Path("ran").exists()
