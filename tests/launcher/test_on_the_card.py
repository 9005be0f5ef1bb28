"""Real kernels through our launcher, on the simulator with no compiler, against float64."""

import pytest

from tests.support import overlays
from tests.support.scenarios import scenario_tests

test_without_a_c_compiler = pytest.mark.stack("2.6", "2.8", "2.16")(
    scenario_tests(
        "launcher",
        [
            "a_library_that_only_asks_for_the_target",
            "plain_tuned_and_trained",
            "each_kind_of_argument",
            "tuples_and_descriptors",
            "a_graph_keeps_the_arguments_of_each_launch",
            "inductors_own_graphs",
            "threads_share_a_kernel",
            "mistakes_are_the_users",
            "the_driver_is_asked_about_another_cards_tensor",
            "no_tensor_is_kept_alive",
            "a_launch_between_compiled_graphs",
            "a_back_end_that_calls_inductor_in_its_workers",
            "a_strict_scope_refuses_even_a_loaded_kernel",
        ],
        gpu="rtx3060 rtx3060",
        compiler=False,
    )
)

test_vllm_where_inductor_cannot_build = scenario_tests(
    "launcher_vllm",
    [
        "the_eager_step_takes_every_piece",
        "a_cached_graph_that_cannot_be_loaded",
        "repair_mode_refuses",
        "a_wrong_option_is_the_users",
        "a_model_with_an_eager_piece_is_not_saved",
        "graphs_for_the_card_stay_compiled",
    ],
    gpu="rtx3060",
    compiler=False,
)


def test_every_failure_of_the_build_is_repaired(machine):
    codes = {
        "a_compiler_that_fails": ["host-compile-failed"],
        "a_compiler_that_cannot_be_run": ["no-compiler"],
        "no_python_headers": ["python-headers-missing"],
        "no_libcuda_to_link": ["host-compile-failed", "libcuda-not-found"],
        "a_module_that_does_not_load": ["host-compile-failed"],
    }
    assert machine(gpu="rtx3060").run("launcher_faults:repairs_of", list(codes)).value == codes


def test_it_combines_with_a_ptxas_repair(machine):
    env = {"TRITON_PTXAS_PATH": overlays.ptxas("12.6"), "GPUGUARD_MODE": "repair"}
    outcome = machine(gpu="rtx5080", compiler=False, env=env).run("launcher_faults:with_an_old_ptxas")
    assert outcome.actions == {("no-compiler", "repaired"), ("ptxas-too-old-for-gpu", "repaired")}
