"""What xformers prints, and how it is completed."""

import re

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Note, Run, Step, Uninstall
from gpuguard._diagnosis.catalogue.advice import (
    EXAMPLE_TORCH,
    arch_of,
    cuda_of_torch,
    install_for_torch,
    reinstall_torch,
)
from gpuguard._diagnosis.catalogue.entries import Cause, ErrorPattern, Evidence, Weight
from gpuguard._diagnosis.commands import Advice, Shell

from .builds import mslk_for

TITLE = "xformers"


def _for_blackwell(evidence: Evidence, shell: Shell) -> Advice:
    if (arch_of(evidence) or 100) < 100:
        return ()
    newer = {"torch": f"{EXAMPLE_TORCH}+cu128"}
    opening = Note("On an RTX 50 or a B200, xformers works from 0.0.33, which goes with torch 2.9:")
    return [opening, *reinstall_torch(newer), *install_for_torch("xformers", newer, shell)[1:]]


def _dependency_clues(text: str) -> Evidence:
    found = re.match(
        r"requires flash-attention (?:2 )?version (>=[\d.]{3,8}(?:post\d)?, ?<=[\d.]{3,8}(?:post\d)?)", text
    )
    return {"package": "xformers", "flash_attn_range": found[1].replace(" ", "") if found else ""}


def _complete_xformers(evidence: Evidence, shell: Shell) -> Advice:
    if "found" not in evidence:
        cuda = cuda_of_torch(evidence) or Release(12, 8)
        opening = Note(f"Install mslk from the index of your torch's CUDA; for CUDA {cuda}:")
        return [opening, mslk_for(f"cu{cuda.major}{cuda.minor}")]
    steps: list[Step] = [Note("xformers brings its own FlashAttention:"), Uninstall(("flash-attn",))]
    if versions := evidence.get("flash_attn_range"):
        steps += [
            Note("If something else needs it:"),
            Run(("pip", "install", "--no-build-isolation", f"flash-attn{versions}")),
        ]
    return steps


FIXES = {
    "attention-kernel-wrong-arch": _for_blackwell,
    "attention-inputs-unsupported": ("xformers needs tensors on the GPU, and bias rows padded to a multiple of 8.",),
}
CAUSES = (
    Cause(
        "xformers-dependency",
        "xformers lacks mslk, or rejects the installed flash-attn.",
        "Recent xformers keeps its attention in the mslk package, and a plain install gets an empty placeholder of "
        "that name. Earlier releases accept only a narrow range of flash-attn, and fail to import beside any other.",
        tailored_fix=_complete_xformers,
        clues=_dependency_clues,
        avoidable=True,
        raised_as=("AttributeError",),
    ),
)

_INPUTS = "attention-inputs-unsupported"
_REJECTION = re.compile(r" (\S{1,60}) is not supported because:")
_OBJECTIONS = (
    (_INPUTS, re.compile(r"device=(?:cpu|mps|meta|privateuseone)")),
    ("extension-abi-mismatch", re.compile(r"wasn'?t buil[dt] with cuda")),
    ("dtype-unsupported-on-gpu", re.compile(r"bf16 is only supported on")),
    ("attention-kernel-wrong-arch", re.compile(r"\(too (?:new|old)\)|requires (?:a )?gpu with sm|requires a100")),
    ("extension-abi-mismatch", re.compile(r"operator wasn'?t built")),
)


def _read_rejections(text: str) -> tuple[str, ...]:
    """xformers lists every operator's objections. Those of CUTLASS, the one that takes most inputs, decide."""
    names_and_reasons = _REJECTION.split(text)[1:]
    reasons: dict[str, str] = {}
    for name, reason in zip(names_and_reasons[::2], names_and_reasons[1::2], strict=True):
        reasons.setdefault(name, reason)
    if not reasons:
        return (_INPUTS, "extension-abi-mismatch", "attention-kernel-wrong-arch")
    general = [reason for name, reason in reasons.items() if re.search("cutlass[fb](?!-blackwell)", name)]
    if general:
        return (next((code for code, objection in _OBJECTIONS if objection.search(general[0])), _INPUTS),)
    # The operator was forced, or the list is cut short.
    shared = [code for code, objection in _OBJECTIONS if all(map(objection.search, reasons.values()))]
    seen = [code for code, objection in _OBJECTIONS if any(map(objection.search, reasons.values()))]
    return tuple(shared[:1] or dict.fromkeys((*seen[:2], _INPUTS)))


def _read_one_error(text: str) -> tuple[str, ...]:
    end = re.search(r"no operator found|does not support inputs|traceback \(most", text[80:])
    return _read_rejections(text[: 80 + end.start()] if end else text)


_REJECTED = "attention-inputs-unsupported extension-abi-mismatch attention-kernel-wrong-arch dtype-unsupported-on-gpu"

PATTERNS = (
    ErrorPattern(
        _REJECTED,
        "No operator found for `memory_efficient_attention",
        "No operator found for this attention",
        "Operator `memory_efficient_attention{PATH}` does not support inputs",
        read=_read_one_error,
    ),
    ErrorPattern(
        _REJECTED,
        " {cutlassF|cutlassB}{|-pt}` is not supported because",
        unless=("No operator found for", "does not support inputs"),
        read=_read_one_error,
    ),
    ErrorPattern(
        "extension-abi-mismatch",
        "xformers::efficient_attention_{name}() {expected at most|is missing value for argument}",
        "xFormers wasn't build with CUDA support",
        "No module named 'xformers._C'{END}",
        unless=("No operator found for",),
    ),
    ErrorPattern("extension-abi-mismatch", "xFormers can't load C++/CUDA extensions", weight=Weight.WARNING),
    ErrorPattern(_INPUTS, "Could not run 'xformers::{name}' with arguments from the 'CPU' backend"),
    ErrorPattern(
        "attention-inputs-unsupported attention-kernel-wrong-arch",
        "CUDA error: invalid {argument|configuration argument}",
        raised_in=("xformers/ops/fmha", "xformers/ops/common.py"),
        needs_facts=True,
    ),
    ErrorPattern(
        "xformers-dependency",
        "Requires Flash-Attention {|2 }version ... but got {found}",
        "module 'xformers.ops' has no attribute '{memory_efficient_attention|fmha|LowerTriangularMask|AttentionBias}",
        "module 'xformers.ops.fmha{|.attn_bias}' has no attribute '{attn_bias|Block|LowerTriangular|memory_efficient}",
        "cannot import name '{memory_efficient_attention|fmha|LowerTriangular|AttentionBias}{PATH}' from 'xformers.ops",
        "cannot import name '{Block|LowerTriangular|AttentionBias}{PATH}' from 'xformers.ops.fmha",
        "mslk could not be imported",
        "No module named 'mslk",
        explained_by="extension-abi-mismatch",
    ),
)
