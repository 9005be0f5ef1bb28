"""vLLM's compile step, with adaptors of the same shape around the real Inductor. The package itself is over 1 GB."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gpuguard
from tests.jobs.scenarios import actions

INTERFACE = """
from torch._inductor.compile_fx import compile_fx


class InductorAdaptor:
    attempts = 0

    def compile(self, graph, inputs, options, shape=None, key=None):
        InductorAdaptor.attempts += 1
        return compile_fx(graph, inputs, config_patches=options), "handle"

    def load(self, handle, graph, inputs, index, shape=None):
        return compile_fx(graph, inputs)


class EagerAdaptor:
    def compile(self, graph, inputs, options, shape=None, key=None):
        return graph, None
"""
package = Path("site", "vllm", "compilation")
package.mkdir(parents=True, exist_ok=True)
(package / "compiler_interface.py").write_text(INTERFACE)
sys.path.insert(0, str(Path("site").resolve()))
Adaptor = importlib.import_module("vllm.compilation.compiler_interface").InductorAdaptor


def serve(options=None, is_cached=False, device="cpu"):
    """Return each piece with its handle. Without a C++ compiler, Inductor can build no graph for the CPU."""
    pieces = []

    def backend(graph, inputs):
        if is_cached:
            pieces.append((Adaptor().load("handle", graph, inputs, 0), None))
        else:
            pieces.append(Adaptor().compile(graph, inputs, options))
        return pieces[-1][0]

    def model(x, cache):
        cache.add_(x.sin())
        torch._dynamo.graph_break()
        return (cache * 2).softmax(-1)

    x, cache = torch.randn(3, 8), torch.ones(3, 8).to(device)
    got = torch.compile(model, backend=backend)(x.to(device), cache)
    assert_close(got.cpu(), ((1 + x.double().sin()) * 2).softmax(-1).float())
    assert_close(cache.cpu(), 1 + x.sin())
    return pieces


def the_eager_step_takes_every_piece():
    assert [handle for _, handle in serve()] == [None, None]
    assert actions() == {("no-compiler", "fell-back")}
    assert Adaptor.attempts == 1


def a_cached_graph_that_cannot_be_loaded():
    assert len(serve(is_cached=True)) == 2
    assert actions() == {("no-compiler", "fell-back")}


def a_model_with_an_eager_piece_is_not_saved():
    """vLLM saves the pieces that have `serialize`, and saves nothing if one raises."""
    for piece, _ in serve():
        with pytest.raises(RuntimeError, match="uncompiled"):
            piece.serialize()


def graphs_for_the_card_stay_compiled():
    serve()
    assert [handle for _, handle in serve(device="cuda")] == ["handle", "handle"]
    assert actions() == {("no-compiler", "fell-back"), ("no-compiler", "repaired")}


def repair_mode_refuses():
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError, match="no-compiler"):
        serve()


def a_wrong_option_is_the_users():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no_such_option"):
        serve({"no_such_option": 1})
    assert not actions()
