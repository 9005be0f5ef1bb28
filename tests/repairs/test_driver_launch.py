"""What reaches the driver in place of Inductor's static launcher."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from gpuguard._integrations.compile import driver_launch

FUNCTION, STREAM, ADDRESS = 0x1A0_0000_0010, 0x1A0_0000_0020, 0x7F00_0000_0100
# Inductor's letter, a value, and the kernel's parameter as `struct` writes it.
ARGUMENTS = [
    ("O", SimpleNamespace(data_ptr=lambda: ADDRESS), struct.pack("<Q", ADDRESS)),
    ("O", ADDRESS, struct.pack("<Q", ADDRESS)),
    ("O", None, bytes(8)),
    ("b", -3, struct.pack("<b", -3)),
    ("h", -300, struct.pack("<h", -300)),
    ("i", True, struct.pack("<i", 1)),
    ("l", -(2**40), struct.pack("<q", -(2**40))),
    ("B", 200, struct.pack("<B", 200)),
    ("H", 60000, struct.pack("<H", 60000)),
    ("I", 2**32 - 1, struct.pack("<I", 2**32 - 1)),
    ("K", 2**63, struct.pack("<Q", 2**63)),
    ("f", 0.1, struct.pack("<f", 0.1)),
    ("d", 0.1, struct.pack("<d", 0.1)),
]
TYPES, VALUES, PARAMETERS = zip(*ARGUMENTS, strict=True)


@pytest.fixture
def driver(monkeypatch):
    """A thread that has no context yet."""
    calls, status = [], {"launch": 0}

    def launch(function, *rest):
        *shape, stream, slots, _ = rest
        parameters = tuple(ctypes.string_at(slot, len(wanted)) for slot, wanted in zip(slots, PARAMETERS, strict=True))
        calls.append((function.value, *shape, stream.value, parameters))
        return status["launch"]

    library = SimpleNamespace(
        cuCtxGetCurrent=lambda _: 0,
        cuStreamGetCtx=lambda stream, context: setattr(context._obj, "value", stream.value + 1),
        cuCtxSetCurrent=lambda context: calls.append(context.value),
        cuLaunchKernel=launch,
        cuGetErrorString=lambda _, text: setattr(text._obj, "value", b"invalid argument"),
    )
    monkeypatch.setattr(driver_launch, "_driver", lambda: library)
    return SimpleNamespace(calls=calls, status=status)


def launch(*grid):
    driver_launch.launch(FUNCTION, *grid, 4, 512, "".join(TYPES), VALUES, STREAM)


def test_each_argument_arrives_whole_in_the_streams_context(driver):
    launch(5, 6, 7)
    assert driver.calls == [STREAM + 1, (FUNCTION, 5, 6, 7, 128, 1, 1, 512, STREAM, PARAMETERS)]


def test_an_empty_grid_launches_nothing(driver):
    launch(5, 0, 1)
    assert not driver.calls


def test_the_drivers_error_is_raised(driver):
    driver.status["launch"] = 1
    with pytest.raises(RuntimeError, match="CUDA driver error: invalid argument"):
        launch(1, 1, 1)
