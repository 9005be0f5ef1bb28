"""When a job gets borrowed kernels, and what it is told where CUDA does not start."""

import sys

import pytest

from gpuguard._machine.gpus import read_nvml
from tests.support.overlays import cpu_torch, overlay

ON_CPU, BORROWED, ON_GPU = ["cpu", 4], ["borrowed", 4], ["cuda", 4]
LACKS = "torch-lacks-gpu-arch"


def run_scripts(machine, *names, is_cpu_build=False):
    if sys.platform == "win32":
        pytest.skip("needs fork")
    return machine.run("device:each_in_a_fork", is_cpu_build, *names).value.values()


def assert_outcome(outcome, value, *events):
    assert (outcome["value"], outcome["events"]) == (value, list(map(list, events))), outcome
    assert events or "[gpuguard]" not in outcome["said"]


def test_scripts_on_a_card_that_torch_has_no_code_for(machine):
    *computing, queries, holds, holds_strictly, cpu_only, has_bug = run_scripts(
        machine(gpu="p40"),
        *("hard_codes", "is_the_only_rank", "asks", "sets_the_device", "only_holds_memory"),
        *("only_holds_memory_strictly", "uses_only_the_cpu", "has_a_bug_of_its_own"),
    )
    for outcome in computing:
        assert_outcome(outcome, BORROWED, (LACKS, "fell-back"))
        assert "torch==2.8.0+cu126" in outcome["said"]
    assert_outcome(queries, [0, 1])
    assert_outcome(holds, [0, 1, 2, 3])
    assert_outcome(holds_strictly, [0, 1, 2, 3])
    assert_outcome(cpu_only, [False, "torch.bfloat16", True])
    assert_outcome(has_bug, None, ("guard-error", "warned"), (LACKS, "raised"))
    assert "no kernel image" in has_bug["message"]


def test_libraries_that_are_told_to_use_the_gpu(machine):
    packages = overlay("accelerate==1.11.0", "psutil==7.1.0", "lightning-fabric==2.5.5", "lightning-utilities==0.15.2")
    expected = {
        **dict.fromkeys(("trains_in_bfloat16", "trains_in_float16", "loads_and_generates"), "cuda"),
        **dict.fromkeys(("switches_to_xformers", "offloads_models", "offloads_layers", "accelerates_by_gpu"), "cuda"),
        "trains_wherever_it_can": "cuda",
    }
    assert machine(gpu="p40", overlays=[packages]).run("device:use_libraries", *expected).value == expected


def test_scripts_that_may_not_borrow(machine):
    hidden, rank, *refused, disabled, uninstalled = run_scripts(
        machine(gpu="p40"),
        *("hides_the_cards", "is_one_rank_of_two", "in_repair_mode", "asks_in_strict_mode", "turns_strict_later"),
        *("in_a_strict_scope", "disables_the_site", "uninstalls_later"),
    )
    assert_outcome(hidden, None)  # the script caught the error, so it may only have been probing
    assert_outcome(rank, None, (LACKS, "raised"))
    assert "[gpuguard] device-not-visible" in hidden["text"]
    assert f"[gpuguard] {LACKS}" in rank["text"]
    for outcome in (rank, disabled, uninstalled):
        assert "no kernel image" in outcome["text"]
        assert "GuardError" not in outcome["error"]
    assert_outcome(disabled, None, (LACKS, "raised"))  # the script shows its error, which is then explained
    for outcome in refused:
        assert (outcome["error"][0], outcome["events"][-1]) == ("GuardError", [LACKS, "raised"])


def assert_carries_the_cause(outcome, code, torchs_words, *, can_be_fixed=True):
    """In its message, which a program that catches the error prints."""
    assert_outcome(outcome, None, (code, "raised"))
    own, _, ours = outcome["message"].partition("\n[gpuguard] ")
    assert (torchs_words in own, ours.startswith(code), "gpuguard fix" in ours) == (True, True, can_be_fixed), outcome
    assert ("GuardError" in outcome["error"], outcome["text"].count("[gpuguard]")) == (False, 1)


def test_cpu_build(machine):
    code = "cpu-only-torch"
    asks, asks_strictly, hard_codes, queries, loads, refused, hidden, cpu_only = run_scripts(
        machine(gpu="p40", driver="551.61"),
        *("asks", "asks_in_strict_mode", "hard_codes", "sets_the_device", "loads_a_checkpoint_of_the_card"),
        *("in_repair_mode", "hides_the_cards", "uses_only_the_cpu"),
        is_cpu_build=True,
    )
    for outcome in (asks, asks_strictly):
        assert_outcome(outcome, ON_CPU, (code, "warned"))
        (line,) = outcome["said"].splitlines()
        assert "gpuguard fix" in line
    assert_carries_the_cause(hard_codes, code, "not compiled with CUDA")
    assert_carries_the_cause(queries, code, "_cuda_setDevice")
    assert_carries_the_cause(loads, code, "deserialize object on a CUDA device")
    assert {"GuardError", "AssertionError"} <= set(refused["error"])
    assert (hidden["error"][0], hidden["events"]) == ("AssertionError", [])
    assert_outcome(cpu_only, [False, "torch.bfloat16", True])


def test_a_real_cpu_wheel(machine):
    asks, hard_codes = run_scripts(machine(gpu="p40", driver="551.61", overlays=[cpu_torch()]), "asks", "hard_codes")
    assert_outcome(asks, ON_CPU, ("cpu-only-torch", "warned"))
    assert_carries_the_cause(hard_codes, "cpu-only-torch", "not compiled with CUDA")


@pytest.mark.stack("2.16")
def test_old_driver_gives_both_ways_out_and_asking_never_raises(machine):
    code = "driver-too-old"
    asks, asks_strictly, insists, loads = run_scripts(
        machine(gpu="rtx3060", driver="551.61"),
        *("asks", "asks_in_strict_mode", "hard_codes", "loads_a_checkpoint_of_the_card"),
    )
    for outcome in (asks, asks_strictly):
        assert_outcome(outcome, ON_CPU, (code, "warned"))
    has_a_build = sys.version_info < (3, 15)  # torch 2.14 has no wheel for later Pythons, and `fix` installs no Python
    assert_carries_the_cause(insists, code, "driver on your system is too old", can_be_fixed=has_a_build)
    assert_carries_the_cause(loads, code, "deserialize object on a CUDA device", can_be_fixed=has_a_build)
    for words in ("driver to 580", "torch==2.14.1+cu126"):
        assert words in insists["message"]


def test_one_good_card_and_one_bad(machine):
    bad, good, both, first_of_both, strict, strict_on_good = run_scripts(
        machine(gpu="p40 rtx3060"),
        *("picks_the_first_card", "picks_the_second_card", "uses_the_second_of_both", "hard_codes"),
        *("uses_the_first_of_both_strictly", "uses_the_second_of_both_strictly"),
    )
    assert_outcome(bad, BORROWED, (LACKS, "fell-back"))
    assert_outcome(good, [*ON_GPU, []])
    assert_outcome(both, ON_GPU, (LACKS, "warned"))
    assert "no kernel image" in first_of_both["text"]
    assert strict["error"][0] == "GuardError"
    for outcome in (bad, both, first_of_both, strict):
        assert "export CUDA_VISIBLE_DEVICES=1" in outcome["said"]
    assert_outcome(strict_on_good, [*ON_GPU, []], (LACKS, "warned"))


@pytest.mark.stack("2.6", "2.8")
def test_a_working_card_is_left_alone(machine):
    healthy, mispredicted, forced, forced_later = run_scripts(
        machine(gpu="rtx4090"), "is_healthy", "is_mispredicted", "is_forced", "is_forced_later"
    )
    assert_outcome(healthy, [False, *ON_GPU, []])
    assert_outcome(mispredicted, [*ON_GPU, []])
    assert_outcome(forced, BORROWED, ("forced-fallback", "fell-back"))
    assert_outcome(forced_later, [ON_GPU, BORROWED], ("forced-fallback", "fell-back"))


@pytest.mark.skipif(bool(read_nvml().driver), reason="needs a machine without a card")
def test_without_a_card_a_probe_is_silent_and_a_fatal_error_is_diagnosed(machine):
    script = """if True:
        import gpuguard, torch
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError):
            print("probed", torch.cuda.is_available(), flush=True)
        torch.ones(1).cuda()
    """
    outcome = machine().python("-c", script, check=False)
    before, after = outcome.output.split("probed False")
    assert (outcome.status, "[gpuguard]" in before, "GuardError" in after) == (1, False, False)
    assert outcome.actions in ({("driver-unavailable", "raised")}, {("cpu-only-torch", "raised")})


def test_an_extension_without_code_for_the_card_borrows_nothing(machine):
    (outcome,) = run_scripts(machine(gpu="v100"), "calls_an_extension_without_code_for_the_card")
    codes, evidence, *result = outcome["value"]
    assert (codes[0], result, outcome["events"]) == ("extension-lacks-gpu-arch", ON_GPU, [])
    assert "xformers" in evidence.values()
