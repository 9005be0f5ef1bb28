"""The simulator's interpreter of PTX, against NumPy and the PTX manual. Other tests take its values as a card's."""

from tests.support.scenarios import scenario_tests

CARD = {"gpu": "rtx5080", "protect_memory": True, "env": {"GPUGUARD_MODE": "off", "SIMGPU_JIT_VERBOSE": "1"}}

test_integers = scenario_tests(
    "ptx_integers",
    ["integer_arithmetic", "carries_make_wide_arithmetic", "operations_on_bits", "exchanges_within_a_warp"],
    **CARD,
)

test_floats = scenario_tests(
    "ptx_floats", ["float_arithmetic", "each_direction_of_rounding", "conversions", "formats_that_numpy_lacks"], **CARD
)

test_kernels = scenario_tests(
    "ptx_kernels",
    [
        "faults_are_reported_and_last",
        "lanes_part_and_meet_again",
        "each_space_of_memory",
        "every_thread_of_a_grid_runs_once",
        "a_block_can_wait_for_later_ones",
        "what_is_lacking_is_never_half_run",
        "the_switch_turns_it_off",
        "a_launch_keeps_to_the_cards_limits",
    ],
    **CARD,
)
