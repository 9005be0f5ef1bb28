"""The package's own source, parsed."""

import ast
import functools
import importlib.util

from tests.support.machine import ROOT


@functools.cache
def modules():
    """Each module's dotted name, and its syntax tree."""
    found = {}
    for path in sorted((ROOT / "gpuguard").rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = tree = ast.parse(path.read_bytes())
        tree.package = name.rpartition(".")[0]
    return found


def imported_names(tree):
    """Yield (what it is called here, its dotted name) for every import, also within a function or only for types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), tree.package)
            yield from ((alias.asname or alias.name, f"{base}.{alias.name}") for alias in node.names)
