"""Replaced ops in a CUDA graph. As on a card, capture computes nothing, and a replay knows only addresses."""

from __future__ import annotations

import ctypes
import traceback
from collections.abc import Callable

import torch

from . import native

LAUNCH_FAILURE = 719

_recorded: list[Callable[[], object]] = []


def is_capturing() -> bool:
    return native.has_captures() and torch.cuda.is_current_stream_capturing()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_size_t))
def _replay(index: ctypes._Pointer[ctypes.c_size_t]) -> int:
    frames = torch._C._dynamo.eval_frame
    previous = frames.set_eval_frame(None)
    try:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch.inference_mode(),
        ):
            _recorded[index[0]]()
    except Exception:
        traceback.print_exc()
        return LAUNCH_FAILURE
    finally:
        frames.set_eval_frame(previous)
    return 0


def record(work: Callable[[], object]) -> None:
    """Add a node to the graph that the current stream is capturing."""
    _recorded.append(work)
    index, stream = ctypes.c_size_t(len(_recorded) - 1), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if native.enqueue(stream, _replay, ctypes.byref(index), ctypes.c_size_t(ctypes.sizeof(index))):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
