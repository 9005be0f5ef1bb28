"""Inline PTX that only computes: straight-line code over registers, run for all elements at once."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...frontend.ir import Op, Type
from ..constants import Function
from ..integers import zero_extend
from . import conversions, floats, integers
from .registers import Instruction, Unsupported, as_bits, from_bits, low_bits, pack, unpack, width_of

# They order or delay what the executor runs in order anyway.
_WITHOUT_EFFECT = re.compile(r"(\.reg|\.pragma|fence|membar|nanosleep|griddepcontrol|(bar|barrier)(\.cta)?\.sync)\b")
_STATEMENT = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.]+)\s+(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_NAME = re.compile(r"[A-Za-z_%$][\w$]*")


class _Statement(NamedTuple):
    condition: str | None
    instruction: Instruction
    target: str
    sources: list[str]
    compute: Callable[..., Tensor | list[Tensor]]


def _parse(text: str) -> list[_Statement]:
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    declared = [name for names in re.findall(r"\.reg\s*\.\w+\s([^;]*)", text) for name in _NAME.findall(names)]
    if len(set(declared)) < len(declared) and re.search(r"\{[^}]*\.reg[^}]*\{[^}]*\.reg", text):
        raise Unsupported  # an inner scope's register hides an outer one
    statements = []
    for line in filter(None, (line.lstrip("{} \t\r\n").rstrip() for line in text.split(";"))):
        if _WITHOUT_EFFECT.match(line):
            continue
        if not (match := _STATEMENT.fullmatch(line)):
            raise Unsupported
        instruction = Instruction.parse(match[2])
        target, *sources = (operand.strip() for operand in _OPERAND.findall(match[3]))
        compute = conversions.lookup(instruction) or floats.lookup(instruction) or integers.lookup(instruction)
        if compute is None or instruction.modifiers:  # a lookup takes the modifiers that it honours
            raise Unsupported
        statements.append(_Statement(match[1], instruction, target, sources, compute))
    return statements


class _Registers(dict[str, Tensor]):
    """Each holds its bits in int64, with zeros above its width."""

    def __init__(self, zero: Tensor) -> None:
        self.zero = zero

    def read(self, operand: str, kind: str) -> Tensor:
        if operand.startswith("{"):
            parts = [self.read(part.strip(), kind) for part in operand[1:-1].split(",")]
            return pack(parts, width_of(kind) // len(parts))
        if operand.startswith("!"):
            return self.read(operand[1:], kind) ^ 1
        if _NAME.fullmatch(operand):
            return self[operand]
        if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", operand, re.IGNORECASE) and kind in ("f32", "f64"):
            return as_bits(torch.full_like(self.zero, float(operand), dtype=floats.DTYPES[kind]))
        literal = re.sub(r"^0[fFdD]", "0x", operand).rstrip("uU")
        number = int(literal, 8 if re.fullmatch(r"-?0\d+", literal) else 0)
        return self.zero + ((number + 2**63) % 2**64 - 2**63)

    def run(self, statement: _Statement) -> None:
        condition, instruction, target, sources, compute = statement
        kind, names = instruction.types[-1], re.findall(r"[\w%$]+", target)
        result = compute(*(self.read(source, kind) for source in sources))
        if isinstance(result, Tensor):
            result = unpack(result, width_of(kind) // len(names), len(names)) if len(names) > 1 else [result]
        for name, value in zip(names, result[: len(names)], strict=True):
            if condition:
                value = torch.where(self.read(condition, "pred") != 0, value, self.get(name, self.zero))
            self[name] = value


def _per_register(kind: Type, group: int) -> int:
    """Triton puts several narrow elements of a group into one 32-bit register."""
    return min(max(4 // kind.dtype.itemsize, 1), group)


def _run(op: Op, statements: Sequence[_Statement], *operands: Tensor) -> Tensor:
    group, outputs = op.attributes["packed_element"], op.attributes.get("outputs", op.result_types)
    blocks = torch.broadcast_tensors(*operands) if operands else ()
    like = blocks[0] if blocks else torch.empty((1,) * (len(op.type.shape) + 1), device="cpu")
    inputs = []
    for block, kind in zip(blocks, op.operand_types, strict=True):
        bits = zero_extend(block.to(torch.int8)) if block.dtype is torch.bool else as_bits(block)
        columns = torch.nn.functional.pad(bits.reshape(-1), (0, -bits.numel() % group)).view(-1, group).unbind(1)
        count = _per_register(kind, group)
        inputs += [pack(columns[at : at + count], 8 * kind.dtype.itemsize) for at in range(0, group, count)]
    registers = _Registers(torch.zeros(-(-like.numel() // group), dtype=torch.int64, device=like.device))
    counts = [group // _per_register(kind, group) for kind in outputs]
    constraints = [text.strip() for text in op.attributes["constraints"].split(",") if not text.strip().startswith("~")]
    registers.update({f"${number}": registers.zero for number in range(sum(counts))})
    for number, value in enumerate(inputs, start=sum(counts)):
        registers[f"${number}"] = value
        if constraints[number].isdigit():  # it shares the register of that output
            registers[f"${constraints[number]}"] = value
    for statement in statements:
        registers.run(statement)
    chosen, width = op.attributes.get("output", 0), 8 * op.type.dtype.itemsize
    numbers = range(sum(counts[:chosen]), sum(counts[: chosen + 1]))
    parts = [part for n in numbers for part in unpack(registers[f"${n}"], width, _per_register(op.type, group))]
    bits = torch.stack(parts, 1).view(-1)[: like.numel()].view(like.shape)
    return low_bits(bits, 1).bool() if op.type.dtype is torch.bool else from_bits(bits, op.type.dtype)


def _single_instruction(op: Op, statements: Sequence[_Statement]) -> Function | None:
    """The usual use, to pick a fast or unfused float32 operation, needs no registers."""
    if len(statements) != 1 or op.attributes["packed_element"] != 1 or "outputs" in op.attributes:
        return None
    condition, instruction, target, sources, compute = statements[0]
    in_order = [target, *sources] == [f"${number}" for number in range(len(op.operands) + 1)]
    is_float32 = {kind.element for kind in (op.type, *op.operand_types)} == {*instruction.types} == {"f32"}
    return (
        compute.function if in_order and is_float32 and not condition and isinstance(compute, floats.OnBits) else None
    )


def function_for(op: Op) -> Function | None:
    if op.name != "tt.elementwise_inline_asm" or any(kind.is_pointer for kind in (op.type, *op.operand_types)):
        return None
    try:
        statements = _parse(op.attributes["asm_string"])
        function = functools.partial(_run, op, statements)
        # A trial finds special registers, addresses, labels and wrong operand counts before the kernel's first store.
        function(*(torch.zeros(1, dtype=kind.dtype, device="cpu") for kind in op.operand_types))
    except (Unsupported, LookupError, TypeError, ValueError):
        return None
    return _single_instruction(op, statements) or function
