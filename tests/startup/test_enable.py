"""`gpuguard enable` and `disable`, and the hook that they share with `run`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import _gpuguard_hook
from gpuguard import _lifecycle
from gpuguard._packages import PROFILES
from gpuguard._startup import enabling, inheritance
from tests.support import overlays
from tests.support.machine import ROOT, SIMGPU

from .support import SAY_IF_GUARDED, Environment, empty_environment, environment_with_gpuguard, posix_only

LIST_MODULES = "import sys; print(*sys.modules)"
STATE = "from gpuguard._startup.enabling import describe_state; print(describe_state())"

pytestmark = pytest.mark.xdist_group("enabled")


@pytest.fixture(scope="module")
def enabled(machine):
    environment = environment_with_gpuguard(machine())
    assert environment.gpuguard("enable")[0] == 0
    return environment


def test_the_hook_waits_for_every_library_that_is_patched():
    awaited = {each.modules[0] for each in PROFILES if each.is_awaited}
    only_supplied = {"sageattn3"}
    assert _lifecycle.LIBRARIES - {"IPython"} | awaited | only_supplied == _gpuguard_hook.GUARDED
    assert (inheritance.RUN, inheritance.AT_ONCE) == (_gpuguard_hook.RUN, _gpuguard_hook.AT_ONCE)


def test_enable_and_disable_can_be_repeated_and_leave_nothing_behind(machine):
    environment = environment_with_gpuguard(machine())
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")
    files, modules = set(environment.site_packages.iterdir()), set(environment.run("-c", LIST_MODULES)[1].split())
    assert [environment.gpuguard("enable")[0] for _ in range(2)] == [0, 0]
    assert environment.run("-c", SAY_IF_GUARDED) == environment.run("-I", "-c", SAY_IF_GUARDED) == (0, "True", "")
    assert set(environment.run("-c", LIST_MODULES)[1].split()) - modules == {"_gpuguard_hook"}
    assert environment.run("-c", STATE)[1].startswith("on in every Python")
    assert [environment.gpuguard("disable")[1][:7] for _ in range(2)] == ["Removed", "The gua"]
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")
    assert environment.run("-c", STATE)[1].startswith("off")
    assert set(environment.site_packages.iterdir()) == files


def test_looking_for_a_library_starts_nothing_and_importing_it_shows_no_trace(enabled):
    code = """
import importlib.util, sys
print(importlib.util.find_spec("mslk").loader.is_package("mslk"), importlib.util.find_spec("flash_attn_3"))
print("gpuguard" in sys.modules)
import mslk
print(type(mslk.__loader__).__name__, type(mslk.__spec__.loader).__name__, "gpuguard" in sys.modules)
"""
    assert enabled.run("-c", code) == (0, "False None\nFalse\nSourceFileLoader SourceFileLoader True", "")


def test_threads_that_import_at_once_all_wait_for_the_guard(enabled):
    names = ["torchao", "torchcodec", "peft"]
    for name in names:
        enabled.write(f"threads/{name}.py", "import sys; assert sys.modules['gpuguard']._lifecycle.settings.installed")
    code = f"import concurrent.futures as f; list(f.ThreadPoolExecutor().map(__import__, {names}))"
    enabled.write("threads/job.py", code)
    assert enabled.run("threads/job.py", env={"GPUGUARD_DISABLE": "companions"}) == (0, "", "")


def test_a_misspelt_setting_warns_once_in_a_job_and_the_others_hold(enabled):
    env = {"GPUGUARD_MODE": "stirct", "GPUGUARD_DISABLE": "sdpa"}
    code = """
import mslk, pickle, subprocess, sys
subprocess.run([sys.executable, "-c", "import mslk"], check=True)
settings = sys.modules["gpuguard._core.policy"].settings
print(settings.mode, *settings.disabled, pickle.loads(pickle.dumps(sys.modules["gpuguard"].GuardError)).__name__)
"""
    status, output, errors = enabled.run("-c", code, env=env)
    assert (status, output) == (0, "fallback sdpa GuardError")
    assert (
        errors == "[gpuguard] GPUGUARD_MODE: 'stirct' is not one of fallback, repair, strict, off; the default applies"
    )
    assert enabled.run("-c", "import json", env=env) == (0, "", "")


@pytest.mark.parametrize(
    "code", ["import gpuguard", "import mslk, gpuguard", "import mslk; from gpuguard import guard"]
)
def test_an_explicit_import_still_raises_for_a_misspelt_setting(enabled, code):
    status, _, errors = enabled.run("-c", code, env={"GPUGUARD_FORCE": "trition"})
    assert status == 1
    assert errors.splitlines()[-1].startswith("ValueError: GPUGUARD_FORCE: 'trition' is not one of")


def test_a_provided_package_is_found_before_any_library_is_imported(enabled):
    code = "import importlib.util; print(importlib.util.find_spec('sageattention').name)"
    assert enabled.run("-c", code, env={"GPUGUARD_PROVIDE": "sageattention"})[:2] == (0, "sageattention")


def test_a_gpuguard_that_cannot_start_costs_one_line(enabled):
    code = "import sys; sys.modules['gpuguard._core'] = None; import mslk; print('went on')"
    status, output, errors = enabled.run("-c", code)
    assert (status, output, errors.count("\n")) == (0, "went on", 0)
    assert "runs unguarded" in errors


def test_a_hook_that_outlives_the_package_is_silent(machine, enabled):
    bare = empty_environment(machine())
    (bare.site_packages / enabling.FILE_NAME).write_bytes((enabled.site_packages / enabling.FILE_NAME).read_bytes())
    assert bare.run("-c", SAY_IF_GUARDED) == (0, "False", "")
    (bare.site_packages / "_gpuguard_hook.py").write_bytes((ROOT / "_gpuguard_hook.py").read_bytes())
    assert bare.run("-c", SAY_IF_GUARDED) == (0, "False", "")


def test_an_enable_that_would_not_work_says_so_and_leaves_nothing(machine):
    bare = empty_environment(machine())
    code = f"import sys; sys.path.append({str(ROOT)!r}); from gpuguard._cli import main; sys.exit(main(['enable']))"
    status, _, errors = bare.run("-c", code)
    assert (status, list(bare.site_packages.glob("*gpuguard*"))) == (1, [])
    assert "install gpuguard into this environment" in errors


def test_a_folder_that_cannot_be_written_is_one_line(machine):
    environment = environment_with_gpuguard(machine())
    (environment.site_packages / enabling.FILE_NAME).mkdir()  # permissions would not stop root
    status, _, errors = environment.gpuguard("enable")
    assert (status, errors.count("\n")) == (1, 0)
    assert enabling.FILE_NAME in errors


@posix_only  # there is no network inside Wine
def test_the_wheel(machine):
    """Its console script and its two files beside the package, through an install and an uninstall."""
    environment = empty_environment(machine())
    uv, target = [sys.executable, "-m", "uv", "--quiet", "pip"], ["--python", environment.python]
    assert environment.call(*uv, "install", *target, "--no-deps", "--refresh-package", "gpuguard", ROOT)[0] == 0
    command = os.path.join(os.path.dirname(environment.python), "gpuguard")
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")
    assert environment.call(command, "run", environment.python, "-I", "-c", SAY_IF_GUARDED) == (0, "True", "")
    environment.write("job.py", "import sys; print(sys.path, sys.flags.isolated)")
    assert environment.call(command, "run", "job.py") == environment.run("job.py")
    assert environment.call(command, "run", "-m", "job") == environment.run("-m", "job")
    (environment.folder / "report.json").unlink()
    misspelt = environment.call(command, "enable", env={"GPUGUARD_MODE": "on"})
    assert misspelt == (2, "", "gpuguard: GPUGUARD_MODE: 'on' is not one of fallback, repair, strict, off")
    assert environment.call(command, "enable")[0] == 0
    assert not (environment.folder / "report.json").exists()
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "True", "")
    assert environment.call(*uv, "uninstall", *target, "gpuguard")[0] == 0
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")


def test_torch_is_guarded_in_a_program_that_knows_nothing_of_gpuguard(enabled):
    code = """
import torch
query = torch.ones(1, 1, 4, 8)
print(torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().item())
"""
    status, output, errors = enabled.run("-c", code, env={"GPUGUARD_FORCE": "sdpa"})
    assert (status, output, errors.count("[gpuguard] forced-fallback")) == (0, "32.0", 1)


@posix_only
@pytest.mark.parametrize("method", ["subprocess", "fork"])
def test_inductors_workers_leave_the_talking_to_their_parent(enabled, method):
    env = {
        "TRITON_PTXAS_PATH": overlays.ptxas("12.6") if method == "subprocess" else None,
        "TORCHINDUCTOR_COMPILE_THREADS": 2,
        "TORCHINDUCTOR_WORKER_START": method,
        "GPUGUARD_REPORT": f"{method}/run.json",
    }
    card = [sys.executable, SIMGPU, "--gpu", "rtx5080", "--", enabled.python]
    status, output, errors = enabled.call(*card, ROOT / "tests" / "startup" / "workers_job.py", env=env)
    assert status == 0, errors
    assert output == ("repair silent" if method == "subprocess" else "off silent")
    assert errors.count("[gpuguard]") == (method == "subprocess")
    (report,) = (json.loads(path.read_text()) for path in enabled.folder.glob(f"{method}/*"))
    assert [event["action"] for event in report["events"]] == (["repaired"] if method == "subprocess" else [])


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows' Python")
def test_an_embedded_python(machine):
    """A ._pth file makes Python ignore PYTHONPATH, and .pth files too unless it has the line `import site`."""
    embedded, base = Environment(machine()), Path(sys.base_prefix)
    embedded.python = embedded.write("python_embeded/Lib/site-packages/mslk.py").parents[2] / "python.exe"
    for file in (base / "python.exe", *base.glob("*.dll"), *base.glob("Library/bin/ffi*.dll")):
        shutil.copyfile(file, embedded.python.with_name(file.name))
    paths = "\n".join(map(str, [base / "Lib", base / "DLLs", ROOT, "Lib/site-packages", ""]))
    embedded.write("python_embeded/python._pth", paths)
    embedded.write("main.py", SAY_IF_GUARDED)
    assert embedded.gpuguard("run", "main.py") == (0, "True", "")
    status, _, errors = embedded.gpuguard("enable")
    assert (status, "add the line `import site`" in errors) == (1, True), errors
    embedded.write("python_embeded/python._pth", paths + "import site\n")
    assert embedded.gpuguard("enable")[0] == 0
    assert embedded.run("-s", "main.py") == (0, "True", "")


@posix_only
def test_every_user_can_read_the_file_whatever_the_umask(machine):
    environment = environment_with_gpuguard(machine())
    enable = "import os, sys; os.umask(0o077); from gpuguard._cli import main; sys.exit(main(['enable']))"
    file = environment.site_packages / enabling.FILE_NAME
    assert (environment.run("-c", enable)[0], file.stat().st_mode & 0o777) == (0, 0o644)
    file.chmod(0o600)
    assert environment.run("-c", STATE)[1].startswith("on only for the users who may read")
    assert (environment.run("-c", enable)[0], file.stat().st_mode & 0o777) == (0, 0o644)


def test_a_gpuguard_that_is_only_on_pythonpath_cannot_be_enabled(machine):
    bare = empty_environment(machine())
    status, _, errors = bare.gpuguard("enable", env={"PYTHONPATH": ROOT})
    assert (status, list(bare.site_packages.glob("*gpuguard*"))) == (1, [])
    assert "install gpuguard into this environment" in errors


def test_the_file_of_release_1090551_still_works_and_can_be_removed(machine):
    environment = environment_with_gpuguard(machine())
    released = json.loads((ROOT / "tests" / "fix" / "release_1090551.json").read_bytes())
    (environment.site_packages / "gpuguard_enabled.pth").write_text(released["gpuguard_enabled.pth"])
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "True", "")
    assert environment.gpuguard("disable")[0] == 0
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")


@pytest.mark.stack("2.16")
@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs .start files")
def test_a_python_that_ignores_import_lines_is_guarded_through_an_entry_point(machine):
    environment = environment_with_gpuguard(machine())
    assert environment.gpuguard("enable")[0] == 0
    (environment.site_packages / enabling.FILE_NAME).write_text("")
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "True", "")
    checkout = (environment.site_packages / "_checkout.pth").rename(environment.folder / "checkout")
    (environment.site_packages / "gpuguard_run.start").unlink()  # an uninstall takes the wheel's own file too
    assert environment.run("-c", SAY_IF_GUARDED) == (0, "False", "")
    checkout.rename(environment.site_packages / "_checkout.pth")
    assert environment.gpuguard("disable")[0] == 0
    assert list(environment.site_packages.rglob("*gpuguard_enabled*")) == []
