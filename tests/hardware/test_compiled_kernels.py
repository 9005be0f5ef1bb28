"""What Triton and Inductor emit for each card is computed, and agrees with float64 and with the executor."""

import pytest

from tests.support.scenarios import scenario_tests

UNGUARDED = {"GPUGUARD_MODE": "off"}


@pytest.mark.parametrize(
    ("cards", "architectures"),
    [
        pytest.param("t4 rtx5080", [75, 120], marks=pytest.mark.stack("2.8", "2.16")),
        pytest.param("p40 v100 a100 orin rtx4090", [61, 70, 80, 87, 89], marks=pytest.mark.thorough),
        pytest.param("v100", [70], marks=pytest.mark.stack("2.6")),  # later Tritons leave its tensor cores unused
    ],
)
def test_tritons_kernels(machine, cards, architectures):
    outcome = machine(gpu=cards, protect_memory=True, env=UNGUARDED).run("checked_kernels:on_each_card")
    assert outcome.value == [["cubin", arch] for arch in architectures]


test_inductors_kernels = pytest.mark.stack("2.8", "2.16")(
    scenario_tests(
        "checked_models", ["a_training_step", "flex_attention"], gpu="rtx4090", protect_memory=True, env=UNGUARDED
    )
)


def test_a_store_past_a_tensor_is_reported(machine):
    """As under compute-sanitizer, it takes a tensor that is an allocation of its own."""
    computer = machine(gpu="rtx3060", env={**UNGUARDED, "PYTORCH_NO_CUDA_MEMORY_CACHING": 1})
    output = computer.run("checked_kernels:store_past_the_end", check=False).output
    for words in ("Invalid __global__ write of size 4 bytes", "by thread (100,0,0)", "an illegal memory access"):
        assert words in output


test_the_executor_agrees = scenario_tests(
    "executor_against_compiled",
    ["generated_kernels", "generated_loops", "generated_products", "generated_floats"],
    gpu="rtx4090",
)
