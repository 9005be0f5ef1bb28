"""Fixes are data, are specific, and hold no step that would change nothing."""

import copy
import json
import pickle
import re
from dataclasses import asdict, replace

import pytest
from packaging.requirements import Requirement

import gpuguard
from gpuguard._core.fixes import (
    Install,
    Manual,
    Note,
    Run,
    SetVariable,
    Uninstall,
    alternatives,
    one_of,
    package_changes,
)
from gpuguard._core.render import render
from gpuguard._diagnosis.catalogue import CAUSES, describe, general_fix
from gpuguard._diagnosis.commands import Shell
from gpuguard._diagnosis.redundant_steps import without_redundant
from tests.diagnosis.samples import CASES, FAILURES, LINUX, NO_TORCHCODEC, WINDOWS, trace

POSIX = Shell("posix")
TRITON = Install(("triton==3.4.0",))


def test_a_diagnosis_with_steps_is_still_a_plain_record():
    typed = describe("triton-missing", fix=POSIX.fix(Uninstall(("triton",)), TRITON))
    plain = gpuguard.Diagnosis(**json.loads(json.dumps(asdict(typed))))
    assert plain.fix == "python -m pip uninstall -y triton\npython -m pip install triton==3.4.0"
    assert (typed, hash(typed)) == (plain, hash(plain))
    for kept in (pickle.loads(pickle.dumps(typed)), copy.deepcopy(typed), replace(typed, severity="info")):
        assert package_changes(kept.fix) == (Uninstall(("triton",)), TRITON)
    assert package_changes(plain.fix) == ()


@pytest.mark.parametrize(
    ("fix", "is_offered"),
    [
        (POSIX.fix(Note("Install it:"), TRITON), True),
        (POSIX.fix(one_of([Manual("Update the driver.")], [TRITON])), True),
        (POSIX.fix("Update the driver. Then:", TRITON), False),
        (POSIX.fix(TRITON, SetVariable("CC", "gcc")), False),
        (POSIX.fix(TRITON, is_exact=False), False),
    ],
    ids=range(5),
)
def test_a_message_offers_gpuguard_fix_where_an_installer_is_enough(fix, is_offered):
    assert render(describe("triton-missing", fix=fix)).count("`gpuguard fix`") == is_offered


def test_alternatives_share_the_steps_around_them():
    steps = [Note("a"), one_of([TRITON], [SetVariable("CC", None)]), Note("b")]
    assert POSIX.fix(*steps) == "a\npython -m pip install triton==3.4.0\nOr:\nunset CC\nb"
    assert [way[1] for way in alternatives(steps)] == [TRITON, SetVariable("CC", None)]


def test_steps_that_change_nothing_go_with_their_words(monkeypatch):
    monkeypatch.setenv("GG_SET", "1")
    steps = [
        Note("Have:"),
        Install(("pytest>=1",)),
        Note("Set:"),
        SetVariable("GG_SET", "1"),
        SetVariable("GG_NO", None),
    ]
    needed = [Note("Get:"), Install(("pytest<1",))]
    assert without_redundant([*steps, *needed, Note("Drop:"), Uninstall(("gpuguard-no-such",))]) == needed
    again = [Uninstall(("pytest",)), Install(("pytest>=1",))]
    assert without_redundant(again) == again


VAGUE = re.compile(
    r"(?i)\bthe (extension|library)\b(?! (path|accepts|that the probe))"
    r"|\b(the newest|a newer|a recent) (torch|triton|wheel)"
    r"|(?<!-)\b(upgrade|update|reinstall) (torch|triton|that library)\b(?!:)"
)
UNVERSIONED = {"mslk"}  # the index of each CUDA release has the one that fits


def every_fix():
    for cause in CAUSES.values():
        for dialect in ("posix", "cmd"):
            yield cause.code, general_fix(cause, Shell(dialect), {})
    for _, log in CASES:
        yield from ((found.code, found.fix) for found in gpuguard.diagnose(log))


def test_no_fix_in_the_catalogue_is_empty_or_vague():
    for code, fix in every_fix():
        has_command = any(is_command for _, is_command in POSIX.lines(fix.steps))
        assert has_command or re.search(r"`[^`]+`|^Restart ", fix), f"{code} names nothing to type: {fix}"
        assert not VAGUE.search(fix), f"{code}: {fix}"
        assert not fix.endswith(":"), code
        for install in (step for way in alternatives(fix.steps) for step in way if isinstance(step, Install)):
            for requirement in map(Requirement, install.requirements):
                assert requirement.specifier or requirement.name in UNVERSIONED, f"{code}: {requirement}"


def test_no_command_holds_a_placeholder_or_moves_a_cuda_wheel_that_torch_may_pin():
    for code, fix in every_fix():
        for step in (step for way in alternatives(fix.steps) for step in way if isinstance(step, Install | Run)):
            assert not any(re.fullmatch(r"[A-Z]{3,}(==.*)?|<.*>", word) for word in step.arguments), code
            for word in step.arguments:
                assert re.fullmatch(r"(?!nvidia-).*|.*nvcc.*|[\w-]+==\d+\.\*", word), f"{code}: {word}"


COMFY = "/srv/ComfyUI/execution.py:execute"
VLLM = "vllm/v1/engine/core.py:run"
NO_NMS = "RuntimeError: operator torchvision::nms does not exist"
NO_OPS = "ModuleNotFoundError: No module named 'triton.ops'"
NO_LIBRARY = "{}: cannot open shared object file: No such file or directory"
TOO_OLD = "ptxas k.ptx, line 90; error : Feature 'ldmatrix' requires .target sm_75 or higher"


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        ("pytorch version: 2.8.0+cu126\n" + NO_NMS, "torchvision==0.23.0+cu126", "GLIBC"),
        (FAILURES["extension-abi-mismatch"][0], "torchaudio==", "GLIBC"),
        (trace(LINUX, "bitsandbytes/nn/triton_based_modules.py:<module>", NO_OPS), "bitsandbytes>=0.45.1", "triton=="),
        (
            "torch==2.8.0\n"
            + trace(LINUX, "xformers/triton/vararg.py:unroll", "AttributeError: Cannot set attribute 'src' directly"),
            "xformers==0.0.32",
            "triton==",
        ),
        (trace(WINDOWS, f"{COMFY} sageattention/core.py:sageattn", TOO_OLD), "--use-sage-attention", "DYNAMO"),
        (trace(LINUX, "torch/_inductor/async_compile.py:triton", TOO_OLD), "TORCHDYNAMO_DISABLE", "Sage"),
        ("RuntimeError: Library libcublas.so.12 is not found or cannot be loaded", "nvidia-cublas-cu12==12", "unset"),
        (
            "Could not load library libcudnn_ops_infer.so.8.  Error: " + NO_LIBRARY.format("x"),
            "ctranslate2>=4.5",
            "unset",
        ),
        ("libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4", "unset LD_LIBRARY_PATH", "nvidia-"),
        ("ImportError: " + NO_LIBRARY.format("libcusparseLt.so.0"), "--force-reinstall torch==", "unset"),
        (
            trace(LINUX, VLLM, "ValueError: Bfloat16 is only supported on GPUs with compute capability"),
            "--dtype half",
            "ComfyUI",
        ),
        (
            trace(LINUX, f"{VLLM} flashinfer/jit/cpp_ext.py:get", "RuntimeError: Could not find nvcc"),
            "VLLM_USE_FLASHINFER_SAMPLER=0",
            "ComfyUI",
        ),
        (trace(LINUX, COMFY, FAILURES["cudagraphs-allocator-conflict"][0]), "--disable-cuda-malloc", "vLLM"),
        (
            trace(
                LINUX,
                "transformers/modeling_utils.py:check",
                "ImportError: the package flash_attn seems to be not installed",
            ),
            'attn_implementation="sdpa"',
            "sageattention",
        ),
        (FAILURES["attention-package-missing"][1], "GPUGUARD_PROVIDE=sageattention", "flash"),
        (FAILURES["nvcc-version-mismatch"][1], "g++-12", "cuda-toolkit"),
        ("/home/a\n" + FAILURES["nvcc-version-mismatch"][2], "cuda-toolkit=12.6", "12.8"),
        ("/home/a\n" + FAILURES["nvcc-version-mismatch"][3], "cuda-toolkit=12.9", "12.8"),
        (FAILURES["torchao-version-mismatch"][2], "torchao>=0.16.0", "torchao<"),
        (NO_TORCHCODEC, "torchcodec==0.9", "your torch"),
    ],
    ids=range(20),
)
def test_the_fix_is_for_the_package_and_the_application_in_the_log(log, wanted, unwanted):
    fix = gpuguard.diagnose(log)[0].fix
    assert wanted in fix
    assert unwanted not in fix


def test_in_a_running_job_the_stack_shows_the_package_and_the_application():
    def called_from(path, function):
        return eval(compile("function()", path, "eval"), {"function": function})

    def in_sage():
        return called_from(f"{LINUX}/sageattention/core.py", lambda: describe("gpu-too-old-for-triton"))

    fix = called_from("/srv/ComfyUI/comfy/ldm/modules/attention.py", in_sage).fix
    assert fix.startswith("In ComfyUI, start with `--use-pytorch-cross-attention`")
    assert "compile" not in fix.lower()
    assert "gpuguard run" not in fix
