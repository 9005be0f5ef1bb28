"""A real extension, built for sm_86 alone."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils import cpp_extension

import gpuguard
from tests.jobs.scenarios import actions

LACKS = "extension-lacks-gpu-arch"


def build():
    os.environ["TORCH_CUDA_ARCH_LIST"] = "8.6"
    Path("build").mkdir(exist_ok=True)
    sources = sorted(map(str, (Path(__file__).parents[1] / "extensions" / "sample").iterdir()))
    return cpp_extension.load("sample", sources, build_directory="build", extra_ldflags=["-lcuda"])


def on_a_card_that_it_lacks():
    module, operators = build(), torch.ops.sample
    assert actions() == {("nvcc-missing", "repaired")}
    values = torch.arange(4.0, device="cuda")
    assert_close(operators.scaled(values, 3), values * 3)
    assert_close(operators.scaled(values.cpu(), 3), values.cpu() * 3)
    assert (LACKS, "fell-back") in actions()

    weights = values.clone().requires_grad_()
    changed = weights + 1
    assert operators.scale_anywhere(changed, 2) is changed
    assert_close(changed, (values + 1) * 2)
    changed.square().sum().backward()
    assert_close(weights.grad, (values + 1) * 8)

    for call in (
        lambda: operators.only_on_cards(values, 2),
        lambda: operators.careless(values, 2),
        lambda: module.launch(values),
    ):
        with pytest.raises(gpuguard.GuardError, match=LACKS):
            call()
    for elsewhere in (values.cpu(), values.to("meta"), values.cpu().to_sparse()):
        with pytest.raises(NotImplementedError) as raised:
            operators.only_on_cards(elsewhere, 2)
        assert not isinstance(raised.value, gpuguard.GuardError)
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError):
        operators.scaled(values, 3)
    assert_close(values.cpu(), torch.arange(4.0))


def built_without_cuda():
    source = Path(__file__).parents[1] / "extensions" / "without_cuda.cpp"
    Path("build").mkdir()
    cpp_extension.load("without_cuda", [str(source)], build_directory="build", is_python_module=False)
    weights = torch.arange(4.0, requires_grad=True)
    assert_close(torch.ops.without_cuda.squared(weights), weights**2)
    assert actions() == set()
    squares = torch.ops.without_cuda.squared(weights.cuda())
    assert squares.is_cuda
    assert_close(torch.autograd.grad(squares.sum(), weights)[0], 2 * weights.detach())


def on_its_own_card():
    module = build()
    torch.ops.sample.only_on_cards(torch.ones(4, device="cuda"), 2)
    return type(module.launch).__name__


def with_an_unlike_card():
    build()
    torch.ops.sample.scaled(torch.ones(4, device="cuda:0"), 2)
    before = actions()
    assert_close(torch.ops.sample.scaled(torch.ones(4, device="cuda:1"), 2).cpu(), torch.full((4,), 2.0))
    return sorted(actions() - before)


def locks():
    """A killed owner's lock is taken over, by one waiter. A live owner's is waited for."""
    hold = "import os, sys; file = open('lock', 'x'); print(flush=True); sys.stdin.read(); os.remove('lock')"

    def build_once(_):
        baton = cpp_extension.FileBaton("lock")
        if has_lock := baton.try_acquire():
            time.sleep(0.5)
            baton.release()
        return has_lock

    outcomes = []
    for is_killed in (False, True):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", hold], **streams) as owner, ThreadPoolExecutor() as pool:
            owner.stdout.readline()
            waiters = [pool.submit(build_once, number) for number in range(3)]
            time.sleep(1.5)
            assert not any(waiter.done() for waiter in waiters)
            owner.kill() if is_killed else owner.stdin.close()
            outcomes.append(sorted(waiter.result(60) for waiter in waiters))
    return outcomes


def beside_a_toolkit_of_another_major_release():
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError, match="another major release"):
        cpp_extension.CUDAExtension("sample", ["kernels.cu"])
    cpp_extension.CUDAExtension("sample", ["kernels.cu"])
