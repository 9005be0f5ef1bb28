"""A simulated card's memory, as the host meets it."""

import ctypes
import os
import resource
import signal

import torch
from torch.testing import assert_close

simulator = ctypes.CDLL(None)
simulator.simgpu_host_address.restype = ctypes.c_size_t
INVALID_VALUE = 1


class Allocation(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_size_t) for name in ("base", "size", "host")), ("device", ctypes.c_int)]


def address(tensor, offset=0):
    return ctypes.c_void_p(tensor.data_ptr() + offset)


def crashes_the_host(tensor):
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(tensor.data_ptr(), 1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


def the_host_cannot_touch_the_card():
    host = torch.arange(1 << 23, dtype=torch.int32)  # more than one piece of an expandable segment
    card = host.cuda()
    assert crashes_the_host(card)
    assert crashes_the_host(card[-1])
    assert not crashes_the_host(host.pin_memory())
    assert_close(card.clone().cpu(), host)

    found = Allocation()
    assert simulator.simgpu_find_allocation(address(card[-1]), ctypes.byref(found)) & 0xFF
    assert found.base <= card.data_ptr()
    assert card.data_ptr() + card.nbytes <= found.base + found.size
    assert ctypes.c_int.from_address(simulator.simgpu_host_address(address(card[-1]))).value == len(host) - 1
    assert not simulator.simgpu_find_allocation(address(host), ctypes.byref(found)) & 0xFF


def copies_and_fills_keep_to_their_allocation():
    size, card, host = ctypes.c_size_t, ctypes.c_void_p(), torch.zeros(9, dtype=torch.int16)
    assert simulator.cuMemAlloc_v2(ctypes.byref(card), size(16)) == 0
    assert simulator.cuMemsetD16_v2(card, 300, size(8)) == 0
    assert simulator.cudaMemset(card, 1, size(2)) == 0
    assert simulator.cuMemcpyDtoH_v2(address(host), card, size(16)) == 0
    assert host.tolist() == [257, *[300] * 7, 0]
    assert simulator.cuMemcpyDtoH_v2(address(host), card, size(17)) == INVALID_VALUE
    assert simulator.cuMemsetD32_v2(card, 0, size(5)) == INVALID_VALUE
    assert simulator.cuMemsetD8_v2(address(host), 0, size(1)) == INVALID_VALUE
    assert simulator.cuMemFree_v2(card) == 0


def the_bus_counts_its_bytes():
    counters = [ctypes.c_uint64.in_dll(simulator, f"simgpu_bytes_to_{side}") for side in ("card", "host")]
    for counter in counters:
        counter.value = 0
    card = torch.ones(100).cuda().clone()
    assert card[:10].cpu().sum() + card[0].item() == 11
    assert [counter.value for counter in counters] == [400, 44]
    memcpy = torch.ops.aten.copy_.default._op_dk
    memcpy(torch._C.DispatchKey.CompositeExplicitAutograd, card, torch.arange(100.0))
    assert [counter.value for counter in counters] == [800, 44]
    assert card[99].item() == 99
