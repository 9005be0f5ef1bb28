"""What torch.compile lacks on some systems, Pythons and code pages."""

from gpuguard._core.fixes import Note, SetVariable
from gpuguard._diagnosis import messages

from .advice import WITHOUT_COMPILE
from .entries import Cause, ErrorPattern, Weight
from .places import COMPILING, INDUCTOR_FRAMES, INDUCTOR_WRAPPERS, TOOLCHAIN, TRITON_FRAMES

TITLE = "Systems and languages"


CAUSES = (
    Cause(
        "locale-encoding",
        "A compiler's output or a source file was decoded with the wrong code page.",
        "A translated MSVC prints in the system's code page, which some torch releases read as UTF-8. The other way "
        "round, torch and Triton open some UTF-8 files with the system's code page.",
        "the system's language is not English, and the traceback reads a source file or a compiler's output",
        linux=(SetVariable("LC_ALL", "C.UTF-8"),),
        windows=(
            "If the codec is 'utf-8', add the English language pack in the Visual Studio Installer, and:",
            SetVariable("VSLANG", "1033"),
            "For any other codec:",
            SetVariable("PYTHONUTF8", "1"),
        ),
        raised_as=("UnicodeError",),
        symptoms=COMPILING,
    ),
    Cause(
        "compile-unsupported-platform",
        "This torch has no torch.compile for this system or this Python.",
        "Dynamo reads Python's bytecode, so it follows each new Python late: 3.11 needs torch 2.1, 3.12 needs 2.4, "
        "3.13 needs 2.6 and 3.14 needs 2.10. Early releases also refuse Windows.",
        fix=(
            *WITHOUT_COMPILE,
            "To compile, Python 3.12 needs torch 2.4 or later, 3.13 needs 2.6, and 3.14 needs 2.10.",
        ),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "windows-launcher-overflow",
        "Inductor's static launcher passes a 64-bit value as a C long, which has 32 bits on Windows.",
        "torch 2.8 launches Inductor's kernels through a launcher of its own, which overflows on the handle of a "
        "CUDA stream. The model and its sizes are not at fault.",
        fix=(Note("Turn that launcher off:"), SetVariable("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER", "0")),
        raised_as=("OverflowError",),
        avoidable=True,
        symptoms=COMPILING,
    ),
)

_WRONG_CODE_PAGE = "codec can't {decode|encode} {byte|character}"

PATTERNS = (
    ErrorPattern("locale-encoding", *messages.MSVC_NOT_IN_ENGLISH),
    ErrorPattern(
        "locale-encoding",
        _WRONG_CODE_PAGE,
        raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES, "torch/utils/cpp_extension.py"),
    ),
    ErrorPattern(
        "locale-encoding cache-corrupt",
        _WRONG_CODE_PAGE,
        after=(*INDUCTOR_WRAPPERS, "InternalTorchDynamoError"),
        needs_facts=True,
    ),
    ErrorPattern("locale-encoding", _WRONG_CODE_PAGE, raised_in=("torch/{_dynamo|fx|_functorch}/",), needs_facts=True),
    ErrorPattern(
        "locale-encoding", _WRONG_CODE_PAGE, after=("Error checking compiler version",), weight=Weight.WARNING
    ),
    ErrorPattern(
        "compile-unsupported-platform",
        "Windows {|is }not yet supported for torch.compile",
        "{Dynamo|torch.compile} is not supported on Python {python}",
        "torch.compile is not supported on {Python|Windows}",
        "Python {python}+ not yet supported for torch.compile",
        "Dynamo is not supported on Python",
        "Windows is not currently supported, torch.compile() will do nothing",
    ),
    ErrorPattern(
        "windows-launcher-overflow",
        "Python int too large to convert to C long",
        raised_in=("static_{cuda|triton}_launcher.py",),
    ),
    ErrorPattern(
        "windows-launcher-overflow",
        "Python int too large to convert to C long",
        near=("static_{cuda|triton}_launcher", "_launch_kernel", "in launcher", *TOOLCHAIN, "torchinductor_"),
        needs_facts=True,
    ),
)
