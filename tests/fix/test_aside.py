"""A side stack: when `gpuguard fix` makes one, who sees it, when it steps aside, and `gpuguard run --fix`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fix import wheels
from tests.fix.support import RTX_4090, UV, Installation, Sandbox, hanging_probe, linux_only, serving, wait_for
from tests.fix.wheels import WINDOWS, write_index, write_wheel
from tests.support.machine import SIMGPU

OLD, NEW = "2.6.0+cu124", "2.7.1+cu128"
SEEN = """
import importlib.metadata as metadata
early = metadata.version("torch")
import torch
listed = [each.version for each in metadata.distributions() if each.name == "torch"]
assert listed == [early] == [torch.__version__], (listed, early, torch.__version__)
print(early)
"""
# As the real torch does, it keeps a library loaded and imports much of itself late.
LOADS = "import mmap; _file = open(__path__[0] + '/lib/libc10.so'); _map = mmap.mmap(_file.fileno(), 0, prot=1)"
JOB = """
import re, torch
print(flush=True)
input()
__import__("torch.only_in_" + re.sub("[.+]", "_", torch.__version__))
"""
WITH_WORKERS = """
import multiprocessing, sys
def version():
    import torch
    return torch.__version__
if __name__ == "__main__":
    print(version(), flush=True)
    input()
    for method in {"spawn", "forkserver"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(version) == version()
"""
UNGUARDED = {"GPUGUARD_MODE": "off"}  # the stand-in for torch has nothing to patch


def filled(box, **options):
    box.install(*wheels.stack(box.old, OLD, "torchvision", **options))
    wheels.stack(box.index, NEW, "torchvision", **options)
    write_index(box.index)
    return box


def seen(box, *options, **variables):
    return box.succeed(box.python, *options, "-c", SEEN, **variables).strip()


def stacks(box):
    return sorted(box.folder.glob("data/gpuguard/stacks/*/[0-9]*"))


def without_gpuguard(tool, name="app", **options):
    """An application's environment. Only the tool's has gpuguard."""
    (tool.folder / name).mkdir()
    app = Sandbox(tool.folder / name, **options)
    (app.site / "tests.pth").write_text((app.site / "tests.pth").read_text().partition("\n")[2])
    app.env = {"TEST_LENT_MODULES": "{}"}
    app.index = tool.index
    return filled(app)


def test_every_python_sees_it_from_its_start_and_installers_do_not(sandbox, pip):
    box = sandbox(pip=pip)
    write_wheel(box.old, "sympy", "1.0", {"sympy.py": ""})
    write_wheel(box.index, "sympy", "1.5", {"sympy.py": ""})
    filled(box, requires=["sympy"])
    before, own = box.snapshot(), box.versions()
    plan = box.fix("--aside", "--dry-run", "--json")
    assert (plan["aside"]["because"], box.snapshot(), stacks(box)) == ("--aside asks for that", before, [])
    assert "Fixed. The side stack holds for every Python" in box.fix("--aside", "--yes")
    (folder,) = stacks(box)
    assert box.snapshot().items() >= before.items()
    assert box.versions() == own
    assert not (folder / "sympy.py").exists()  # the environment's own is good enough
    assert [seen(box), seen(box, "-I"), seen(box, GPUGUARD_MODE="off", XDG_DATA_HOME=None)] == [NEW] * 3
    ahead = f"import sys; sys.path.insert(0, {str(box.site)!r}); import torchvision; print(torchvision.built_for)"
    assert box.succeed(box.python, "-c", ahead).strip() == NEW

    assert "already satisfied" in box.succeed(box.python, "-m", "pip", "install", "--no-index", f"torch=={OLD}")
    if not WINDOWS:
        assert OLD in box.succeed(UV, "pip", "show", "torch", "--python", box.python)
    assert (
        f"torch {NEW}" in box.call(box.python, "-m", "gpuguard", "doctor", "--json").stdout.partition("side stack")[2]
    )
    message = "import gpuguard._core.ladder as ladder; ladder.forced_fault('triton', '').warn()"
    assert f"a side stack is in use, with torch {NEW}" in box.call(box.python, "-c", message).stderr
    assert "is in use." in box.call(*box.command()).stdout

    box.fix("--undo", "--yes")
    assert (seen(box), box.snapshot(), stacks(box)) == (OLD, before, [])


@linux_only
def test_it_steps_aside_and_says_why(sandbox):
    box = filled(sandbox())
    box.fix("--aside", "--yes")
    (folder,) = stacks(box)

    def reason(version, **variables):
        done = box.call(box.python, "-c", "import torch; print(torch.__version__)", **variables)
        assert (done.stdout.strip(), done.stderr.count("[gpuguard] the side stack steps aside")) == (version, 1)
        assert box.call(box.python, "-c", "import json", **variables).stderr == ""
        return done.stderr

    for name, content in wheels.torch_files("2.9.0+mine").items():
        (box.folder / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (box.folder / "mine" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert "another torch comes first" in reason("2.9.0+mine", PYTHONPATH=box.folder / "mine")

    record = folder.with_name("record.json")
    stored = record.read_text()
    record.write_text(stored.replace('"schema": 1', '"schema": 2'))
    assert "has schema 2" in reason(OLD)
    assert "Upgrade gpuguard" in box.fix("--yes", status=1)
    record.write_text(stored)
    folder.rename(folder.with_name("gone"))
    assert "files have gone" in reason(OLD)
    folder.with_name("gone").rename(folder)

    box.install(wheels.companion(box.old, "torchaudio", OLD))  # it would not load beside the side stack's torch
    assert "own torchaudio changed under it" in reason(OLD)
    wheels.companion(box.index, "torchaudio", NEW)
    assert f"Sharing torch {NEW}" in box.fix("--yes")
    assert (seen(box), len(stacks(box))) == (NEW, 1)

    box.install(*wheels.stack(box.old, "2.8.0+cu128", "torchvision", "torchaudio"))
    assert "own torch and" in reason("2.8.0+cu128")
    assert "has stepped aside" in box.fix()
    box.fix("--undo", "--yes")
    assert box.call(box.python, "-c", "import torch").stderr == ""


@linux_only
def test_it_steps_aside_on_a_card_that_the_environments_own_torch_fits(sandbox):
    box = filled(sandbox())

    def on(card, *command):
        return box.call(sys.executable, SIMGPU, "--gpu", card, "--", "env", "-u", "PYTHONPATH", *command)

    assert on("rtx5070ti", *box.command("--aside", "--yes")).returncode == 0
    runs = [on(card, box.python, "-c", SEEN) for card in ("rtx5070ti", "rtx5080", "rtx4090")]
    assert [run.stdout.strip() for run in runs] == [NEW, NEW, OLD]
    assert ["own torch fits this machine" in run.stderr for run in runs] == [False, False, True]
    assert seen(box) == NEW  # no card at all, as on a login node


@linux_only
def test_a_running_job_keeps_its_torch_through_a_fix_and_an_undo(sandbox):
    box = filled(sandbox(), source=LOADS)

    def during_a_job(*arguments, status=0):
        with box.start(box.python, "-c", JOB, options={"stdin": subprocess.PIPE}) as job:
            job.stdout.readline()
            output = box.fix(*arguments, "--yes", status=status)
            errors = job.communicate("\n")[1]
        assert job.returncode == 0, errors
        return output.replace(str(job.pid), "PID")

    assert "in use by python (process PID)" in during_a_job()
    assert (seen(box), box.versions()["torch"]) == (NEW, OLD)
    assert "A running program still uses" in during_a_job("--undo")
    assert seen(box) == OLD
    box.fix("--yes")
    assert "in use by python (process PID), which an undo would break" in during_a_job("--undo", status=1)


def test_the_workers_of_a_running_job_get_its_torch_and_not_a_later_side_stacks(sandbox):
    box = filled(sandbox())
    (script := box.folder / "job.py").write_text(WITH_WORKERS)
    for version, fix in ((OLD, lambda: box.fix("--aside", "--yes")), (NEW, lambda: None)):
        with box.start(box.python, script, options={"stdin": subprocess.PIPE}) as job:
            assert job.stdout.readline().strip() == version
            fix()
            errors = job.communicate("\n")[1]
        assert (job.returncode, errors) == (0, "")


@linux_only
def test_what_the_user_puts_first_or_upgrades_is_not_overruled(sandbox):
    box = sandbox()
    for folder, version in ((box.old, "1.0"), (box.index, "1.5"), (box.old, "2.0")):
        write_wheel(folder, "sympy", version, {"sympy.py": f"print({version})"})
    box.install("sympy==1.0", *wheels.stack(box.old, OLD))
    wheels.stack(box.index, NEW, requires=["sympy>=1.5"])
    box.fix("--aside", "--yes")
    (box.folder / "sympy.py").write_text("print('mine')")
    assert box.succeed(box.python, "-c", "import sympy").strip() == "1.5"
    assert box.succeed(box.python, "-c", "import sympy", PYTHONPATH=box.folder).strip() == "mine"
    box.install("sympy==2.0")
    done = box.call(box.python, "-c", "import torch, sympy")
    assert (done.stdout.strip(), "own sympy changed under it" in done.stderr) == ("2.0", True)


@linux_only
def test_a_hook_just_before_pythons_own_finder_still_sees_torch(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD))
    wheels.stack(box.index, NEW)
    box.fix("--aside", "--yes")
    program = (
        "import sys, importlib.machinery as m\n"
        "class Hook:\n    def find_spec(name, *_): name == 'torch' and print('seen')\n"
        "sys.meta_path.insert(sys.meta_path.index(m.PathFinder), Hook)\n"
        "import torch; print(torch.__version__)"
    )
    assert box.succeed(box.python, "-c", program).split() == ["seen", NEW]


@linux_only
def test_a_package_that_the_plan_removes_is_hidden(sandbox):
    box = sandbox(RTX_4090)
    torchao = write_wheel(box.old, "torchao", "0.18.0", {"torchao/__init__.py": "1 / 0"})
    box.install(*wheels.stack(box.old, "2.8.0+cu128"), torchao, write_wheel(box.old, "a", "1", {}, ["torchao>=0.18"]))
    assert "uninstall torchao" in box.fix("--aside", "--yes")
    found = "util.find_spec('torchao'), 'torchao' in [each.name for each in metadata.distributions()]"
    code = f"from importlib import metadata, util; print({found})"
    assert box.succeed(box.python, "-c", code).split() == ["None", "False"]
    assert box.versions()["torchao"] == "0.18.0"


@linux_only
def test_damage_to_a_side_stack_stops_no_python_and_spreads_nowhere(sandbox):
    box = filled(sandbox())
    box.fix("--aside", "--yes")
    (folder,) = stacks(box)
    record = folder.with_name("record.json")
    whole = json.loads(record.read_bytes())
    for damage in ({"modules": None}, {"folder": ".."}, {"packages": []}, {"absent": [1]}):
        record.write_text(json.dumps(whole | damage))
        done = box.call(box.python, "-c", SEEN)
        assert (done.stdout.strip(), "its record is damaged" in done.stderr) == (OLD, True)
    record.write_text(json.dumps(whole))

    (folder / "torch/lib/libc10.so").unlink()
    (folder / "torch/lib/libc10.so").write_bytes(wheels.LIBRARY[:9])
    assert "Sharing" not in box.fix("--yes")
    assert (stacks(box)[0] / "torch/lib/libc10.so").read_bytes() == wheels.LIBRARY

    (photos := box.folder / "2024").mkdir()
    (box.site / "_gpuguard_side_stack/home.txt").write_text(str(box.folder))
    box.fix("--undo", "--yes")
    assert (photos.exists(), stacks(box)) == (True, [])


@linux_only
@pytest.mark.thorough
def test_a_fault_that_no_plan_cures_does_not_make_the_same_side_stack_again(sandbox, pip):
    box = filled(sandbox(pip=pip))
    box.install(wheels.companion(box.old, "xformers", OLD, is_plain=True))  # the index has no other
    assert "Warning: No xformers is found" in box.fix("--aside", "--yes")
    made = stacks(box)
    assert "already holds the best plan" in box.fix("--yes", status=1)
    assert (stacks(box), seen(box)) == (made, NEW)


@linux_only
def test_the_reasons_for_going_aside(sandbox):
    box = filled(sandbox())

    def because():
        return box.fix("--dry-run", "--json").get("aside", {}).get("because", "")

    assert because() == ""
    installer = next(box.site.glob("torch-*/INSTALLER"))
    installer.write_text("Poetry 2.1.3")
    assert "poetry manages" in because()
    installer.write_text("uv")
    (box.site / "torch").rename(box.folder / "shared torch")
    (box.site / "torch").symlink_to(box.folder / "shared torch")
    assert "lies outside" in because()
    (box.site / "torch").unlink()
    (box.folder / "shared torch").rename(box.site / "torch")
    include = next(box.site.glob("torch/only_in_*/__init__.py"))
    include.unlink()
    with include.open("wb") as sparse:
        sparse.truncate(2 * shutil.disk_usage(box.home).total)
    assert "MB are free" in because()
    include.write_bytes(b"")

    box.fix("--yes")
    box.install(*wheels.stack(box.old, OLD, "torchvision"))  # as a launcher does at its next start
    assert "such as a launcher" in because()
    box.fix("--undo", "--yes")
    assert (box.versions()["torch"], box.records()) == (OLD, [])


@linux_only
def test_a_torch_in_the_users_own_site_stays_there_for_the_other_pythons(tmp_path, pip):
    box = Installation(tmp_path, pip=pip)
    box.env |= {"PYTHONNOUSERSITE": None, "PYTHONUSERBASE": tmp_path / "user"}
    box.succeed(box.python, "-m", "pip", "install", "--user", "--no-index", "-f", box.old, *wheels.stack(box.old, OLD))
    wheels.stack(box.index, NEW)
    files = set((tmp_path / "user").rglob("*.py"))
    assert "lies outside this environment" in box.fix("--yes")
    assert (seen(box), set((tmp_path / "user").rglob("*.py"))) == (NEW, files)

    box.succeed(box.python, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "other")
    other = box.succeed(tmp_path / "other/bin/python", "-c", SEEN, PYTHONHOME=None)
    assert other.strip() == OLD


@linux_only
def test_where_nothing_can_be_written_it_applies_under_run(sandbox):
    box = filled(sandbox())
    (box.site / "_gpuguard_side_stack").touch()  # permissions would not stop root
    assert "under `gpuguard run` only" in box.fix("--aside", "--yes")
    assert seen(box) == OLD
    assert "applies only under `gpuguard run`" in box.call(box.python, "-m", "gpuguard", "doctor", "--json").stdout
    assert box.succeed(box.python, "-m", "gpuguard", "run", box.python, "-c", SEEN, **UNGUARDED).strip() == NEW
    (box.site / "_gpuguard_side_stack").unlink()
    box.fix("--undo", "--yes")
    assert stacks(box) == []


@linux_only
def test_a_failed_or_killed_check_leaves_no_side_stack_in_use(sandbox):
    box = filled(sandbox())
    before = box.snapshot()
    wheels.stack(box.index, NEW, "torchvision", source=hanging_probe(box.folder / "checking"))
    with box.start(*box.command("--aside", "--yes")) as process:
        wait_for((box.folder / "checking").exists, process)
        assert seen(box) == OLD
        process.kill()
    shutil.rmtree(box.folder / "uv cache")
    wheels.stack(box.index, NEW, "torchvision", source="def probe(): raise SystemExit('wrong values')")
    assert "wrong values" in box.fix("--aside", "--yes", status=1)
    assert (seen(box), box.snapshot(), stacks(box)) == (OLD, before, [])


@linux_only
def test_a_copy_of_an_environment_does_not_take_the_originals_away(sandbox):
    box = filled(sandbox())
    box.fix("--aside", "--yes")
    copy = shutil.copytree(box.home, box.folder / "copy", symlinks=True) / "bin" / "python"
    assert box.succeed(copy, "-c", SEEN).strip() == NEW
    box.fix("--undo", "--yes", "--python", copy)
    assert (box.succeed(copy, "-c", SEEN).strip(), seen(box)) == (OLD, NEW)


def test_python_aims_the_commands_at_an_environment_without_gpuguard(sandbox, pip):
    tool = sandbox()
    app = without_gpuguard(tool, pip=pip if WINDOWS else None)
    doctor = tool.call(tool.python, "-m", "gpuguard", "doctor", "--python", app.home, COLUMNS=1000)
    assert doctor.returncode == 1
    assert "`gpuguard fix --python " in doctor.stdout
    assert str(app.python) in doctor.stdout.partition("`gpuguard fix --python ")[2]
    assert "`gpuguard fix --python " in tool.fix("--yes", "--python", app.python)
    assert (app.versions()["torch"], tool.versions()) == (NEW, {})
    tool.fix("--undo", "--yes", "--python", app.python)
    assert app.versions()["torch"] == OLD
    assert "neither a Python nor" in tool.fix("--python", tool.index, status=2)
    if not WINDOWS:
        assert "does not start as Python" in tool.fix("--python", shutil.which("true"), status=2)


def launch(tool, *command, fix=True, **variables):
    options = ("--fix", "--torch-index", "none") if fix else ()
    done = tool.call(tool.python, "-m", "gpuguard", "run", *options, *command, **UNGUARDED, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


def test_run_fix_gives_an_application_its_stack_once(sandbox, pip):
    tool = sandbox()
    app = without_gpuguard(tool, pip=pip)
    own, job = app.versions(), app.folder / "job.py"
    job.write_text(SEEN)
    assert launch(tool, app.python, job, fix=False)[0] == [OLD]
    output, progress = launch(tool, app.python, job)
    assert (output, "Installing torch" in progress, app.versions()) == ([NEW], True, own)
    shutil.rmtree(tool.index)
    assert launch(tool, app.python, job) == ([NEW], "")
    assert seen(app) == NEW


@linux_only
def test_run_fix_with_a_launcher_that_installs_torch_and_starts_ranks_in_two_environments(sandbox, pip):
    tool = sandbox()
    first, second = (without_gpuguard(tool, name, pip=pip) for name in ("first", "second"))
    first.succeed(UV, "pip", "uninstall", "--python", first.python, "torch", "torchvision")
    launcher = tool.folder / "launch.py"
    launcher.write_text(f"""
import importlib.metadata, subprocess, sys
assert "torch" not in [each.name for each in importlib.metadata.distributions()]
install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "-f", {str(first.old)!r}, "torch=={OLD}"]
subprocess.run(install, check=True)
exec({SEEN!r})
subprocess.run(install, check=True)
ranks = [subprocess.Popen([{str(second.python)!r}, "-c", {SEEN!r}]) for _ in range(3)]
sys.exit(max(rank.wait() for rank in ranks))
""")
    output, progress = launch(tool, first.python, launcher)
    assert output == [NEW] * 4
    assert (progress.count("Installing torch "), progress.count("Sharing torch ")) == (1, 1)
    one, other = (folder / "torch" / "version.py" for folder in stacks(tool))
    assert one.samefile(other)
    tool.fix("--undo", "--yes", "--python", first.python)
    assert (seen(first), seen(second)) == (OLD, NEW)


@linux_only
def test_run_fix_lets_the_job_go_on_after_a_failed_download_and_is_silent_on_a_healthy_machine(sandbox):
    tool = sandbox()
    app = without_gpuguard(tool)
    assert launch(tool, app.python, "-c", SEEN, TEST_GPU=RTX_4090, CUDA_VISIBLE_DEVICES="0") == ([OLD], "")
    twice = f"import subprocess, sys; [subprocess.run([sys.executable, '-c', {SEEN!r}]) for _ in range(2)]"
    with serving(tool.index, "ada:s3cret") as server:
        output, errors = launch(tool, app.python, "-c", twice, UV_DEFAULT_INDEX=f"http://{server.address}")
    assert (output, errors.count("needs a side stack")) == ([OLD, OLD], 1)
    assert launch(tool, app.python, "-c", SEEN)[0] == [NEW]


@linux_only
def test_run_fix_asks_no_index_twice_about_a_fault_beside_a_torch_that_runs(sandbox):
    tool = sandbox(RTX_4090)
    tool.install(*wheels.stack(tool.old, NEW))
    tool.install("--no-deps", wheels.companion(tool.old, "torchvision", OLD))
    assert "Nothing has been changed" in launch(tool, tool.python, "-c", SEEN)[1]
    assert launch(tool, tool.python, "-c", SEEN) == ([NEW], "")


@linux_only
def test_cuda_12s_nvidia_package_does_not_hide_cuda_13s(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD), write_wheel(box.old, "nvidia-dali", "1", {"nvidia/dali/__init__.py": ""}))
    write_wheel(box.index, "nvidia-cublas", "13", {"nvidia/cu13/lib/libcublas.so.13": ""})
    wheels.stack(box.index, NEW, requires=["nvidia-cublas"])
    box.fix("--aside", "--yes")
    code = "import json, nvidia.cu13, nvidia.cudnn, nvidia.dali; print(json.dumps(list(nvidia.cudnn.__path__)))"
    assert Path(json.loads(box.succeed(box.python, "-c", code))[0]).is_relative_to(stacks(box)[0])


@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_an_embedded_python_goes_aside_while_a_program_has_its_libraries_loaded(tmp_path_factory, pip):
    box = Installation(tmp_path_factory.mktemp("f"), pip=pip, env={"UV": None})
    filled(box, files={"torch/lib/c10.dll": Path(sys.base_prefix, "vcruntime140_1.dll").read_bytes()})
    application = f"import ctypes; ctypes.WinDLL({str(box.site / 'torch/lib/c10.dll')!r}); print(flush=True); input()"
    with box.start(box.python, "-c", application, options={"stdin": subprocess.PIPE}) as running:
        running.stdout.readline()
        assert "in use by a program that has loaded" in box.fix("--yes")
        running.communicate("\n")
    assert (seen(box, "-s"), box.versions()["torch"]) == (NEW, OLD)


@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_run_fix_reaches_the_embedded_python_beside_a_batch_file(sandbox, tmp_path_factory, pip):
    tool, app = sandbox(), Installation(tmp_path_factory.mktemp("f"), pip=pip, env={"UV": None})
    app.index = tool.index
    filled(app)
    (app.site / "tests.pth").write_text((app.site / "tests.pth").read_text().partition("\n")[2])
    (app.home.parent / "main.py").write_text(SEEN)
    (script := app.home.parent / "start.bat").write_text('@"%~dp0.venv\\python.exe" -s "%~dp0main.py"\n')
    assert (launch(tool, script)[0], app.versions()["torch"]) == ([NEW], OLD)
    assert launch(tool, script) == ([NEW], "")


class CondaEnvironment(Sandbox):
    def make_python(self):
        python = "python={}.{}".format(*sys.version_info)
        options = ("--no-rc", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge")
        subprocess.run(["micromamba", "create", *options, "--prefix", self.home, python, "pip"], check=True)


@linux_only
@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_it_lies_over_condas_torch_which_conda_goes_on_managing(tmp_path):
    """Python and pip are conda-forge's. The channel of the small torch has no build for the card."""
    box, channel = CondaEnvironment(tmp_path), tmp_path / "channel"
    builds = [wheels.conda_pytorch(box, build, "cpu") for build in ("2.7.1+cpu", "2.8.0+cpu")]
    wheels.write_conda_channel(channel, builds)
    box.env = {"MAMBA_ROOT_PREFIX": tmp_path / "mamba", "MAMBA_NO_RC": "true", "CONDA_CHANNELS": channel.as_uri()}
    box.env |= {"MAMBA_EXE": shutil.which("micromamba"), "HOME": tmp_path}
    install = ("micromamba", "install", "--yes", "--no-deps", "--prefix", box.home)
    box.succeed(*install, "pytorch=2.7.1")
    before = box.snapshot()
    wheels.stack(box.index, NEW)
    assert "stay untouched, since conda's channels have no fitting build" in box.fix("--yes")
    assert box.snapshot().items() >= before.items()
    assert box.succeed("micromamba", "run", "--prefix", box.home, "python", "-c", SEEN).strip() == NEW
    assert "Version: 2.7.1\n" in box.succeed(box.home / "bin" / "pip", "show", "torch")
    box.succeed(*install, "pytorch=2.8.0")
    done = box.call(box.python, "-c", SEEN)
    assert (done.stdout.strip(), "own torch changed under it" in done.stderr) == ("2.8.0", True)
    box.fix("--undo", "--yes")
    assert (list(box.site.glob("*gpuguard*")), stacks(box)) == ([], [])
