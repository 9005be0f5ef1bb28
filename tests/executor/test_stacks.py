"""What needs a process of its own: a card, the libraries' kernels, and the oldest Triton."""

from pathlib import Path

from tests.support import overlays
from tests.support.machine import ROOT
from tests.support.scenarios import scenario_tests

from .support import every_triton

test_on_a_card = every_triton(
    scenario_tests(
        "executor",
        [
            "nothing_waits_for_the_card",
            "generated_kernels_match_numpy",
            "a_cpu_tensor_among_the_cards_is_the_users_mistake",
            "the_fallback_rejects_what_a_healthy_gpu_rejects",
            "a_repeated_fallback_is_counted_and_still_obeys_the_mode",
            "the_fallback_returns_a_kernel_to_keep",
            "a_long_assertion_message_does_not_fail_a_valid_launch",
            "half_products_use_the_tensor_cores_where_torch_can",
            "a_captured_launch_neither_waits_nor_copies_from_the_host",
            "addresses_are_found_even_among_frozen_objects",
            "a_precise_square_root_is_correctly_rounded",
        ],
        gpu="rtx3060",
        compiler=False,
        overlays=[overlays.unknown_triton],
    )
)

test_without_nvrtc = scenario_tests("executor", ["special_functions_need_no_nvrtc"], gpu="b300")

test_a_library_matches_torch = scenario_tests(
    "executor", ["liger", "unsloth", "fla_layers", "fla_attention"], gpu="rtx3060"
)


def test_triton_3_1_with_neither_ptxas_nor_a_compiler(machine, tmp_path):
    no_ptxas = {"triton/backends/nvidia/bin/ptxas": None}
    triton = overlays.altered(overlays.overlay("triton==3.1.0"), tmp_path / "triton", no_ptxas)
    tests = [Path(__file__).parent, f"--ignore={__file__}", "-m", "stack", f"--rootdir={ROOT}"]
    outcome = machine(overlays=[triton], compiler=False).python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)
    assert " passed" in outcome.output
