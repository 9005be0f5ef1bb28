"""The statements that a module skipped at its import because it found flash-attn absent.

Running them later, with our functions in the package's place, leaves the module as it would be beside the package.
That is done only where it can repeat no side effect, and leaves no part of the module believing the package absent.
"""

import ast
import inspect
import re
import symtable
from collections.abc import Iterator, Mapping, Set
from types import ModuleType
from typing import NamedTuple

from gpuguard._core.ladder import CannotApply

_PACKAGES = ("flash_attn", "flash_attn_interface")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_HARMLESS_STATEMENTS = (
    *(ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.ClassDef, ast.FunctionDef),
    *(ast.If, ast.Try, ast.Expr, ast.Pass, ast.Raise),
)
_HARMLESS_CALL = re.compile(r"is_\w+_available|find_spec|signature|list|set|tuple|bool|hasattr|getattr|globals")

_Statements = dict[ast.stmt, list[ast.AST]]


class Skipped(NamedTuple):
    statements: list[ast.stmt]
    names: set[str]  # those that the statements bind
    asks_again: bool  # its models call the look-ups as they run
    unpads_to_four: bool  # `unpad_input` gained a fifth result in flash-attn 2.7


def source_of(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        if any("flash_attn" in name for name in vars(module)):
            raise CannotApply(f"the source of {module.__name__}, which uses flash-attn, cannot be read") from None
        return ""


def find(module: ModuleType, look_ups: Set[str], supplied: Mapping[str, ModuleType], elsewhere: Set[str]) -> Skipped:
    """`look_ups` name the functions that say whether the package is there, and `supplied` are our modules.

    `elsewhere` are the names that change in the files which this one may import.
    """
    source = source_of(module)
    tree = ast.parse(source if "flash_attn" in source or elsewhere else "")
    affected = dict(_affected(tree, look_ups, supplied, elsewhere))
    if module.__name__ == "__main__":  # nobody imports from a script, and its own course is not the model's concern
        affected = _needed_by_classes(affected, source)
    for nodes in affected.values():
        _check_harmless(module, nodes, look_ups, supplied)
    at_import = set(_run_at_import(tree))
    for node in ast.walk(tree):
        if node not in at_import and any(_is_attention(name, supplied) for name in _flash_imports(node)):
            raise CannotApply(f"{_place(module, node)} imports flash-attn inside a function")
    in_classes = [node for each in tree.body if isinstance(each, ast.ClassDef) for node in ast.walk(each)]
    return Skipped(
        [_WithoutMessages().visit(statement) for statement in affected],
        {name for nodes in affected.values() for name in _bound_by(nodes)} - look_ups,
        asks_again=bool(affected or look_ups & _read_by(in_classes)),
        unpads_to_four=any(map(_unpads_to_four, ast.walk(tree))),
    )


def run(module: ModuleType, skipped: Skipped) -> None:
    code = ast.Module(skipped.statements, [])
    exec(compile(code, getattr(module, "__file__", module.__name__), "exec"), vars(module))


def _affected(
    tree: ast.Module, look_ups: Set[str], supplied: Mapping[str, ModuleType], elsewhere: Set[str]
) -> Iterator[tuple[ast.stmt, list[ast.AST]]]:
    """Each statement that would have gone otherwise beside the package, with those of its nodes that it runs."""
    changed = {*look_ups, *elsewhere}
    for statement in tree.body:
        nodes = list(_run_at_import(statement))
        imported = [name for node in nodes for name in _flash_imports(node)]
        if imported and not any(_is_supplied(name, supplied) for name in imported):
            continue  # a fused loss or norm, for which the module has its own way round
        taken = {node.name for node in nodes if isinstance(node, ast.alias)}
        if imported or changed & _read_by(nodes) or elsewhere & taken or (elsewhere and "*" in taken):
            changed |= _bound_by(nodes)
            yield statement, nodes


def _needed_by_classes(affected: _Statements, source: str) -> _Statements:
    """Those that bind a global which a class reads, itself or through the script's functions."""
    scopes = _with_inner_scopes(symtable.symtable(source, "script", "exec"))
    reached: list[symtable.SymbolTable] = [scope for scope in scopes if isinstance(scope, symtable.Class)]
    needed: set[str] = set()
    for scope in reached:  # it grows meanwhile
        symbols = (symbol for inner in _with_inner_scopes(scope) for symbol in inner.get_symbols())
        needed |= {symbol.get_name() for symbol in symbols if symbol.is_global()}
        reached += [each for each in scopes if each.get_name() in needed and each not in reached]
    kept = []
    for statement, nodes in reversed(affected.items()):
        if isinstance(statement, ast.ClassDef) or needed & _bound_by(nodes):
            needed |= _read_by(nodes)
            kept.append((statement, nodes))
    return dict(reversed(kept))


def _with_inner_scopes(scope: symtable.SymbolTable) -> list[symtable.SymbolTable]:
    return [scope, *(inner for child in scope.get_children() for inner in _with_inner_scopes(child))]


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        is_body = isinstance(node, _FUNCTIONS) and (isinstance(child, ast.stmt) or child is node.body)
        if not is_body:
            yield from _run_at_import(child)


def _flash_imports(node: ast.AST) -> list[str]:
    """As dotted names."""
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and not node.level:
        names = [f"{node.module}.{alias.name}".removesuffix(".*") for alias in node.names]
    else:
        return []
    return [name for name in names if name.partition(".")[0] in _PACKAGES]


def _is_supplied(name: str, supplied: Mapping[str, ModuleType]) -> bool:
    module, _, attribute = name.rpartition(".")
    return name in supplied or hasattr(supplied.get(module), attribute)


def _is_attention(name: str, supplied: Mapping[str, ModuleType]) -> bool:
    return _is_supplied(name, supplied) and name.rpartition(".")[2].startswith("flash_attn")


def _read_by(nodes: list[ast.AST]) -> set[str]:
    """An attribute counts too, for `utils.is_flash_attn_2_available()`."""
    used = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in used}


def _bound_by(nodes: list[ast.AST]) -> set[str]:
    """`TABLE["flash"] = ...` counts as binding `TABLE`."""
    members = {each for node in nodes if isinstance(node, ast.ClassDef) for each in ast.walk(node) if each is not node}
    outside = [node for node in nodes if node not in members]
    defined = {node.name for node in outside if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    imported = {node.asname or node.name.partition(".")[0] for node in outside if isinstance(node, ast.alias)}
    targets = (node for node in outside if isinstance(getattr(node, "ctx", None), ast.Store))
    return defined | imported | {each.id for node in targets for each in ast.walk(node) if isinstance(each, ast.Name)}


def _check_harmless(
    module: ModuleType, nodes: list[ast.AST], look_ups: Set[str], supplied: Mapping[str, ModuleType]
) -> None:
    messages = {each for node in nodes if _is_message(node) for each in ast.walk(node)}
    for node in (each for each in nodes if each not in messages):
        if isinstance(node, ast.Try):
            tried = [name for each in node.body for name in _flash_imports(each)]
            lacking = [name for name in tried if not _is_supplied(name, supplied)]
            if lacking and any(_is_attention(name, supplied) for name in tried):
                raise CannotApply(f"{_place(module, node)} also needs {lacking[0]}")
        is_other_call = isinstance(node, ast.Call) and not _is_harmless(_called(node), look_ups)
        is_other_statement = isinstance(node, ast.stmt) and not isinstance(node, _HARMLESS_STATEMENTS)
        if is_other_call or is_other_statement or (isinstance(node, ast.ClassDef) and node.decorator_list):
            raise CannotApply(f"{_place(module, node)} has already acted on the absence of flash-attn")


def _is_harmless(function: str, look_ups: Set[str]) -> bool:
    return function in look_ups or bool(_HARMLESS_CALL.fullmatch(function))


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_message(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _called(node.value).startswith(("print", "warn", "info", "debug", "error"))
    return isinstance(node, ast.Raise)  # making an exception does nothing


class _WithoutMessages(ast.NodeTransformer):
    """They would say that the package is there, or say again that a part of it is not."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node) if _is_message(node) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        return node


def _unpads_to_four(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and _called(node.value) == "unpad_input"):
        return False
    return [type(target) for target in getattr(node.targets[0], "elts", ())] == [ast.Name] * 4


def _place(module: ModuleType, node: ast.AST) -> str:
    return f"line {getattr(node, 'lineno', 1)} of {module.__file__}"
