"""The driver's own assembler, which gets PTX when there is no machine code for the card."""

from gpuguard._core.fixes import SetVariable
from gpuguard._diagnosis import messages

from .entries import Cause, ErrorPattern

TITLE = "The driver's compiler"

CAUSES = (
    Cause(
        "ptx-jit-unavailable",
        "A kernel comes only as PTX, and the driver's compiler of PTX is missing or turned off.",
        "The driver compiles PTX when a library has no machine code for the card. CUDA_DISABLE_PTX_JIT forbids that, "
        "and a container or a partial install of the driver can lack the compiler's library.",
        "CUDA_DISABLE_PTX_JIT is 1, or libnvidia-ptxjitcompiler is not beside libcuda",
        fix=("If this variable is set, remove it:", SetVariable("CUDA_DISABLE_PTX_JIT", None)),
        linux=("Reinstall the driver whole. In a container, NVIDIA_DRIVER_CAPABILITIES must include `compute`.",),
        windows=("Reinstall the driver.",),
    ),
)

# The faults for which the guard hands Triton's PTX to the driver. Where this machine has one, it is the true cause.
_ROUTED_TO_DRIVER = (
    "ptxas-missing ptxas-failed ptxas-too-old-for-gpu triton-too-old-for-gpu gpu-too-old-for-triton driver-too-old"
)

PATTERNS = (
    ErrorPattern(
        "ptx-jit-unavailable driver-too-old", *messages.NO_PTX_COMPILER_IN_DRIVER, explained_by=_ROUTED_TO_DRIVER
    ),
    # A bug in the user's own PTX gets the same words.
    ErrorPattern("driver-too-old", *messages.PTX_REFUSED_BY_DRIVER, explained_by=_ROUTED_TO_DRIVER, needs_facts=True),
    ErrorPattern(
        "ptxas-failed ptxas-too-old-for-gpu",
        "{Feature|Instruction|Modifier} ' ... requires PTX ISA .version {ptx}",
        "ptxas fatal : Unknown option '{flag}'",
        explained_by=_ROUTED_TO_DRIVER,
    ),
)
