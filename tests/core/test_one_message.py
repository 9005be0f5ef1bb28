"""One fault gives one message, and its advice fits the job."""

import io
import sys

import pytest

import gpuguard
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe
from tests.diagnosis.samples import LINUX, TOO_NEW, rejections, trace

MEET = """
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe
def meet(site): Fault(describe('no-compiler'), site, f'a {site} kernel').record_fallback('it runs slowly')
"""
NO_COMPILER = "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."


def test_later_sites_and_children_get_a_line_and_nothing_is_left_behind(machine):
    computer = machine()
    (computer.scratch / "child.py").write_text(f"{MEET}meet('triton')")
    (temporary := computer.scratch / "temporary").mkdir()
    program = f"""{MEET}
import subprocess, sys
subprocess.run([sys.executable, 'child.py'], capture_output=True)
for _ in range(2): subprocess.run([sys.executable, 'child.py'])
meet('compile')
"""
    outcome = computer.python("-c", program, env={"TMPDIR": temporary})
    assert (outcome.output.count("  fix:"), outcome.output.count("[gpuguard] no-compiler: ")) == (1, 3), outcome.output
    assert outcome.output.splitlines()[-1].endswith("Also a compile kernel: it runs slowly. The fix is the same.")
    assert all(event["fix"] for event in outcome.events)
    assert list(temporary.iterdir()) == []


@pytest.mark.stack("2.8")
def test_a_message_starts_a_line_of_its_own_beside_a_progress_bar(machine):
    output = machine().python("-c", f"{MEET}import tqdm\nfor _ in tqdm.trange(1): meet('triton')").output
    assert "\n[gpuguard] no-compiler: " in output


def test_each_cell_of_a_notebook_gets_a_whole_message_wherever_logging_leads(monkeypatch, caplog):
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", cell)
    for site in ("triton", "compile"):
        Fault(describe("no-compiler"), site, "a kernel").record_fallback("slowly")
    assert (cell.getvalue().count("  fix:"), caplog.text.count("  fix:")) == (2, 2)


def test_a_switch_is_not_advised_to_a_job_that_has_it_or_was_repaired(monkeypatch):
    def advice():
        return describe("no-compiler", application="vLLM", under="torch.compile")

    fault = Fault(advice(), "compile", "a graph")
    fault.record_fallback("eager")
    fault.record_repair("compiled")
    assert ["--enforce-eager" in event["fix"] for event in gpuguard.report()["events"]] == [True, False]
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--enforce_eager"])
    assert "--enforce-eager" not in advice().fix


@pytest.mark.parametrize(("frame", "helps"), [("vllm/compilation/backends.py:compile", True), ("", False)])
def test_a_switch_is_advised_only_for_the_compile_step_that_it_turns_off(frame, helps):
    frames = f"vllm/model_executor/layers.py:forward {frame} torch/_inductor/graph.py:compile_to_module"
    (found,) = gpuguard.diagnose(trace(LINUX, frames, NO_COMPILER))
    assert ("--enforce-eager" in found.fix) == helps


def test_kohyas_own_flag_is_named():
    log = trace(LINUX, "/srv/kohya_ss/sd-scripts/train_network.py:train diffusers/models/attention.py:forward", "")
    assert "`--sdpa`" in gpuguard.diagnose(log + rejections("float16", TOO_NEW, TOO_NEW))[0].fix


@pytest.mark.parametrize(
    ("banners", "advised"),
    [(["2.7.1+cu128"], "torchvision==0.22.1"), (["2.7.1+cu128", "2.6.0+cu124"], "for torch 2.9.1")],
)
def test_explain_takes_the_torch_that_a_log_states_far_from_the_failure(banners, advised):
    log = "".join(f"pytorch version: {each}\n" for each in banners) + "loaded one more model\n" * 40_000
    (found,) = gpuguard.diagnose(log + "RuntimeError: operator torchvision::nms does not exist")
    assert advised in found.fix
