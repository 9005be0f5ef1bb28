"""`gpuguard doctor` and `gpuguard.check()`, on real packages and simulated cards."""

import json
import os
import re
import sys

import pytest

from gpuguard._cli import main
from gpuguard._diagnosis.commands import Shell
from gpuguard._doctor import documents, terminal
from gpuguard._doctor.predictions import find_faults
from gpuguard._doctor.report import conclude
from gpuguard._machine.packages import package_folder
from tests.device.machines import CPU_TORCH, linux, windows
from tests.support.overlays import altered, overlay, ptxas

DOCTOR = ("-m", "gpuguard", "doctor")
needs_simulator = pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs Linux")


def examine(machine, *options):
    """The exit status, the diagnoses by code, and the outcomes that are not "works"."""
    outcome = machine.python(*DOCTOR, "--json", *options, check=False)
    document = json.loads(outcome.output)
    assert document["schema"] == 1
    outcomes = {name: verdict["outcome"] for name, verdict in document["features"].items()}
    assert (outcomes.pop("flash_attn"), outcomes.pop("sageattention")) == ("absent", "absent")  # from every lane
    diagnoses = {diagnosis["code"]: diagnosis for diagnosis in reversed(document["diagnoses"])}
    return outcome.status, diagnoses, {name: outcome for name, outcome in outcomes.items() if outcome != "works"}


@pytest.mark.stack("2.1", "2.6", "2.8")
@pytest.mark.parametrize("gpu", ["rtx4090", "h100"])
def test_healthy_machine_raises_no_alarm(machine, gpu):
    assert examine(machine(gpu=gpu)) == (0, {}, {})


@pytest.mark.stack("2.16")
def test_only_the_missing_mslk_is_predicted_on_the_newest_stack(machine):
    status, diagnoses, outcomes = examine(machine(gpu="h100"))
    assert (status, list(diagnoses), outcomes) == (1, ["xformers-dependency"], {"xformers": "falls back"})


@needs_simulator
@pytest.mark.stack("2.6")
def test_triton_that_miscounts_the_ptx_version(machine):
    env = {"TRITON_PTXAS_PATH": ptxas("12.6")}
    status, diagnoses, outcomes = examine(machine(gpu="rtx3060", overlays=[overlay("triton==3.1.0")], env=env))
    assert (status, outcomes) == (1, {"torch.compile": "repaired", "triton": "repaired"})
    assert "PTX 8.6" in diagnoses["ptx-version-too-new"]["summary"]


@needs_simulator
def test_triton_older_than_the_card(machine):
    status, diagnoses, outcomes = examine(machine(gpu="rtx5080", overlays=[overlay("triton==3.2.0")]))
    assert (status, outcomes) == (1, dict.fromkeys(("torch.compile", "triton", "xformers"), "repaired"))
    # One plan answers both: the torch that xformers needs brings its own Triton.
    assert diagnoses["triton-too-old-for-gpu"]["fix"] == diagnoses["attention-kernel-wrong-arch"]["fix"]
    assert re.search(r"torch==2\.9\.1.*\n.*xformers==0\.0\.33", diagnoses["triton-too-old-for-gpu"]["fix"])


@needs_simulator
def test_libtriton_that_cannot_load(machine, tmp_path):
    (empty := tmp_path / "empty").touch()
    altered(package_folder("triton"), tmp_path / "site" / "triton", {"_C/libtriton.so": empty})
    status, diagnoses, outcomes = examine(machine(gpu="rtx4090", overlays=[tmp_path / "site"]))
    assert (status, list(diagnoses)) == (1, ["libtriton-load-failed"])
    assert outcomes == {"torch.compile": "falls back", "triton": "fails"}


@needs_simulator
@pytest.mark.stack("2.6")
def test_triton_is_not_said_to_work_on_pascal_or_without_the_setuptools_that_it_imports(machine):
    assert examine(machine(gpu="p40"))[2]["triton"] == "falls back"
    program = "import sys, gpuguard; sys.modules['setuptools'] = None; print(*(each.fix for each in gpuguard.check()))"
    assert machine(gpu="rtx4090").python("-c", program).output.strip().endswith(" setuptools")


@needs_simulator
def test_cpu_wheel_beside_a_p40(machine, tmp_path):
    (torch := tmp_path / "torch").mkdir()
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("__version__ = '2.8.0+cpu'\ncuda: Optional[str] = None\n")
    (torch / "lib").symlink_to(package_folder("torch") / "lib")
    status, diagnoses, outcomes = examine(machine(gpu="p40", driver="551.61", overlays=[tmp_path]))
    assert (status, outcomes["eager"]) == (1, "fails")
    assert re.search(r"torch==2\.8\.0\+cu126 --index-url \S+/cu126$", diagnoses["cpu-only-torch"]["fix"])


@pytest.mark.stack("2.1")
def test_bfloat16_attention_on_turing(machine):
    status, diagnoses, outcomes = examine(machine(gpu="t4", driver="535.54.03"))
    assert (status, list(diagnoses), outcomes["sdpa"]) == (1, ["dtype-unsupported-on-gpu"], "falls back")


@pytest.mark.stack("2.6")
def test_card_newer_than_the_wheel_as_text(machine):
    outcome = machine(gpu="rtx5070ti").python(*DOCTOR, check=False)
    assert outcome.status == 1
    assert re.search(r"(?m)^  eager +falls back +torch 2.6.0\+cu124 has no code for .*\(sm_120\)\.$", outcome.output)
    assert len(re.findall(r"torch==2.9.1\+cu128 --index-url \S+/cu128\n", outcome.output)) == 1
    assert "xformers==0.0.33.post2" in outcome.output  # the first whose attention runs on this card


def test_no_compiler_and_an_unusable_cache(machine):
    env = {"TRITON_CACHE_DIR": os.path.join(__file__, "cache")}
    status, diagnoses, outcomes = examine(machine(gpu="rtx3060", compiler=False, env=env))
    assert (status, set(diagnoses)) == (1, {"no-compiler", "cache-unusable"})
    assert outcomes == {"torch.compile": "repaired", "triton": "repaired"}


def test_check_is_public_and_imports_nothing_heavy(machine):
    script = (
        "import gpuguard, sys; print([d.code for d in gpuguard.check()], {'torch', 'triton', 'rich'} & {*sys.modules})"
    )
    outcome = machine(gpu="v100 p40").python("-c", script)
    assert (
        outcome.output.strip() == "['torch-lacks-gpu-arch', 'gpu-too-old-for-triton', 'dtype-unsupported-on-gpu'] set()"
    )


@pytest.mark.parametrize(
    ("files", "code"),
    [({}, "torch-missing"), ({"version.py": "__version__ = '2.8.0'", "lib/libc10.so": ""}, "torch-dll-load-failed")],
)
def test_torch_that_crashes_on_import(machine, tmp_path, files, code):
    for name, contents in {"__init__.py": "import os; os.abort()", **files}.items():
        (tmp_path / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "torch" / name).write_text(contents)
    status, diagnoses, outcomes = examine(machine(overlays=[tmp_path]))
    assert (status, outcomes["eager"]) == (1, "fails")
    assert code in diagnoses


def test_without_torch(machine):
    script = "import sys, gpuguard._cli as cli; sys.modules['torch'] = None; sys.exit(cli.main(['doctor', '--probe']))"
    outcome = machine().python("-c", script, check=False)
    assert outcome.status == 1
    assert "torch-missing: torch is not installed." in outcome.output


def test_a_console_that_cannot_show_a_path(machine):
    outcome = machine().python(*DOCTOR, env={"CXX": "编译器", "PYTHONIOENCODING": "cp1252"}, check=False)
    assert r"CXX \u7f16\u8bd1\u5668" in outcome.output


@pytest.mark.parametrize("options", ["--json --markdown", "--probe nothing", "--timeout 0", "--timeout nan", "extra"])
def test_usage_errors(options, capsys):
    with pytest.raises(SystemExit) as ending:
        main(["doctor", *options.split()])
    assert ending.value.code == 2
    assert "error:" in capsys.readouterr().err


def conclusion(described):
    return conclude(described, find_faults(described))


def test_markdown_has_no_user_names(monkeypatch):
    monkeypatch.setenv("USER", "jane.doe")
    python = "/scratch/jane.doe/env_jane.doe/home/other/python"
    for described in (windows(61, torch=CPU_TORCH), linux(61, torch=CPU_TORCH, shell=Shell("posix", python))):
        text = documents.as_markdown(conclusion(described))
        assert not re.search("张|伟|jane|other", text)
        assert "torch==2.8.0+cu126" in text


def test_a_path_stays_text(capsys):
    python = "/[red]a|b/<img src=x>/```/\x1b[2J/python"
    result = conclusion(linux(61).but(shell=Shell("posix", python)))
    terminal.show(terminal.blocks_of(result))
    assert python.replace("\x1b", r"\x1b") in capsys.readouterr().out
    markdown = documents.as_markdown(result)
    assert r"/\[red\]a\|b/\<img src=x\>/\`\`\`/" in markdown
    assert markdown.endswith("\n````")
    assert "\x1b" not in markdown
