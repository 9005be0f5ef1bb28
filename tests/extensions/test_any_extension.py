"""An extension of our own, built at run time with the nvcc of NVIDIA's wheels."""

import pytest

from gpuguard._machine.nvcc import installed_toolkits
from gpuguard._toolchain.toolkit_home import home_for
from tests.extensions.toolkit import nvcc_wheels

REPAIRED = ("nvcc-missing", "repaired")


@pytest.mark.stack("2.16")
def test_an_extension_is_built_without_a_toolkit_and_serves_any_card(machine):
    wheels = nvcc_wheels()
    here = machine(gpu="rtx5070ti", overlays=[wheels], env={"CUDA_HOME": "/nonexistent"})
    here.env["PATH"] = f"{wheels / 'bin'}:{here.environment()['PATH']}"
    lacking = here.run("extension_sample:on_a_card_that_it_lacks")
    assert "error in scale" not in lacking.output
    assert str(wheels) in lacking.output

    here.gpu = "rtx3060"
    healthy = here.run("extension_sample:on_its_own_card")
    assert (healthy.value, healthy.actions) == ("builtin_function_or_method", {REPAIRED})
    assert [each["status"] for each in healthy.launches if "scale_kernel" in (each["kernel"] or "")] == [0]

    here.gpu = "rtx3060 rtx5070ti"
    mixed = here.run("extension_sample:with_an_unlike_card")
    assert mixed.value == [["extension-lacks-gpu-arch", "fell-back"]]
    assert [each["status"] for each in mixed.launches if "scale_kernel" in (each["kernel"] or "")] == [0]


@pytest.mark.thorough
def test_a_function_for_all_devices_in_a_build_without_cuda_runs_on_the_cpu(machine):
    here = machine(gpu="rtx3060")
    here.env["PATH"] = f"{nvcc_wheels() / 'bin'}:{here.environment()['PATH']}"  # for ninja
    assert here.run("extension_sample:built_without_cuda").actions == {("extension-built-without-cuda", "fell-back")}


def test_a_script_on_path_that_starts_nvcc_is_not_taken_for_its_toolkit(tmp_path, monkeypatch):
    home, script = nvcc_wheels() / "nvidia" / "cu13", tmp_path / "bin" / "nvcc"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec "{home}/bin/nvcc" "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))
    monkeypatch.syspath_prepend(nvcc_wheels())
    assert [each.path for each in installed_toolkits()][-2:] == [home / "bin" / "nvcc", script]
    assert home_for(script, tmp_path / "cache") == tmp_path


def test_only_a_dead_builds_lock_is_taken_over(machine):
    outcome = machine().run("extension_sample:locks")
    assert outcome.value == [[False, False, False], [False, False, True]]
    assert outcome.actions == {("build-lock-stale", "repaired")}


@pytest.mark.thorough
def test_a_toolkit_of_another_major_release_is_not_used_in_silence(machine):
    here = machine(gpu="rtx3060", env={"CUDA_HOME": nvcc_wheels() / "nvidia" / "cu13"})
    outcome = here.run("extension_sample:beside_a_toolkit_of_another_major_release")
    assert outcome.actions == {("nvcc-version-mismatch", "raised"), ("nvcc-version-mismatch", "warned")}
