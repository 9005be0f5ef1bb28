"""`diagnose` on text: the cause, in every form that a log takes."""

import functools
import html
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuguard
from gpuguard._core.render import render
from gpuguard._diagnosis.catalogue import CAUSES
from gpuguard._diagnosis.logs import matcher
from gpuguard._diagnosis.pages import printed_forms
from tests.diagnosis.samples import (
    CASES,
    FAILURES,
    GCC_FAILED,
    LINUX,
    NO_IMAGE,
    NOTICES,
    OTHER_ERRORS,
    PTXAS_FAILED,
    UNRELATED,
    trace,
)


@functools.cache
def codes(log):
    return [diagnosis.code for diagnosis in gpuguard.diagnose(log)]


def prefixed(prefix, suffix=""):
    return lambda log: "".join(f"{prefix}{line}{suffix}\n" for line in log.splitlines())


FORMS = {
    "utf-16 from PowerShell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-le"),
    "big-endian utf-16": lambda log: log.encode("utf-16-be"),
    "utf-32": lambda log: log.encode("utf-32"),
    "utf-8 with a mark": lambda log: log.encode("utf-8-sig"),
    "utf-16, then 8 bits": lambda log: "starting the server, please wait\r\n".encode("utf-16") + log.encode(),
    "8 bits, then utf-16": lambda log: b"starting the server, please wait a moment\r\n" + log.encode("utf-16-le"),
    "a panel in utf-16": lambda log: prefixed("│ ", " │")(log).replace("'", "\u2019").encode("utf-16"),
    "gbk": lambda log: ("开始训练\n" + log).encode("gbk", "replace"),
    "shift-jis": lambda log: ("ソースを表示\n" + log).encode("shift_jis", "replace"),
    "cp866": lambda log: ("Запуск\n" + log).encode("cp866", "replace"),
    "cp1251": lambda log: ("Запуск\n" + log).encode("cp1251", "replace"),
    "carriage returns alone": lambda log: log.replace("\n", "\r"),
    "colours": lambda log: re.sub(r"(\w+Error|File|\d+)", "\x1b[1;31m\\1\x1b[0m", log),
    "colours that lost their escape": lambda log: re.sub(r"(\w+Error)", "[0;31m\\1[0m", log),
    "ranks": prefixed("[rank3]: "),
    "timestamps": prefixed("(Worker pid=77) ERROR at 12:30:45 2026-03-04T12:30:45.120Z [core.py:588] "),
    "a quotation": prefixed("> "),
    "a panel": prefixed("│ ", " │"),
    "json": lambda log: json.dumps({"error": log}),
    "json lines": lambda log: "\n".join(json.dumps({"log": line + "\n"}) for line in log.splitlines()),
    "json in an http error": lambda log: f"HTTP 500: {json.dumps({'detail': log})!r}",
    "coloured json": lambda log: json.dumps(re.sub(r"(\w+Error)", "\x1b[31m\\1\x1b[0m", log)),
    "html": html.escape,
    "one line": lambda log: " ".join(log.split()),
    "wrapped": lambda log: re.sub(r"(.{60,}?) ", "\\1\n", log),
    "lost backslashes": lambda log: log.replace("\\", ""),
    "rendered as Markdown": lambda log: log.replace("`", "").replace("__init__", "init").replace("'", "\u2019"),
}


@pytest.mark.parametrize(("code", "log"), CASES, ids=[code for code, _ in CASES])
def test_the_cause_comes_first_and_its_wrappers_are_not_reported(code, log):
    found = gpuguard.diagnose(log)
    assert found[0].code == code
    assert len(found) == 1 or all("Possible cause" in diagnosis.summary for diagnosis in found)


@pytest.mark.parametrize("log", OTHER_ERRORS, ids=range(len(OTHER_ERRORS)))
def test_other_errors_get_no_diagnosis(log):
    assert codes(log) == []


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_answer(form):
    for log in [*(log for _, log in CASES), *OTHER_ERRORS]:
        assert codes(FORMS[form](log)) == codes(log), log


def test_a_message_that_fits_several_causes_says_how_to_tell():
    first, second, _ = gpuguard.diagnose(NO_IMAGE)
    assert (first.code, second.code) == ("torch-lacks-gpu-arch", "extension-lacks-gpu-arch")
    assert first.summary.endswith('1 of 3; it is this one if `torch.ones(1, device="cuda") + 1` fails too.')


def test_several_failures_are_each_reported_once():
    wanted = ["cache-unusable", "shared-memory-exceeded", "python-headers-missing"]
    assert codes("\n".join(FAILURES[code][0] for code in wanted) * 8) == wanted


def test_a_failure_outranks_an_earlier_warning():
    log = "xFormers can't load C++/CUDA extensions.\n" + FAILURES["cpu-only-torch"][0]
    found = [(diagnosis.code, diagnosis.severity) for diagnosis in gpuguard.diagnose(log)]
    assert found == [("cpu-only-torch", "error"), ("extension-abi-mismatch", "warning")]


def test_a_warning_that_explains_a_failure_is_an_error():
    (found,) = gpuguard.diagnose("UserWarning: Failed to find Python libs.\n" + GCC_FAILED)
    assert (found.code, found.severity) == ("python-headers-missing", "error")


@pytest.mark.parametrize("notice", NOTICES, ids=range(len(NOTICES)))
def test_what_a_job_survived_is_not_blamed_for_a_later_error(notice):
    for error in UNRELATED:
        assert codes(f"{notice}\nloading the model\n{error}") == [], error
    assert codes(f"{notice}\n{FAILURES['shared-memory-exceeded'][0]}")[0] == "shared-memory-exceeded"


@pytest.mark.parametrize("notice", [*NOTICES[1:5], "UserWarning: Can't initialize NVML"], ids=range(5))
def test_a_harmless_notice_is_no_fault(notice):
    assert codes(notice) == []


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("extension-abi-mismatch", "ImportError: engine/_C.so: undefined symbol _ZNK2at6Tensor7is_cudaEv"),
        ("extension-abi-mismatch", r"Could not find module 'C:\env\site-packages\torch_cluster\_grid_cpu.pyd'"),
        ("extension-abi-mismatch", "OSError: [WinError 127] La procédure spécifiée est introuvable"),
        ("extension-lacks-gpu-arch", "GPUassert: no kernel image is available for execution on the device q.cu 18"),
        ("extension-built-without-cuda", "ImportError: cannot import name 'iou_cuda' from 'detector.ops.iou'"),
        ("torch-dll-load-failed", r'OSError: [WinError 193] ... Error loading "C:\env\torch\lib\cublas64_12.dll"'),
        ("driver-too-old", "RuntimeError: PyTorch is not able to access GPU"),
        (None, r"Could not find module 'C:\env\site-packages\pyzbar\libzbar-64.dll'"),
        (None, "ImportError: cannot import name '_C' from 'config'"),
        (None, "OSError: [WinError 193] %1 is not a valid Win32 application"),
    ],
)
def test_an_excerpt_of_one_line(code, line):
    assert codes(line)[:1] == ([code] if code else [])


def test_a_warning_is_blamed_for_an_error_that_it_can_lead_to():
    warning = (
        "UserWarning: RTX 5080 with CUDA capability sm_120 is not compatible with the current PyTorch installation.\n"
    )
    assert codes(warning + "RuntimeError: CUDA error: CUBLAS_STATUS_INTERNAL_ERROR") == ["torch-lacks-gpu-arch"]
    assert codes(warning + "RuntimeError: Engine core initialization failed.") == ["torch-lacks-gpu-arch"]


@pytest.mark.parametrize("folder", ["_packages/vllm/guard.py", "_integrations/triton/cache_manager.py"])
def test_our_own_frames_only_pass_an_error_on(folder):
    log = trace(LINUX, f"triton/runtime/cache.py:put gpuguard/{folder}:guarded", "OSError: [Errno 122] Disk quota")
    assert codes(log) == ["cache-unusable"]


@pytest.mark.parametrize(
    ("code", "evidence"),
    [
        ("ptx-version-too-new", {"ptx": "8.8", "ptxas_reads": "8.7", "status": "255"}),
        ("shared-memory-exceeded", {"required": "131072", "limit": "101376"}),
        ("gpu-too-old-for-triton", {"card": "Quadro P620"}),
        ("attention-kernel-wrong-arch", {"library": "xformers", "capability": "10, 0"}),
        ("extension-abi-mismatch", {"library": "libtorchaudio"}),
        ("cache-race", {"path": "/nfs/c/" + "QWERTY234567" * 4 + "/k.ttir"}),
    ],
)
def test_evidence(code, evidence):
    assert gpuguard.diagnose(FAILURES[code][0])[0].evidence.items() >= evidence.items()


def test_the_fix_is_for_the_system_that_wrote_the_log():
    missing = "ModuleNotFoundError: No module named 'triton'"
    assert 'pip install "triton-windows>=' in gpuguard.diagnose(f'File "C:\\app\\a.py"\n{missing}')[0].fix
    assert "pip install triton==" in gpuguard.diagnose(f'File "/home/a/a.py"\n{missing}')[0].fix


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_failure_is_read_whole_across_the_edge_of_a_block(separator):
    log = FAILURES["cache-corrupt"][0].replace("\n", separator)
    filler = f"step done{separator}" * (matcher.BLOCK // 10 + 1)
    for edge in (matcher.BLOCK, matcher.BLOCK - matcher._MARGIN):
        for before in range(0, len(log), 97):
            assert codes(filler[: edge - before] + separator + log + filler[:20_000]) == ["cache-corrupt"]


def test_the_reason_for_a_failure_is_found_far_above_it():
    reason = "Unsupported .version 8.8; current version is '8.7'\n"
    assert codes(reason + "step done\n" * 100_000 + PTXAS_FAILED) == ["ptx-version-too-new"]


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="an exception or the text of a log, not NoneType"):
        gpuguard.diagnose(None)


FRAGMENTS = [text for pattern in matcher.PATTERNS for text in printed_forms(pattern)[:2]] + PTXAS_FAILED.splitlines()
NOISE = st.sampled_from(
    ["\x1b]0;title\x07", "\x1b[2J", "\x9b", "\u202e", "\\u001b", "&#27;", "\\", "'", ": '", "\ud800"]
)


@settings(max_examples=100)
@given(st.lists(st.sampled_from(FRAGMENTS) | NOISE | st.text(max_size=8), max_size=12), st.integers(1, 50))
def test_any_text_gives_printable_diagnoses_however_it_is_cut(parts, size):
    log = "".join(parts)
    found = gpuguard.diagnose(log)
    assert len({diagnosis.code for diagnosis in found}) == len(found)
    for diagnosis in found:
        assert diagnosis.code in CAUSES
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", render(diagnosis))
    pieces = [log[index : index + size] for index in range(0, len(log), size)]
    assert [f.codes for f in matcher.scan(pieces).matches] == [f.codes for f in matcher.scan([log]).matches]
