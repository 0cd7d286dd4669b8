"""Seeded inputs that differ by rank and position, and the layouts they can come in."""

import numpy as np

# All that arithmetic takes but bfloat16, whose package is slow to import.
NUMPY_DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def every_rank(size, shape, dtype="float32", seed=0):
    """Return one array a rank. Every rank that asks gets the same list."""
    return [values(shape, dtype, (seed, rank)) for rank in range(size)]


def values(shape, dtype="float32", seed=0):
    """Return values whose sums round or wrap, so that the order and width of a fold show."""
    rng, dtype, count = np.random.default_rng(seed), np.dtype(dtype), int(np.prod(shape))
    if dtype.kind == "b":
        flat = rng.random(count) < rng.choice([0.1, 0.9], count)
    elif dtype.kind == "c":
        flat = values(2 * count, f"f{dtype.itemsize // 2}", seed).view(dtype)
    elif dtype.kind == "f" or dtype.name == "bfloat16":
        flat = (rng.standard_normal(count) * 3).astype(dtype)
    else:
        flat = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    return flat.reshape(shape)


def awkward(size, length, dtype, seed=0):
    """Return one array a rank, mixing limits, zeros, denormals, infinities, NaNs and any bits."""
    dtype = np.dtype(dtype)
    if dtype.kind in "bc":
        return every_rank(size, length, dtype, seed)
    rng, bits = np.random.default_rng(seed), np.dtype(f"u{dtype.itemsize}")
    sign = 1 << (8 * dtype.itemsize - 1)
    edges = [0, 1, 2, 3, sign - 1]
    if dtype.kind not in "iu":
        one, infinity = map(int, np.array([1, np.inf], dtype).view(bits))
        edges += [one, one + 1, infinity - 1, infinity, infinity + 1]
    edges = np.array(edges + [edge | sign for edge in edges], bits)
    special = rng.choice(edges, (size, length)).view(dtype)
    zeros = rng.choice(np.array([0, sign], bits), (size, length)).view(dtype)
    tiny = rng.integers(0, 100, (size, length)).astype(bits).view(dtype)
    noise = values((size, length), bits, seed).view(dtype)
    usual = values((size, length), dtype, seed)
    # One kind a position, or a NaN on some rank would hide nearly everything else.
    kinds = np.stack([special, zeros, tiny, noise, usual])
    chosen = kinds[rng.integers(0, len(kinds), length), :, np.arange(length)]
    return list(np.ascontiguousarray(chosen.T))


def piece(comm, whole, dim, seed):
    """Return this rank's part of a random cut, in which pieces are uneven and often empty."""
    cuts = np.random.default_rng(seed).integers(0, whole.shape[dim] + 1, comm.size - 1)
    return np.split(whole, np.sort(cuts), dim)[comm.rank]


def contiguous(x):
    return x.copy()


def column(x):
    view = np.zeros((*x.shape, 3), x.dtype)[..., 1]
    view[...] = x
    return view


def backwards(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x.copy()


def fortran(x):
    return x.copy(order="F")


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def unaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def read_only(x):
    view = x.copy()
    view.flags.writeable = False
    return view


class Subclass(np.ndarray):
    pass


def subclassed(x):
    return column(x).view(Subclass)


WRITABLE_LAYOUTS = (contiguous, column, backwards, fortran, swapped, unaligned, subclassed)
LAYOUTS = (*WRITABLE_LAYOUTS, read_only)


def layouts(comm):
    """Return the names of the two layouts that transports treat differently, and their functions.

    Calls on GPU arrays cost more to test, so there each use gets the next one alone.
    """
    both = [("contiguous", contiguous), ("strided", column)]
    return [both[next(comm.turns) % len(both)]] if hasattr(comm, "turns") else both
