"""The higher-order operators that may run eagerly, each against plain Python that means the same."""

import importlib

import torch
from torch._inductor import inductor_prims

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def operator(module, name):
    """None where this release lacks it."""
    try:
        return getattr(importlib.import_module(f"torch._higher_order_ops.{module}"), name, None)
    except ModuleNotFoundError:
        return None


while_loop, scan, switch = (operator(name, name) for name in ("while_loop", "scan", "switch"))
associative_scan, mapped = operator("associative_scan", "associative_scan"), operator("map", "map")
out_dtype, wrap, hints = (
    operator("out_dtype", "out_dtype"),
    operator("wrap", "wrap"),
    operator("hints_wrap", "hints_wrapper"),
)


def recurrence(left, right):
    """It is associative, and the order matters."""
    return left[0] * right[0], left[1] * right[0] + right[1]


def by_steps(x, order):
    total, rows = torch.zeros_like(x[0]), {}
    for row in order:
        total = rows[row] = total * x[row].sin() + x[row]
    return torch.stack([rows[row] for row in sorted(rows)])


def looped(x, rounds):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, y: i < rounds, lambda i, y: (i + 1, y.sin() + x), (start, x * 2))[1]


def scanned(x, reverse):
    def step(total, row):
        return total * row.sin() + row, total * row.sin() + row

    return scan(step, torch.zeros_like(x[0]), x, dim=0, reverse=reverse)[1]


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 3)
    return y.sin()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def small(x):
    return (x.detach() * 40).to(torch.int8)


# What it needs, the code to compile, and what that means.
CASES = {
    "while_loop": (while_loop, lambda x: looped(x, 2), lambda x: ((x * 2).sin() + x).sin() + x),
    "while_loop of no rounds": (while_loop, lambda x: looped(x, 0), lambda x: x * 2),
    "scan": (scan, lambda x: scanned(x, False), lambda x: by_steps(x, range(5))),
    "scan backwards": (scan, lambda x: scanned(x, True), lambda x: by_steps(x, range(4, -1, -1))),
    "associative_scan": (
        associative_scan,
        lambda x: associative_scan(recurrence, (x.sin(), x), 0)[1],
        lambda x: by_steps(x, range(5)),
    ),
    "associative_scan backwards": (
        associative_scan,
        lambda x: associative_scan(recurrence, (x.sin(), x), 0, reverse=True)[1],
        lambda x: by_steps(x, range(4, -1, -1)),
    ),
    "map": (mapped, lambda x: mapped(lambda row, y: row * y, x, x[0].cos()), lambda x: x * x[0].cos()),
    "switch": (switch, lambda x: switch((x.sum() * 0).long() + 1, (torch.sin, torch.cos), (x,)), torch.cos),
    "out_dtype": (
        out_dtype,
        lambda x: out_dtype(torch.ops.aten.mul.Tensor, torch.int32, small(x), small(x)),
        lambda x: small(x).int() ** 2,
    ),
    "wrap": (wrap, lambda x: wrap(lambda y: y.sin() * x, x), lambda x: x.sin() * x),
    "hints_wrapper": (hints, lambda x: hints(lambda y: y.sin(), (x,), {}, hints={"a": 1}), torch.sin),
    "a hook": (True, hooked, hooked),
    "an autograd.Function": (True, lambda x: Reversal.apply(x), Reversal.apply),
    "fma": (getattr(inductor_prims, "fma", None), lambda x: inductor_prims.fma(x, x, x), lambda x: x * x + x),
}


def results(function, is_training):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_(is_training)
    out = function(x)
    return [out, *(torch.autograd.grad(out.square().sum(), x) if out.requires_grad else ())]


def outcomes():
    """For each case, in inference and in training: "same", "differs", or the error where torch cannot do it."""
    found = {}
    for name, (needed, function, meaning) in CASES.items():
        for is_training in (False, True) if needed else ():
            torch._dynamo.reset()
            try:
                got = results(torch.compile(function), is_training)
            except Exception as error:
                outcome = type(error).__name__
            else:
                want = results(meaning, is_training)
                is_same = len(got) == len(want) and all(
                    torch.allclose(*pair, atol=1e-5) for pair in zip(got, want, strict=True)
                )
                outcome = "same" if is_same else "differs"
            found[name + " in training" * is_training] = outcome
    return found
