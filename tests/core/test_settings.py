import pytest

import gpuguard
from gpuguard._core import policy
from gpuguard._core.patches import Patches

SHOW_SETTINGS = """
from gpuguard._core.policy import settings
print(settings.mode, sorted(settings.disabled), sorted(settings.forced), settings.rewrites)
"""


def test_values_are_read_as_people_type_them(machine):
    typed = {"GPUGUARD_MODE": ' "Strict" ', "GPUGUARD_DISABLE": '"Triton, SDPA," ', "GPUGUARD_FORCE": ""}
    typed["GPUGUARD_EXECUTOR_REWRITES"] = '"Off" '
    assert machine(env=typed).python("-c", SHOW_SETTINGS).output.strip() == "strict ['sdpa', 'triton'] [] False"


@pytest.mark.parametrize(
    ("variable", "valid"),
    [
        ("GPUGUARD_MODE", "fallback, repair, strict, off"),
        ("GPUGUARD_FORCE", "device, compile, triton"),
        ("GPUGUARD_EXECUTOR_REWRITES", "on, 1, off, 0"),
    ],
)
def test_any_other_value_is_an_error_that_lists_the_valid_ones(machine, variable, valid):
    outcome = machine(env={variable: "no"}).python("-c", "import gpuguard", check=False)
    assert f"{variable}: 'no' is not one of {valid}" in outcome.output


def test_a_bad_argument_to_configure_changes_nothing():
    with pytest.raises(ValueError, match="disable: 'cuda'"):
        gpuguard.configure(mode="strict", disable=["cuda"])
    assert policy.mode() == "fallback"


def test_the_import_is_inert(machine):
    script = """
import sys
seen = []
sys.addaudithook(lambda event, args: event in ("subprocess.Popen", "os.fork") and seen.append(event))
import gpuguard
print(seen, [name for name in ("torch", "triton", "xformers", "pynvml", "rich") if name in sys.modules])
"""
    assert machine().python("-c", script).output.strip() == "[] []"


@pytest.mark.stack
def test_patches_come_and_go_whichever_is_imported_first(machine):
    script = """
import torch
def patch_points():
    return torch.compile, torch._TorchCompileInductorWrapper.__call__
before = patch_points()
import gpuguard
guarded = lambda: [now is not then for now, then in zip(patch_points(), before)]
assert guarded() == [True, True]
gpuguard.install()
gpuguard.uninstall()
assert guarded() == [False, False]
gpuguard.install()
assert guarded() == [True, True]
gpuguard.configure(disable="compile")
assert guarded() == [False, False]
gpuguard.configure(disable="", mode="off")
assert guarded() == [False, False]
assert not torch.cuda.is_initialized()
"""
    assert machine().python("-c", script).is_silent


@pytest.mark.parametrize("meanwhile", ["pass", "importlib.util.find_spec('torch')", "import ctypes"])
def test_uninstall_gives_the_standard_library_back(machine, meanwhile):
    script = f"""
import builtins, importlib.machinery, importlib.util, sys, threading
owners = (builtins, importlib.util, importlib.machinery.ExtensionFileLoader, sys, threading)
functions = lambda: [(name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]
before = functions()
import gpuguard
{meanwhile}
assert functions() != before
gpuguard.uninstall()
assert functions() == before, [each for each in functions() if each not in before]
"""
    assert machine().python("-c", script).is_silent


def test_the_import_survives_a_python_that_has_moved_its_private_search(machine):
    script = "import importlib.util; del importlib.util._find_spec; import gpuguard; print('started')"
    assert machine().python("-c", script).output.strip() == "started"


def test_undoing_a_patch_leaves_a_later_one_by_another_library():
    class Library:
        def greet(self):
            return "hello"

    patches = Patches()
    patches.wrap(Library, "greet", lambda original: lambda self: original(self))
    ours = Library.greet
    Library.greet = lambda self: ours(self) + "!"
    patches.undo()
    assert Library().greet() == "hello!"


def test_the_debug_log_says_what_was_patched_or_skipped_and_why(machine):
    script = "import logging; logging.basicConfig(level='DEBUG', format='%(message)s'); import gpuguard, triton"
    lines = machine(env={"GPUGUARD_DISABLE": "xformers"}).python("-c", script).output.splitlines()
    assert "[gpuguard] skipped xformers: it is disabled" in lines
    assert "[gpuguard] patched triton: launch:patch on triton: JITFunction.run" in lines
