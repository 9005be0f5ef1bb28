"""Real kernels through our launcher, on the simulator with no compiler, against float64."""

import pytest

from tests.support.scenarios import scenario_tests

test_without_a_c_compiler = pytest.mark.stack("2.6", "2.8", "2.16")(
    scenario_tests(
        "launcher",
        [
            "a_library_that_only_asks_for_the_target",
            "plain_tuned_and_trained",
            "each_kind_of_argument",
            "tuples_and_descriptors",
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
