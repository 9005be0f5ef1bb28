"""Moving tensors between the card and the host by plain copies of bytes, which need none of torch's kernels."""

import functools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

HOST = torch.device("cpu")
_BYTES_PER_CALL = 1 << 16  # about what the bus moves in the time that one more copy takes to start

# torch's own copy_. It launches no kernel for dense tensors that have the same type and strides.
_copy_bytes: Callable[..., Tensor] = functools.partial(
    torch.ops.aten.copy_.default._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd
)
# A write to a view with gaps also rewrites the gaps, which another thread may be writing.
_writing = threading.RLock()


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def span(tensor: Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_dense(tensor: Tensor) -> bool:
    """Whether it has neither gaps nor overlaps."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def are_alike(one: Tensor, other: Tensor) -> bool:
    """Whether a copy of bytes is a copy of values."""
    return (
        one.dtype is other.dtype
        and one.shape == other.shape
        and (one.is_contiguous() and other.is_contiguous() or one.stride() == other.stride() and is_dense(one))  # noqa: RUF021
        and (one.is_conj(), one.is_neg()) == (other.is_conj(), other.is_neg())
    )


def copy_alike(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    with _writing:
        return _copy_bytes(target, source, non_blocking)


def load(host: Tensor, card: Tensor) -> None:
    """Fill a host tensor from one with the same sizes and strides. The host's may have a wider type."""
    if not is_dense(card):
        if (dim := _far_apart_along(card)) is not None:
            for host_piece, card_piece in zip(host.unbind(dim), card.unbind(dim), strict=True):
                load(host_piece, card_piece)
            return
        host, card = _with_gaps(host), _with_gaps(card)
    if host.dtype is card.dtype:
        _copy_bytes(host, card)
    else:
        host.copy_(_copy_bytes(host_like(card), card))


def upload(value: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A new tensor on the card, laid out as the value is."""
    if not is_plain(value):
        return value.to(device, dtype) if dtype is not value.dtype else value.to(device)
    card = torch.empty_like(value, device=device, dtype=dtype)
    return _copy_bytes(card, _staged(value, card))


def store(card: Tensor, value: Tensor) -> None:
    """Write host values of the same shape into any view, and change nothing else in its storage."""
    if card.numel():
        with _writing:
            _store(card, value)


def _store(card: Tensor, value: Tensor) -> None:
    if is_dense(card):
        if 0 in value.stride() and (period := _period(card, value)):
            _store_repeatedly(card, value, period)
        else:
            _copy_bytes(card, _staged(value, card))
    elif (dim := _far_apart_along(card)) is not None:
        for card_piece, value_piece in zip(card.unbind(dim), value.unbind(dim), strict=True):
            _store(card_piece, value_piece)
    else:
        torch.cuda.synchronize(card.device)  # another stream may have writes to the gaps under way
        whole = _with_gaps(card)
        staged = _copy_bytes(host_like(whole), whole)
        # torch refuses to copy into an expanded tensor, which fill_ may write.
        sizes = [size if stride else 1 for size, stride in zip(card.shape, card.stride(), strict=True)]
        staged.as_strided(sizes, card.stride()).copy_(value.as_strided(sizes, value.stride()))
        _copy_bytes(whole, staged)


def _period(card: Tensor, value: Tensor) -> int | None:
    """After how many elements a large broadcast value repeats itself in the card's memory."""
    if card.numel() * card.element_size() <= _BYTES_PER_CALL:
        return None
    varying = [dim for dim, stride in enumerate(value.stride()) if stride and value.shape[dim] > 1]
    if not varying:
        return 1
    return math.prod(value.shape[varying[0] :]) if card.is_contiguous() else None


def _store_repeatedly(card: Tensor, value: Tensor, period: int) -> None:
    """Only the first repeats cross the bus. The card then doubles what it has."""
    flat = _with_gaps(card)
    while value.numel() > period:
        value = value[0]
    repeats = min(len(flat) // period, 1 + _BYTES_PER_CALL // (period * card.element_size()))
    done = repeats * period
    first = flat[:done].view(repeats, period)
    _copy_bytes(first, host_like(first).copy_(value.reshape(period)))
    while done < len(flat):
        count = min(done, len(flat) - done)
        _copy_bytes(flat[done : done + count], flat[:count])
        done += count


def _far_apart_along(tensor: Tensor) -> int | None:
    """The dimension whose slices are quicker to copy one by one than with all that lies between them."""
    stride, dim = max((stride, dim) for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1)
    gap = stride - (span(tensor) - (tensor.shape[dim] - 1) * stride)
    return dim if gap * tensor.element_size() > _BYTES_PER_CALL else None


def _with_gaps(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,))


def _staged(value: Tensor, card: Tensor) -> Tensor:
    return value if are_alike(value, card) else host_like(card).copy_(value)


def host_like(card: Tensor) -> Tensor:
    return with_bits_of(card, torch.empty_strided(card.shape, card.stride(), dtype=card.dtype, device=HOST))


def with_bits_of(card: Tensor, host: Tensor) -> Tensor:
    """torch conjugates and negates lazily, by a bit on the view."""
    if card.is_conj():
        torch._C._set_conj(host, True)
    if card.is_neg():
        torch._C._set_neg(host, True)
    return host
