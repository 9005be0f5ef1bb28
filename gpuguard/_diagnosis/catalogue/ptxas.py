"""The assembler that turns Triton's PTX into machine code."""

from gpuguard._core.fixes import Install, Note, SetVariable
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import triton_for_torch
from .entries import Cause, ErrorPattern, Evidence
from .places import COMPILING, PTXAS_CODE

TITLE = "Triton's ptxas"


def refuted_by_toolchain_check(here: MachineInfo, evidence: Evidence) -> bool | None:
    """The check has not found this cause, so it is refuted wherever there is a toolchain to check."""
    return False if here.toolchains else None


def _bring_ptxas_back(evidence: Evidence, shell: Shell) -> Advice:
    return [Note("Triton's wheel bundles ptxas."), *triton_for_torch(evidence, shell, reinstall=True)]


CAUSES = (
    Cause(
        "ptx-version-too-new",
        "Triton writes a PTX version that its ptxas cannot read.",
        "Triton works out the PTX version from the CUDA version of ptxas. Up to 3.1 it counts one too high from CUDA "
        "12.6 on. The card and the driver play no part, and going back to an older toolkit only hides the fault. "
        "Under `import gpuguard`, Triton writes the version that ptxas reads.",
        "the two PTX versions in ptxas's message differ",
        prechecks=("toolchain",),
        confirm=refuted_by_toolchain_check,
        linux=(
            Note("Let Triton use the ptxas that it bundles:"),
            SetVariable("TRITON_PTXAS_PATH", None),
            Note("Triton 3.2, which goes with torch 2.6, counts correctly:"),
            Install(("torch==2.6.0",)),
        ),
        windows=(
            Note("Install a Triton that bundles its ptxas. For torch 2.6:"),
            Install(("triton-windows>=3.2.0.post11,<3.3",)),
        ),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "ptxas-too-old-for-gpu",
        "The ptxas in use does not know the card's architecture.",
        "Each CUDA release knows only the cards of its time: sm_89 needs 11.8, sm_90a 12.0, sm_100 and sm_120 12.8, "
        "sm_103 and sm_121 12.9, and sm_110 13.0. Triton takes the ptxas that a variable names before its own.",
        "`ptxas --help` does not list the card's architecture",
        prechecks=("toolchain",),
        confirm=refuted_by_toolchain_check,
        linux=(
            Note("Name the ptxas of a toolkit that knows the card: 12.8 for sm_120, 12.9 for sm_121, 13.0 for sm_110."),
            SetVariable("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas"),
            Note("From Triton 3.6, for sm_100 and later:"),
            SetVariable("TRITON_PTXAS_BLACKWELL_PATH", "/usr/local/cuda/bin/ptxas"),
        ),
        windows=(
            "Point `CUDA_PATH` and `TRITON_PTXAS_PATH` at CUDA 12.8 or later, or remove both to use Triton's own.",
        ),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "ptxas-missing",
        "Triton finds no ptxas, or the one that it finds does not start.",
        "Triton needs ptxas, and for some releases cuobjdump and nvdisasm, to turn PTX into machine code. Its wheels "
        "bundle them, except triton-windows before 3.2.0.post11. Copying or freezing an environment can lose the "
        "files or their permission to run, and antivirus software can block them.",
        "`ptxas --version` fails for the file that Triton names",
        prechecks=("toolchain",),
        confirm=refuted_by_toolchain_check,
        tailored_fix=_bring_ptxas_back,
        linux=(Note("Or name a toolkit's ptxas:"), SetVariable("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas")),
        windows=("If ptxas.exe is there, see whether antivirus software blocks it.",),
        raised_as=("TypeError",),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "ptxas-variable-ignored",
        "A variable names a ptxas, but this Triton reads another variable.",
        "The name depends on Triton's release, the system and the card: TRITON_PTXAS_PATH, "
        "TRITON_PTXAS_BLACKWELL_PATH, or in some releases of triton-windows TRITON_PTXAS.EXE_PATH.",
        fix=("Set the variable that `gpuguard doctor` names.",),
        severity="warning",
    ),
    Cause(
        "ptxas-failed",
        "ptxas failed, and its reason is not in the error.",
        "Triton often leaves the words of ptxas on the console and reports only its exit status. 255 and 4294967295 "
        "both mean -1 and say nothing more.",
        "the console shows no line that starts with `ptxas fatal` or `ptxas error`",
        fix=(
            "Look above the traceback for lines that start with `ptxas`, and explain the whole log.",
            "`gpuguard doctor` checks Triton, ptxas and the card against each other.",
        ),
        windows=("If the path of the TEMP folder is not plain ASCII, choose another:", SetVariable("TMP", r"C:\tmp")),
        prechecks=("toolchain",),
        avoidable=True,
        symptoms=COMPILING,
    ),
    Cause(
        "toolkit-newer-than-triton",
        "Triton rejects the CUDA version of its ptxas, because that is newer than it knows.",
        "The message asks for CUDA 10.0 or higher, but the toolkit is too new, not too old. Triton 3.2 knows CUDA up "
        "to 12.6, and releases up to 3.4 do not know CUDA 13.",
        "Triton's ptxas comes from a CUDA release that is newer than this Triton",
        prechecks=("toolchain",),
        confirm=refuted_by_toolchain_check,
        linux=(Note("Let Triton use the ptxas that it bundles:"), SetVariable("TRITON_PTXAS_PATH", None)),
        windows=("Install triton-windows 3.2.0.post11 or later, which bundles ptxas, and remove `TRITON_PTXAS_PATH`.",),
        fix=("If the card needs CUDA 13, so does Triton: it knows that from 3.5, which goes with torch 2.9.",),
        avoidable=True,
        symptoms=COMPILING,
    ),
)

WRONG_GPU = "triton-too-old-for-gpu gpu-too-old-for-triton dtype-unsupported-on-gpu"
# Only inline assembly in the user's own kernel gives these.
_BAD_ASSEMBLY = (
    "Parsing error near",
    "Not a name of any known instruction",
    "Unknown symbol",
    "Arguments mismatch for",
)

PATTERNS = (
    ErrorPattern(
        "ptx-version-too-new",
        "Unsupported .version {ptx}; current version is '{ptxas_reads}'",
        "Unsupported .version {ptx}",
    ),
    ErrorPattern(
        "gpu-too-old-for-triton ptxas-too-old-for-gpu",
        "Value 'sm_{30|35|37|50|52|53|60|61|62|70|72}' is not defined for option",
    ),
    # A Triton that knows these cards adds the suffix "a".
    ErrorPattern("ptxas-too-old-for-gpu triton-too-old-for-gpu", "Value 'sm_{100|120}' is not defined for option"),
    ErrorPattern(
        "ptxas-too-old-for-gpu",
        "Value '{arch}' is not defined for option",
        "PTX .version {ptx} does not support .target {arch}",
        "PTX version {ptx} does not support target '{arch}'",
        "Unsupported .target '{arch}'",
        explained_by="triton-too-old-for-gpu",
    ),
    ErrorPattern(
        "toolkit-newer-than-triton",
        "Triton only support{|s} CUDA 10.0 or higher, but got CUDA version: {cuda}",
        "Triton only support{|s} CUDA 10.0 or higher",
    ),
    ErrorPattern(
        "ptxas-missing",
        "Cannot find {ptxas|cuobjdump|nvdisasm}",
        "No such file or directory: 'ptxas'",
        "{ptxas|ptxas.exe|ptxas-blackwell|cuobjdump|cuobjdump.exe|nvdisasm|nvdisasm.exe}', '--version']",
        "ptxas{|.exe}: {not found|command not found|Permission denied|cannot execute|No such file}",
    ),
    ErrorPattern("ptxas-missing", "[Errno {2|8|13}]", about=("bin/{ptxas|cuobjdump|nvdisasm}",)),
    ErrorPattern(
        "ptxas-missing",
        "[WinError {2|5|193|216|225|740|1260|4551}]",
        "[Errno 8]",
        "os.PathLike object, not NoneType",
        raised_in=PTXAS_CODE,
    ),
    ErrorPattern(
        "ptxas-failed ptx-version-too-new ptxas-too-old-for-gpu",
        "`ptxas` failed with error code {status}",
        "{ptxas|ptxas.exe|ptxas-blackwell}', '{-lineinfo|-v|--gpu-name} ... returned non-zero exit status {status}",
        "Internal Triton PTX codegen error",
        "ptxas {-lineinfo|-v} ... returned non-zero exit status {status}",
        "Ptx assembly aborted due to errors",
        "to confirm that this is a bug in `ptxas`",
        "`ptxas` raised SIGSEGV",
        "{PTXASError|PTXAS error|ptxas fatal }: ",
        unless=_BAD_ASSEMBLY,
        explained_by=f"{WRONG_GPU} ptxas-too-old-for-gpu shared-memory-exceeded ptxas-missing triton-codegen-crash",
    ),
)
