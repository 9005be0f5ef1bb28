"""Lowering kernels to PTX in a child, where an abort of Triton's compiler ends no job.

Without a TTIR file it tries kernels of its own. Triton reads annotations, and old releases take only `constexpr`.
"""
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import sys

import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget


@triton.jit
def sum_row(left, right, result, size):
    tl.store(result, tl.sum(tl.load(left + tl.arange(0, 256)).to(tl.float32), axis=0))


@triton.jit
def multiply(left, right, result, size):
    """Large enough for each card's newest tensor-core instructions."""
    cells = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, size, 128):
        total += tl.dot(tl.load(left + start + cells), tl.load(right + start + cells))
    tl.store(result + cells, total)


def own_kernels():
    signature = {"left": "*fp16", "right": "*fp16", "result": "*fp32", "size": "i32"}
    if triton.__version__.startswith(("3.0.", "3.1.")):  # these number the parameters
        signature = dict(enumerate(signature.values()))  # type: ignore[arg-type]
    return [triton.compiler.ASTSource(kernel, signature) for kernel in (sum_row, multiply)]


class Lowered(Exception):
    pass


def stop_before_ptxas(*args):
    raise Lowered


def main(arch, options, file=None):
    backend = backends["nvidia"].compiler
    backend.make_cubin = stop_before_ptxas
    # Nothing is kept, and the cache's key would run ptxas and read all of Triton's library.
    backend.hash = lambda self: ""
    triton.compiler.compiler.triton_key = triton.runtime.cache.triton_key = str
    for source in [file] if file else own_kernels():
        try:
            triton.compile(source, GPUTarget("cuda", arch, 32), options)
        except Lowered:
            pass
        except (RuntimeError, IndexError) as error:  # how its passes fail
            sys.exit(f"pass failed: {error}")
