import pytest

from tests.support import overlays
from tests.support.scenarios import scenario_tests

WITH_TRITON_3 = pytest.mark.stack("2.6", "2.8", "2.16")

test_without_a_c_compiler_on_an_unknown_release = WITH_TRITON_3(
    scenario_tests(
        "kernels",
        [
            "sixteen_threads",
            "plain_tuned_and_heuristic",
            "a_tuned_kernel_runs_once",
            "untimed_choices_are_not_saved",
            "hooks_run_once",
            "a_registered_fallback_comes_first",
            "what_cannot_run_raises_before_any_store",
            "kernel_bugs_surface",
            "modes_without_fallback_refuse",
            "a_scope_holds_in_an_eager_backward",
            "inside_torch_compile",
            "no_tensor_is_kept_alive",
        ],
        gpu="rtx3060",
        compiler=False,
        overlays=[overlays.unknown_triton],
    )
)

test_on_a_healthy_card = WITH_TRITON_3(
    scenario_tests(
        "kernels",
        [
            "a_healthy_launch_is_untouched",
            "mistakes_are_the_users",
            "the_autotuner_prunes_by_itself",
            "stages_are_lowered_until_it_fits",
            "only_the_failing_specialisation_falls_back",
            "uninstalling_brings_the_error_back",
        ],
        gpu="rtx3060",
    )
)


def assert_repaired(outcome, code, image="cubin"):
    assert outcome.actions == {(code, "repaired")}
    assert outcome.output.count("[gpuguard]") == 1
    for kernel in ("normalise_rows", "multiply"):
        assert {launch["image"] for launch in outcome.launched(kernel)} == {image}


@pytest.mark.stack("2.6")
def test_a_miscounted_ptx_version_is_mended_for_guarded_runs_alone(machine):
    broken = machine(
        gpu="rtx3060", overlays=[overlays.overlay("triton==3.1.0")], env={"TRITON_PTXAS_PATH": overlays.ptxas("12.6")}
    )
    outcome = broken.run("kernels:every_kind_of_launch")
    assert_repaired(outcome, "ptx-version-too-new")
    assert "writing PTX 8.5;" in outcome.output
    unguarded = broken.run("kernels:normalise", env={"GPUGUARD_DISABLE": "triton"}, check=False)
    assert "Unsupported .version 8.6" in unguarded.output


@pytest.mark.stack("2.6")
def test_a_toolkit_that_triton_refuses(machine):
    broken = machine(gpu="rtx4090", env={"TRITON_PTXAS_PATH": overlays.ptxas("12.8")})
    assert_repaired(broken.run("kernels:every_kind_of_launch"), "toolkit-newer-than-triton")


@pytest.mark.stack("2.8")
def test_a_card_that_llvm_would_abort_on(machine):
    broken = machine(gpu="rtx5080", overlays=[overlays.overlay("triton==3.2.0")])
    with_ptxas = broken.run("kernels:every_kind_of_launch", env={"CUDA_HOME": overlays.ptxas("12.8").parents[1]})
    assert_repaired(with_ptxas, "triton-too-old-for-gpu")
    assert {launch["arch"] for launch in with_ptxas.launched("multiply")} == {120}
    assert "triton==3.4.0" in with_ptxas.events[0]["fix"]
    assert_repaired(broken.run("kernels:with_no_other_ptxas"), "triton-too-old-for-gpu", image="ptx")
    strict = broken.run("kernels:normalise", env={"GPUGUARD_MODE": "strict"}, check=False)
    assert (strict.status, strict.actions) == (1, {("triton-too-old-for-gpu", "raised")})


@pytest.mark.stack("2.6")
def test_a_product_that_aborts_the_compiler_on_an_old_card(machine):
    outcome = machine(gpu="p40").run("kernels:product")
    assert outcome.value is True
    assert outcome.actions == {("gpu-too-old-for-triton", "fell-back")}


@pytest.mark.stack("2.8")
def test_each_card_is_checked_on_its_own(machine):
    outcome = machine(gpu="rtx3060 rtx5080", env={"TRITON_PTXAS_PATH": overlays.ptxas("12.6")}).run(
        "kernels:on_each_card"
    )
    assert {(launch["device"], launch["arch"]) for launch in outcome.launched("normalise")} == {(0, 86), (1, 120)}
    (event,) = outcome.events
    assert (event["code"], event["count"]) == ("ptxas-too-old-for-gpu", 1)
    assert "RTX 5080" in event["where"][0]


@pytest.mark.stack("2.16")
def test_the_second_ptxas_is_the_one_checked_for_a_new_card(machine):
    old = overlays.ptxas("12.6")
    assert machine(gpu="rtx5080", env={"TRITON_PTXAS_PATH": old}).run("kernels:normalise").is_silent
    outcome = machine(gpu="rtx5080", env={"TRITON_PTXAS_BLACKWELL_PATH": old}).run("kernels:repaired_then_strict")
    assert outcome.actions == {("ptxas-too-old-for-gpu", "repaired"), ("ptxas-too-old-for-gpu", "raised")}
    assert "export TRITON_PTXAS_BLACKWELL_PATH=" in outcome.output


@pytest.mark.stack("2.8")
def test_a_ptxas_that_is_too_new_for_the_driver(machine):
    triton = overlays.overlay("triton==3.9.0")
    broken = machine(gpu="h100", driver="570.26", overlays=[triton])
    assert_repaired(broken.run("kernels:every_kind_of_launch"), "driver-too-old")


@WITH_TRITON_3
def test_with_no_gpu_kernels_run_on_cpu_tensors(machine):
    outcome = machine(env={"CUDA_VISIBLE_DEVICES": ""}).run("kernels:every_kind_of_launch")
    assert outcome.value == [True] * 3
    assert outcome.actions == {("driver-unavailable", "fell-back")}


def test_a_forced_site_launches_nothing(machine):
    outcome = machine(gpu="rtx4090", env={"GPUGUARD_FORCE": "triton"}).run("kernels:every_kind_of_launch")
    assert outcome.value == [True] * 3
    assert outcome.actions == {("forced-fallback", "fell-back")}
    assert not outcome.launched("")
