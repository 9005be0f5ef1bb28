"""`gpuguard doctor --probe`. The simulator runs no Triton code, so there a kernel that launches gives wrong values."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

DOCTOR = ("-m", "gpuguard", "doctor", "--json")
HANGS = """
import os, pathlib, subprocess, sys, time
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pids = pathlib.Path(__file__).with_name("pids")
pids.with_suffix(".new").write_text(f"{os.getpid()} {helper.pid}")
pids.with_suffix(".new").replace(pids)
time.sleep(600)
"""


def probe(machine, *arguments):
    outcome = machine.python(*DOCTOR, "--probe", *arguments, check=False)
    progress, brace, rest = outcome.output.partition("{")
    assert progress.startswith("0 of")
    document = json.loads(brace + rest)
    return (
        outcome.status,
        {probe["name"]: (probe["outcome"], probe["detail"]) for probe in document["probes"]},
        document,
    )


def lay_torch(folder, source):
    (folder / "torch").mkdir()
    (folder / "torch" / "version.py").write_text("__version__ = '2.8.0'")
    (folder / "torch" / "__init__.py").write_text(source)
    return [folder]


def test_right_values_and_a_repair(machine):
    status, probes, document = probe(machine(gpu="rtx5080"), "SDPA", "xformers")
    assert (status, probes["sdpa_attention"][0], probes["xformers_attention"][0]) == (1, "works", "repaired")
    assert "launch_template.h" in probes["xformers_attention"][1]
    assert [diagnosis["code"] for diagnosis in document["diagnoses"]] == ["attention-kernel-wrong-arch"]


def test_every_probe_gives_right_values_where_its_kernels_compute(machine):
    script = (
        "from gpuguard._doctor.predictions import ROWS\n"
        "for row in (ROWS[feature] for feature in ('eager', 'torch.compile', 'triton', 'sdpa', 'xformers')):\n"
        "    for name in row.doctor.probes: row.integration.load(f'probes:{name}')('cuda')"
    )
    outcome = machine(gpu="p40", compiler=False).python("-c", script)
    assert {"device", "compile", "triton", "xformers"} == {event["site"] for event in outcome.events}


@pytest.mark.stack("2.1", "2.8", "2.16")
def test_wrong_values_are_caught(machine):
    script = "from gpuguard._integrations.triton import probes; probes.triton_dot('cuda')"
    outcome = machine(gpu="rtx4090", env={"SIMGPU_KERNELS": "0"}).python("-c", script, check=False)
    assert outcome.launched("square_product")
    assert (outcome.status, "wrong values" in outcome.output) == (1, True)


def test_a_child_that_dies_is_diagnosed(machine, tmp_path):
    source = "import ctypes; ctypes.CDLL('libcudnn.so.0')" if sys.platform == "linux" else "import os; os._exit(3)"
    status, probes, document = probe(machine(overlays=lay_torch(tmp_path, source)), "eager")
    assert (status, probes["eager_reduction"][0]) == (1, "fails")
    code = "cuda-library-conflict" if sys.platform == "linux" else "probe-failed"
    assert code in [diagnosis["code"] for diagnosis in document["diagnoses"]]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(pids):
    def is_running(pid):
        try:
            with open(f"/proc/{pid}/stat") as status:
                return status.read().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return not any(map(is_running, pids.read_text().split()))


def test_time_limit(machine, tmp_path):
    status, probes, _ = probe(machine(overlays=lay_torch(tmp_path, HANGS)), "eager", "--timeout", "3")
    assert (status, probes["eager_reduction"]) == (1, ("fails", "no answer within 3 s"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_probe_leaves_no_process(machine, tmp_path, name):
    host, pids = machine(overlays=lay_torch(tmp_path, HANGS)), tmp_path / "torch" / "pids"
    with subprocess.Popen(
        [sys.executable, *DOCTOR, "--probe", "eager"],
        env=host.environment({"TMPDIR": host.scratch}),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as doctor:
        wait_until(pids.exists)
        os.kill(doctor.pid, getattr(signal, name))
        errors = doctor.stderr.read().decode()
    wait_until(lambda: have_ended(pids))
    if name == "SIGINT":
        assert (doctor.returncode, "Traceback" in errors) == (130, False)
        assert not list(host.scratch.glob("gg*"))
