"""What is measured before and after a change, and what the command then says. Kernels are stand-ins but in the last."""

import json
import os

import pytest

from tests.fix import wheels
from tests.fix.support import RTX_4090, linux_only
from tests.fix.wheels import write_wheel

OLD, NEW, NEWER = "2.6.0+cu124", "2.7.1+cu128", "2.8.0+cu128"
MEASURE = """
import json, sys
from gpuguard._fix.measuring import Meter
from gpuguard._fix.output import Output
meter = Meter(Output(sys.stdout))
trials = meter.attempt("", list(meter.survey().trials.values()))
json.dump({trial.name: trial.error for trial in trials.values()}, open(sys.argv[1], "w"))
"""

pytestmark = linux_only


def engine(box, name, *, requires, fails_on):
    code = f"import torch\nif torch.__version__ in {fails_on!r}: raise ImportError('undefined symbol')"
    return write_wheel(box.old, name, "1", {f"{name}/__init__.py": code}, [requires])


def test_a_loss_that_the_plan_did_not_name_is_taken_back_and_the_next_plan_is_tried(sandbox):
    box = sandbox()
    named = engine(box, "named", requires="torch==2.6.0", fails_on=(NEW, NEWER))
    box.install(*wheels.stack(box.old, OLD), named, engine(box, "silent", requires="torch>=2", fails_on=(NEW,)))
    before = box.snapshot()
    wheels.stack(box.index, NEW)
    output = box.fix("--yes", status=1)
    assert "What worked before has stopped: import silent fails: ImportError: undefined symbol" in output
    assert ("Fixed." in output, box.snapshot()) == (False, before)


def test_a_package_that_falls_with_a_named_loss_is_not_passed_off_as_fixed(sandbox):
    box = sandbox()
    follower = "try: import named\nexcept ModuleNotFoundError: pass"
    box.install(
        *wheels.stack(box.old, OLD),
        engine(box, "named", requires="torch==2.6.0", fails_on=(NEW,)),
        write_wheel(box.old, "follower", "1", {"follower.py": follower}, ["torch>=2"]),
    )
    wheels.stack(box.index, NEW)
    output = box.fix("--yes", status=1)
    assert "Until named is rebuilt or uninstalled, this fails unguarded: import follower" in output
    assert ("Fixed." in output, box.versions()["torch"]) == (False, NEW)


@pytest.mark.parametrize(
    ("probe", "ending"), [("compiled_step", "raise AssertionError('wrong values')"), ("triton_dot", "os._exit(0)")]
)
def test_a_probe_that_stops_working_takes_the_change_back(sandbox, probe, ending):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD))
    before = box.snapshot()
    wheels.stack(box.index, NEW, source=f"import os\ndef {probe}(): {ending}")
    assert f"What worked before has stopped: {probe} fails" in box.fix("--yes", status=1)
    assert box.snapshot() == before


def test_a_change_that_cures_only_a_part_is_kept_but_not_called_a_fix(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD, source="def probe(): raise RuntimeError('no kernel image')"))
    wheels.stack(box.index, NEW, source="def triton_dot(): raise AssertionError('wrong values')")
    done = box.call(*box.command("--yes", "--json"))
    document = json.loads(done.stdout)
    assert (done.returncode, document["changed"], box.versions()["torch"]) == (1, True, NEW)
    assert "not cured:\n  triton_dot fails: AssertionError: wrong values" in document["error"]
    assert "Fixed." not in done.stderr


def test_a_companion_that_does_not_load_is_no_fix_whatever_else_the_plan_warns_of(sandbox):
    box = sandbox(RTX_4090)
    box.install(*wheels.stack(box.old, NEWER))
    stale = write_wheel(box.old, "torchvision", "0.21.0", {"torchvision/__init__.py": "1 / 0"}, ["torch==2.6.0"])
    box.install("--no-deps", stale, write_wheel(box.old, "app", "1", {}, ["torchvision==0.21.0"]))
    before = box.snapshot()
    write_wheel(box.index, "torchvision", "0.23.0", {"torchvision/__init__.py": "1 / 0"}, ["torch==2.8.0"])
    assert "The new build does not work: import torchvision" in box.fix("--yes", status=1)
    assert box.snapshot() == before


def test_in_a_notebook_it_never_waits_and_says_to_restart(sandbox):
    import pty

    box = sandbox()
    box.install(*wheels.stack(box.old, OLD))
    wheels.stack(box.index, NEW)
    ours, theirs = pty.openpty()
    assert "cell cannot answer. Pass --yes" in box.fix(status=1, options={"stdin": theirs}, JPY_PARENT_PID=1)
    assert "Restart the kernel" in box.fix("--yes", JPY_PARENT_PID=1)
    for each in (ours, theirs):
        os.close(each)


def test_a_torch_that_changes_under_a_process_is_diagnosed_as_that(sandbox):
    box = sandbox(RTX_4090)
    box.install(*wheels.stack(box.old, OLD))
    needs_new = {"torchvision/__init__.py": "raise RuntimeError('operator torchvision::nms does not exist')"}
    wheels.stack(box.old, NEW, files={"torch/optim.py": "import torch; torch.new_function"})
    write_wheel(box.old, "torchvision", "0.22.1", needs_new, ["torch==2.7.1"])
    kernel = f"""
import subprocess, sys, torch, gpuguard
uv = [{box.variables()["UV"]!r}, "pip", "install", "--python", sys.executable, "--no-index", "-f", {str(box.old)!r}]
subprocess.run([*uv, "torch=={NEW}", "torchvision"], check=True)
for code in ("import torch.optim", "import torchvision", "import absent", "torch.misspelt"):
    try:
        exec(code)
    except Exception as error:
        print([each.code for each in gpuguard.diagnose(error)])
"""
    done = box.call(box.python, "-c", kernel, GPUGUARD_DISABLE="compile,device,extensions,sdpa,triton")
    assert done.stdout.split() == [*["['torch-changed-on-disk']"] * 2, "[]", "[]"], done.stderr
    assert [line.split()[1] for line in done.stderr.splitlines() if "[gpuguard]" in line] == ["torch-changed-on-disk:"]


@pytest.mark.thorough
def test_the_real_stack_is_measured_with_values_and_torch_compile(machine):
    card = machine(gpu="rtx4090", env={"GPUGUARD_MODE": "off"})
    outcome = card.python("-c", MEASURE, card.scratch / "result.json")
    probes = [
        "eager_reduction",
        "sdpa_attention",
        "xformers_attention",
        "triton_reduction",
        "triton_dot",
        "compiled_step",
    ]
    assert outcome.value.items() >= dict.fromkeys([*probes, "import torch", "import xformers"], "").items()
    assert outcome.launched("square_product")
