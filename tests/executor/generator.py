"""Random integer kernels whose text also runs, one program at a time, on a few lines of NumPy.

They mix what the executor treats specially: affine and data-dependent offsets, boxes and other masks, padding,
loads of memory that is stored to later, and control flow on program ids and on data. No two programs share an output.
"""

import itertools
import random
import types

import numpy as np
import torch
import triton
import triton.language as tl

from gpuguard import eager

from .support import define, is_at_least

SCALARS, BLOCKS = ("s0", "s1", "s2"), ("v0", "v1", "v2")
MIDDLE = 4096  # of the wide input, so that every offset made here is inside it
SHORT = 50  # the length of the input that needs a mask


@triton.jit
def quotient(a, b):
    return a // b


@triton.jit
def remainder(a, b):
    return a % b


HAS_SMALL_DOTS = tl.constexpr(is_at_least("3.2"))


@triton.jit
def product(a, b):
    if HAS_SMALL_DOTS:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32)).to(tl.int32)
    else:
        result = tl.sum(a[:, :, None] * b[None, :, :], 1)
    return result


@triton.jit
def affine_pair(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def recurrence(a, b, axis: tl.constexpr):
    return tl.associative_scan((a, b), axis, affine_pair)[1]


class Pointer:
    __array_ufunc__ = None

    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, offset

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


def _load(pointer, mask=True, other=0):
    offset, mask = np.broadcast_arrays(pointer.offset, mask)
    return np.where(mask, pointer.memory[offset * mask], other).astype(np.int32)[()]


def _store(pointer, value, mask=True):
    offset, value, mask = np.broadcast_arrays(pointer.offset, value, mask)
    pointer.memory[offset[mask]] = value[mask]


def _atomic_add(pointer, value, mask=True):
    offset, value, mask = np.broadcast_arrays(pointer.offset, value, mask)
    np.add.at(pointer.memory, offset[mask], value[mask])


def _recurrence(a, b, axis):
    a, b = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0).copy()
    for index in range(1, len(b)):
        b[index] += b[index - 1] * a[index]
    return np.moveaxis(b, 0, axis)


def numpy_scope(program, grid):
    language = types.SimpleNamespace(
        constexpr=None,
        int32=np.int32,
        float32=np.float32,
        dot=np.matmul,
        program_id=lambda axis: np.int32(program[axis]),
        num_programs=lambda axis: np.int32(grid[axis]),
        arange=lambda start, stop: np.arange(start, stop, dtype=np.int32),
        zeros=np.zeros,
        load=_load,
        store=_store,
        atomic_add=_atomic_add,
        where=np.where,
        maximum=np.maximum,
        minimum=np.minimum,
        max=np.max,
        min=np.min,
        trans=np.transpose,
        reshape=np.reshape,
        sum=lambda x, axis: x.sum(axis, dtype=np.int32),
        cumsum=lambda x, axis: x.cumsum(axis, dtype=np.int32),
    )
    return {
        "tl": language,
        "range": lambda *bounds: map(np.int32, range(*bounds)),
        "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
        "remainder": np.fmod,
        "product": np.matmul,
        "recurrence": _recurrence,
    }


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rows, self.columns = self.pick(1, 2, 4, 8), self.pick(2, 4, 8, 16)
        self.grid = self.pick((1, 1, 1), (5, 1, 1), (13, 1, 1), (3, 4, 1), (2, 3, 2))
        self.loops = itertools.count()

    def pick(self, *choices):
        return self.random.choice(choices)

    def one_of(self, *makers):
        return self.pick(*makers)()

    def small(self):
        """A scalar in 0..15."""
        return self.one_of(
            lambda: f"(pid * 0 + {self.random.randrange(16)})",
            lambda: self.pick("pid", "tl.program_id(0)", "tl.program_id(1)", "n"),
            lambda: f"({self.pick(*SCALARS)} & {self.pick(1, 3, 7, 15)})",
        )

    def scalar(self):
        return self.one_of(
            self.small,
            lambda: f"({self.pick(*SCALARS)} {self.pick('+', '-', '*', '^')} {self.small()})",
            lambda: f"tl.load(wide + {self.small()})",
            lambda: f"tl.load(short + pid * 5, pid * 5 < {SHORT}, 3)",
            lambda: f"tl.{self.pick('sum', 'max', 'min')}(tl.sum({self.pick(*BLOCKS)}, 0), 0)",
        )

    def index(self):
        """A block of offsets, well within MIDDLE of zero."""
        terms = [
            self.pick("row", "row * C", "row * 19", "row * -3", "row * 0", f"row * {self.small()}"),
            self.pick("column", "column", "column * 2", "(C - 1 - column)", "remainder(column + pid * 3, 11)"),
            self.pick("pid * C", "pid * (R * C)", "quotient(column + pid * C, 32)", f"{self.small()} * 7", "-9"),
        ]
        if self.random.random() < 0.15:
            terms.append(self.pick(f"({self.pick(*BLOCKS)} & 31)", "tl.load(wide + row + pid)"))
        return f"({' + '.join(terms)})"

    def bound(self):
        return self.one_of(
            lambda: f"({self.pick('row', 'column', 'column')} < {self.pick('n', 'C - 1', '3', self.small())})",
            lambda: f"(column + pid * C < n * {self.pick(1, 3, 9)})",
            lambda: f"({self.pick('row', 'column', 'n - column * 2')} {self.pick('>=', '>', '<=')} {self.small()})",
            lambda: f"(row {self.pick('<=', '!=')} column)",
            lambda: f"(({self.pick(*BLOCKS)} & 3) != 0)",
            lambda: f"(column * 0 + {self.small()} < 4)",
        )

    def mask(self):
        return self.one_of(
            self.bound,
            self.bound,
            lambda: f"({self.bound()} {self.pick('&', '&', '|')} {self.bound()})",
            lambda: f"((row < R - 1) & (column < n) & ({self.small()} != 2))",
        )

    def own(self):
        """Pointers to this program's part of the output, each element once."""
        layouts = ("row * C + column", "row * C + column", "row + column * R", "(R * C - 1 - row * C - column)")
        return f"{self.pick('own', 'own', 'other')} + {self.pick(*layouts)}"

    def load(self):
        at, padding = self.index(), self.pick("0", "-5", self.pick(*BLOCKS))
        return self.one_of(
            lambda: f"tl.load(wide + {at})",
            lambda: f"tl.load(wide + {at}, {self.mask()}, {padding})",
            lambda: f"tl.load(short + {at}, ({at} >= 0) & ({at} < {SHORT}), {padding})",
            lambda: f"tl.load({self.own()})",
            lambda: f"tl.load({self.own()}, {self.mask()}, {padding})",
        )

    def block(self, depth=2):
        if depth == 0:
            return self.one_of(lambda: self.pick(*BLOCKS), lambda: self.pick(*BLOCKS), self.load, self.index)
        a, b, axis = self.block(depth - 1), self.block(depth - 1), self.pick(0, 1)
        return self.one_of(
            self.load,
            lambda: f"({a} {self.pick('+', '-', '*', '^', '&', '|')} {self.pick(b, b, self.scalar())})",
            lambda: f"({a} {self.pick('+', '*')} {self.pick(b, '1073741824')})",
            lambda: f"{self.pick('quotient', 'remainder')}({a}, {self.pick('7', '16', f'({b} & 7) + 1')})",
            lambda: f"tl.{self.pick('maximum', 'minimum')}({a}, {b})",
            lambda: f"tl.where({self.pick(self.mask(), f'{a} < {b}')}, {a}, {b})",
            lambda: f"({b} + tl.{self.pick('sum', 'max', 'min')}({a}, {axis})[{('None, :', ':, None')[axis]}])",
            lambda: self.pick(f"tl.cumsum({a}, {axis})", f"recurrence({a}, {b}, {axis})"),
            lambda: f"tl.reshape(tl.trans({a}), (R, C))",
            lambda: f"product(product({a} & 3, tl.trans({b} & 3)), {b} & 1)",
        )

    def condition(self):
        return f"{self.pick(self.small(), self.pick(*SCALARS) + ' & 7')} {self.pick('<', '>', '==', '!=')} 2"

    def statements(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(2, 4) + depth):
            kinds = [self.assignment] * 3 + [self.store] + [self.branch, self.loop] * (depth > 0)
            lines += self.pick(*kinds)(depth - 1, in_loop)
        return lines

    def assignment(self, *_):
        return self.one_of(
            lambda: [f"{self.pick(*SCALARS)} = {self.scalar()}"],
            lambda: [f"{self.pick(*BLOCKS)} = {self.block(self.pick(0, 1, 2))}"],
            lambda: [f"{self.pick(*BLOCKS)} = {self.block(1)}"],
            lambda: self.pick(["own, other = other, own"], [f"wide += {self.small()} & 1"]),
        )

    def store(self, *_):
        target = self.pick(f"tl.store({self.own()}", f"tl.store({self.own()}", f"tl.atomic_add(sums + {self.index()}")
        return [f"{target}, {self.block(1)}{self.pick('', ', ' + self.mask())})"]

    def branch(self, depth, in_loop):
        lines = [f"if {self.condition()}:", *_indented(self.statements(depth, in_loop))]
        ending = self.pick("else", "nothing", "nothing" if in_loop else "return")
        if ending == "else":
            lines += ["else:", *_indented(self.statements(depth, in_loop))]
        return [*lines, "    return"] if ending == "return" else lines

    def loop(self, depth, _):
        index, body = f"i{next(self.loops)}", _indented(self.statements(depth, in_loop=True))
        body.insert(0, f"    {self.pick(*SCALARS)} = {index} + {self.small()}")
        if self.pick(True, True, False):
            return [f"for {index} in range({self.small()} & 3, {self.small()} & 7, {self.pick(1, 2, 3)}):", *body]
        return [f"{index} = {self.small()}", f"while {index} > 1:", *body, f"    {index} = {index} >> 2"]

    def source(self):
        body = [
            "pid = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))",
            "row, column = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]",
            f"wide, sums = wide + {MIDDLE}, sums + {MIDDLE}",
            "own, other = first + pid * (R * C), second + pid * (R * C)",
            "s0, s1, s2 = pid, pid * 0 + n, tl.load(wide + pid)",
            "v0, v1, v2 = row + column, tl.zeros((R, C), tl.int32), tl.load(own + row * C + column)",
            *self.statements(depth=2),
            "tl.store(own + row * C + column, tl.load(own + row * C + column) + v0 + 3 * v1 + 5 * v2 + s0 + s1 + s2)",
        ]
        header = "def kernel(first, second, sums, wide, short, n, R: tl.constexpr, C: tl.constexpr):"
        return "\n".join([header, *_indented(body)])


def _indented(lines):
    return [f"    {line}" for line in lines]


def check(seed, device="cpu"):
    """Launch one kernel three times, so that its plan is made, followed, and left where the data differ."""
    generator = Generator(seed)
    source, grid, shape = generator.source(), generator.grid, (generator.rows, generator.columns)
    helpers = {"quotient": quotient, "remainder": remainder, "product": product, "recurrence": recurrence}
    kernel, reference = triton.jit(define(source, **helpers)), define(source)
    count, n = np.prod(grid) * np.prod(shape), generator.random.randrange(2, 12)
    for data_seed in (seed, seed, seed + 1):
        numbers = np.random.default_rng(data_seed)
        arrays = [numbers.integers(-20, 20, size, np.int32) for size in (count, count, 2 * MIDDLE, 2 * MIDDLE, SHORT)]
        tensors = [torch.tensor(array, device=device) for array in arrays]
        eager(kernel)[grid](*tensors, n, *shape)
        for program in itertools.product(*map(range, grid)):
            reference.__globals__.update(numpy_scope(program, grid))
            with np.errstate(over="ignore"):
                reference(*map(Pointer, arrays), np.int32(n), *shape)
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor.cpu().numpy(), array, f"seed {seed}, grid {grid}:\n{source}")
