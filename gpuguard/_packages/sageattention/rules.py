"""The cards that SageAttention's kernels run on, and where its builds come from."""

from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._compat.attention_builds import BUILD, REPLACE, Stack, without_a_card
from gpuguard._core.fixes import Manual, Note, Run, Step

_SAGE_SOURCE = "git+https://github.com/thu-ml/SageAttention"
_SAGE_FOR_WINDOWS = "https://github.com/woct0rdho/SageAttention/releases"


def why_sage_unsupported(function: str, gpu: int) -> str:
    """SageAttention 2's CUDA kernels are compiled for every card of a build, and trap on those that they do not fit."""
    if function.endswith("_sm90"):
        return "" if gpu == 90 else f"runs only on sm_90, and this card is sm_{gpu}"
    first = 89 if function.endswith("fp8_cuda") else FIRST_FLASH if function.endswith("fp16_cuda") else 0
    return f"needs sm_{first} or later, and this card is sm_{gpu}" if gpu < first else ""


def sage_steps(stack: Stack) -> list[Step]:
    if steps := without_a_card("SageAttention", stack):
        return steps
    if stack.platform == "windows":
        second: list[Step] = [Manual(f"For SageAttention 2, take the wheel for {stack} from {_SAGE_FOR_WINDOWS}.")]
    else:
        why = f"No wheel of SageAttention 2 is published for {stack}. Building it takes nvcc {stack.cuda}:"
        second = [Note(why), Run((*BUILD, _SAGE_SOURCE))]
    first = Note("SageAttention 1 has no compiled part, and fits any torch that has Triton:")
    return [*second, first, Run((*REPLACE, "sageattention==1.0.6"))]
