"""Inline PTX that is one well-known float32 instruction, as kernels use to pick a fast or unfused operation."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from ..frontend.ir import Op
from .constants import Function
from .floats import fused_multiply_add

_INSTRUCTION = re.compile(r"\s*([\w.]+)\.f32\s+\$0((?:\s*,\s*\$\d)+)\s*;\s*")


def _round_to_tf32(x: Tensor) -> Tensor:
    rounded = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


_UNARY: dict[str, Function] = {
    "rcp": torch.reciprocal,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "ex2": torch.exp2,
    "lg2": torch.log2,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "cvt.rna.tf32": _round_to_tf32,
}
_BINARY: dict[str, Function] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
_TERNARY: dict[str, Function] = {"fma": fused_multiply_add}
_BY_OPERAND_COUNT = {1: _UNARY, 2: _BINARY, 3: _TERNARY}


def _flush_subnormal(x: Tensor) -> Tensor:
    return x * (x.abs() >= torch.finfo(x.dtype).tiny)


def function_for(op: Op) -> Function | None:
    if op.name != "tt.elementwise_inline_asm" or op.attributes["packed_element"] != 1 or len(op.results) != 1:
        return None
    match = _INSTRUCTION.fullmatch(op.attributes["asm_string"])
    if not match or any(kind.element != "f32" for kind in (op.type, *op.operand_types)):
        return None
    in_order = re.findall(r"\d", match[2]) == [str(index + 1) for index in range(len(op.operands))]
    name = re.sub(r"\.(approx|full|rn|ftz)\b", "", match[1])
    function = _BY_OPERAND_COUNT.get(len(op.operands), {}).get(name) if in_order else None
    if function and ".ftz" in match[1]:
        return lambda *operands: _flush_subnormal(function(*map(_flush_subnormal, operands)))
    return function
