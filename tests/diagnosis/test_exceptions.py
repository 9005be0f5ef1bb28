"""`classify` and `diagnose` on exceptions: which links of a chain count, and how the machine decides."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import gpuguard
from gpuguard._core.containment import RAISE_OWN_BUGS
from gpuguard._diagnosis.catalogue import CAUSES, describe
from gpuguard._diagnosis.checks import machine_info
from gpuguard._diagnosis.exceptions import classify
from gpuguard._machine.gpus import Gpu
from tests.diagnosis.samples import BUILDING, JSON, LINUX, NO_IMAGE, trace

NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable."


def code_of(error):
    found = classify(error)
    return found and found.code


def raised(source, file="/srv/jobs/train.py", **names):
    """The error that this source raises when it is the text of that file."""
    with pytest.raises(BaseException) as caught:  # noqa: PT011
        exec(compile(source, file, "exec"), names)
    return caught.value


def caused_by(cause, error):
    error.__cause__ = cause
    return error


class WrapperError(RuntimeError):
    def __init__(self, inner):
        super().__init__(f"backend='inductor' raised:\n{type(inner).__name__}: {inner}")
        self.inner_exception = inner


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr(machine_info, "visible_gpus", tuple)


def test_causes_and_wrappers_are_followed():
    error = WrapperError(caused_by(RuntimeError(NO_COMPILER), ValueError("the launch failed")))
    assert code_of(error) == "no-compiler"


def test_a_context_counts_only_where_the_toolchain_turned_it_into_the_error():
    source = f"try:\n    raise RuntimeError({NO_COMPILER!r})\nexcept RuntimeError:\n    raise KeyError('launcher')"
    assert code_of(raised(source, f"{LINUX}/triton/runtime/jit.py")) == "no-compiler"
    assert code_of(raised(source)) is None


@pytest.mark.parametrize(
    "own",
    [
        MemoryError(),
        KeyboardInterrupt(),
        type("OutOfMemoryError", (RuntimeError,), {})("Allocation on device"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
    ],
)
def test_the_programs_own_fault_anywhere_in_the_chain_forbids_a_diagnosis(own):
    assert code_of(caused_by(own, RuntimeError(NO_COMPILER))) is None
    assert gpuguard.diagnose(caused_by(RuntimeError(NO_COMPILER), own)) == []


@pytest.mark.parametrize(
    "source",
    [
        "json.loads('{')",
        "open('/nowhere/torchinductor_a/weights.bin')",
        "raise PermissionError(13, 'Permission denied', '/home/a/.triton/cache')",
        "raise IndexError('map::at')",
        "b'\\xff'.decode()",
        "raise AttributeError(\"module 'triton' has no attribute 'cdivv'\")",
        "raise subprocess.CalledProcessError(1, ['gcc', 'main.c', '-O3'])",
        "subprocess.run([sys.executable, '-c', 'exit(1)'], check=True)",
    ],
)
def test_generic_errors_in_the_users_code_are_the_users(source):
    assert code_of(WrapperError(raised(source, json=json, subprocess=subprocess, sys=sys))) is None


@pytest.mark.parametrize("file", ["/srv/test_triton.py", "/srv/triton_cache_demo.py", "/srv/pytorch/triton/train.py"])
def test_a_script_named_after_the_toolchain_is_still_the_users(file):
    for source in ("raise ImportError(\"cannot import name 'jitt' from 'triton'\")", "b'\\xff'.decode()"):
        assert code_of(raised(source, file)) is None


def test_an_error_from_a_compile_worker_is_diagnosed_by_the_frames_in_its_text():
    def from_worker(frames):
        text = trace(LINUX, f"{frames} {JSON}", "json.decoder.JSONDecodeError: Expecting value: line 1 column 1")
        return WrapperError(Exception(f"An exception occurred in a subprocess:\n\n{text}"))

    assert code_of(from_worker("triton/compiler/compiler.py:compile")) == "cache-corrupt"
    assert code_of(from_worker("triton/compiler/compiler.py:compile /srv/jobs/hooks.py:on_compile")) is None


def test_an_unknown_reason_is_quoted():
    command, said = ["gcc", "/tmp/tmpa/cuda_utils.c", "-O3"], b"cuda_utils.c:9:1: error: unknown type name 'CUmap'\n"
    diagnosis = classify(subprocess.CalledProcessError(1, command, stderr=said))
    assert (diagnosis.code, diagnosis.evidence["reason"]) == ("host-compile-failed", "unknown type name 'CUmap'")


def test_what_the_compiler_printed_names_the_reason():
    command, reason = ["gcc", "/tmp/tmpa/cuda_utils.c", "-O3"], "/usr/bin/ld: cannot find -lcuda"
    assert code_of(subprocess.CalledProcessError(1, command, stderr=reason.encode())) == "libcuda-not-found"


MESSAGES = [
    NO_COMPILER,
    "@jit functions should be defined in a Python file",
    "type fp8e4nv not supported in this architecture",
    "Torch not compiled with CUDA enabled",
    "No module named 'flash_attn'",
]
QUOTING = [
    "int(text)",
    "{}[text]",
    "raise ValueError(f'bad record: {text}')",
    "raise TypeError(f'RuntimeError: {text}')",
    "class ParseError(Exception): pass\nraise ParseError(text)",
    "class JobError(RuntimeError): pass\nraise JobError(text)",
    "raise Exception(text)",
    "try:\n    float(text)\nexcept ValueError as error:\n    raise RuntimeError(f'step failed: {error}') from error",
    "try:\n    float(text)\nexcept ValueError as error:\n    raise RuntimeError(f'step failed: {error}')",
]


@pytest.mark.parametrize("source", QUOTING, ids=range(len(QUOTING)))
def test_an_error_of_the_users_that_quotes_a_tool_is_the_users(source):
    for text in MESSAGES:
        error = raised(source, text=text, __name__="__main__")
        assert (code_of(error), code_of(WrapperError(error)), gpuguard.diagnose(error)) == (None, None, []), text


def test_a_type_that_a_worker_names_in_its_text_must_fit_too():
    def from_worker(message):
        return Exception(f"An exception occurred in a subprocess:\n\n{trace(LINUX, BUILDING, message)}")

    assert code_of(from_worker(f"RuntimeError: {NO_COMPILER}")) == "no-compiler"
    assert code_of(from_worker(f"ValueError: invalid literal: {NO_COMPILER!r}")) is None
    assert code_of(from_worker(f"jobs.ParseError: {NO_COMPILER}")) is None


def test_a_librarys_own_value_error_counts():
    source = "raise ValueError('@jit functions should be defined in a Python file')"
    assert code_of(raised(source, f"{LINUX}/triton/runtime/jit.py")) == "kernel-source-unavailable"


def test_an_error_of_pythons_own_library_is_its_callers():
    source = "import dataclasses; dataclasses.fields(object)"
    assert code_of(raised(source, f"{LINUX}/torch/_inductor/runtime/hints.py")) == "triton-version-mismatch"
    assert code_of(raised(source)) is None


def test_a_failure_that_the_program_has_made_its_own_is_explained_but_not_absorbed():
    source = "try:\n    raise RuntimeError(text)\nexcept RuntimeError as error:\n    raise ValueError(f'no: {error}')"
    error = raised(source, text=NO_COMPILER)
    assert (code_of(error), [found.code for found in gpuguard.diagnose(error)]) == (None, ["no-compiler"])


@pytest.mark.parametrize("part", ["confirm", "exact_fix", "tailored_fix"])
def test_a_bug_in_working_out_the_details_does_not_lose_the_diagnosis(monkeypatch, part):
    monkeypatch.delenv(RAISE_OWN_BUGS)
    monkeypatch.setitem(CAUSES, "no-compiler", replace(CAUSES["no-compiler"], **{part: lambda *_: 1 / 0}))
    found = classify(RuntimeError(NO_COMPILER))
    assert (found.code, "compiler" in found.fix or "gcc" in found.fix) == ("no-compiler", True)
    assert [event["code"] for event in gpuguard.report()["events"]] == ["guard-error"]


def test_a_warning_counts_only_when_it_is_the_error():
    warning = "xFormers can't load C++/CUDA extensions."
    assert code_of(subprocess.CalledProcessError(1, ["python"], stderr=f"{warning}\nValueError: bad shape")) is None
    assert code_of(UserWarning(warning)) == "extension-abi-mismatch"


def test_a_guard_error_is_recognised_in_a_workers_text():
    said = gpuguard.GuardError(describe("ptxas-missing"))
    assert code_of(Exception(f"An exception occurred in a subprocess:\ngpuguard.GuardError: {said}")) == "ptxas-missing"


def test_a_guard_error_keeps_its_diagnosis():
    diagnosis = describe("ptxas-missing", ptxas="/opt/ptxas")
    assert classify(WrapperError(gpuguard.GuardError(diagnosis))) is diagnosis


def test_a_circular_chain_and_an_unprintable_error_are_survived():
    broken = type("Broken", (Exception,), {"__str__": lambda self: 1 / 0})()
    broken.__cause__ = caused_by(broken, RuntimeError(NO_COMPILER))
    assert code_of(broken) == "no-compiler"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_a_group_is_diagnosed_member_by_member_but_never_absorbed():
    group = ExceptionGroup("tasks", [ValueError("a bug"), RuntimeError(NO_COMPILER)] * 2)  # noqa: F821
    assert [found.code for found in gpuguard.diagnose(group)] == ["no-compiler"]
    assert code_of(group) is None


@pytest.mark.parametrize(("arch", "expected"), [(75, "dtype-unsupported-on-gpu"), (86, None)])
def test_a_doubtful_message_needs_the_cards_confirmation(monkeypatch, arch, expected):
    monkeypatch.setattr(machine_info, "visible_gpus", lambda: (Gpu(0, "card", arch),))
    error = RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(h, a, CUDA_R_16BF)`")
    assert code_of(error) == expected


@pytest.mark.stack("2.8")
def test_the_triton_that_is_installed_already_is_not_prescribed():
    found = classify(ImportError("cannot import name 'triton_key' from 'triton.compiler.compiler'"))
    assert found.fix.startswith("Triton 3.4.0 is the right one for this torch.")


@pytest.mark.stack("2.8")
@pytest.mark.parametrize(
    ("gpu", "codes", "fix"),
    [
        ("p40", ["torch-lacks-gpu-arch"], "/cu126"),
        (
            "rtx4090",
            ["extension-lacks-gpu-arch", "attention-kernel-wrong-arch"],
            "must be built on the machine with the card",
        ),
    ],
)
def test_here_the_card_decides_whose_kernel_image_is_missing(machine, gpu, codes, fix):
    computer = machine(gpu=gpu)
    (computer.scratch / "job.log").write_text(NO_IMAGE)
    found = json.loads(computer.python("-m", "gpuguard", "explain", "--here", "--json", "job.log").output)["diagnoses"]
    assert [diagnosis["code"] for diagnosis in found] == codes
    assert fix in found[0]["fix"]
