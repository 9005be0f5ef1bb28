"""What the attention scenarios share."""

import contextlib
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpuguard
from gpuguard._core import journal
from tests.jobs.scenarios import actions

PACKAGE = gpuguard.__path__[0]
WRONG_ARCH = "attention-kernel-wrong-arch"
NO_DTYPE = "dtype-unsupported-on-gpu"
UNSUPPORTED = "attention-inputs-unsupported"


def card(name):
    """The simulated card with this in its name."""
    return next(f"cuda:{i}" for i in range(torch.cuda.device_count()) if name in torch.cuda.get_device_name(i))


@contextlib.contextmanager
def reports(code=None, action=None):
    """The block must report this and nothing else."""
    journal.clear()
    yield
    assert actions() == ({(code, action)} if code else set()), actions()


@contextlib.contextmanager
def refuses(code, replaces=RuntimeError):
    with reports(code, "raised"), pytest.raises(gpuguard.GuardError) as caught:
        yield
    assert caught.value.diagnosis.code == code
    assert isinstance(caught.value, replaces)


@contextlib.contextmanager
def configured(**settings):
    gpuguard.configure(**settings)
    try:
        yield
    finally:
        gpuguard.configure(mode="fallback", disable="", force="")


@contextlib.contextmanager
def uninstalled():
    gpuguard.uninstall()
    try:
        yield
    finally:
        gpuguard.install()


def error_of(function):
    try:
        function()
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", None)
    raise AssertionError("it did not fail")


def assert_fails_as_without_the_guard(function):
    with reports():
        guarded = error_of(function)
    with uninstalled():
        assert guarded == error_of(function)


class Kernels(TorchDispatchMode):
    """Records the attention operators that run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "attention" in str(operator) or "flash" in str(operator):
            self.names.add(str(operator).removesuffix(".default"))
        return operator(*args, **(kwargs or {}))


def our_frames(function):
    entered = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            entered.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return entered


def compiled(function, fullgraph=True, **options):
    """Through Dynamo and AOTAutograd."""
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph, **options)
