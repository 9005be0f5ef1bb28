"""A step of a guard fails, as in production. The call must end as it does without the guard."""

import os
from unittest import mock

import torch
import triton
from torch.nn.functional import scaled_dot_product_attention as sdpa

import gpuguard
from gpuguard._core import containment, state
from tests.jobs import kernels
from tests.jobs.attention_sdpa import only
from tests.jobs.attention_support import uninstalled

del os.environ[containment.RAISE_OWN_BUGS]


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__


def check(call, *steps):
    """`steps` are "module:attribute", within gpuguard."""
    with uninstalled():
        want = outcome(call)
    for step in steps:
        state.reset()
        torch._dynamo.reset()
        with mock.patch(f"gpuguard.{step.replace(':', '.')}", side_effect=ZeroDivisionError("injected")):
            got = outcome(call)
        assert got == want if isinstance(want, str | None) else torch.equal(got, want), (step, got)
        events = gpuguard.report()["events"]
        assert {event["code"] for event in events} == {"guard-error"}, (step, events)
        assert "ZeroDivisionError: injected" in events[0]["evidence"]["traceback"]


def inputs(dtype=torch.float16):
    return [torch.linspace(0, 1, 2048).view(1, 16, 2, 64).to("cuda", dtype)] * 3


def torchs_attention():
    def with_only(backend):
        with only(backend):
            return sdpa(*inputs())

    check(
        lambda: with_only("EFFICIENT"),
        "_integrations.sdpa.kernel:register",
        "_integrations.sdpa.kernel:_check",
        "_attention.backends:choose",
        "_core.dispatcher:other_threads_wait",
    )
    check(lambda: with_only("FLASH"), "_integrations.sdpa.kernel:_fault")


def xformers_attention():
    from xformers.ops import memory_efficient_attention

    steps = [f"_packages.xformers.operators:{name}" for name in ("is_well_formed", "_choose", "plan")]
    check(lambda: memory_efficient_attention(*inputs()), *steps)
    check(lambda: memory_efficient_attention(*inputs(torch.bfloat16)), *steps)


def triton_launches():
    def launch():
        x = torch.ones(8, device="cuda")
        triton.jit(kernels.accumulate)[(1,)](x, x)

    check(launch, "_integrations.triton.launch:_choose_workaround", "_diagnosis.exceptions:classify")


def compiled_graphs():
    package = "_integrations.compile"
    steps = (
        f"{package}.eager_graph:Snapshot",
        f"{package}.eager_graph:eager_forward",
        "_diagnosis.exceptions:classify",
    )
    check(lambda: torch.compile(lambda x: x.sin() + 1)(torch.ones(2)), *steps)
    view = f"{package}.cuda_graphs:why_unusable"
    check(lambda: torch.compile(lambda x: x.t())(torch.ones(2, 3)), steps[0], view)  # this needs no compiler


def scopes():
    check(lambda: gpuguard.guard(torch.ones, fallback=print)(2), "_scope.savepoint:Savepoint")
