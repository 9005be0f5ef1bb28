"""What a Python is told about side stacks, and what it was started for."""

import os
import sys

PACKAGE = "_gpuguard_side_stack"
STORE = "_GPUGUARD_SIDE_STACKS"  # under `gpuguard run`, the folder that holds the user's side stacks
CHOICE = "_GPUGUARD_SIDE_STACK"  # under `gpuguard fix`, the record that is on trial, or NONE
NONE = "none"
FIX = "_GPUGUARD_FIX"  # under `gpuguard run --fix`, the lines of a `fixing.Order`
HELD = "_GPUGUARD_SIDE_STACK_HELD"  # for a job's workers: the folder that its torch came from, NONE or UNDECIDED
UNDECIDED = "undecided"
POINTER = "home.txt"  # in an environment's copy of this package: the folder of its record

_INSTALLERS = ("pip", "uv", "conda", "mamba", "poetry", "pdm", "pipenv", "ensurepip", "venv", "virtualenv")
_INSTALLERS_SCRIPTS = ("__pip-runner__.py", "get-pip.py", "pip.pyz")
_INSTALLERS_CODE = ("run_module('pip'", 'run_module("pip"', "get_interpreter_info")  # the last is uv's question


def program() -> tuple[str, str]:
    """How this Python was started: "-m", "-c" or "", and the module, the code or the script."""
    words = sys.orig_argv
    kind = sys.argv[0] if sys.argv[0] in ("-m", "-c") else ""
    word = words[-len(sys.argv)] if len(words) > len(sys.argv) else ""
    return kind, word.partition(kind[1])[2] if kind and word.startswith("-") else word


def is_worker() -> bool:
    """Of multiprocessing, joblib or Inductor. It trades pickles with its parent, and so needs the same torch."""
    kind, word = program()
    if kind:
        return word.startswith(("from multiprocessing.", "joblib.externals.loky.", "loky."))
    return os.path.basename(os.path.dirname(word)) == "compile_worker"


def is_installer() -> bool:
    """An installer that saw the side stack would reinstall a launcher's pin at every start."""
    kind, word = program()
    if kind == "-c":
        return any(code in word for code in _INSTALLERS_CODE)
    if kind == "-m":
        return word.partition(".")[0] in _INSTALLERS
    name = os.path.basename(word).lower().removesuffix(".exe").removesuffix("-script.py")
    return name in _INSTALLERS_SCRIPTS or name.rstrip("0123456789.") in _INSTALLERS
