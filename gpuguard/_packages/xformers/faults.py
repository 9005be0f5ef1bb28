"""What is wrong with an xformers operator on a card, and saying so."""

import dataclasses
import functools
import inspect
import sys
from typing import Any, NamedTuple

import torch

from gpuguard._attention.backends import gpu_arch, lacks_dtype, torch_targets
from gpuguard._attention.faults import describe, name_device
from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import Target, covers, parse_targets
from gpuguard._compat.attention import why_cutlass_unsupported
from gpuguard._compat.toolkits import Release
from gpuguard._core import notices, policy, tracing
from gpuguard._core.dynamo import constant
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.notices import Notice
from gpuguard._core.record import Diagnosis

from .rules import BUNDLED, family, is_torchs_own, why_operator_unsupported

_seen_to_fail: dict[tuple[str, torch.device], str] = {}


class Mismatch(NamedTuple):
    """Why a call cannot run as it is, in values that are constants to Dynamo."""

    device: torch.device
    dtype: torch.dtype
    unsupported: Any  # the operator that xformers would take, although it does not work on this card
    asked: Any  # the operator that the caller named
    is_forced: bool


@constant
def gpuguard_is_guarded() -> bool:
    with policy.entered(tracing.traced_scope()):
        return policy.is_guarded("xformers")


@constant
def gpuguard_is_forced() -> bool:
    return policy.is_forced("xformers")


@constant
def gpuguard_fields(inputs_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(inputs_class))


@constant
def gpuguard_mentions(module: str, function: str, name: str) -> bool:
    """Whether this release of one of xformers' functions has an argument, or reads an attribute, of that name."""
    code = inspect.unwrap(getattr(sys.modules[module], function)).__code__
    return name in code.co_varnames + code.co_names


@constant
def gpuguard_is_unsupported(op: Any, device: torch.device) -> bool:
    return bool(_why_unsupported(op, device))


@constant
def gpuguard_register_notice(remedy: str, why_no_fallback: str, *mismatch: Any) -> str:
    return notices.register(notice_for(remedy, why_no_fallback, *mismatch))


@functools.cache
def notice_for(remedy: str, why_no_fallback: str, *mismatch: Any) -> Notice:
    fault = _fault(*mismatch)
    if remedy:
        return Notice(fault, "repair", f"repaired by using {remedy}, so a fused kernel still runs")
    return Notice(fault, "refuse", f"the fallback cannot match {why_no_fallback}") if why_no_fallback else Notice(fault)


def _wheel_targets(op: Any) -> tuple[Target, ...]:
    """The architectures of an operator that xformers compiled itself. Empty: it did not, or does not say."""
    is_bundled = any(sys.modules.get(name) for name in BUNDLED.get(family(op.NAME), ()))
    is_in_main_library = getattr(op.OPERATOR, "_qualified_op_name", "").startswith("xformers::")
    build = getattr(sys.modules.get("xformers._cpp_lib"), "_build_metadata", None)
    if build is None or not (is_bundled or is_in_main_library):
        return ()
    listed = build.build_env.get("TORCH_CUDA_ARCH_LIST") or ""
    targets = parse_targets(listed)
    has_names = any(not parse_targets(word) for word in listed.replace(";", " ").split())  # such as "Ampere"
    return () if has_names else targets


def _why_unsupported(op: Any, device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return ""
    if borrowing.fault and is_torchs_own(op.NAME):
        return "is one of torch's own kernels, which are not in use on this card"
    if seen := _seen_to_fail.get((family(op.NAME), device)):
        return seen
    if is_torchs_own(op.NAME):
        return why_cutlass_unsupported(torch_targets(), gpu_arch(device)) if family(op.NAME) == "cutlass" else ""
    return why_operator_unsupported(op.NAME, _wheel_targets(op), gpu_arch(device))


def may_lack_image(op: Any, device: torch.device) -> bool:
    """Whether torch has code for the card, while nothing is known of the library behind this operator."""
    is_unknown = not is_torchs_own(op.NAME) and not _wheel_targets(op)
    cuda = Release.parse(torch.version.cuda) if torch.version.cuda else None
    return is_unknown and covers(torch_targets(), gpu_arch(device), cuda)


def remember_failure(op: Any, device: torch.device, reason: str) -> None:
    _seen_to_fail[family(op.NAME), device] = reason


def _fault(device: torch.device, dtype: torch.dtype, unsupported: Any, asked: Any, is_forced: bool) -> Fault:
    where = f"xformers attention, {name_device(device)}"
    if is_forced:
        return forced_fault("xformers", where)
    # xformers raises ValueError for an operator that was named, and NotImplementedError when it finds none.
    replaces = RuntimeError if unsupported else ValueError if asked else NotImplementedError
    return Fault(_diagnose(device, dtype, unsupported, asked), "xformers", where, replaces)


def _diagnose(device: torch.device, dtype: torch.dtype, unsupported: Any, asked: Any) -> Diagnosis:
    if borrowing.fault and device.type == "cuda":
        return borrowing.fault.diagnosis
    found = {"xformers": getattr(sys.modules.get("xformers"), "__version__", None)}
    subject = f"the operator {asked.NAME}" if asked else "any operator of xformers"
    if device.type != "cuda":
        summary = f"xformers has no attention kernel for tensors on the {device.type} device."
        fix = "Move the tensors to an NVIDIA GPU, or call torch's scaled_dot_product_attention."
        return describe("attention-inputs-unsupported", summary, fix, **found)
    if unloaded := getattr(sys.modules.get("xformers._cpp_lib"), "_cpp_library_load_exception", None):
        build = getattr(unloaded, "build_info", None)
        what = f"was built for torch {build.torch_version}, and does not load" if build else "is missing"
        summary = f"The compiled extension of xformers {what}."
        return _with_exact_fix(describe("extension-abi-mismatch", summary, package="xformers", **found))
    if unsupported:
        summary = f"xformers chooses the operator {unsupported.NAME}, which {_why_unsupported(unsupported, device)}."
        built = " ".join(map(str, _wheel_targets(unsupported)))
        return describe("attention-kernel-wrong-arch", summary, **found, **{"built for": built})
    if lacks_dtype(device, dtype):
        return describe("dtype-unsupported-on-gpu", "xformers has no bfloat16 attention below sm_80.", **found)
    if _rules_out_gpu(asked or _most_general_operator(), device):
        summary = f"For these inputs, sm_{gpu_arch(device)} is outside the range of {subject}."
        return describe("attention-kernel-wrong-arch", summary, **found)
    summary = f"These {dtype} inputs are valid, but their size, alignment or bias does not suit {subject}."
    fix = "Run once with GPUGUARD_DISABLE=xformers: xformers then lists what each operator objects to."
    return describe("attention-inputs-unsupported", summary, fix, **found)


def _with_exact_fix(diagnosis: Diagnosis) -> Diagnosis:
    from gpuguard._diagnosis.narrowing import with_exact_fix  # a healthy job loads no catalogue

    return with_exact_fix(diagnosis)


def _most_general_operator() -> Any:
    return (sys.modules.get("xformers.ops.fmha.cutlass") or sys.modules["mslk.attention.fmha.cutlass"]).FwOp


def _rules_out_gpu(op: Any, device: torch.device) -> bool:
    capability = divmod(gpu_arch(device), 10)
    newest = getattr(op, "CUDA_MAXIMUM_COMPUTE_CAPABILITY", None) or capability
    return not op.CUDA_MINIMUM_COMPUTE_CAPABILITY <= capability <= newest
