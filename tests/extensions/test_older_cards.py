"""The products, the attention and the allocator that a card lacks."""

import pytest

FELL_BACK = {("dtype-unsupported-on-gpu", "fell-back")}


@pytest.mark.stack("2.6", "2.8", "2.16")
def test_fp8_products(machine):
    assert machine(gpu="t4").run("extension_products:scaled_products").actions > FELL_BACK


def test_grouped_products(machine):
    assert machine(gpu="t4").run("extension_products:grouped_products").actions == FELL_BACK


@pytest.mark.stack("2.6")
def test_long_bfloat16_attention_takes_linear_memory(machine):
    assert machine(gpu="t4").run("extension_products:long_bfloat16_attention").actions == FELL_BACK


@pytest.mark.thorough
def test_a_card_without_memory_pools_gets_torchs_own_allocator(machine):
    here = machine(gpu="a100", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    healthy = here.run("extension_products:allocator")
    assert (healthy.value[1], healthy.is_silent) == ("cudaMallocAsync", True)
    here.env["SIMGPU_VIRTUAL"] = "1"
    assert "not supported" in here.run("extension_products:allocator", env={"GPUGUARD_MODE": "off"}, check=False).output
    outcome = here.run("extension_products:allocator")
    assert outcome.value == [2, "native", "backend:native"]
    assert outcome.actions == {("async-allocator-unsupported", "repaired")}
    assert "async-allocator-unsupported" in here.python("-m", "gpuguard", "doctor", "--json", check=False).output
