"""Sums that are hard to get right, and their results by `fractions.Fraction`.

It uses nothing of distops.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from support.kernel_oracle import as_rows

REAL_DTYPES = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*REAL_DTYPES, "complex64", "complex128")


def reduce(x, op="sum", axis=None, keepdims=False):
    """Return the exact reduction of a volume that is not empty, rounded once, as an array."""
    rows, shape = as_rows(x, axis, keepdims)
    if rows.dtype.kind == "c":
        parts = [reduce(part, op, 1) for part in (rows.real, rows.imag)]
        return np.stack(parts, -1).view(rows.dtype).reshape(shape)
    divisor, limits = rows.shape[1] if op == "avg" else 1, ml_dtypes.finfo(rows.dtype)
    with np.errstate(invalid="ignore"):  # of a signalling NaN
        results = [_result(row, divisor, limits) for row in rows.astype(float).tolist()]
    return np.array(results).astype(rows.dtype).reshape(shape)


def _result(row, divisor, limits):
    if special := [x for x in row if not math.isfinite(x)]:
        return math.nan if math.isnan(sum(special)) else sum(special)
    if total := sum(map(Fraction, row)):
        return _nearest(total / divisor, limits)
    return -0.0 if all(math.copysign(1, x) < 0 for x in row) else 0.0


def _last_place(value, limits):
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    return Fraction(2) ** int(max(exponent, limits.minexp) - limits.nmant)


def _nearest(value, limits):
    unit = _last_place(value, limits)
    size = round(abs(value) / unit) * unit  # half to even
    return (-1 if value < 0 else 1) * (math.inf if size > float(limits.max) else float(size))


def volumes(rng, shape, axis, dtype, op, distinct=40):
    """Return an input of this shape, and its result.

    Fractions are slow, so there are only so many distinct volumes. Each result draws one at random,
    and has it in an order of its own.
    """
    reduced = range(len(shape)) if axis is None else np.atleast_1d(axis).astype(int) % len(shape)
    kept = [d for d in range(len(shape)) if d not in reduced]
    length, count = math.prod(shape[d] for d in reduced), math.prod(shape[d] for d in kept)
    some = rows(rng, min(count, distinct, max(1, 4000 // length)), length, dtype, op)
    chosen = rng.integers(len(some), size=count) if count > len(some) else np.arange(count)
    places = rng.permuted(np.tile(np.arange(length), (count, 1)), axis=1)
    order = [*kept, *reduced]
    x = some[chosen[:, None], places].reshape([shape[d] for d in order])
    expected = reduce(some, op, 1)[chosen].reshape([shape[d] for d in kept])
    return x.transpose(np.argsort(order)).copy(), expected


def rows(rng, count, length, dtype, op, kinds=None):
    """Return rows of every kind below, or of these `kinds`. Their ties are those of `op`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        parts = [rows(rng, count, length, f"f{dtype.itemsize // 2}", op) for _ in range(2)]
        return np.stack(parts, -1).view(dtype)[..., 0]
    limits, divisor = ml_dtypes.finfo(dtype), length if op == "avg" else 1
    ties = [_near_a_tie] * 4 + [two_sizes] * 2
    kinds = kinds or [_normal, _any_exponent, _band, _cancelling, _limits, _zeros, _special, *ties]
    made = np.empty((count, length), dtype)
    for row in made:
        kind = kinds[rng.integers(len(kinds))]
        row[:] = kind(rng, length, limits, *[divisor] * (kind in ties))
    return made


def carrying(dtype):
    """Return rows that add the most that they can to a digit, and their sums.

    Each has the next exponent, so one fills a word fastest. Terms of two sizes cancel, since those
    of one size would undo their own overflow.
    """
    limits = ml_dtypes.finfo(dtype)
    small, exponents = float(limits.smallest_subnormal), np.arange(limits.maxexp - 1)[-32:]
    large = np.ldexp(2 - float(limits.eps), exponents)[:, None]
    x = np.repeat(np.hstack([large, 0 * large + small, -2 * large]), [5000, 1, 2500], axis=1)
    return x.astype(dtype), np.full(len(x), small, dtype)


def _normal(rng, length, limits):
    return rng.standard_normal(length)


def _between(rng, length, limits, lowest, highest):
    """With random signs, exponents and numbers of bits."""
    bits = rng.choice([limits.nmant + 1, rng.integers(1, limits.nmant + 1)])
    significands = rng.integers(2 ** (bits - 1), 2**bits, length) / 2.0 ** (bits - 1)
    exponents = rng.integers(lowest, highest + 1, length)
    exponents = exponents.clip(limits.minexp - limits.nmant, limits.maxexp - 1)
    values = np.ldexp(significands, exponents) * rng.choice([-1, 1], length)
    return values.astype(limits.dtype).astype(float)


def _any_exponent(rng, length, limits):
    return _between(rng, length, limits, limits.minexp - limits.nmant, limits.maxexp - 1)


def _band(rng, length, limits):
    """Its width is on either side of what one double holds, or two."""
    edges = [limits.minexp, limits.maxexp - 1, rng.integers(limits.minexp, limits.maxexp), 0]
    highest = rng.choice(edges)
    return _between(rng, length, limits, highest - rng.integers(rng.choice([8, 70])), highest)


def _with_pairs(rng, length, limits, terms):
    """Fill up with zeros and with pairs that cancel."""
    pairs = rng.integers((length - len(terms)) // 2 + 1)
    noise = (_band, _any_exponent, _normal)[rng.integers(3)](rng, pairs, limits)
    if terms and rng.random() < 0.5:
        exponent = math.frexp(terms[0])[1]
        noise = _between(rng, pairs, limits, exponent - 3, exponent + rng.integers(40))
    zeros = np.zeros(length - len(terms) - 2 * pairs)
    return rng.permutation(np.concatenate([terms, noise, -noise, zeros]))


def _cancelling(rng, length, limits):
    left = _any_exponent(rng, min(length, rng.integers(3)), limits)
    return _with_pairs(rng, length, limits, list(left))


def _near_a_tie(rng, length, limits, divisor):
    """The result is halfway between two floats, or off that by one bit, any distance below."""
    near = [_band(rng, 1, limits)[0], _normal(rng, 1, limits).astype(limits.dtype)[0]] * 3
    near += [limits.max, limits.smallest_subnormal, 1 - float(limits.epsneg)]
    value = abs(Fraction(float(near[rng.integers(len(near))])))
    unit = _last_place(value or Fraction(1), limits)
    nudge = unit / 2 ** int(rng.integers(1, rng.choice([40, 120, 2000])))
    rest = (value + unit / 2) * divisor + int(rng.integers(-1, 2)) * nudge
    return rng.choice([-1, 1]) * _with_pairs(rng, length, limits, _terms(rest, length, limits))


def _terms(total, most, limits):
    """Return floats that add up to `total`, as far as so many can."""
    terms, largest = [], Fraction(float(limits.max))
    while total and len(terms) < min(most, 8):
        terms.append(_nearest(max(-largest, min(total, largest)), limits))
        total -= Fraction(terms[-1])
    return terms


def two_sizes(rng, length, limits, divisor):
    """Large terms of one sign, and small ones whose last bits are about where doubles lose them.

    The last terms bring the result to a tie, or within a few of those bits of one.
    """
    gap = abs((52 if limits.bits == 64 else 53 - limits.nmant) + rng.integers(-9, 3))
    top = rng.choice([0, 0, limits.minexp + gap + rng.integers(70), limits.maxexp - 9])
    top, free = min(top, limits.maxexp - 9), max(0, length - rng.integers(1, 4))
    large, small = (np.abs(_between(rng, free, limits, e, e)) for e in (top, top - gap))
    row = list(np.where(rng.random(free) < rng.choice([0.6, 0.9]), large, small))
    total = sum(map(Fraction, row), Fraction())
    unit = _last_place(total / divisor or Fraction(1), limits)
    nudge = int(rng.integers(-3, 4)) * Fraction(2) ** int(top - gap - limits.nmant)
    goal = (total / divisor // unit + Fraction(1, 2)) * unit * divisor + nudge
    row += _terms(goal - total, length - free, limits)
    return rng.choice([-1, 1]) * rng.permutation(row + [0.0] * (length - len(row)))


def swamped(rng, length, limits):
    """In this order, large terms swamp the result's last bit, and then cancel."""
    large = np.abs(_between(rng, max(0, length - 3) // 2, limits, 0, 0))
    lost = -(104 if limits.bits == 64 else 52) + rng.integers(-3, 6)
    sizes = (lost + limits.nmant + rng.integers(3), lost, lost)
    small = [_between(rng, 1, limits, size, size)[0] for size in sizes]
    if rng.random() < 0.1:
        small = [0, 0, -float(limits.smallest_subnormal)]
    return np.concatenate([large, small, -large, [0]])[:length]


def _limits(rng, length, limits):
    """Partial sums overflow, or are denormal."""
    tiny, huge = float(limits.smallest_subnormal), float(limits.max)
    choices = ([huge], [huge, -huge], [huge, -huge, tiny, 1.0], [tiny, -tiny, 0.0, 3 * tiny])
    return rng.choice([-1, 1]) * rng.choice(choices[rng.integers(len(choices))], length)


def _zeros(rng, length, limits):
    row = np.full(length, -0.0)
    row[rng.integers(length)] = rng.choice([-0.0, 0.0, -float(limits.smallest_subnormal)])
    return row


def _special(rng, length, limits):
    row = (_normal, _limits)[rng.integers(2)](rng, length, limits)
    row[rng.integers(length, size=2)] = rng.choice([np.inf, -np.inf, np.nan, -np.nan, 1.0], 2)
    return row
