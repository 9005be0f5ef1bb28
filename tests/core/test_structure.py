"""The direction of imports, as docs/architecture.md gives it."""

import ast
import graphlib
import re

import pytest

from gpuguard._integrations import INTEGRATIONS
from tests.support.machine import ROOT
from tests.support.sources import imported_names, modules


def imports():
    def module_of(name):
        return name if name in modules() else name.rpartition(".")[0]

    return {
        name: {module_of(target) for _, target in imported_names(tree) if target.startswith("gpuguard.")}
        - {name, "gpuguard"}  # for its version
        for name, tree in modules().items()
        if name not in ("gpuguard", "gpuguard.__main__")
    }


def documented_layers():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`_.*?) \|", text.partition("\n## ")[0], re.MULTILINE)
    return {part: row for row, cell in enumerate(cells) for part in re.findall(r"`(\w+)", cell)}


# A package's folder spans the layers: each kind of module in it lies with those that load it.
KINDS = {"builds": "_compat", "rules": "_compat", "files": "_machine", "causes": "_diagnosis"}


def layer_of(name):
    top, *below = name.split(".")[1:]
    is_in_a_packages_folder = top == "_packages" and len(below) > 1
    return KINDS.get(below[1], "_integrations") if is_in_a_packages_folder else top


def test_a_folder_imports_only_from_those_above_it():
    layers = documented_layers()
    assert set(layers) == set(map(layer_of, imports()))
    upward = [
        (name, target)
        for name, targets in imports().items()
        for target in targets
        if layers[layer_of(target)] > layers[layer_of(name)]
    ]
    assert upward == []


def test_there_are_no_cycles():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # it raises CycleError, which names one
    assert set(order) >= set(imports())


def test_a_guard_imports_another_only_where_it_builds_on_that():
    def folder(name):
        return re.match(r"gpuguard\.(?:_integrations|_packages)\.(?!profile|others|drift)(\w+)|", name)[1]

    pairs = {(folder(name), folder(target)) for name, targets in imports().items() for target in targets}
    assert {pair for pair in pairs if all(pair) and pair[0] != pair[1]} == {
        ("compile", "triton"),  # Inductor's kernels are Triton's
        ("vllm", "compile"),
        ("lightning", "hiding"),
        ("ctranslate2", "cuda_libraries"),
        ("onnxruntime", "cuda_libraries"),
        ("shown_errors", "tracebacks"),
        ("comfyui", "shown_errors"),
        ("mmcv", "hiding"),
        *((name, "extensions") for name in ("torchvision", "groundingdino", "mmcv", "flashinfer", "deepspeed")),
        ("flash_attn", "diffusers"),
        ("sageattention", "diffusers"),
    }


@pytest.mark.parametrize("word", ["Step", "Call", "Plan", "Run", "Trial"])
def test_a_general_word_names_one_type(word):
    def defined_by(node):
        return getattr(node.targets[0] if isinstance(node, ast.Assign) else node, "id", getattr(node, "name", ""))

    homes = [name for name, tree in modules().items() if word in (defined_by(n).lstrip("_") for n in tree.body)]
    assert len(homes) <= 1


def test_the_core_names_no_guarded_library():
    libraries = {integration.site for integration in INTEGRATIONS} - {"compile", "device"}  # these two are plain words
    for name, tree in modules().items():
        if name.startswith("gpuguard._core"):
            assert not libraries & set(re.findall(r"[a-z_]+", ast.unparse(tree).lower())), name


def test_only_the_policy_compares_modes():
    for name, tree in modules().items():
        comparisons = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Compare))
        assert [text for text in comparisons if re.search(r"mode.*'(strict|fallback)'", text)] == [], name
