"""Many first reaches for CUDA for the price of one `import torch`: each script runs in a fork."""

import contextlib
import functools
import importlib
import io
import json
import os
import traceback

import gpuguard


def each_in_a_fork(is_cpu_build, *names):
    """Return, by script, what it returned or raised, what it said, and the guard's events."""
    scripts = importlib.import_module("tests.jobs.device_scripts")
    if is_cpu_build:
        scripts.become_a_cpu_build()
    return {name: in_a_fork(getattr(scripts, name)) for name in names}


def observe(programs, compiled_programs, is_borrowed):
    """All that a job sees of its card. On borrowed kernels, also how each first touch ends."""
    seen = {}
    if is_borrowed:
        first_touch = importlib.import_module("tests.jobs.device_first_touch")
        importlib.import_module("torch._dynamo")  # once for all forks
        forks = {way: functools.partial(first_touch.check, way) for way in first_touch.WAYS}
        seen["forks"] = {name: in_a_fork(script).get("text") for name, script in forks.items()}
    seen["idioms"] = importlib.import_module("tests.jobs.device_idioms").run(is_borrowed)
    seen["programs"] = importlib.import_module("tests.jobs.device_programs").run(programs, compiled_programs)
    return seen


def use_libraries(*names):
    libraries = importlib.import_module("tests.jobs.device_libraries")
    return {name: getattr(libraries, name)() for name in names}


def in_a_fork(script):
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        with open(reading) as pipe:
            outcome = json.load(pipe)
        os.waitpid(pid, 0)
        return outcome
    outcome = {"value": None, "error": None}
    with contextlib.redirect_stderr(io.StringIO()) as console:
        try:
            outcome["value"] = script()
        except Exception as error:
            outcome["error"] = [kind.__name__ for kind in type(error).__mro__]
            outcome["text"] = "\n".join([traceback.format_exc(), *getattr(error, "__notes__", ())])
            outcome["message"] = str(error)
    events = [[event["code"], event["action"]] for event in gpuguard.report()["events"]]
    with open(writing, "w") as pipe:
        json.dump({**outcome, "said": console.getvalue(), "events": events}, pipe)
    os._exit(0)
