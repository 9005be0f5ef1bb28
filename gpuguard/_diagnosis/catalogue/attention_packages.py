"""A program that insists on flash-attn or SageAttention."""

from gpuguard._diagnosis.commands import Advice, Shell

from .advice import own_fix
from .entries import Cause, ErrorPattern, Evidence, Weight
from .places import LOADER_FAILED

TITLE = "Attention packages"


def _provide_attention(evidence: Evidence, shell: Shell) -> Advice:
    code = "attention-package-missing"
    return own_fix(evidence.get("package"), code, evidence, shell) or own_fix("flash-attn", code, evidence, shell)


CAUSES = (
    Cause(
        "attention-package-missing",
        "The program insists on flash-attn or SageAttention, which is absent or too old.",
        "Neither comes with torch, and many models import one whether or not they need it. torch's own "
        "scaled_dot_product_attention computes the same attention.",
        "`pip list` does not show the package, or shows an older one than the program asks for",
        tailored_fix=_provide_attention,
        raised_as=("AssertionError", "ValueError", "NameError", "TypeError"),
        symptoms=("{flash_attn|flash-attn|sageatt}",),
        avoidable=True,
    ),
)

_FLASH = "{flash_attn|flash-attn|flash attn|FlashAttention|Flash Attention|flash-attention|flash_attention}"
_SAGE = "{sageattention|Sage Attention|sage-attention|sage_attention|sageattn|sage_attn}"
_MODULE = "{flash_attn|flash-attn|flash_attn_interface|flash_attn_3|flash_attn_2_cuda|sageattention}"
_NUMBER = "{|2| 2|-2|3| 3|-3}"

_ASKED_FOR = "{Can't import|Cannot import|Failed to import|Could not import|Please install|to install|requires}"
_SAID_ABSENT = "{is not installed|not installed|is not available|not available|is required|not found}"
_ABSENT = (f"{_FLASH}{_NUMBER} {_SAID_ABSENT}", f"{_SAGE}{_NUMBER} {_SAID_ABSENT}")

_ATTENTION = (
    ErrorPattern(
        "attention-package-missing",
        f"No module named '{_MODULE}{{END}}",
        after=("{consider installing|not available|not installed|Could not load|optional|Note: }",),
        unless=("Error: No module named",),
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "attention-package-missing",
        f"No module named '{_MODULE}{{END}}",
        "No module named '{flash_attn|sageattention}.{module}",
        f"No package metadata was found for {_MODULE}",
        "the package {flash_attn|flash_attn_3} seems to be not installed",
        "the package for FlashAttention{N} doesn't seem to be installed",
        "you need flash_attn package version to be",
        "FlashAttention{N} requires at least version",
        "Attention{| 3} backend '{NAME}' is not usable because of missing package",
        "not found in your environment: {flash_attn|sageattention}",
        "not found in your environment: {PATH} {flash_attn|sageattention}",
        "assert {FLASH_ATTN_2_AVAILABLE|FLASH_ATTN_3_AVAILABLE|FLASH_ATTN_AVAILABLE}",
        "assert {HAS_FLASH_ATTN|SAGE_ATTN_AVAILABLE}",
        "assert {flash_attn|flash_attn_func|flash_attn_varlen_func|sageattn} is not None",
        "name '{flash_attn|_flash_attention_forward|_flash_supports_window_size|sageattn}{PATH}' is not defined",
        "cannot import name '{name}' from '{flash_attn|sageattention}",
        "the {sageattention|flash-attn} package must be installed",
        f"PackageNotFoundError: {_MODULE}",
        "No module named '{sageattn3|spas_sage_attn|flash_attn_cuda}",
        "sageattention is not new enough",
        "{flash_attn_func|flash_attn_varlen_func}() got an unexpected keyword argument '{window_size|softcap}",
        explained_by="extension-abi-mismatch",
    ),
    ErrorPattern(
        "attention-package-missing",
        "'NoneType' object is not callable",
        after=("{flash_attn_func|flash_attn_varlen_func|flash_attn_varlen_qkvpacked_func|sageattn|sageattn_varlen}(",),
        needs_facts=True,
    ),
    # Programs say it in their own words, and as often in a notice as in an error.
    ErrorPattern(
        "attention-package-missing",
        *_ABSENT,
        f"{_ASKED_FOR} {_FLASH}",
        f"{_ASKED_FOR} {_SAGE}",
        after=("{Import|NotFound|Runtime|Value|Assertion|NotImplemented}Error", "Exception{:| Message| during}"),
        unless=(*LOADER_FAILED, "is not available on CPU", "Requires Flash-Attention version"),
        needs_facts=True,
    ),
    ErrorPattern(
        "attention-package-missing",
        *_ABSENT,
        "make sure {SageAttention|flash-attn|flash_attn} is installed",
        unless=(*LOADER_FAILED, "is not available on CPU"),
        weight=Weight.NOTICE,
    ),
)

_TOGGLED = ErrorPattern(
    "attention-package-missing extension-abi-mismatch",
    "FlashAttention{N} has been toggled on, but it cannot be used",
    explained_by="attention-kernel-wrong-arch cpu-only-torch",
    needs_facts=True,
)

PATTERNS = (*_ATTENTION, _TOGGLED)
