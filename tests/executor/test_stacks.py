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
        ],
        gpu="rtx3060",
        compiler=False,
    )
)

test_a_library_matches_torch = scenario_tests(
    "executor", ["liger", "unsloth", "fla_layers", "fla_attention"], gpu="rtx3060"
)


def test_triton_3_1_with_neither_ptxas_nor_a_compiler(machine, tmp_path):
    no_ptxas = {"triton/backends/nvidia/bin/ptxas": None}
    triton = overlays.altered(overlays.overlay("triton==3.1.0"), tmp_path / "triton", no_ptxas)
    tests = [Path(__file__).parent, f"--ignore={__file__}", "-m", "stack", f"--rootdir={ROOT}"]
    outcome = machine(overlays=[triton], compiler=False).python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)
    assert " passed" in outcome.output
