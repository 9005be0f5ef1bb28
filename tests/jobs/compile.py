"""torch.compile where Inductor fails. Every result is compared with the same model, never compiled."""

import copy
import gc
import io
import os
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard._integrations.compile import guard
from tests.jobs.scenarios import actions

FELL_BACK = {("no-compiler", "fell-back")}


class Net(nn.Module):
    """A repeated forward pass would show in its statistics, its random numbers and its input."""

    def __init__(self, graph_break=False, dropout=0.25):
        super().__init__()
        self.norm, self.first, self.second = nn.BatchNorm1d(6), nn.Linear(6, 8), nn.Linear(8, 2)
        self.graph_break, self.dropout = graph_break, nn.Dropout(dropout)

    def forward(self, x):
        x = self.dropout(self.norm(x.mul_(2)))
        if self.graph_break:
            torch._dynamo.graph_break()
        return self.second(self.first(x).softmax(-1).sin())


def train(model, batch_sizes=(4, 4), device="cpu", before_backward=lambda: None):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    for size in batch_sizes:
        optimizer.zero_grad()
        batch = torch.randn(size, 6).to(device)
        loss = model(batch).square().mean()
        before_backward()
        loss.backward()
        optimizer.step()
        seen += [batch, loss.detach(), *(parameter.grad for parameter in model.parameters())]
    return [*seen, *model.state_dict().values(), torch.rand(1)]


def compare(reference, compile=torch.compile, **training):
    assert_close(train(compile(copy.deepcopy(reference)), **training), train(reference, **training))


def fullgraph():
    compare(Net(), lambda model: torch.compile(model, fullgraph=True))
    assert actions() == FELL_BACK


def after_a_graph_break():
    compare(Net(graph_break=True))
    assert actions() == FELL_BACK


def on_recompiles():
    compare(Net(), batch_sizes=(4, 5, 7))
    assert actions() == FELL_BACK


def module_compile():
    compare(Net(), lambda model: model.compile() or model)
    assert actions() == FELL_BACK


def checkpointing_with_dropout():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.5), nn.Tanh(), nn.Linear(64, 2))

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    compare(Checkpointed())
    model, saved = torch.compile(Checkpointed()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        for _ in range(2):  # tracing saves tensors too
            saved.clear()
            model(torch.randn(4, 6))
    assert (4, 64) not in saved
    assert actions() == FELL_BACK


def the_object_is_torchs_own():
    model = torch.compile(nn.Linear(2, 2))
    assert type(model) is torch._dynamo.OptimizedModule
    assert model.eval() is model
    clone = copy.deepcopy(model)
    nn.init.zeros_(clone.weight)
    assert_close(clone(torch.ones(2)), clone.bias)
    torch.save(model.state_dict(), io.BytesIO())


def user_bugs_surface():
    def broken_backend(graph, inputs):
        raise KeyError("mine")

    def broken_pass(graph):
        raise ZeroDivisionError("mine")

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="mine"):
        torch.compile(lambda x: x + 1, backend=broken_backend)(torch.ones(2))
    with pytest.raises(torch._dynamo.exc.TorchRuntimeError):
        torch.compile(lambda x: x @ x, fullgraph=True)(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="Unrecognized mode"):
        torch.compile(lambda x: x, mode="fastest")
    if hasattr(torch._inductor.config, "pre_grad_custom_pass"):
        with (
            torch._inductor.config.patch(pre_grad_custom_pass=broken_pass),
            pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="mine"),
        ):
            torch.compile(lambda x: x + 2)(torch.ones(2))
    assert not actions()


def strict_gets_past_dynamo():
    for mode in ("strict", "repair"):
        with (
            torch._dynamo.config.patch(suppress_errors=True),
            gpuguard.guard(mode=mode),
            pytest.raises(gpuguard.GuardError) as caught,
        ):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(4))
        assert caught.value.diagnosis.code == "no-compiler"
        assert "compiler" in str(caught.value.__cause__)


def a_cached_graph_obeys_the_next_scope():
    function = torch.compile(lambda x: x.cos() * 2)
    assert_close(function(torch.zeros(2)), torch.full((2,), 2.0))
    with gpuguard.guard(mode="strict"), pytest.raises(gpuguard.GuardError):
        function(torch.zeros(2))
    assert_close(function(torch.zeros(2)), torch.full((2,), 2.0))


class Strict(nn.Module):
    def __init__(self, graph_break=False):
        super().__init__()
        self.graph_break = graph_break

    @gpuguard.guard(mode="strict")
    def forward(self, x):
        if self.graph_break:
            torch._dynamo.graph_break()
        return x.sin() + 1


def a_decorated_forward_keeps_its_mode():
    inlined, broken = Strict(), Strict(graph_break=True)
    for function, whole in ((Strict(), True), (lambda x: inlined(x), True), (lambda x: broken(x), False)):
        torch._dynamo.reset()
        with pytest.raises(gpuguard.GuardError):
            torch.compile(function, fullgraph=whole)(torch.ones(4))
    assert {event["scope"] for event in gpuguard.report()["events"]} == {"Strict.forward"}


def a_traced_with_block_keeps_its_mode():
    def function(x):
        with gpuguard.guard(mode="strict"):
            return x.sin() + 1

    with pytest.raises(gpuguard.GuardError):
        torch.compile(function, fullgraph=True)(torch.ones(4))


def a_lenient_scope_wins_in_a_strict_process():
    lenient = gpuguard.guard(mode="fallback")(lambda x: x.exp() + 1)
    gpuguard.configure(mode="strict")
    try:
        assert_close(torch.compile(lenient)(torch.zeros(2)), torch.full((2,), 2.0))
    finally:
        gpuguard.configure(mode="fallback")


def an_off_scope_gets_torchs_error():
    with gpuguard.guard(mode="off"), pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(lambda x: x.tan() + 1)(torch.ones(4))
    assert not actions()


def many_decorated_functions_all_compile():
    graphs = []
    for number in range(12):  # more than Dynamo's limit for one code object
        namespace = {}
        exec(f"def function(x): return x + {number}", namespace)
        decorated = gpuguard.guard(namespace["function"], fallback=print)
        compiled = torch.compile(decorated, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        assert compiled(torch.zeros(1)) == number
    assert len(graphs) == 12


def the_decorator_survives_export_and_fx():
    assert_close(torch.fx.symbolic_trace(Strict())(torch.zeros(2)), torch.ones(2))
    if hasattr(torch.compiler, "is_dynamo_compiling"):
        for strict in (True, False):
            exported = torch.export.export(Strict(), (torch.zeros(2),), strict=strict)
            assert_close(exported.module()(torch.zeros(2)), torch.ones(2))


def the_failure_is_paid_for_once():
    torch.compile(lambda x: x.sinh() + 1)(torch.ones(4))
    attempts = torch._dynamo.utils.counters["aot_autograd"]["total"]
    assert_close(torch.compile(lambda x: x.cosh() + 1)(torch.zeros(1)), torch.tensor([2.0]))
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] == attempts


def no_input_is_kept_alive():
    function, batch = torch.compile(lambda x: x.log1p() * 3), torch.ones(4)
    with gpuguard.guard(mode="strict"), pytest.raises(gpuguard.GuardError):
        function(batch)
    reference = weakref.ref(batch)
    del batch
    gc.collect()
    assert reference() is None


# ---- With a compiler that stops working between the forward and the backward pass ----


def break_compiler():
    Path(os.environ["TORCHINDUCTOR_CACHE_DIR"] + ".out-of-memory").touch()


def mend_compiler():
    Path(os.environ["TORCHINDUCTOR_CACHE_DIR"] + ".out-of-memory").unlink(missing_ok=True)


def backward_falls_back():
    from torch._inductor import config

    config.cpp.vec_isa_ok = False  # torch 2.1 has no variable for it
    mend_compiler()
    compare(Net(dropout=0), lambda model: torch.compile(model, fullgraph=True), before_backward=break_compiler)
    assert actions() == {("host-compile-failed", "fell-back")}
    assert "backward" in gpuguard.report()["events"][0]["where"][0]


def an_eager_backward_tells_the_manager_of_cuda_graphs():
    from torch._inductor import compile_fx, cudagraph_trees

    def after_a_captured_forward(*args, **kwargs):  # Inductor notes the device only for a graph on a card
        kwargs["boxed_forward_device_index"] = compile_fx.BoxedDeviceIndex(0)
        return guarded(*args, **kwargs)

    def spy(*args):
        nonlocal guarded
        guarded = make_guard(*args)
        return after_a_captured_forward

    mend_compiler()
    guarded, make_guard = None, guard._guard_backward
    with mock.patch.object(guard, "_guard_backward", spy), mock.patch.object(cudagraph_trees, "get_manager") as find:
        loss = torch.compile(lambda x: x.tanh().exp())(torch.ones(4, requires_grad=True)).sum()
        break_compiler()
        loss.backward()
    find.return_value.set_to_running_backward.assert_called_once()


def backward_keeps_the_scopes_mode():
    mend_compiler()
    loss = torch.compile(Strict())(torch.ones(4, requires_grad=True)).sum()
    break_compiler()
    errors = []

    def backward():  # as on CUDA, whose backward pass has a thread of its own
        with pytest.raises(gpuguard.GuardError) as caught:
            loss.backward()
        errors.append(caught.value)

    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()
    assert errors[0].diagnosis.code == "host-compile-failed"


def backward_that_redraws_random_numbers_is_refused():
    def block(x):
        return nn.functional.dropout(x, 0.5).sin()

    mend_compiler()
    x = torch.ones(64, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    break_compiler()
    try:
        y.sum().backward()
    except Exception as error:
        assert "random numbers" in error.__notes__[-1]  # noqa: PT017 - some releases save the mask instead
    else:
        assert_close(x.grad, (y != 0) * 2 * torch.tensor(2.0).cos())


# ---- Whole jobs ----


def train_on(device):
    """Whether the values are those of the same model on the CPU, never compiled."""
    reference = Net(dropout=0)
    got = train(torch.compile(copy.deepcopy(reference).to(device)), device=device)
    return all(torch.allclose(a.cpu(), b, atol=1e-5) for a, b in zip(got[:-1], train(reference), strict=False))


def one_kernel(in_workers=False):
    if in_workers:
        from torch._inductor import async_compile

        pool = async_compile.AsyncCompile.process_pool()
        async_compile.AsyncCompile.warm_pool()
        pool.ready_future.result(timeout=300)
    torch.compile(lambda x: x.softmax(-1).sin())(torch.ones(4, 64, device="cuda"))


def reduce_overhead():
    def function(x):
        return x.sin() + 1

    x, compiled = torch.ones(4, device="cuda"), torch.compile(function, mode="reduce-overhead")
    for _ in range(3):
        compiled(x)
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError):
        compiled(x)


def key_the_cache():
    """Inductor does this for every graph, and tries to start CUDA on the way."""
    from torch._inductor.codecache import CacheBase

    CacheBase.get_system()
