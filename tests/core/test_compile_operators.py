"""Higher-order operators, whose eager form need not mean what Inductor makes of them."""

import pytest

from tests.support.scenarios import scenario_tests

FORCED = {"gpu": "rtx3060", "env": {"GPUGUARD_FORCE": "compile"}}

test_flex_attention = pytest.mark.stack("2.6", "2.8", "2.16")(
    scenario_tests(
        "compile_flex",
        [
            "values_and_gradients",
            "half_precision_under_checkpointing",
            "a_backward_graph",
            "a_backward_graph_keeps_the_derivative_that_score_mod_was_written_with",
            "what_is_not_listed_is_never_read",
            "memory_is_linear_in_the_length",
            "a_model_that_is_left_uncompiled",
            "the_second_run_of_a_retry",
            "plain_eager_calls_are_left_alone",
        ],
        **FORCED,
    )
)


@pytest.mark.thorough
def test_the_reference_for_flex_attention_is_what_inductors_kernel_computes(machine):
    assert machine(**FORCED).run("compile_flex:inductors_kernel_means_the_same").launched("triton_tem")
