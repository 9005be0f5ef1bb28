"""The torch calls behind the loads and stores that are not plain views. None of them waits for a GPU.

An access is a set of windows of one shape. `starts` holds their first offsets, and has size 1 along the windows' axes.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Shape = tuple[int, ...]
_Put = Callable[[Tensor, int, Tensor, Tensor], Tensor]  # index_copy_ or index_add_


def on_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """An empty tensor, whose `as_strided` reaches all of the storage."""
    return _prototype(dtype, storage.device).new().set_(storage, 0, (0,), (1,))


def view_as(argument: Tensor, sizes: Shape, strides: Shape, offset: int, dtype: torch.dtype) -> Tensor:
    """`as_strided`, in elements of another dtype."""
    storage = argument.untyped_storage()
    return _prototype(dtype, storage.device).new().set_(storage, offset, sizes, strides)


@functools.cache
def _prototype(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its `new()` takes less than half the time of `torch.empty`, and views are much of a small launch."""
    return torch.empty(0, dtype=dtype, device=device)


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """On a CUDA card this is a device-side assertion, which stops the stream before its next op."""
    if condition.is_cuda:
        torch._assert_async(condition.all(), _shortened(message))
    elif not condition.all():
        raise error(message)


def _shortened(message: str) -> str:
    """torch's CUDA assertion refuses a message of 255 bytes or more, whether or not its condition holds."""
    data = message.encode(errors="replace")
    return message if len(data) < 250 else (data[:80] + b"..." + data[-165:]).decode(errors="ignore")


def require_below(starts: Tensor, mask: Tensor, limit: int, message: str) -> None:
    require(((starts >= 0) & (starts < limit)) | ~mask, IndexError, message)


def _all_windows(memory: Tensor, strides: Shape, sizes: Shape) -> Tensor:
    """A view whose first index is the window's start."""
    spans = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if stride]
    count = memory.shape[0] - sum((size - 1) * stride for size, stride in spans)
    return memory.as_strided((count, *(size for size, _ in spans)), (1, *(stride for _, stride in spans)))


def _windows_last(strides: Shape) -> list[int]:
    return sorted(range(len(strides) + 1), key=lambda dimension: dimension > 0 and strides[dimension - 1] != 0)


def gather(memory: Tensor, starts: Tensor, strides: Shape, sizes: Shape) -> Tensor:
    picked, order = _all_windows(memory, strides, sizes).index_select(0, starts.reshape(-1)), _windows_last(strides)
    outer = [starts.shape[dimension] for dimension in order[: len(order) + 1 - picked.dim()]]
    return picked.view(*outer, *picked.shape[1:]).permute([order.index(dimension) for dimension in range(len(order))])


def gather_or_view(memory: Tensor, starts: Tensor, strides: Shape, sizes: Shape) -> Tensor:
    """For the CPU, where looking at the starts waits for nothing."""
    if starts.numel() == starts.shape[0]:
        numbers = starts.view(-1).tolist()
        gap = numbers[1] - numbers[0] if len(numbers) > 1 else 1
        if gap > 0 and numbers == list(range(numbers[0], numbers[-1] + 1, gap)):
            return memory.as_strided((len(numbers), *sizes), (gap, *strides), numbers[0])
    return gather(memory, starts, strides, sizes)


def _as_rows(value: Tensor, outer: Shape, strides: Shape, sizes: Shape) -> Tensor:
    """One row for each window."""
    window = [size for size, stride in zip(sizes, strides, strict=True) if stride]
    return value.expand(*map(max, outer, (1, *sizes))).permute(_windows_last(strides)).reshape(-1, *window)


def _put(memory: Tensor, starts: Tensor, rows: Tensor, strides: Shape, sizes: Shape, put: _Put) -> None:
    windows = _all_windows(memory, strides, sizes)
    # These kernels of torch's take the windows not to overlap: they give each column to a thread, or work on a copy.
    if windows.dim() > 1 and (put is Tensor.index_add_ or torch.are_deterministic_algorithms_enabled()):
        for size, stride in zip(windows.shape[1:], windows.stride()[1:], strict=True):
            starts = starts[..., None] + torch.arange(size, device=starts.device) * stride
        windows, starts, rows = memory, starts.view(-1), rows.reshape(-1)
    put(windows, 0, starts, rows)


def scatter(memory: Tensor, starts: Tensor, value: Tensor, strides: Shape, sizes: Shape, put: _Put) -> None:
    _put(memory, starts.reshape(-1), _as_rows(value, starts.shape, strides, sizes), strides, sizes, put)


def scatter_masked(memory: Tensor, starts: Tensor, value: Tensor, mask: Tensor, strides: Shape, sizes: Shape) -> None:
    starts, mask = torch.broadcast_tensors(starts, mask)
    rows, starts, mask = _as_rows(value, starts.shape, strides, sizes), starts.reshape(-1), mask.reshape(-1)
    if memory.is_cpu:
        active = mask.nonzero().view(-1)
        starts, rows = starts.index_select(0, active), rows.index_select(0, active)
    else:
        # Counting the active windows would wait for the device, so the others repeat one of them.
        # If none is active, all write back what the first window holds.
        any_active, chosen = mask.to(torch.int8).max(0, keepdim=True)
        per_row = (-1,) + (1,) * (rows.dim() - 1)
        spare = torch.where(any_active.bool().view(per_row), rows[chosen], _all_windows(memory, strides, sizes)[:1])
        starts = torch.where(mask, starts, starts[chosen] * any_active)
        rows = torch.where(mask.view(per_row), rows, spare)
    _put(memory, starts, rows, strides, sizes, Tensor.index_copy_)
