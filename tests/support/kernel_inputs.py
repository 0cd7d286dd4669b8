"""Seeded shapes, layouts and values for the local reductions."""

import math

import ml_dtypes
import numpy as np
from support import inputs
from support.kernel_oracle import reduced_axes

DTYPES = (*inputs.NUMPY_DTYPES, "bfloat16")
ORDERED_DTYPES = tuple(name for name in DTYPES if "complex" not in name)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")

# On each side of the widths of vectors, unrolled loops and blocks.
LENGTHS = (
    *range(1, 18),
    *(n + step for n in (32, 64, 128, 256, 512, 2048, 4096) for step in (-1, 0, 1)),
    96, 384, 1024, 1536, 6144, 8192, 12289,
)  # fmt: skip

# Shapes and axes with enough bytes to be split between threads, in each way that work can be split.
LARGE = (
    ((1_100_003,), None),
    ((3, 366_001), 1),
    ((366_001, 3), 0),
    ((137_003, 8), 1),
    ((5, 220_007), 0),
    ((1031, 1067), 0),
    ((1031, 1067), 1),
    ((7, 2053, 77), 1),
)


def pick(rng, options):
    return options[rng.integers(len(options))]


def edge_cases(rng):
    """Yield a shape and an axis for each length, reduced and kept, innermost and outermost."""
    for length in LENGTHS:
        for axis in (0, 1):
            for length_is_first in (True, False):
                other = pick(rng, [n for n in LENGTHS if n * length <= 40_000])
                yield (length, other) if length_is_first else (other, length), axis


def random_shape(rng, most=20_000):
    shape = []
    for _ in range(rng.integers(1, 6)):
        lengths = LENGTHS if rng.random() < 0.5 else (1, 2, 3, 5)
        shape.append(pick(rng, [n for n in lengths if n * math.prod(shape) <= most]))
    return tuple(int(n) for n in rng.permutation(shape))


def random_axis(rng, ndim):
    """Return None, an axis, or any set of them in any order, counted from either end."""
    axes = [int(d - ndim * rng.integers(2)) for d in rng.permutation(ndim)]
    return pick(rng, [None, axes[0], axes[0], *(tuple(axes[:n]) for n in range(ndim + 1))])


def random_layout(rng, x, may_broadcast=()):
    """Return `x` in a random layout. Along one of `may_broadcast` it may repeat its first slice."""
    shape = x.shape
    if may_broadcast and rng.random() < 0.25:
        x = x.take([0], axis=pick(rng, may_broadcast))
    if rng.random() < 0.2 and x.dtype.name != "bfloat16":
        x = inputs.swapped(x)
    x = _place(rng, x)
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _place(rng, x):
    if rng.random() < 0.4:
        return pick(rng, [inputs.contiguous, inputs.fortran, inputs.unaligned, inputs.read_only])(x)
    order = rng.permutation(x.ndim)
    steps = [pick(rng, [1, 1, 1, -1, 2, -2]) for _ in order]
    spans = [x.shape[d] * abs(step) for d, step in zip(order, steps, strict=True)]
    # The gaps hold NaN or a number far from the data, so that reading one shows.
    memory = np.empty([span + rng.integers(2) for span in spans], x.dtype)
    memory.view(np.uint8)[...] = 0xFF
    if rng.random() < 0.2:
        memory = inputs.unaligned(memory)
    view = memory[tuple(map(slice, spans))][tuple(slice(None, None, step) for step in steps)]
    view = view.transpose(np.argsort(order))
    view[...] = x
    return view


def volumes(rng, shape, axis, dtype, op):
    """Return values that every order reduces to the same bits, and where each one counts."""
    reduced = reduced_axes(len(shape), axis)
    order = [d for d in range(len(shape)) if d not in reduced] + reduced
    length = math.prod(shape[d] for d in reduced)
    rows = _rows(rng, (math.prod(shape) // length, length), np.dtype(dtype), op)
    return rows.reshape([shape[d] for d in order]).transpose(np.argsort(order)).copy()


def _rows(rng, shape, dtype, op):
    if dtype.kind == "b":
        rows = np.full(shape, op in ("prod", "min"))
        return _plant(rng, rows, [not rows[0, 0]], 0.5)
    if dtype.kind in "iu":
        return _integers(rng, shape, dtype, op)
    if op == "prod":
        return _factors(rng, shape, dtype)
    if dtype.kind == "c":
        rows = np.empty(shape, dtype)
        rows.real, rows.imag = (_floats(rng, shape, rows.real.dtype, op) for _ in range(2))
        return rows
    return _floats(rng, shape, dtype, op)


def _integers(rng, shape, dtype, op):
    rows, limits = inputs.values(shape, dtype, rng.integers(2**32)), np.iinfo(dtype)
    if op == "prod":
        return rows | 1  # even factors would soon wrap to 0
    if op in ("max", "min"):  # or every long row of bytes would reach the limit
        rows = rows // 2 + (limits.max // 4 if dtype.kind == "u" else 0)
        for _ in range(2):
            _plant(rng, rows, [limits.min, limits.min + 1, limits.max - 1, limits.max], 0.7)
    rows[rng.random(len(rows)) < 0.1] = pick(rng, [limits.min, limits.max])
    return rows


def _floats(rng, shape, dtype, op):
    limits = ml_dtypes.finfo(dtype)
    units = rng.choice([0.25] * 6 + [float(limits.smallest_subnormal), 0.0], (shape[0], 1))
    rows = rng.integers(-100, 101, shape) * units
    if op in ("max", "min"):
        rows[rng.random(len(rows)) < 0.2] -= 30
        rows[rng.random(len(rows)) < 0.2] += 30
        for _ in range(2):
            _plant(rng, rows, [-99, 99, float(limits.min), float(limits.max)], 0.5)
    rows[rng.random(len(rows)) < 0.1] = pick(rng, [0.0, -0.0, np.inf, -np.inf])
    for _ in range(2):
        _plant(rng, rows, [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], 0.12)
    return rows.astype(dtype)


def _factors(rng, shape, dtype):
    is_complex = dtype.kind == "c"
    rows = rng.choice([1, -1, 1j, -1j] if is_complex else [1.0, -1.0], shape)
    for _ in range(6):
        _plant(rng, rows, [2, 1 + 1j, 0.5 - 1j] if is_complex else [2, 0.5, 3, -1.25], 0.8)
    if not is_complex:
        for _ in range(2):
            _plant(rng, rows, [0.0, -0.0, np.inf, -np.inf, np.nan], 0.1)
    return rows.astype(dtype)


def _plant(rng, rows, values, share):
    """Put one of `values` in a share of the rows, often near an end, where loops go wrong."""
    chosen = np.flatnonzero(rng.random(len(rows)) < share)
    length, count = rows.shape[1], len(chosen)
    near = rng.integers(-2, 2, count) % length
    at = np.where(rng.random(count) < 0.4, near, rng.integers(0, length, count))
    rows[chosen, at] = rng.choice(np.array(values, rows.dtype), count)
    return rows
