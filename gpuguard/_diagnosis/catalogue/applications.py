"""An application's own switch for the feature that failed. Most users cannot edit the code that they run."""

import re
from collections.abc import Sequence

from gpuguard._core.fixes import Fix, Manual, PackageChange, alternatives, one_of, steps_of
from gpuguard._diagnosis.phrases import search
from gpuguard._packages import PROFILES

from .entries import Cause, Evidence
from .packages import packages_in
from .places import INDUCTOR_FRAMES, INDUCTOR_WRAPPERS

COMPILE = "torch.compile"

_IN_NODES = "and choose sdpa in any node that sets an attention mode"
_VLLM_ATTENTION = "pass `--attention-backend TRITON_ATTN`; older releases read it from VLLM_ATTENTION_BACKEND"
_NATIVE = 'call `set_attention_backend("native")` on the model'
_SWITCHES = {
    "ComfyUI": {
        "sageattention": f"start with `--use-pytorch-cross-attention` and without `--use-sage-attention`, {_IN_NODES}",
        "flash-attn": f"start with `--use-pytorch-cross-attention` and without `--use-flash-attention`, {_IN_NODES}",
        "xformers": "start with `--disable-xformers --use-pytorch-cross-attention`",
        COMPILE: "bypass the workflow's `TorchCompile` nodes, and disconnect any `compile_args`",
        "bfloat16": "start with `--fp16-unet --fp32-vae`",
        "float8": "choose `fp8_e5m2` weights in the loader, or bypass the workflow's `TorchCompile` nodes",
        "cudaMallocAsync": "start with `--disable-cuda-malloc`",
    },
    "vLLM": {
        "flash-attn": _VLLM_ATTENTION,
        "xformers": _VLLM_ATTENTION,
        "flashinfer-python": f"set `VLLM_USE_FLASHINFER_SAMPLER=0`, and {_VLLM_ATTENTION}",
        COMPILE: "pass `--enforce-eager`",
        "bfloat16": "pass `--dtype half`",
        "float8": "pass `--kv-cache-dtype auto`, and serve a checkpoint that is not FP8",
        "NCCL": "pass `--disable-custom-all-reduce`",
    },
    "SGLang": {
        "flash-attn": "pass `--attention-backend triton`",
        "flashinfer-python": "pass `--attention-backend triton --sampling-backend pytorch`",
        "bfloat16": "pass `--dtype half`",
    },
    "kohya's scripts": {
        "xformers": "pass `--sdpa` in the place of `--xformers`",
        COMPILE: "leave out `--torch_compile`",
        "bfloat16": "pass `--mixed_precision fp16`",
    },
    "Stable Diffusion web UI": {"xformers": "start with `--opt-sdp-attention` in the place of `--xformers`"},
    "diffusers": {
        "xformers": "leave out `enable_xformers_memory_efficient_attention()`",
        "flash-attn": _NATIVE,
        "sageattention": _NATIVE,
        "bfloat16": "load the pipeline with `torch_dtype=torch.float16`",
    },
    "transformers": {
        "flash-attn": 'load the model with `attn_implementation="sdpa"`',
        "bfloat16": "load the model with `dtype=torch.float16`, and give the Trainer `fp16=True, bf16=False`",
    },
}


def application_in(folded: str) -> str | None:
    return next((each.title for each in PROFILES if each.shown_by and search(each.shown_by, folded)), None)


def callers_in(frames: str) -> dict[str, str]:
    """The application, the innermost known package and torch.compile, as far as this folded traceback shows them."""
    packages = packages_in(frames)
    found = {
        "application": application_in(frames),
        "package": packages[-1] if packages else None,
        "under": COMPILE if search((*INDUCTOR_FRAMES, *INDUCTOR_WRAPPERS, "torchinductor_"), frames) else None,
    }
    own_step = next((each.compiles_in for each in PROFILES if each.title == found["application"]), "")
    if own_step and search((own_step.partition("/")[0] + "/",), frames) and not search((own_step,), frames):
        found["under"] = found["under"] and f"a function's own {COMPILE}"  # which the application's switch leaves on
    return {name: value for name, value in found.items() if value}


def with_switch(fix: str, cause: Cause, evidence: Evidence, arguments: Sequence[str] = ()) -> str:
    """The switch comes first, unless the fix is an install that keeps the feature. `arguments` are the job's."""
    application = evidence.get("application", "")
    switches = _SWITCHES.get(application, {})
    callers = (evidence.get("under", ""), evidence.get("package", "")) if cause.avoidable else ()
    features = (evidence.get("feature", cause.feature),) if cause.feature else callers
    switch = next((switches[feature] for feature in features if feature in switches), None)
    if switch is None or switch in fix or _is_set(switch, arguments):
        return fix
    steps, is_exact = steps_of(fix), isinstance(fix, Fix) and fix.is_exact
    command = fix.command if isinstance(fix, Fix) else ""
    if any(isinstance(step, PackageChange) for step in alternatives(steps)[0]):
        line = f"Or, in {application}, {switch}."
        both = Fix(f"{fix}\n{line}", [one_of(steps, [Manual(line)])], is_exact, command)
    else:
        line = f"In {application}, {switch}."
        both = Fix(f"{line}\n{fix}", [one_of([Manual(line)], steps)], is_exact, command)
    both.without_switch = fix
    return both


def _is_set(switch: str, arguments: Sequence[str]) -> bool:
    """For a switch that is nothing but flags to add."""
    flags = re.fullmatch(r"(?:pass|start with) `(--[^`]+)`", switch)
    given = {word for each in arguments for word in each.replace("_", "-").split("=")}
    return bool(flags and given.issuperset(flags[1].replace("_", "-").split()))
