import pytest

from tests.support import overlays

KERNELS = ("_rms_layernorm_forward", "_rms_layernorm_backward", "_rope_embedding", "_cross_entropy_backward")


def test_on_the_executor_the_loss_curve_matches_plain_torch(machine):
    outcome = machine(gpu="rtx3060", env={"GPUGUARD_FORCE": "triton"}).run("unsloth_training:both_curves")
    rescued, plain = outcome.value
    assert outcome.actions == {("forced-fallback", "fell-back")}
    assert rescued == pytest.approx(plain, rel=1e-4)
    assert plain[-1] < plain[0] / 2


def test_with_a_miscounted_ptx_version_the_compiled_kernels_run(machine):
    triton, env = overlays.overlay("triton==3.1.0"), {"TRITON_PTXAS_PATH": overlays.ptxas("12.6")}
    outcome = machine(gpu="rtx3060", overlays=[triton], env=env).run("unsloth_training:losses", True, 1)
    assert outcome.actions == {("ptx-version-too-new", "repaired")}
    assert all(map(outcome.launched, KERNELS))


def test_on_a_healthy_card_the_guard_compiles_the_very_same_kernels(machine):
    def cubins(mode):
        healthy = machine(gpu="rtx3060", env={"GPUGUARD_MODE": mode})
        assert healthy.run("unsloth_training:losses", True, 1).is_silent
        return {(path.parent.name, path.read_bytes()) for path in healthy.scratch.glob("triton/*/*.cubin")}

    guarded = cubins("fallback")
    assert len(guarded) >= len(KERNELS)
    assert guarded == cubins("off")
