"""A Triton that torch or a library was not written for."""

import re

from gpuguard._core.fixes import Note, Run
from gpuguard._diagnosis.checks import triton_fixes
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import install_for_torch, own_fix, replace_misfit, triton_for_torch
from .entries import Cause, ErrorPattern, Evidence, Weight
from .places import COMPANION, INDUCTOR_FRAMES, INDUCTOR_WRAPPERS, TRITON_FRAMES
from .triton_package import NOT_IN_THIS_TRITON

TITLE = "Triton's releases"


def _is_the_librarys_fault(evidence: Evidence) -> bool:
    """Inductor uses the Triton that torch pins. Where another package fails, that package is out of step."""
    return "package" in evidence and "under" not in evidence


def _moved_api_clues(text: str) -> Evidence:
    return {"missing": "triton.ops"} if re.match(r"no module named '?triton\.ops", text) else {}


def _match_triton_here(here: MachineInfo, evidence: Evidence) -> Advice:
    if triton_fixes.is_mismatched(here):
        return triton_fixes.install_triton(here)
    if _is_the_librarys_fault(evidence) or "missing" in evidence or not triton_fixes.wanted_release(here):
        return replace_misfit(here, evidence)
    caller = evidence.get("library") or "the code that the traceback ends in"
    return [f"Triton {here.triton.version} is the right one for this torch. Use a release of {caller} made for it."]


def _match_triton(evidence: Evidence, shell: Shell) -> Advice:
    package = evidence.get("package", "")
    culprit = package or ("bitsandbytes" if "missing" in evidence else None)  # by far the commonest user of triton.ops
    if own := own_fix(culprit, "triton-version-mismatch", evidence, shell):
        return own
    triton = triton_for_torch(evidence, shell)
    if not _is_the_librarys_fault(evidence):
        return triton
    if steps := install_for_torch(package, evidence, shell):
        return steps
    return [
        *triton,
        Note(f"With that Triton in place, {package} is out of step:"),
        Run(("pip", "install", "--upgrade", "--no-deps", package)),
    ]


CAUSES = (
    Cause(
        "triton-version-mismatch",
        "torch or a library expects another release of Triton.",
        "Inductor and several libraries use parts of Triton that change with each release. "
        "Each torch works with one minor release of Triton, and `pip install -U triton` breaks the pair.",
        "Triton imports, but its version is not the one that torch or the library asks for",
        tailored_fix=_match_triton,
        exact_fix=_match_triton_here,
        clues=_moved_api_clues,
        raised_as=("AttributeError", "TypeError", "KeyError", "ValueError", "SystemError"),
        avoidable=True,
        symptoms=("triton",),
    ),
)


_TORCH_FRAMES = (
    *INDUCTOR_FRAMES,
    "torch/utils/_triton.py",
    "torch/{_dynamo|_higher_order_ops|sparse}/{PATH}.py in <module>",
    f"{{{COMPANION}}}/{{triton|ops}}/",
)

PATTERNS = (
    ErrorPattern(
        "triton-version-mismatch",
        "cannot import name '{AttrsDescriptor|triton_key|get_cuda_stream|instance_descriptor|specialize_impl"
        "|default_cache_dir|default_dump_dir|create_specialize_impl}' from 'triton",
        "No module named 'triton.{ops|common|third_party}",
        "'{KernelMetadata|CompiledKernel}'{ object|} has no attribute '{cluster_dims|launch_enter_hook|num_ctas}",
        "Cannot set attribute 'src' directly",
        "{ASTSource|AttrsDescriptor|CUDAOptions}.__init__() {got|takes|missing}",
        "Installed triton version too old",
        "requires {Triton|triton version} >= {wanted}",
        "requires triton>={wanted}",
        "JITFunction._set_src() takes",
    ),
    ErrorPattern(
        "triton-version-mismatch",
        *NOT_IN_THIS_TRITON,
        "must be called with a dataclass type or instance",
        raised_in=_TORCH_FRAMES,
    ),
    ErrorPattern(
        "triton-version-mismatch",
        *NOT_IN_THIS_TRITON,
        "module 'triton.language{|.core}' has no attribute '{make_block_ptr|make_tensor_descriptor|constexpr_function"
        "|_experimental|dot_scaled|static_range|static_assert|inline_asm_elementwise|associative_scan|target_info"
        "|tensor_descriptor|async_task|_aggregate}",
        "module 'triton.language' has no attribute '{libdevice|math|extra|cast|fma|rsqrt|exp2|log2|assume|gather|range"
        "|cumsum|clamp|flip|sort|split|join|permute|interleave|erf|bfloat16|float8e4nv|float8e5|tensor|core|const}'{END}",
        "module 'triton.language.{math|extra|extra.cuda}' has no attribute '{name}",
        "{Autotuner|JITFunction}.__init__() {takes|missing}",
        "{autotune|do_bench|jit}() got an unexpected keyword argument '{name}",
        "{Signature|Constants} keys must be string",
        "Keyword argument {num_consumer_groups|num_buffers_warp_spec} was specified but unrecognised",
        near=("triton", *INDUCTOR_WRAPPERS, "{KernelMetadata|CompiledKernel|JITFunction|Autotuner}"),
        unless=("'CompiledKernel' object has no attribute 'module'",),  # its __del__, after any failure to make one
        needs_facts=True,
    ),
    ErrorPattern(
        "triton-version-mismatch",
        "must be called with a dataclass type or instance",
        near=("{AttrsDescriptor|attr_desc_fields}", "_inductor/runtime/hints.py", *INDUCTOR_WRAPPERS),
        needs_facts=True,
    ),
    ErrorPattern(
        "triton-version-mismatch",
        "dot() got an unexpected keyword argument '{trans_a|trans_b|input_precision|allow_tf32}",
        needs_facts=True,
    ),
    ErrorPattern(
        "triton-version-mismatch cache-corrupt triton-install-conflict",
        "function takes exactly {N} arguments ({N} given)",
        "compile() got an unexpected keyword argument '{signature|cc|warm_cache_only|stream|target|options}",
        raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES),
        needs_facts=True,
    ),
    ErrorPattern(
        "triton-version-mismatch",
        "torch {found} requires {|pytorch-}triton=={wanted} ... but you have {|pytorch-}triton",
        weight=Weight.WARNING,
    ),
)
