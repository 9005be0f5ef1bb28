"""Every private name of torch and Triton that the source uses exists in this lane's release."""

import ast
import functools
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
from packaging.version import Version

from gpuguard._machine.packages import installed_version
from tests.support.sources import imported_names, modules

pytestmark = pytest.mark.stack

LIBRARIES = ("torch", "triton")
# Names that only a newer torch has, with the first lane that does. The code that uses each is out of reach before.
NEWER = {
    "_scaled_dot_product_cudnn_attention": (2, 6),
    "_set_sdp_priority_order": (2, 6),
    "_enter_inference_mode": (2, 6),
    "_FrameAction": (2, 8),
    "_FrameExecStrategy": (2, 8),
}
PYTHONS_OWN = {
    "_replace",
    "_asdict",
    "_fields",
    "_make",
    "_getframe",
    "_current_frames",
    "_exit",
    "_run_module_as_main",
    "_setprofileallthreads",
    "_lru_cache_wrapper",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_gpuguard")


@functools.cache
def asked_about(tree):
    """The names that a module tests for, with `hasattr`, `getattr` and a default, `get` or `in`."""
    asked = []
    for node in ast.walk(tree):
        function = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        if function in ("hasattr", "get") or (function == "getattr" and len(node.args) == 3):
            asked += node.args
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            asked.append(node.left)
    return {node.value for node in asked if isinstance(node, ast.Constant)}


def is_excused(name, tree):
    return name in asked_about(tree) or Version(installed_version("torch")).release[:2] < NEWER.get(name, ())


def first_missing(dotted):
    first, *parts = dotted.split(".")
    value = importlib.import_module(first)
    for part in parts:
        try:
            value = getattr(value, part, None) or importlib.import_module(f"{value.__name__}.{part}")
        except (ImportError, AttributeError):
            return None if hasattr(value, part) else part
    return None


def dotted_names(tree):
    aliases = {library: library for library in LIBRARIES} | dict(imported_names(tree))
    yield from aliases.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.removeprefix("self._").partition(".")
            yield f"{aliases.get(first, first)}.{rest}"


def checked_modules():
    # Triton 2 is only diagnosed.
    has_triton = Version(installed_version("triton")).major >= 3
    return {name: tree for name, tree in modules().items() if has_triton or not re.search("triton|_executor", name)}


def test_dotted_names_resolve():
    missing = {
        f"{dotted} in {module}"
        for module, tree in checked_modules().items()
        for dotted in set(dotted_names(tree))
        if dotted.partition(".")[0] in LIBRARIES and any(map(is_private, dotted.split(".")))
        if (name := first_missing(dotted)) and not is_excused(name, tree)
    }
    assert not missing, "\n".join(sorted(missing))


@functools.cache
def known_words():
    """The private words in the libraries' source, and the names that our own source defines."""
    words = set()
    for library in (*LIBRARIES, "xformers"):
        for path in Path(importlib.util.find_spec(library).origin).parent.rglob("*.py*"):
            if path.suffix in (".py", ".pyi") and "testing" not in path.parts:
                words.update(map(bytes.decode, re.findall(rb"\b_\w+", path.read_bytes())))
    import torch

    for owner in (torch._C, torch._C._functorch, torch._C._autograd, torch._C._dynamo.eval_frame, torch.Tensor):
        words.update(dir(owner))
    for tree in modules().values():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) or isinstance(getattr(node, "ctx", 0), ast.Store):
                words.update(getattr(node, field, None) for field in ("name", "attr", "id"))
    return words | PYTHONS_OWN


def test_attributes_of_their_objects_occur_in_their_source():
    """For `operator._op_dk` and the like, whose owner cannot be read from our source."""
    missing = {
        f"{node.attr} in {module}"
        for module, tree in checked_modules().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in known_words()
        if not is_excused(node.attr, tree)
    }
    assert not missing, "\n".join(sorted(missing))
