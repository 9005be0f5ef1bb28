"""What each elementwise op computes. A function takes and returns carrier tensors, and broadcasts as torch does."""

from ..errors import NotExecutable
from ..frontend.ir import Op
from . import conversions, floats, integers, libdevice, ptx
from .constants import Function, constant_function

_LOOKUPS = (
    constant_function,
    integers.function_for,
    floats.function_for,
    conversions.function_for,
    libdevice.function_for,
    ptx.function_for,
)


def function_for(op: Op) -> Function:
    for lookup in _LOOKUPS:
        if function := lookup(op):
            return function
    detail = op.attributes.get("symbol") or " ".join(str(op.attributes.get("asm_string", "")).split())[:80]
    raise NotExecutable(f"{op} ({detail!r})" if detail else str(op))
