import pytest

from tests.support.machine import ROOT
from tests.support.overlays import overlay
from tests.support.scenarios import scenario_tests

EVERY_RELEASE = [
    "cuda_is_not_started_early",
    "a_healthy_call_is_left_alone",
    "a_recomputed_call_drops_the_same_weights",
    "mistakes_surface_on_every_card",
    "a_forced_site_runs_no_kernel_of_xformers",
    "valid_inputs_that_no_operator_takes",
    "a_missing_backward_operator_is_noticed_before_the_forward_pass",
    "bfloat16_falls_back_on_the_old_card_alone",
    "each_mode_and_switch",
    "a_named_operator_that_the_card_lacks_is_replaced",
    "what_cannot_be_matched_is_refused",
    "threads_share_one_diagnosis_and_no_tensor_is_kept",
    "plans_do_not_pile_up",
    "compiling_a_healthy_call_gives_the_same_graphs",
]


def on_gpus(release, scenarios, gpu, **more):
    return pytest.mark.stack(release)(
        scenario_tests("attention_xformers", [*EVERY_RELEASE, *scenarios], gpu=gpu, **more)
    )


test_0_0_23 = on_gpus(
    "2.1",
    [
        "cutlass_from_an_older_cards_ptx_is_never_launched",
        "a_kernel_that_is_missing_at_run_time_is_tried_once",
        "threads_that_fail_together_all_go_on",
        "the_fallback_compiles_in_pieces",
    ],
    "rtx3060 t4",
)
test_0_0_29 = on_gpus(
    "2.6", ["what_xformers_ignores_in_training_is_no_fault", "the_fallback_compiles_whole"], "rtx3060 t4"
)
test_0_0_32 = on_gpus(
    "2.8",
    [
        "what_xformers_ignores_in_training_is_no_fault",
        "blackwell_keeps_a_fused_kernel",
        "blackwell_is_saved_from_the_backward_operator_too",
        "the_fallback_compiles_whole",
        "the_repair_compiles_whole",
        "a_compiled_call_obeys_the_mode",
        "a_unet_trains_identically_when_healthy_and_closely_when_not",
    ],
    "rtx3060 t4 rtx5080",
)


test_an_extension_built_for_another_torch = scenario_tests(
    "attention_xformers",
    ["an_extension_for_another_torch_falls_back"],
    gpu="rtx3060",
    overlays=[lambda: overlay("xformers==0.0.30")],
)
test_0_0_36_with_mslk = on_gpus(
    "2.16",
    ["a_release_that_rules_blackwell_out_falls_back", "the_fallback_compiles_whole"],
    "rtx3060 t4 rtx5080",
    overlays=[lambda: overlay("mslk-cuda==1.1.0", wheels_for="3.13")],
    env={"MSLK_PYTHON_ONLY": "1"},
)


@pytest.mark.parametrize(
    ("interface", "code"),
    [("flash_attn_gpu = None", "xformers-dependency"), ("import flash_attn_2_cuda", "extension-abi-mismatch")],
)
def test_a_flash_attn_that_does_not_fit_is_hidden_from_xformers_alone(machine, tmp_path, interface, code):
    """The real package must be compiled with a CUDA toolkit. This one has a version too new, or a broken library."""
    (package := tmp_path / "flash_attn").mkdir()
    (package / "__init__.py").write_text('__version__ = "9.0.0"')
    (package / "flash_attn_interface.py").write_text(interface)
    (tmp_path / "flash_attn_2_cuda.so").touch()
    assert machine(gpu="rtx3060", overlays=[tmp_path]).run("attention_flash_attn:attend").actions == {
        (code, "repaired")
    }


def test_the_diffusion_example_runs_without_a_gpu(machine):
    outcome = machine(env={"CUDA_VISIBLE_DEVICES": ""}).python(ROOT / "examples" / "diffusion.py")
    assert outcome.actions == {("attention-inputs-unsupported", "fell-back")}
    assert float(outcome.output.split("predictions: ")[1].split()[0]) < 1e-4


@pytest.mark.stack("2.1")
def test_the_guard_may_be_imported_last(machine):
    events = machine(gpu="t4").run("attention_late_import:attend").events
    assert {(event["site"], event["action"]) for event in events} == {("xformers", "fell-back"), ("sdpa", "fell-back")}


test_beside_borrowed_kernels = pytest.mark.stack("2.6")(
    scenario_tests("attention_xformers", ["it_runs_where_torch_lacks_the_card"], gpu="rtx5070ti")
)
