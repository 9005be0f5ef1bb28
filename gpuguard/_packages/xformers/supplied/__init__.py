"""xformers' attention interface for an install that lacks it: the names, by the module that should hold them."""

from typing import Any

from . import attn_bias, functions


class AttentionOpBase:
    """Programs name operators to ask for a kernel. None of them exists here, and `op=` changes nothing."""

    NAME = "absent"

    @classmethod
    def is_available(cls) -> bool:
        return False

    @classmethod
    def supports(cls, inputs: object) -> bool:
        return False

    @classmethod
    def not_supported_reasons(cls, inputs: object) -> list[str]:
        return ["mslk is not installed"]


_OPERATORS = {
    module: {name: type(name, (AttentionOpBase,), {"NAME": f"{module}.{name}"}) for name in ("FwOp", "BwOp")}
    for module in ("ck", "ck_splitk", "cutlass", "flash", "flash3", "triton_splitk")
}
_PAIRS = {
    "MemoryEfficientAttentionCkOp": ("ck", "ck"),
    "MemoryEfficientAttentionCutlassFwdFlashBwOp": ("cutlass", "flash"),
    "MemoryEfficientAttentionCutlassOp": ("cutlass", "cutlass"),
    "MemoryEfficientAttentionFlashAttentionOp": ("flash", "flash"),
    "MemoryEfficientAttentionSplitKCkOp": ("ck_splitk", "ck"),
}

OPS_NAMES: dict[str, Any] = {
    "AttentionBias": attn_bias.AttentionBias,
    "AttentionMask": attn_bias.AttentionBias,
    "AttentionOp": tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None],
    "AttentionOpBase": AttentionOpBase,
    "LowerTriangularMask": attn_bias.LowerTriangularMask,
    "memory_efficient_attention": functions.memory_efficient_attention,
    "memory_efficient_attention_backward": functions.memory_efficient_attention_backward,
    "memory_efficient_attention_forward": functions.memory_efficient_attention_forward,
    "memory_efficient_attention_forward_requires_grad": functions.memory_efficient_attention_forward_requires_grad,
    **{name: (_OPERATORS[fw]["FwOp"], _OPERATORS[bw]["BwOp"]) for name, (fw, bw) in _PAIRS.items()},
}
FMHA_NAMES: dict[str, Any] = {
    **OPS_NAMES,
    "BlockDiagonalMask": attn_bias.BlockDiagonalMask,
    "Inputs": functions.Inputs,
    "memory_efficient_attention_partial": functions.memory_efficient_attention_partial,
    "merge_attentions": functions.merge_attentions,
}
SUBMODULES: dict[str, dict[str, Any]] = {
    "attn_bias": {
        name: value
        for name, value in vars(attn_bias).items()
        if isinstance(value, type) and issubclass(value, attn_bias.AttentionBias)
    },
    "common": {"AttentionOpBase": AttentionOpBase, "Inputs": functions.Inputs},
    **_OPERATORS,
}
