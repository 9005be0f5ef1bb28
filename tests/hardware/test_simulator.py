"""The simulator must refuse what a card refuses, or every other test passes for the wrong reason."""

import re

import pytest

from gpuguard._machine.packages import installed_version
from tests.support.scenarios import scenario_tests

UNGUARDED = {"GPUGUARD_MODE": "off"}
INVALID_PTX, UNSUPPORTED_PTX_VERSION = 218, 222

test_torchs_cuda_host_code_runs_first = pytest.mark.stack()(
    scenario_tests(
        "simulator",
        [
            "tensors_pass_between_processes",
            "cuda_works_in_a_fork_until_the_parent_starts_it",
            "host_checks_refuse_what_the_cpu_takes",
            "a_dry_run_changes_nothing",
            "a_model_trains",
            "half_precision_norms_keep_float32_statistics",
            "the_host_cannot_touch_the_card",
            "copies_and_fills_keep_to_their_allocation",
            "the_bus_counts_its_bytes",
            "sparse_tensors_compute",
            "a_graph_computes_only_when_replayed",
            "a_capture_refuses_to_wait",
            "packed_attention_is_right",
            "vllms_paged_attention_is_right",
            "xformers_block_diagonal_biases_are_right",
        ],
        gpu="rtx3060",
        protect_memory=True,
        env=UNGUARDED,
    )
)


def test_the_driver_assembles_ptx_with_a_ptxas_of_its_own_release(machine):
    outcome = machine(gpu="rtx4090", driver="560.35.03", env=UNGUARDED).run("simulator:load_ptx", "8.2", "8.4", "8.7")
    assert outcome.value == [INVALID_PTX, 0, UNSUPPORTED_PTX_VERSION]


@pytest.mark.stack("2.8", "2.16")
@pytest.mark.parametrize(
    ("setting", "expected"),
    [("backend:cudaMallocAsync", ["cudaMallocAsync", False]), ("expandable_segments:True", ["native", True])],
)
def test_the_other_allocators(machine, setting, expected):
    computer = machine(gpu="rtx3060", protect_memory=True, env={**UNGUARDED, "PYTORCH_CUDA_ALLOC_CONF": setting})
    assert computer.run("simulator:use_the_allocator").value == expected


@pytest.mark.stack("2.8", "2.16")
def test_the_wheels_own_code_decides_which_cards_run(machine):
    outcome = machine(gpu="orin b200 b300 thor gb10", env=UNGUARDED).run("simulator:cards_that_torch_runs_on")
    is_cuda_13_2 = installed_version("torch").startswith("2.16")
    assert outcome.value == {"87": is_cuda_13_2, "100": True, "103": True, "110": False, "121": True}


def test_nvidia_smi_has_its_banner_and_counts_cards(machine):
    script = "import os; os.system('nvidia-smi; nvidia-smi --query-gpu=count --format=csv,noheader')"
    output = machine(gpu="t4 p40", driver="570.86.10").python("-c", script).output
    assert re.search(r"NVIDIA-SMI 570\.86\.10 +Driver Version: 570\.86\.10 +CUDA Version: 12\.8 ", output)
    assert re.search(r"1  Tesla P40 .*\n.* 0MiB / +24576MiB", output)
    assert output.endswith("\n2\n2\n")


test_cublas_and_cudnn_on_a_card_that_torch_lacks = pytest.mark.stack()(
    scenario_tests(
        "simulator_libraries",
        [
            "products_are_right",
            "a_linear_layers_bias_goes_through_cublaslt",
            "torchs_own_part_of_a_product_fails",
            "the_rest_of_cublas_refuses",
            "convolutions_are_right",
            "torchs_own_part_of_a_convolution_fails",
        ],
        gpu="rtx5070ti" if installed_version("torch").startswith(("2.1.", "2.6.")) else "p40",
        cublas=True,
        protect_memory=True,
        env=UNGUARDED,
    )
)
