"""What a job that leaves the guard on must be able to count on."""

import copy
import gc
import hashlib
import importlib
import inspect
import io
import pickle
import pkgutil
import sys
import weakref
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import nn

import gpuguard
from tests.jobs import kernels

PACKAGE = str(Path(gpuguard.__file__).parent)


def our_frames(call):
    entered = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            entered.append(frame.f_code.co_name)

    for _ in range(3):
        call()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered


def healthy_calls():
    from xformers.ops import memory_efficient_attention

    x = torch.randn(2, 16, 2, 64).half().cuda()
    compiled, kernel, tuned = torch.compile(lambda x: x.sin() + 1), triton.jit(kernels.accumulate), kernels.tuned_rows()
    return {
        "compiled": lambda: compiled(x),
        "sdpa": lambda: nn.functional.scaled_dot_product_attention(x, x, x),
        "triton": lambda: kernel[(1,)](x, x),
        "autotuned": lambda: tuned[(1,)](x, x, 40),
        "xformers": lambda: memory_efficient_attention(x, x, x),
    }


def count_frames(*names):
    return {name: our_frames(call) for name, call in healthy_calls().items() if name in names or not names}


def count_frames_after_pruning():
    """The autotuner skips a configuration that needs too much shared memory: a routine event."""
    x, kernel = torch.ones(1024, 1024, device="cuda").half(), triton.jit(kernels.accumulate)
    sizes = [triton.Config({"N": 32}, num_stages=2), triton.Config({"N": 128}, num_stages=5, num_warps=8)]
    tuned = triton.autotune(sizes, key=[], do_bench=lambda launch, quantiles: (launch(), [1, 1, 1])[1])(square)
    calls = [lambda: tuned[(1,)](x, 4), lambda: kernel[(1,)](x, x)]
    frames = [len(our_frames(call)) for call in calls]
    return frames, [timing[0] == float("inf") for timing in tuned.configs_timings.values()]


@triton.jit
def square(x, rounds, N: tl.constexpr):
    tile, total = x + tl.arange(0, N)[:, None] * 1024 + tl.arange(0, N)[None, :], tl.zeros((N, N), tl.float32)
    for k in range(rounds):
        total += tl.dot(tl.load(tile + k * N), tl.load(tile + k * N * 1024))
    tl.store(tile, total)


def _fail(*args, **kwargs):
    raise ZeroDivisionError("injected")


def with_every_function_broken(*packages):
    """Swapping the code, not the name, also reaches those who imported the function by name."""
    for package in packages:
        for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if found.name == "gpuguard._core.process":  # no pre-check: the journal signs its messages with it
                continue
            for value in vars(importlib.import_module(found.name)).values():
                function = inspect.unwrap(value) if callable(value) else None
                if inspect.isfunction(function) and function.__module__ == found.name and not function.__closure__:
                    function.__code__ = _fail.__code__
    for call in healthy_calls().values():
        call()


def many_guarded_calls():
    """Return the memory blocks gained over 100,000 calls, each of which takes a fallback at two levels."""
    kernel = triton.jit(kernels.accumulate)
    gpuguard.register_fallback(kernel, lambda source, total: None)

    @gpuguard.guard(fallback=lambda x: kernel[(1,)](x, x))
    def step(x):
        torch._inductor.cpp_builder.cpp_compiler_search(("no-such-compiler",))

    importlib.import_module("torch._inductor.cpp_builder")
    x = torch.ones(8)
    first = weakref.ref(x)
    step(x)
    x = torch.ones(8)
    gc.collect()
    assert first() is None
    before = sys.getallocatedblocks()
    for _ in range(100_000):
        step(x)
    gc.collect()
    return sys.getallocatedblocks() - before


def forces_attention_late(how):
    x = torch.randn(1, 2, 8, 16)
    expected, tries = nn.functional.scaled_dot_product_attention(x, x, x), iter([True, False])

    @gpuguard.guard(retry=True)
    def attend():
        if how == "retry" and next(tries):
            importlib.import_module("torch._inductor.cpp_builder").cpp_compiler_search(("no-such-compiler",))
        return nn.functional.scaled_dot_product_attention(x, x, x)

    if how == "configure":
        gpuguard.configure(force="sdpa")
    torch.testing.assert_close(attend(), expected)


class Launching(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return kernels.normalise(device="cpu")


def data_loader_workers():
    loaders = [
        torch.utils.data.DataLoader(Launching(), None, num_workers=workers, multiprocessing_context=method)
        for method, workers in (("fork", 2), ("spawn", 1))
    ]
    return [list(loader) for loader in loaders]


def language_model(compiled):
    """Fine-tune a small GPT-2 and generate with it."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model, tokens = GPT2LMHeadModel(config), torch.randint(64, (2, 8))
    forward = torch.compile(model) if compiled else model
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    graph_breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    text = model.eval().generate(tokens[:1, :3], max_new_tokens=4, do_sample=False, pad_token_id=0)
    return {"losses": losses, "graph_breaks": graph_breaks, "text": text.tolist()}


def torch_features():
    """A digest of what each of torch's ways to capture or copy a model computes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)).cuda()
    x = torch.randn(3, 2, 8).cuda()
    saved = io.BytesIO()
    torch.save(torch.compile(model, backend="eager").state_dict(), saved)
    nested = torch.compile(lambda x: torch.compile(model, backend="eager")(x), backend="eager")
    forms = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
        *([torch.jit.script(model)] if hasattr(torch.jit, "script") else []),
        torch.compile(model, backend="aot_eager", fullgraph=True),
        nested,
    ]
    values = [form(x).tolist() for form in forms]
    return hashlib.sha256(repr(values).encode()).hexdigest(), dict(torch._dynamo.utils.counters["graph_break"])
