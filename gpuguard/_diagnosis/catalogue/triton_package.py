"""A missing or damaged Triton."""

from __future__ import annotations

from gpuguard._core.fixes import Note, Run, Uninstall
from gpuguard._diagnosis.checks import triton_fixes
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import INSTALL_VC_RUNTIME, triton_for_torch
from .entries import Cause, ErrorPattern, Evidence, Weight
from .places import INDUCTOR_WRAPPERS

TITLE = "The Triton package"


def _reinstall_triton(here: MachineInfo, evidence: Evidence) -> Advice:
    return triton_fixes.reinstall_triton(here) if triton_fixes.wanted_release(here) else ()


def _leave_one_triton(here: MachineInfo, evidence: Evidence) -> Advice:
    steps = _reinstall_triton(here, evidence)
    return steps and ["Rename any triton.py or triton folder of your own. If there is none:", *steps]


def _replace_triton(evidence: Evidence, shell: Shell) -> Advice:
    return [
        "Rename any triton.py or triton folder of your own. Then remove every Triton, and its folder in site-packages:",
        Uninstall(("triton", "triton-windows", "pytorch-triton")),
        *triton_for_torch(evidence, shell),
    ]


def _load_libtriton(evidence: Evidence, shell: Shell) -> Advice:
    if shell.is_windows:
        copies = "Replace older copies of msvcp140.dll and vcruntime140*.dll beside python.exe with those of System32."
        runtime: Advice = [Note("Install the current Visual C++ runtime:"), INSTALL_VC_RUNTIME, copies]
    else:
        update = Run(("conda", "install", "-c", "conda-forge", "libstdcxx-ng>=13"))
        runtime = [Note("If the error names GLIBCXX in a conda environment:"), update]
    return [*runtime, Note("Otherwise the file is damaged."), *triton_for_torch(evidence, shell, reinstall=True)]


CAUSES = (
    Cause(
        "triton-missing",
        "Triton is not installed.",
        "torch.compile on a GPU and every hand-written Triton kernel need it. torch brings it on Linux only. On "
        "Windows the package is called triton-windows.",
        "`pip list` shows neither triton nor triton-windows",
        lasting=True,
        exact_fix=_reinstall_triton,
        tailored_fix=triton_for_torch,
        avoidable=True,
        symptoms=("triton",),
    ),
    Cause(
        "triton-install-conflict",
        "`import triton` finds a mixture of Tritons, a half-removed one, or a file of the same name.",
        "triton, triton-windows and pytorch-triton all install into one folder, so installing or removing one "
        "damages the others. A file or folder called triton beside the script is imported in their place.",
        "`pip list` shows two Tritons, or `triton.__file__` is None or lies in your project",
        lasting=True,
        exact_fix=_leave_one_triton,
        tailored_fix=_replace_triton,
        raised_as=("AttributeError", "TypeError"),
        avoidable=True,
        symptoms=("triton",),
    ),
    Cause(
        "libtriton-load-failed",
        "Triton's native library does not load.",
        "On Windows the usual reason is an old Visual C++ runtime, often a copy beside python.exe or in a conda "
        "environment. On Linux it is an old libstdc++ or glibc, or a damaged file. CUDA plays no part.",
        '`python -c "import triton"` fails although Triton is installed',
        lasting=True,
        tailored_fix=_load_libtriton,
        raised_as=("AttributeError",),
        avoidable=True,
        symptoms=("triton",),
    ),
    Cause(
        "kernel-source-unavailable",
        "Triton cannot read a kernel's source.",
        "`@triton.jit` compiles from the text of the function. There is none for code typed at the prompt, passed "
        "to `exec`, or frozen by PyInstaller, Nuitka or Cython. Inductor's kernels lose theirs when its cache is "
        "deleted under a running job.",
        fix=(
            "Define each `@triton.jit` kernel in a .py file, and ship that file as source with a frozen application.",
        ),
        raised_as=("ValueError", "AttributeError", "TypeError"),
    ),
)
NOT_IN_THIS_TRITON = (
    "cannot import name '{name}' from 'triton{'|.}",
    "No module named 'triton.{module}",
    "module 'triton{|.compiler|.compiler.compiler|.runtime|.runtime.jit|.runtime.driver}' has no attribute '{name}",
    "'{KernelMetadata|CompiledKernel|JITFunction|Autotuner|CudaUtils|CudaDriver|ASTSource|AttrsDescriptor}'"
    "{ object|} has no attribute '{name}",
)
_IMPORTING_TRITON = (
    "triton/{runtime|compiler|backends|language|knobs|testing|__init__|init}{PATH}.py in <module>",
    "triton/backends/{PATH}.py in {_discover_backends|_load_module}",
)
_NO_SOURCE = "{could not get source code|source code not available|lineno is out of bounds}"
_JIT = ("triton/runtime/{jit|interpreter}.py",)

_LOADING = (
    ErrorPattern(
        "libtriton-load-failed",
        "DLL load failed while importing libtriton",
        "libtriton.so: {file too short|invalid ELF header|undefined symbol|cannot open|cannot read|failed to map|ELF}",
        "not found (required by {PATH}libtriton.so",
        "does not define module export function (PyInit_libtriton)",
    ),
    ErrorPattern(
        "libtriton-load-failed",
        "{ImportError|OSError}: {PATH}.so",
        "ImportError: DLL load failed",
        raised_in=_IMPORTING_TRITON,
    ),
    ErrorPattern(
        "triton-install-conflict",
        "'triton' is not a package",
        "partially initialized module 'triton'",
        "module 'triton' has no attribute '{language|jit|__version__|Config|autotune|cdiv|compiler|runtime|heuristics}"
        "{END}",
        "cannot import name '{name}' from 'triton{PATH}' (unknown location)",
        "No module named 'triton.{language|runtime|_C|_C.libtriton}'{END}",
        "{2|3|4} active drivers",
        "{2|3} compatible backends for target",
        "Found {0|>1} concrete subclasses of",
    ),
    ErrorPattern(
        "triton-install-conflict triton-version-mismatch libtriton-load-failed",
        "cannot import name '{name}' from 'triton._C.libtriton",
        "module 'triton._C.libtriton{PATH}' has no attribute",
        "'triton._C.libtriton' is not a package",
        "No module named 'triton.{backends.nvidia|backends.amd|_C}{.|'}",
    ),
    ErrorPattern(
        "triton-install-conflict triton-version-mismatch",
        *NOT_IN_THIS_TRITON,
        raised_in=_IMPORTING_TRITON,
    ),
)

_ABSENCE = (
    ErrorPattern(
        "triton-missing",
        "Triton {is not installed|is not available|is required|not found|must be installed}",
        "{Please install|requires} triton{END}",
        after=("{Import|NotFound|Runtime|Value|Assertion}Error: ",),
        unless=("A matching Triton", "requires triton >", "flop counting"),
        explained_by="libtriton-load-failed triton-install-conflict",
        needs_facts=True,
    ),
    ErrorPattern(
        "triton-missing",
        "No module named 'triton'{END}",
        after=("A matching Triton is not available", "Error caught was"),
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "triton-missing",
        "No module named 'triton'{END}",
        raised_in=("in {_is_triton_available|is_triton_available}",),
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "triton-missing",
        "A matching Triton is not available",
        "triton not found; flop counting will not work",
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "triton-missing",
        "Cannot find a working triton installation",
        "No module named 'triton'{END}",
        "No matching distribution found for triton{END}",
        "No matching distribution found for triton{=|>|<}",
        "Could not find a version that satisfies the requirement triton{END}",
        "No package metadata was found for triton{END}",
        "Distribution `triton=={PATH} ... can't be installed",
        "packages that were not found in your environment: triton{END}",
        "TritonMissing: ",
        explained_by="libtriton-load-failed triton-install-conflict",
    ),
)

_SOURCES = (
    ErrorPattern("kernel-source-unavailable", "@jit functions should be defined in a Python file"),
    ErrorPattern(
        "kernel-source-unavailable",
        _NO_SOURCE,
        "'NoneType' object has no attribute 'start'",
        "No function definition found for kernel",
        "got cython_function_or_method",
        raised_in=_JIT,
    ),
    ErrorPattern("kernel-source-unavailable", _NO_SOURCE, near=("@triton.{jit|autotune}", *_JIT), needs_facts=True),
    ErrorPattern("kernel-source-unavailable", _NO_SOURCE, after=INDUCTOR_WRAPPERS, needs_facts=True),
)

PATTERNS = (*_LOADING, *_ABSENCE, *_SOURCES)
