"""ComfyUI's page, against a stand-in for the few names that the guard uses."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.machine import ROOT

FILES = {
    "comfy/options.py": "",
    "nodes.py": "EXTENSION_WEB_DIRS = {}",
    "execution.py": """
import nodes
class PromptExecutor:
    client_id, sent = "a page", []
    server = property(lambda self: self)
    def send_sync(self, *message): self.sent.append(message)
    def add_message(self, event, data, broadcast): self.send_sync(event, data, self.client_id)
    def handle_execution_error(self, prompt_id, prompt, current_outputs, executed, error, ex):
        self.add_message("execution_error", error, False)
""",
    "main.py": """
import comfy.options, json, runpy
runpy.run_path("node/prestartup_script.py")
import execution
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe
executor = execution.PromptExecutor()
for error in (RuntimeError("Failed to find C compiler."), ValueError("<b>a bug</b>")):
    executor.handle_execution_error(1, {}, [], [], {"exception_message": str(error)}, error)
for sites in ([], ["triton", "compile"], [], ["triton"]):
    for site in sites: Fault(describe("no-compiler"), site, "a kernel").record_fallback("slowly")
    executor.add_message("execution_success", {}, broadcast=False)
json.dump([executor.sent, execution.nodes.EXTENSION_WEB_DIRS], open("seen.json", "w"))
""",
}


@pytest.fixture(scope="module")
def seen(machine):
    computer = machine()
    shutil.copytree(ROOT / "examples" / "comfyui-gpuguard", computer.scratch / "node")
    for name, text in FILES.items():
        (computer.scratch / name).parent.mkdir(exist_ok=True)
        (computer.scratch / name).write_text(text)
    computer.python("main.py")
    return json.loads((computer.scratch / "seen.json").read_text())


def test_the_dialog_has_the_cause_and_the_fix_and_a_bug_stands_alone(seen):
    ours, bug = (data["exception_message"] for event, data, _ in seen[0] if event == "execution_error")
    assert ours.startswith("Failed to find C compiler.\n\n[gpuguard] no-compiler: ")
    assert ("  fix:" in ours, bug) == (True, "<b>a bug</b>")


def test_only_a_slowed_workflow_gets_a_notice_with_each_fix_once(seen):
    done, notice = "execution_success", "gpuguard.notice"
    assert [event for event, _, _ in seen[0][2:]] == [done, notice, done, done, notice, done]
    _, data, client = seen[0][3]
    assert ([(fault["code"], bool(fault["fix"])) for fault in data["faults"]], client) == (
        [("no-compiler", True)],
        "a page",
    )


def test_the_page_is_given_a_script_that_listens_for_the_notice_and_writes_no_markup(seen):
    (script,) = (file.read_text() for file in Path(seen[1]["gpuguard"]).glob("*.js"))
    assert ('"gpuguard.notice"' in script, "HTML" in script, "fetch" in script) == (True, False, False)
