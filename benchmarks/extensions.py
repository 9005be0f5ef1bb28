"""The fallbacks for compiled packages: a 4-bit layer's time, an fp8 product's time, and a QLoRA step's memory.

python tests/simgpu/simgpu --gpu t4 -- python benchmarks/extensions.py   # needs bitsandbytes, peft and transformers
"""

import os
import statistics
import subprocess
import sys
import time

import torch

ROUNDS, BATCH, BLOCK = 9, 256, 64
SHAPES = ((1024, 1024), (2560, 4096))  # the second has ten times the weights
DEPTHS = (2, 20)
FORCED = {"GPUGUARD_FORCE": "bitsandbytes"}


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(name, ours, theirs):
    torch.testing.assert_close(ours(), theirs(), atol=0.05, rtol=0.02)
    ratios = [seconds(ours) / seconds(theirs) for _ in range(ROUNDS)]
    print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


@torch.no_grad()
def four_bit_layer(rows, columns):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(columns, rows, False, torch.float16, compress_statistics=False, quant_type="nf4").cuda()
    packed, state = layer.weight.data.view(-1), layer.weight.quant_state

    def by_hand(x):
        codes = torch.stack([packed >> 4, packed & 15], 1).view(-1, BLOCK)
        return x @ (state.code[codes.long()] * state.absmax[:, None]).half().view(rows, columns).T

    for batch in (1, BATCH):
        x = torch.randn(batch, columns, dtype=torch.float16, device="cuda")
        compare(f"4-bit layer, {rows} x {columns}, batch {batch}", lambda x=x: layer(x), lambda x=x: by_hand(x))


def fp8_product(rows, columns):
    """A card is as quick with either kind of result. The simulator's CPU is far slower with half-precision ones."""
    x, weight = (torch.randn(count, columns, device="cuda").to(torch.float8_e4m3fn) for count in (4 * BATCH, rows))
    one, wide = torch.ones((), device="cuda"), (x.half(), weight.half().T)
    for results, in_half in (
        ("half", lambda: torch.mm(*wide)),
        ("float32", lambda: torch.mm(*wide, out_dtype=torch.float32).half()),
    ):
        name = f"fp8 product, {rows} x {columns}, batch {len(x)}, against {results} results"
        compare(name, lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float16), in_half)


def qlora_peak(layers):
    """Of torch's allocator on the card. It does not depend on the values, which the simulator's native path lacks."""
    import bitsandbytes as bnb
    import peft
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM
    from transformers.integrations import replace_with_bnb_linear

    plain = LlamaForCausalLM(LlamaConfig(1024, 512, 1536, layers, 8)).half()
    weights, settings = plain.state_dict(), {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float16}
    model = replace_with_bnb_linear(plain, quantization_config=BitsAndBytesConfig(load_in_4bit=True, **settings))
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.weight = bnb.nn.Params4bit(weights[f"{name}.weight"], requires_grad=False, quant_type="nf4")
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model.cuda(), peft.LoraConfig(target_modules="all-linear"))
    optimizer = bnb.optim.AdamW8bit(each for each in model.parameters() if each.requires_grad)
    tokens = torch.randint(1024, (1, 32)).cuda()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    print(torch.cuda.max_memory_allocated())


def times():
    torch.set_num_threads(1)
    for measure in (four_bit_layer, fp8_product):
        for shape in SHAPES:
            measure(*shape)


def in_a_child(variables, *arguments):
    command = [sys.executable, "-m", "gpuguard", "run", sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def main():
    print(in_a_child(FORCED, "times"), end="")
    for layers in DEPTHS:
        ours, native = (int(in_a_child(each, "qlora_peak", layers).split()[-1]) for each in (FORCED, {}))
        print(f"QLoRA step, {layers} layers: {ours / native:.2f} times the native path's peak of {native / 1e6:.0f} MB")


if __name__ == "__main__":
    name, *numbers = sys.argv[1:] or ["main"]
    globals()[name](*map(int, numbers))
