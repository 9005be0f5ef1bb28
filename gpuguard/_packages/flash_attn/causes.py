"""What flash-attn prints, and how it is installed and built."""

from gpuguard._core.fixes import Note, Run, SetVariable
from gpuguard._diagnosis.catalogue.advice import provide_or_install, rebuild
from gpuguard._diagnosis.catalogue.entries import ErrorPattern, Evidence, Weight
from gpuguard._diagnosis.commands import Advice, Shell

from . import VERSION

_BUILD = ("pip", "install", "--no-build-isolation")
_FOR_OLD_GLIBC = "flash-attn==2.7.4.post1"  # later wheels need glibc 2.32

SOURCE_RELEASE = VERSION
BUILD_SETTINGS = (SetVariable("FLASH_ATTENTION_FORCE_BUILD", "TRUE"),)  # or its build would download a wheel


def _for_an_older_linux(evidence: Evidence, shell: Shell) -> Advice:
    opening = Note(f"This wheel needs {evidence['needs']}, a newer Linux. Up to torch 2.7, an earlier one does not:")
    older = Run((*_BUILD, "--no-deps", _FOR_OLD_GLIBC))
    return [opening, older, Note("For a later torch:"), *rebuild("flash-attn", evidence)]


FIXES = {
    "old glibc": _for_an_older_linux,
    "attention-inputs-unsupported": ("flash-attn takes only float16 and bfloat16, and limits the head size.",),
    "attention-package-missing": provide_or_install(
        "flash-attn",
        "sm_80 or later, and where no wheel fits, nvcc and hours to build",
        Run((*_BUILD, "flash-attn>=2.7.4")),
    ),
}
PATTERNS = (
    ErrorPattern(
        "extension-abi-mismatch", "Your Flash Attention 2 installation seems to be broken", weight=Weight.WARNING
    ),
    ErrorPattern(
        "attention-inputs-unsupported", "Could not run 'flash_attn::{name}' with arguments from the 'CPU' backend"
    ),
    ErrorPattern(
        "attention-inputs-unsupported attention-kernel-wrong-arch",
        "CUDA error: invalid {argument|configuration argument}",
        raised_in=("flash_attn_interface.py",),
        needs_facts=True,
    ),
)
