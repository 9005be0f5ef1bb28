"""Attention kernels that do not fit the card or the inputs, whichever library has them."""

from gpuguard._core.fixes import Step
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._diagnosis.redundant_steps import WithTheGuard
from gpuguard._packages import profile_of

from .advice import own_fix
from .entries import Cause, ErrorPattern, Evidence
from .places import ATTENTION_LIBRARIES

TITLE = "Attention kernels"


_TORCHS_OWN = "Use torch's own attention, `scaled_dot_product_attention`, in the place of {}."


def _leave_the_library(evidence: Evidence, shell: Shell) -> Advice:
    package = evidence.get("package")
    steps: list[Step | str] = [_TORCHS_OWN.format(package or "the attention library")]
    if package is None or profile_of(package).has_own_row:
        steps.append(WithTheGuard("A job that is started with `gpuguard run` does so by itself."))
    return [*steps, *own_fix(package, "attention-kernel-wrong-arch", evidence, shell)]


def _suit_the_kernel(evidence: Evidence, shell: Shell) -> Advice:
    if limits := own_fix(package := evidence.get("package"), "attention-inputs-unsupported", evidence, shell):
        return [_TORCHS_OWN.format(package), *limits]
    return [
        "Remove `sdpa_kernel(...)` or `sdp_kernel(...)`, or add `SDPBackend.MATH` to it.",
        "If the error comes from cuDNN, call `torch.backends.cuda.enable_cudnn_sdp(False)`.",
    ]


CAUSES = (
    Cause(
        "attention-kernel-wrong-arch",
        "An attention library's kernel does not fit the card.",
        "FlashAttention 2 and most of SageAttention need sm_80 or later, and FlashAttention 3 runs on sm_90 alone. "
        "xformers 0.0.29 to 0.0.32 choose FlashAttention 3 on Blackwell too, where it ends the process. A kernel that "
        "only prints that it was built for another architecture computes nothing, so the results after it are wrong.",
        "the card is below sm_80, or newer than the library",
        tailored_fix=_leave_the_library,
        avoidable=True,
        raised_as=("AssertionError", "ValueError"),
    ),
    Cause(
        "attention-inputs-unsupported",
        "The inputs are valid, but none of the attention kernels on offer takes them.",
        "Fused kernels limit the head size, the data type, the device, and the kind and alignment of the mask. torch "
        "would use its general kernel, unless the program has turned that off.",
        "the warnings before the error name a mask, a head size, a stride or a backend that is turned off",
        tailored_fix=_suit_the_kernel,
        avoidable=True,
        raised_as=("AssertionError", "ValueError"),
    ),
)


PATTERNS = (
    ErrorPattern(
        "attention-kernel-wrong-arch",
        "is for sm{N}-sm{N}, but was built for {arch}",
        "FATAL: this function is for sm{N}, but was built for",
        "FATAL: FlashAttention requires building with sm version",
        *messages.FLASH_NEEDS_OTHER_GPU,
        "Unsupported CUDA architecture: {arch}",
        "launch_template.h:{N}): no kernel image is available",
        "FlashInfer requires {|GPUs with }sm{N}",
        "Unsupported compute capability. Supported: ",
        "{Flash Attention |FlashAttention}{N} requires compute capability >= ",
        "{Sinks are|sinks is} only supported in FlashAttention 3",
        "GPUs with compute capability below {N}.0 are not supported",
    ),
    ErrorPattern(
        "attention-kernel-wrong-arch",
        "Unsupported {compute capability|GPU architecture|CUDA architecture}",
        "Arch conditional MMA instruction used without targeting",
        near=(*ATTENTION_LIBRARIES, "flash-attention"),
    ),
    ErrorPattern(
        "attention-kernel-wrong-arch attention-inputs-unsupported",
        "launch_template.h:{N}): {invalid argument|invalid device function|operation not supported}",
        "Expected is_sm8x ... to be true, but got false",
        "Expected is_sm90 || is_sm8x ... to be true, but got false",
        "only supports gpu architectures in the range [sm{N}, sm{N}]",
    ),
    ErrorPattern(
        "attention-inputs-unsupported attention-kernel-wrong-arch",
        "Expected is_sm{N} ... to be true, but got false",
        "FlashAttention backward for head dim",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu attention-kernel-wrong-arch attention-inputs-unsupported",
        *messages.NO_CUTLASS_KERNEL,
    ),
    ErrorPattern("dtype-unsupported-on-gpu", "bfloat16 is only supported on Ampere GPUs or newer"),
    ErrorPattern(
        "attention-inputs-unsupported",
        *messages.NO_SDPA_KERNEL,
        "No viable backend for scaled_dot_product_attention",
        *messages.NO_CUDNN_PLAN,
        "FlashAttention{| forward| backward} only supports head dimension at most {limit}",
        "{attn_bias|attn_bias_ptr|query|key|value|LSE} is not correctly aligned",
        "This flash attention build does not support",
        "(*bias): last dimension must be contiguous",
        "Expected mha_graph{.|->}{execute|check_support|build_plans}",
        "Unsupported head_dim: {N}",
        "Input tensors must be in dtype of torch.float16{ or|,} torch.bfloat16",
        "varlen only support head_dim",
        "Last dim of qkv must be contiguous",
        "Head size {N} is not supported by {FlashAttention|PagedAttention|FlashInfer}",
        "cuDNN Frontend error: ",
        "USE_{FLASH|MEM_EFF}_ATTENTION was not enabled for build",
        "head_size{|_og} {should|must} be a multiple of 8",
        "Efficient attention cannot produce valid seed",
        "Could not run 'aten::_{flash|efficient}_attention_forward' with arguments from the 'CPU' backend",
    ),
    ErrorPattern(
        "attention-inputs-unsupported",
        "Unsupported head{_| }dim",
        "headdim should be in [",
        "last dimension must be contiguous",
        "Input tensors must be on cuda",
        near=(*ATTENTION_LIBRARIES, "{sage attention|scaled_dot_product|attn_bias|attn_mask|headdim should be}"),
    ),
)
