"""The probes' Triton kernels."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def row_energy(rows: tl.tensor, energy: tl.tensor, width: tl.constexpr) -> None:
    row = tl.load(rows + tl.program_id(0) * width + tl.arange(0, width))
    tl.store(energy + tl.program_id(0), tl.sum(row * row, axis=0))


@triton.jit  # type: ignore[untyped-decorator]
def square_product(left: tl.tensor, right: tl.tensor, product: tl.tensor, size: tl.constexpr) -> None:
    cells = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(product + cells, tl.dot(tl.load(left + cells), tl.load(right + cells)))
