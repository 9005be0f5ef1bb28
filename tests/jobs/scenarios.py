"""Several scenarios in one process, since importing torch takes longer than most of them."""

import importlib
import sys
import traceback

import pytest

import gpuguard
from gpuguard._core import state


def run(module, names):
    """Return each scenario's traceback, or None."""
    scenarios, failures = importlib.import_module(f"tests.jobs.{module}"), {}
    for name in names:
        state.reset()
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()
        try:
            getattr(scenarios, name)()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


def actions():
    return {(event["code"], event["action"]) for event in gpuguard.report()["events"]}


def fail_on_purpose(number):
    assert number + number == 5
