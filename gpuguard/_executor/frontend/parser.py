"""A parser for MLIR's generic form, in which every op reads `results = "name"(operands) <{attributes}> : types`."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ..errors import NotExecutable
from .ir import Block, Op, Region, Type

_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_HEAD = re.compile(r'(?:(?P<results>%.*?) = )?"(?P<name>\d+)"\((?P<operands>[^)]*)\)(?:\[(?P<successors>[^]]*)\])?')
_BLOCK = re.compile(r"(\^\w+)(?:\((.*)\))?:")
_TYPE = re.compile(
    r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(\w+)(?:, \"?\d+\"?)?>*"
)  # a pointer may name its address space


def parse(text: str) -> Op:
    """Return the module."""
    module = _Parser(text).module()
    _rename(module.regions[0], {}, itertools.count())
    return module


def _rename(region: Region, outer: dict[str, str], serials: Iterator[int]) -> None:
    """MLIR reuses names in sibling regions. Here every value has its own."""
    ops, serial = [op for block in region for op in block.ops], next(serials)
    definitions = [*(block.arguments for block in region), *(op.results for op in ops)]
    scope = outer | {name: f"{name}.{serial}" for names in definitions for name in names}
    for names in (*definitions, *(op.operands for op in ops)):
        names[:] = [scope[name] for name in names]
    for nested in (nested for op in ops for nested in op.regions):
        _rename(nested, scope, serials)


class _Parser:
    def __init__(self, text: str) -> None:
        # Strings can hold any punctuation, so each is first replaced by its number.
        self._strings: list[str] = []
        lines = [line.partition("//")[0].strip() for line in _STRING.sub(self._set_aside, text).splitlines()]
        self._aliases = {line.partition(" = ")[0]: line.partition(" = ")[2] for line in lines if line[:1] == "#"}
        self._lines: Iterator[str] = (line for line in lines if line and line[0] != "#")

    def module(self) -> Op:
        return self._op(next(self._lines))

    def _set_aside(self, match: re.Match[str]) -> str:
        self._strings.append(_ESCAPE.sub(_unescape, match[1].encode()).decode(errors="replace"))
        return f'"{len(self._strings) - 1}"'

    def _op(self, line: str) -> Op:
        head = _HEAD.match(line)
        if not head:
            raise NotExecutable("this Triton release's way of printing IR")
        op = Op(
            self._strings[int(head["name"])],
            _split(head["operands"]),
            _result_names(head["results"] or ""),
            _split(head["successors"] or ""),
        )
        rest = line[head.end() :]
        if rest.endswith("({"):
            rest, closing = rest.removesuffix("({"), "}, {"
            while closing == "}, {":
                region, closing = self._region()
                op.regions.append(region)
            rest += closing.removeprefix("})")
        op.location = self._locate(rest.partition(" loc(")[2])
        attributes, _, signature = _LOCATION.sub("", rest).rpartition(" : (")
        for group in _split(attributes, " "):
            for entry in _split(group.removeprefix("<").removesuffix(">")[1:-1]):
                name, _, value = entry.partition(" = ")
                op.attributes[name] = self._attribute(value)
        operands, _, results = signature.partition(") -> ")
        op.operand_types = [_type(text) for text in _split(operands)]
        op.result_types = [_type(text) for text in _split(results.strip("()"))]
        return op

    def _region(self) -> tuple[Region, str]:
        """Return the blocks, and the line that closes them."""
        blocks: Region = []
        while not (line := next(self._lines)).startswith("}"):
            if header := _BLOCK.match(_LOCATION.sub("", line)):
                arguments = [argument.split(": ", 1) for argument in _split(header[2] or "")]
                blocks.append(Block(header[1], [name for name, _ in arguments], [_type(kind) for _, kind in arguments]))
            else:
                blocks = blocks or [Block()]
                blocks[-1].ops.append(self._op(line))
        return blocks, line

    def _attribute(self, text: str) -> Any:
        """Numbers in decimal, flags, strings and arrays become Python's own; the rest stays text."""
        if text.startswith("array<"):
            return tuple(int(item) for item in _split(text[:-1].partition(":")[2]))
        text = text.partition(" : ")[0].removeprefix("@")
        if text.startswith("dense<"):
            text = text.removeprefix("dense<").removesuffix(">")
        elif text.startswith('"'):
            return self._strings[int(text.strip('"'))]
        if re.fullmatch(r"-?\d+", text):
            return int(text)
        if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
            return float(text)
        return {"true": True, "false": False, "": True}.get(text, text)

    def _locate(self, text: str) -> str:
        """The innermost file and line behind a location, which may be an alias, a name or a call site."""
        for match in re.finditer(r'"(\d+)":(\d+)|#loc\d*', text):
            if match[1]:
                return f"{self._strings[int(match[1])]}:{match[2]}"
            if found := self._locate(self._aliases.get(match[0], "")):
                return found
        return ""


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1]


def _split(text: str, separator: str = ",") -> list[str]:
    """Split at the separators that no bracket encloses."""
    return list(_parts(text, separator))


@functools.lru_cache(maxsize=4096)  # types and attributes repeat, within a kernel and between its specialisations
def _parts(text: str, separator: str) -> tuple[str, ...]:
    parts, depth, start = [], 0, 0
    for match in re.finditer(r"->|[][<>(){}]|" + separator, text):
        if match[0] == separator and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
        depth += (match[0] in "<([{") - (match[0] in ">)]}")
    return tuple(part.strip() for part in (*parts, text[start:]) if part.strip())


def _result_names(text: str) -> list[str]:
    names = []
    for group in _split(text):
        name, _, count = group.partition(":")
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names


@functools.cache
def _type(text: str) -> Type:
    match = _TYPE.fullmatch(text)
    if not match:
        return Type(text)  # which has no carrier, and is refused with the op that uses it
    return Type(match[3], tuple(int(size) for size in (match[1] or "").split("x") if size), bool(match[2]))
