"""`gpuguard selftest` on the simulator, and on a machine with no card."""

import functools
import json

import pytest

RIGHT = "match float64"
BORROWED = [f"borrowed/{name}" for name in ("training", "half-precision", "product", "convolution")]
# Inductor takes longest, so only two of its checks run on the simulator.
ON_THE_SIMULATOR = {
    "healthy/device": ("passed", "values and gradients match float64", []),
    "healthy/sdpa": ("passed", "values and gradients match float64", []),
    "healthy/xformers": ("passed", "match float64", []),
    "healthy/triton": ("passed", RIGHT, []),
    "healthy/compile": ("passed", RIGHT, []),
    **dict.fromkeys(BORROWED, ("passed", RIGHT, ["fell-back forced-fallback"])),
    "forced/device": ("passed", "and the healthy card", ["fell-back forced-fallback"]),
    "forced/sdpa": ("passed", "and the healthy card", ["fell-back forced-fallback"]),
    "forced/xformers": ("passed", "and the healthy card", ["fell-back forced-fallback"]),
    "forced/triton": ("passed", "values and gradients match float64", ["fell-back forced-fallback"]),
    "no-compiler/triton": ("passed", RIGHT, ["repaired no-compiler"]),
    "no-compiler/streams": ("passed", RIGHT, []),
    "ptxas-missing/triton": ("passed", RIGHT, ["repaired ptxas-missing"]),
    "ptxas-fails/triton": ("passed", RIGHT, ["repaired ptxas-failed"]),
    "spoilt-cache/triton": ("passed", RIGHT, ["repaired cache-corrupt"]),
    "shared-memory/stages": ("passed", RIGHT, ["repaired shared-memory-exceeded"]),
    "shared-memory/blocks": ("passed", "runs as torch ops", ["fell-back shared-memory-exceeded"]),
    "streams/triton": ("passed", RIGHT, []),
    "streams/triton-fallback": ("passed", "values and gradients", ["fell-back forced-fallback"]),
    "streams/sdpa-fallback": ("passed", "values and gradients", ["fell-back forced-fallback"]),
    "streams/compile-fallback": ("passed", "values and gradients", ["fell-back forced-fallback"]),
    "graphs/triton": ("passed", RIGHT, []),
    "graphs/triton-fallback": ("passed", RIGHT, ["fell-back forced-fallback"]),
    "graphs/sdpa-fallback": ("passed", RIGHT, ["fell-back forced-fallback"]),
    "async/device-assert": ("skipped", "reports errors at once", []),
    "speed/triton-overhead": ("measured", "launch / guard off", []),
    "speed/executor-against-triton": ("measured", " / compiled", []),
    "speed/executor-against-torch": ("measured", " / torch", []),
    "speed/attention-fallback": ("measured", "tokens / fused", ["fell-back forced-fallback"]),
}
NEEDS_A_CARD = ["ptxas-missing", "ptxas-fails", "shared-memory", "streams", "graphs", "async"]


def selftest(computer, *arguments, **options):
    outcome = computer.python(
        "-m", "gpuguard", "selftest", "--json", "--timeout=3000", *arguments, check=False, **options
    )
    document = json.loads(outcome.output[outcome.output.index("{") :])
    assert not outcome.events
    return outcome.status, document["gpu"], {check["name"]: check for check in document["checks"]}


@functools.cache
def simulated(machine):
    return selftest(machine(gpu="rtx4090"), *ON_THE_SIMULATOR, timeout=3000)


@pytest.mark.xdist_group("selftest")
@pytest.mark.parametrize("name", ON_THE_SIMULATOR)
def test_on_the_simulator(machine, name):
    status, gpu, checks = simulated(machine)
    wanted_status, words, remedies = ON_THE_SIMULATOR[name]
    assert (checks[name]["status"], checks[name]["remedies"]) == (wanted_status, remedies), checks[name]
    assert words in checks[name]["detail"]
    assert (status, "sm_89" in gpu) == (0, True)


@pytest.mark.thorough
def test_no_check_fails_on_the_simulator(machine):
    status, _, checks = selftest(machine(gpu="rtx4090", protect_memory=True), timeout=3000)
    others = {name: check["detail"] for name, check in checks.items() if check["status"] in ("failed", "skipped")}
    assert status == 0, others
    assert {name for name, detail in others.items() if "not installed" not in detail} == {"async/device-assert"}


def test_with_no_card_what_needs_one_is_skipped_and_the_rest_runs_on_the_cpu(machine):
    computer = machine(env={"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1", "GPUGUARD_MODE": "strict"})
    status, gpu, checks = selftest(computer, "forced", "no-compiler/compile", *NEEDS_A_CARD, timeout=3000)
    assert (status, gpu) == (0, None)
    ran = {name: check for name, check in checks.items() if check["status"] != "skipped"}
    assert set(ran) == {
        *(f"healthy/{site}" for site in ("device", "compile", "sdpa")),
        *(f"forced/{site}" for site in ("compile", "triton", "sdpa")),
        "no-compiler/compile",
    }
    assert all(check["status"] == "passed" and "on the CPU" in check["detail"] for check in ran.values())
    assert "and the healthy run" in ran["no-compiler/compile"]["detail"]
    assert ran["no-compiler/compile"]["remedies"] == ["fell-back no-compiler"]
    assert checks["graphs/triton"]["detail"] == "needs an NVIDIA card"


def test_a_card_that_torch_cannot_use_passes_only_borrowed_kernels(machine):
    computer = machine(gpu="p40", cublas=True, protect_memory=True)
    assert selftest(computer, *NEEDS_A_CARD[2:])[:2] == (1, None)
    status, _, checks = selftest(computer, "borrowed", *NEEDS_A_CARD[2:])
    assert (status, [checks.pop(name)["status"] for name in BORROWED]) == (0, ["passed"] * 4)
    assert {check["detail"] for check in checks.values()} == {"torch cannot use this card: see `gpuguard doctor`"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["grpahs"], "'grpahs' is neither a check's name nor one of healthy"), (["--timeout=nan"], "not a positive")],
)
def test_usage_errors(machine, arguments, message):
    outcome = machine().python("-m", "gpuguard", "selftest", *arguments, check=False)
    assert outcome.status == 2
    assert message in outcome.output
