"""A release that adds an argument works as it does without the guard."""

import ast
import functools

import pytest

from gpuguard._core.parameters import Parameter
from tests.support.sources import modules


def test_no_wrapper_in_the_source_restates_a_signature():
    """This reaches the libraries that no lane has. `test_private_names` looks at the patches that really go in."""

    def takes_any_arguments(given):
        return given.vararg and given.kwarg and len(given.posonlyargs) <= 1 and not given.args + given.kwonlyargs

    restating = [
        f"{node.name} in {module}"
        for module, tree in modules().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and any("wraps(" in ast.unparse(each) for each in node.decorator_list)
        if not takes_any_arguments(node.args)
    ]
    assert not restating


@pytest.mark.thorough
def test_a_new_keyword_reaches_every_wrapped_function_of_a_healthy_job(machine):
    outcome = machine(gpu="rtx3060").run("wrappers:with_a_new_keyword_everywhere")
    received, lost = outcome.value
    assert not lost
    assert {"FileCacheManager.__init__", "Autotuner._bench", "compile_fx", "AsyncCompile.triton"} <= set(received)
    assert outcome.is_silent


def test_a_parameter_is_found_where_this_release_has_it():
    def put(self, added_later, data, filename="default", *, binary=True):
        return filename, binary

    filename, binary = Parameter(put, "filename", 2), Parameter(put, "binary", 3)
    assert filename.value((0, 1, 2, "given"), {}) == filename.value((0, 1, 2), {"filename": "given"}) == "given"
    assert filename.value((0, 1, 2), {}) is binary.value((0, 1, 2, "given"), {}) is None
    assert filename.call_with(put, (0, 1, 2, "given"), {"binary": False}, "other") == ("other", False)
    assert filename.call_with(put, (0, 1, 2), {"filename": "given"}, "other") == ("other", True)
    assert Parameter(functools.cache(put), "filename", 2).value((0, 1, 2, "given"), {}) == "given"
    assert Parameter(lambda *args, **kwargs: None, "filename", 2).value((0, 1, "given"), {}) == "given"
    with pytest.raises(TypeError, match="has no parameter path"):
        Parameter(put, "path", 2)
