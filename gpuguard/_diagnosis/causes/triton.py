"""Triton, its compiler and ptxas."""

from . import Cause

_PAIRS = "torch 2.4 and 2.5 go with Triton 3.0 and 3.1, 2.6 with 3.2, 2.7 with 3.3, 2.8 with 3.4 and 2.9 with 3.5"
_WHICH_TRITON = f"Install the Triton that this torch was built for; `gpuguard doctor` prints the command ({_PAIRS})."

CAUSES = (
    Cause(
        "ptx-version-too-new",
        "Triton writes a PTX version that its ptxas cannot read.",
        "Triton works out the PTX version from the CUDA version of ptxas. Up to 3.1 it counts one too high from CUDA "
        "12.6 on. The card and the driver play no part, and going back to an older toolkit only hides the fault. "
        "Under `import gpuguard`, Triton writes the version that ptxas reads.",
        "the two PTX versions in ptxas's message differ",
        linux=(
            "Upgrade to torch 2.6 and Triton 3.2, or let Triton use the ptxas that it bundles:",
            "unset TRITON_PTXAS_PATH",
        ),
        windows=("Install a Triton that bundles its ptxas. For torch 2.6:", "{pip install -U triton-windows<3.3}"),
    ),
    Cause(
        "ptxas-too-old-for-gpu",
        "The ptxas in use does not know the card's architecture.",
        "Each CUDA release knows only the cards of its time: sm_89 needs 11.8, sm_90a 12.0, sm_100 and sm_120 12.8, "
        "sm_103 and sm_121 12.9, and sm_110 13.0. Triton takes the ptxas that a variable names before its own.",
        "`ptxas --help` does not list the card's architecture",
        linux=(
            "Name the ptxas of a newer toolkit (from Triton 3.6, in TRITON_PTXAS_BLACKWELL_PATH too):",
            "{set TRITON_PTXAS_PATH /usr/local/cuda/bin/ptxas}",
            "If that variable already names an old toolkit, unset it.",
        ),
        windows=("Point CUDA_PATH and TRITON_PTXAS_PATH at a newer toolkit, or remove both to use Triton's own.",),
        fix=("A newer torch brings a newer Triton and ptxas with it.",),
    ),
    Cause(
        "ptxas-missing",
        "Triton finds no ptxas, or the one that it finds does not start.",
        "Triton needs ptxas, and for some releases cuobjdump and nvdisasm, to turn PTX into machine code. Its wheels "
        "bundle them, except triton-windows before 3.2.0.post11. Copying or freezing an environment can lose the "
        "files or their permission to run, and antivirus software can block them.",
        "`ptxas --version` fails for the file that Triton names",
        linux=(
            "Reinstall Triton at its present version, or name a toolkit's ptxas:",
            "{set TRITON_PTXAS_PATH /usr/local/cuda/bin/ptxas}",
        ),
        windows=(
            "Install the newest post-release of your triton-windows, which bundles ptxas, or set CUDA_PATH to a "
            "CUDA 12 toolkit. If the file is there, see whether antivirus software blocks it.",
        ),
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
        windows=("If the path of the TEMP folder is not plain ASCII, choose another:", r"{set TMP C:\tmp}"),
    ),
    Cause(
        "toolkit-newer-than-triton",
        "Triton rejects the CUDA version of its ptxas, because that is newer than it knows.",
        "The message asks for CUDA 10.0 or higher, but the toolkit is too new, not too old. Triton 3.2 knows CUDA up "
        "to 12.6, and releases up to 3.4 do not know CUDA 13.",
        "Triton's ptxas comes from a CUDA release that is newer than this Triton",
        linux=("Let Triton use the ptxas that it bundles:", "unset TRITON_PTXAS_PATH"),
        windows=("Install the newest post-release of your triton-windows, and remove TRITON_PTXAS_PATH if it is set.",),
        fix=("If the card needs the new toolkit, upgrade torch and Triton together.",),
    ),
    Cause(
        "triton-too-old-for-gpu",
        "This Triton's compiler does not know the card.",
        "Triton contains its own LLVM, which must know the architecture; a newer ptxas or toolkit does not help. "
        "Simple kernels may still work while a reduction or `tl.dot` aborts the process. The RTX 50 series (sm_120) "
        "needs Triton 3.3, which goes with torch 2.7 for CUDA 12.8.",
        "the card is newer than Triton, as an RTX 50 is for any Triton before 3.3",
        fix=("Upgrade torch and Triton together; `gpuguard doctor` prints the command for this card.",),
        windows=("torch does not bring Triton on Windows: upgrade triton-windows yourself, to 3.3 or later.",),
    ),
    Cause(
        "gpu-too-old-for-triton",
        "The card is older than Triton or Inductor supports.",
        "Inductor refuses cards below sm_70. From 3.3, Triton supports sm_80 and later: many kernels still compile "
        "for Volta and Turing, but some that use `tl.dot` do not.",
        "the card is below sm_80 (a GTX, an RTX 20, a T4, a V100 or a P40)",
        fix=(
            "Run without torch.compile:",
            "{set TORCHDYNAMO_DISABLE 1}",
            "For hand-written kernels on sm_70 and sm_75, torch 2.6 with Triton 3.2 is the last supported pair.",
        ),
    ),
    Cause(
        "triton-codegen-crash",
        "Triton's compiler failed inside one of its own passes.",
        "The kernel got past Triton's checks, and then MLIR or LLVM failed on it. This is a bug in Triton, which "
        "usually depends on its release, the card and the block sizes.",
        "the card is one that this Triton supports, and other kernels compile",
        fix=(
            "Try the newest torch and Triton, or other block sizes, `num_warps` or `num_stages`.",
            "If it stays, report it to Triton with the reproducer that it printed.",
        ),
    ),
    Cause(
        "dtype-unsupported-on-gpu",
        "The card has no hardware for this data type.",
        "bfloat16 and TF32 need sm_80 (RTX 30, A100). float8 e4m3 needs sm_89 (RTX 40, H100). float4 needs sm_100. "
        "Reinstalling cannot change this.",
        "the tensors are bfloat16 and the card is below sm_80, or float8 and it is below sm_89",
        fix=(
            "Load and run the model in float16 or float32 rather than bfloat16, for example with "
            "`dtype=torch.float16`. In place of float8, use bfloat16 or float16.",
        ),
    ),
    Cause(
        "shared-memory-exceeded",
        "A kernel needs more shared memory than the card has.",
        "This is the small on-chip memory of each block, not the card's main memory, even where Inductor calls it "
        "OutOfMemoryError. Kernels tuned for an A100 (163 KB) or an H100 (227 KB) often exceed the 99 KB of an RTX "
        "card or the 64 KB of a T4. A smaller batch does not help.",
        fix=("Lower the kernel's `num_stages`, then its block sizes; for flex_attention, through `kernel_options`.",),
    ),
    Cause(
        "triton-missing",
        "Triton is not installed.",
        "torch.compile on a GPU and every hand-written Triton kernel need it. torch brings it on Linux only. On "
        "Windows the package is called triton-windows.",
        "`pip list` shows neither triton nor triton-windows",
        linux=("{pip install triton}",),
        windows=("{pip install triton-windows}",),
        fix=(f"Choose the release that goes with your torch: {_PAIRS}. `gpuguard doctor` prints the command.",),
    ),
    Cause(
        "triton-install-conflict",
        "`import triton` finds a mixture of Tritons, a half-removed one, or a file of the same name.",
        "triton, triton-windows and pytorch-triton all install into one folder, so installing or removing one "
        "damages the others. A file or folder called triton beside the script is imported in their place.",
        "`pip list` shows two Tritons, or `triton.__file__` is None or lies in your project",
        fix=(
            "Rename any triton.py or triton folder of your own. Then remove every Triton:",
            "{pip uninstall -y triton triton-windows pytorch-triton}",
            "Delete what is left of site-packages/triton, and install the one that goes with your torch.",
        ),
    ),
    Cause(
        "libtriton-load-failed",
        "Triton's native library does not load.",
        "On Windows the usual reason is an old Visual C++ runtime, often a copy beside python.exe or in a conda "
        "environment. On Linux it is an old libstdc++ or glibc, or a damaged file. CUDA plays no part.",
        '`python -c "import triton"` fails although Triton is installed',
        linux=("If the error names GLIBCXX in a conda environment:", "conda install -c conda-forge libstdcxx-ng"),
        windows=(
            "Install the current Visual C++ Redistributable (x64), and replace older copies of msvcp140.dll, "
            "vcruntime140.dll and vcruntime140_1.dll beside python.exe with those from System32.",
        ),
        fix=("Otherwise uninstall every Triton, and install the one that goes with your torch.",),
    ),
    Cause(
        "triton-version-mismatch",
        "torch or a library expects another release of Triton.",
        "Inductor and libraries such as xformers and bitsandbytes use parts of Triton that change with each release. "
        "Each torch works with one minor release of Triton, and `pip install -U triton` breaks the pair.",
        "Triton imports, but its version is not the one that torch or the library asks for",
        fix=(_WHICH_TRITON, "If the traceback ends in another library, upgrade that library."),
    ),
    Cause(
        "kernel-source-unavailable",
        "Triton cannot read a kernel's source.",
        "`@triton.jit` compiles from the text of the function. There is none for code typed at the prompt, passed "
        "to `exec`, or frozen by PyInstaller, Nuitka or Cython. Inductor's kernels lose theirs when its cache is "
        "deleted under a running job.",
        fix=("Define the kernel in a .py file, and ship that file as source with a frozen application.",),
    ),
)
