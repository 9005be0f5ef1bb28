"""A job on borrowed kernels sees what it would see on a working card: the same scripts and programs run on both."""

import functools

import pytest

from tests.device.machines import card_without_code
from tests.support.observations import differences

pytestmark = [pytest.mark.xdist_group("like-a-card"), pytest.mark.stack("2.1", "2.8", "2.16")]

PROGRAMS, COMPILED_PROGRAMS = 30, 1


@functools.cache
def on_a_card(machine):
    outcome = machine(gpu="rtx3060").run("device:observe", PROGRAMS, COMPILED_PROGRAMS, False)
    assert not [event for event in outcome.events if event["site"] == "device"]
    return outcome.value


@functools.cache
def borrowed(machine):
    return machine(gpu=card_without_code(), protect_memory=True).run(
        "device:observe", PROGRAMS, COMPILED_PROGRAMS, True
    )


def test_generated_programs(machine):
    got, expected = borrowed(machine).value["programs"], on_a_card(machine)["programs"]
    steps = [step for program in expected.values() for step in program if "step" in step]
    assert sum("raised" in step for step in steps) < len(steps) / 10
    first_in_each = [next(differences(got[seed], expected[seed], f"seed {seed}"), None) for seed in expected]
    assert not any(first_in_each), "\n".join(filter(None, first_in_each))


def test_ordinary_scripts(machine):
    got, expected = borrowed(machine).value["idioms"], on_a_card(machine)["idioms"]
    failures = [seen["failed"] for seen in (*got.values(), *expected.values()) if isinstance(seen, dict)]
    assert not failures, "\n".join(failures)
    found = [line for name in expected for line in differences(got[name], expected[name], name)]
    assert not found, "\n".join(found)


def test_every_first_touch_of_the_card(machine):
    failures = [f"{name}: {text}" for name, text in borrowed(machine).value["forks"].items() if text]
    assert not failures, "\n".join(failures)


def test_it_is_said_once_with_the_fix(machine):
    outcome = borrowed(machine)
    assert ("torch-lacks-gpu-arch", "fell-back") in outcome.actions
    _, message = outcome.output.split("OPERATORS ARE RUNNING ON THE CPU")
    assert "GPUGUARD_DISABLE=device" in message
    assert "--index-url https://download.pytorch.org/whl/cu1" in message
