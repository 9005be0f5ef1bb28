"""Which of xformers' operators a call would get, and which it should get. Dynamo traces `plan`."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from gpuguard._attention.traceable import is_compiling
from gpuguard._core.errors import GuardError
from gpuguard._diagnosis import messages

from . import biases, fallback, faults
from .faults import Mismatch

Layer = Literal["autograd", "forward", "lse", "backward"]
Arguments = dict[str, Any]  # a layer's arguments, by name

_LACKS_KERNEL = messages.Message(*messages.NO_CUTLASS_KERNEL, *messages.FLASH_NEEDS_OTHER_GPU)
_LACKS_IMAGE = messages.Message(*messages.NO_KERNEL_IMAGE, *messages.PTX_TOO_NEW_FOR_DRIVER)


class Diversion(NamedTuple):
    """What to do with a call that must not run as it is."""

    mismatch: Mismatch
    op: Any  # other operators to use; None: the fallback
    remedy: str  # their names
    why_no_fallback: str  # what the fallback cannot match


def _is_training(layer: Layer, inputs: Any) -> bool:
    return layer == "autograd" and (
        inputs.query.requires_grad or inputs.key.requires_grad or inputs.value.requires_grad
    )


def _needs_backward(layer: Layer, inputs: Any) -> bool:
    """Reentrant checkpointing runs a call without gradients and then with them. Each operator drops other weights."""
    return _is_training(layer, inputs) or (layer == "autograd" and inputs.p != 0)


def _copy(fmha: ModuleType, inputs: Any) -> Any:
    return fmha.Inputs(**{name: getattr(inputs, name) for name in faults.gpuguard_fields(fmha.Inputs)})


def normalised(fmha: ModuleType, layer: Layer, inputs: Any) -> Any:
    """As the operators would see them. Invalid inputs raise xformers' own errors, in its own order."""
    if inputs.query.dim() not in (4, 5):  # xformers reshapes these in place
        inputs = _copy(fmha, inputs)
        if not _is_training(layer, inputs):
            inputs.validate_inputs()
        inputs.normalize_bmhk()
    inputs.validate_inputs()
    return inputs


def has_dense_tensors(inputs: Any) -> bool:
    tensors = (getattr(inputs, name, torch.empty(0)) for name in ("query", "key", "value"))
    return all(isinstance(t, torch.Tensor) and t.layout == torch.strided and not t.is_nested for t in tensors)


def is_well_formed(fmha: ModuleType, layer: Layer, call: Arguments) -> bool:
    """False for the caller's own bug. One of ours, such as a name that xformers has moved, is raised."""
    bias, op = call["inp"].attn_bias, call.get("op")
    if not (bias is None or isinstance(bias, torch.Tensor | fmha.AttentionBias)):
        return False
    if layer == "autograd" and op is not None and not (isinstance(op, tuple | list) and len(op) > 1):
        return False
    try:
        normalised(fmha, layer, call["inp"])
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals is globals():
            raise
        return False
    asked = zip(_asked(layer, call), (fmha.common.AttentionFwOpBase, fmha.common.AttentionBwOpBase), strict=True)
    return all(op is None or (isinstance(op, type) and issubclass(op, kind)) for op, kind in asked)


def _asked(layer: Layer, call: Arguments) -> tuple[Any, Any]:
    op = call.get("op")
    if layer == "autograd" and op is not None:
        return op[0], op[1] if _needs_backward(layer, call["inp"]) else None
    return (None, op) if layer == "backward" else (op, None)


def plan(fmha: ModuleType, layer: Layer, call: Arguments, is_forced: bool) -> Diversion | None:
    """None: leave the call alone, because it will work or because it is the caller's own bug."""
    inputs = normalised(fmha, layer, call["inp"])
    device, dtype = inputs.query.device, inputs.query.dtype
    if device.type == "meta" or fallback.input_error(call["inp"]):
        return None
    why_no_fallback = fallback.why_no_fallback(call["inp"])
    if inputs.p != 0 and layer in ("lse", "backward"):
        why_no_fallback = "the dropout of the other pass"
    if is_forced and not why_no_fallback:
        return Diversion(Mismatch(device, dtype, None, None, True), None, "", "")

    usual = _choose(fmha, layer, call, _as_passed_on(fmha, layer, inputs), is_free=False)
    unsupported = [op for op in usual if faults.gpuguard_is_unsupported(op, device)]
    if usual and not unsupported:
        return None
    forward, backward = _asked(layer, call)
    mismatch = Mismatch(device, dtype, unsupported[0] if unsupported else None, backward or forward, False)
    others = _choose(fmha, layer, call, inputs, is_free=True)
    # Tracing CUTLASS's backward operator fails outright, on the CPU tensors that it passes for a seed.
    if not others or (is_compiling() and len(others) > 1 and others[1] is fmha.cutlass.BwOp):
        return Diversion(mismatch, None, "", why_no_fallback)
    op = (others[0], others[1] if len(others) > 1 else None) if layer == "autograd" else others[0]
    return Diversion(mismatch, op, " and ".join([other.NAME for other in others]), "")


def _as_passed_on(fmha: ModuleType, layer: Layer, inputs: Any) -> Any:
    """Up to 0.0.35 xformers ignores `output_dtype` in training, so that it rules out no operator."""
    if getattr(inputs, "output_dtype", None) is None or not _is_training(layer, inputs):
        return inputs
    if not faults.gpuguard_mentions(fmha.__name__, "_memory_efficient_attention", "output_dtype"):
        inputs = _copy(fmha, inputs)
        inputs.output_dtype = None
    return inputs


def _choose(fmha: ModuleType, layer: Layer, call: Arguments, inputs: Any, *, is_free: bool) -> list[Any]:
    """An operator for each pass that the call needs, or none at all.

    Unless `is_free`, they are the ones that xformers would take. Otherwise any that works on the card will do.
    """
    asked_forward, asked_backward = _asked(layer, call)
    is_training = _needs_backward(layer, inputs)
    has_blocks = biases.is_packed(inputs.attn_bias) and inputs.attn_bias.q_seqinfo.seqstart.shape[0] > 2

    def first_backward(is_lse_flat: bool, forward: Any) -> list[Any]:
        for op in _candidates(asked_backward, _backward_operators(fmha), is_free):
            reads_lse = not has_blocks or getattr(op, "VARLEN_LSE_PACKED", is_lse_flat) == is_lse_flat
            shares_dropout = inputs.p == 0 or forward is None or op.__module__ == forward.__module__
            is_callers_pair = op is asked_backward and not is_free
            if not ((reads_lse and shares_dropout) or is_callers_pair):
                continue
            is_imposed = forward is not None and not is_free and (is_callers_pair or inputs.p != 0)
            if _takes(op, inputs, is_free, is_imposed and _skips_checks(fmha)):
                return [op]
        return []

    if layer == "backward":
        # Only the forward operator's own backward one can replay its dropout.
        return [] if is_free and inputs.p != 0 else first_backward(call["ctx"].lse.shape[0] == 1, None)
    is_pinned = asked_forward is not None and not is_free
    usual = [] if is_pinned else fmha.dispatch._dispatch_fw_priority_list(inputs, is_training or layer == "lse")
    for op in _candidates(asked_forward, list(usual), is_free):
        if _takes(op, inputs, is_free, False):
            if not is_training:
                return [op]
            backward = first_backward(getattr(op, "VARLEN_LSE_PACKED", False), op)
            if backward or not is_free:
                return [op, *backward] if backward else []
    return []


def _candidates(asked: Any, usual: Sequence[Any], is_free: bool) -> Sequence[Any]:
    if asked is None:
        return usual
    return [asked, *usual] if is_free else [asked]


def _backward_operators(fmha: ModuleType) -> list[Any]:
    """In the order of `_dispatch_bw`, which keeps its list to itself."""
    if torch.version.hip and hasattr(fmha, "ck"):
        return [fmha.ck.BwOp]
    first = [fmha.flash3.BwOp] if getattr(fmha.dispatch, "_USE_FLASH_ATTENTION_3", False) else []
    last = [fmha.small_k.BwOp] if hasattr(fmha, "small_k") else []
    return [*first, fmha.flash.BwOp, fmha.cutlass.BwOp, *last]


def _skips_checks(fmha: ModuleType) -> bool:
    """Whether autograd runs a backward operator that the caller or the dropout imposes, without asking it."""
    return faults.gpuguard_mentions(fmha.__name__, "_memory_efficient_attention_backward", "_skip_op_checks")


def _takes(op: Any, inputs: Any, must_be_sound: bool, is_unchecked: bool) -> bool:
    if inputs.query.dtype not in op.SUPPORTED_DTYPES:  # asked about float64, CUTLASS's check raises KeyError
        return False
    if must_be_sound and faults.gpuguard_is_unsupported(op, inputs.query.device):
        return False
    # Of all that an operator can object to, only determinism does not keep it from working.
    excused = 1 if is_unchecked and not op.IS_DETERMINISTIC and torch.are_deterministic_algorithms_enabled() else 0
    return len(op.not_supported_reasons(inputs)) <= excused


def blame(error: RuntimeError, fmha: ModuleType, layer: Layer, call: Arguments, followed: Diversion | None) -> bool:
    """If the error says that the operator that ran has no kernel for the card, remember that.

    Return whether the call would now go another way, even if it was another thread that met the failure first.
    """
    found = _LACKS_KERNEL.find(error) or _LACKS_IMAGE.find(error)
    if not found or isinstance(error, GuardError) or (followed and followed.op is None):
        return False
    inputs = normalised(fmha, layer, call["inp"])
    if layer == "lse" and inputs.p != 0:
        return False  # the autograd layer, outside, can still replace both passes
    chosen = _choose(fmha, layer, {**call, "op": followed.op} if followed else call, inputs, is_free=False)
    # CUDA reports a missing image late if the library that launched it did not ask, so it may be another's.
    if not chosen or (_LACKS_IMAGE.is_in(found) and not faults.may_lack_image(chosen[0], inputs.query.device)):
        return False
    faults.remember_failure(chosen[0], inputs.query.device, f"failed with {found!r}")
    return plan(fmha, layer, call, False) not in (None, followed)
