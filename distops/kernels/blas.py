"""Matrix products of every dtype on NumPy's BLAS, which has only 32-bit and 64-bit floats.

Operands are aligned, native and not empty, and have as many dimensions as `out`, which is apart
from them.
"""

from collections.abc import Callable, Iterator

import numpy as np

from distops._core import Matmul
from distops.arrays import Array

# Converted operands are made a tile at a time. A tile is halved until it has this few elements,
# but a wide one not below this edge: each cut converts the other operand once more.
_TILE_ELEMENTS = 1 << 20
_TILE_EDGE = 1024

# Floats hold every integer of up to this many bits.
_FLOAT32_BITS = 24
_FLOAT64_BITS = 53


@np.errstate(all="ignore")
def multiply(a: Array, b: Array, out: Array) -> None:
    if a.dtype.kind == "b":
        _in_tiles(_multiply_bools, a, b, out)
    elif a.dtype.kind in "iu":
        # The same bits, since products wrap, and never of a larger magnitude.
        signed = f"i{a.itemsize}"
        _in_tiles(_multiply_integers, a.view(signed), b.view(signed), out.view(signed))
    elif a.itemsize == 2:
        _in_tiles(_multiply_halves, a, b, out)
    else:
        np.matmul(a, b, out)


def _in_tiles(
    product: Callable[[Array, Array, Array], None], a: Array, b: Array, out: Array
) -> None:
    *batches, rows, columns = out.shape
    is_small = max(a.size, b.size, out.size) <= _TILE_ELEMENTS
    axis = next((axis for axis, length in enumerate(batches) if length > 1), None)
    edge = min(_TILE_EDGE, 4 * min(rows, columns))
    if is_small or (axis is None and max(rows, columns) <= edge):
        product(a, b, out)
        return
    if axis is None:
        axis = len(batches) + (columns > rows)
    a_parts = (a, a) if axis == out.ndim - 1 else _halved(a, axis)
    b_parts = (b, b) if axis == out.ndim - 2 else _halved(b, axis)
    for parts in zip(a_parts, b_parts, _halved(out, axis), strict=True):
        _in_tiles(product, *parts)


def _halved(x: Array, axis: int) -> list[Array]:
    return [x, x] if x.shape[axis] == 1 else np.array_split(x, 2, axis)


def _multiply_bools(a: Array, b: Array, out: Array) -> None:
    # A sum of zeros and ones may round, but never to zero.
    np.greater(a.astype(np.float32) @ b.astype(np.float32), 0, out=out)


def _multiply_halves(a: Array, b: Array, out: Array) -> None:
    Matmul.convert(_widened(a) @ _widened(b), out)


def _widened(x: Array) -> Array:
    wide = np.empty_like(x, np.float32)
    Matmul.convert(x, wide)
    return wide


def _multiply_integers(a: Array, b: Array, out: Array) -> None:
    """Cut the values into digits so short that no sum of their products rounds, in any order."""
    a_bits, b_bits, sum_bits = _bits(a), _bits(b), (a.shape[-1] - 1).bit_length()
    wide = np.float32 if a_bits + b_bits + sum_bits <= _FLOAT32_BITS else np.float64
    room = _FLOAT64_BITS - sum_bits
    a_width = min(a_bits, max(room // 2, room - b_bits))
    b_digits = list(_digits(b, b_bits, room - a_width, wide))
    terms = (
        (a_digit @ b_digit, a_shift + b_shift)
        for a_digit, a_shift in _digits(a, a_bits, a_width, wide)
        for b_digit, b_shift in b_digits
        if a_shift + b_shift < 8 * out.itemsize
    )
    total = next(terms)[0].astype(np.int64)
    for term, shift in terms:
        total += term.astype(np.int64) << shift
    np.copyto(out, total, casting="unsafe")


def _bits(x: Array) -> int:
    """Return the least positive `n` for which no magnitude in `x` exceeds `2**n`."""
    return (max(int(x.max()), -int(x.min()), 2) - 1).bit_length()


def _digits(x: Array, bits: int, width: int, wide: type) -> Iterator[tuple[Array, int]]:
    """Yield digits of magnitude at most `2**width` and their shifts. The last has the sign."""
    *shifts, top = range(0, bits, width)
    for shift in shifts:
        yield ((x >> shift) & ((1 << width) - 1)).astype(wide), shift
    yield (x >> top if top else x).astype(wide), top
