"""A GPT-2 training step on borrowed kernels: its time against the CPU's, its traffic on the bus, and its host memory.

python tests/simgpu/simgpu --gpu p40 [--cublas] -- python benchmarks/borrowing.py
"""

import ctypes
import statistics
import time
import warnings

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import GPT2Config, GPT2LMHeadModel

import gpuguard  # noqa: F401

LAYERS, WIDTH, TOKENS, WORDS = 4, 512, 512, 8192
ROUNDS = 9
MEGABYTE = 1e6


def training_step(device, layers=LAYERS, tokens=TOKENS, *, is_whole=True):
    """A whole step has dropout and AdamW beside the two passes."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(WORDS, n_embd=WIDTH, n_layer=layers, n_head=8)).to(device).train(is_whole)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randint(WORDS, (2, tokens // 2)).to(device)

    def step():
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        if is_whole:
            optimizer.step()

    step()
    return step, sum(weight.nbytes for weight in model.parameters())


def seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def bus_bytes():
    """The simulator counts them."""
    counters = (ctypes.c_uint64.in_dll(ctypes.CDLL(None), f"simgpu_bytes_to_{side}") for side in ("card", "host"))
    return sum(counter.value for counter in counters)


def peak_host_bytes(step):
    """Of torch's host allocator. The process's size would count the simulated card's memory too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        if event.device_type() == torch.autograd.DeviceType.CPU:
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name, is_whole in (("forward and backward", False), ("with dropout and AdamW", True)):
        on_cpu, on_card = (training_step(device, is_whole=is_whole)[0] for device in ("cpu", "cuda"))
        before = bus_bytes()
        ratios = [seconds(on_card) / seconds(on_cpu) for _ in range(ROUNDS)]
        print(f"{name}: {statistics.median(ratios):.2f} times the CPU's time ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"  over the bus: {(bus_bytes() - before) / ROUNDS / MEGABYTE:.0f} MB a step")
    del on_cpu, on_card
    for layers in (LAYERS, 14 * LAYERS):
        step, weights = training_step("cuda", layers, tokens=64)
        print(f"host memory with {weights / MEGABYTE:.0f} MB of weights: {peak_host_bytes(step) / MEGABYTE:.0f} MB")


if __name__ == "__main__":
    main()
