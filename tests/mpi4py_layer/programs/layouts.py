"""Random datatypes and buffers for a given type signature.

A signature is a unit, which is a tuple of NumPy's type codes, some number of times. The two sides
of a transfer agree on that, and each draws its own layout. No layout has an element twice.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

NAMED = {
    "B": MPI.UNSIGNED_CHAR,
    "h": MPI.SHORT,
    "i": MPI.INT,
    "l": MPI.LONG,
    "f": MPI.FLOAT,
    "d": MPI.DOUBLE,
    "D": MPI.C_DOUBLE_COMPLEX,
}
# The largest pass the limits of eager sends and of chunks.
LENGTHS = {0: 2, 1: 3, 2: 3, 3: 2, 4: 2, 6: 4, 12: 4, 30: 2, 360: 1, 3000: 1, 48000: 0.3}
ALIGNMENT = 8  # of displacements in bytes, since MPIs pad others in different ways


def draw_length(rng):
    return rng.choices(list(LENGTHS), LENGTHS.values())[0]


def draw_signature(rng):
    length = draw_length(rng)
    if length > 30:  # MPICH fails where a long message's fragment ends inside a field
        return (rng.choice([code for code in NAMED if NAMED[code].size <= 8]),), length
    return tuple(rng.choices(list(NAMED), k=rng.choice([1, 1, 1, 2, 3]))), length


def draw_divisor(rng, n):
    return rng.choice([d for d in (1, 2, 3, 4, 5, 6) if n % d == 0])


def draw_places(rng, lengths, gap=1):
    """Return where blocks of these lengths start, in any order and with gaps, and their end."""
    starts, end = [0] * len(lengths), 0
    for index in rng.sample(range(len(lengths)), len(lengths)):
        starts[index] = end + gap * rng.randrange(3)
        end = starts[index] + lengths[index]
    return starts, end


def aligned(nbytes):
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def span(datatype, count):
    """Return the bytes that a buffer of so many elements needs."""
    if not count:
        return 0
    ends = sum(datatype.Get_true_extent()), sum(datatype.Get_extent())
    return max(ends) + (count - 1) * datatype.extent


class Types:
    """Makes datatypes of one unit, and keeps the calls that made them."""

    def __init__(self, step, unit):
        self._step, self._rng, self._unit, self._calls = step, step.own, unit, []

    def draw(self, n, interleaved=0):
        """Return a committed type of n units. So many of them may be columns of one matrix."""
        if interleaved > 1 and self._rng.random() < 0.15:
            unit = self._of(1, 0)
            column = self._make(unit, "Create_vector", n, 1, interleaved)
            datatype = self._make(column, "Create_resized", 0, unit.extent)
        else:
            datatype = self._of(n, self._rng.choice([0, 1, 1, 2, 3]))
        if not datatype.is_predefined:
            datatype.Commit()
        bounds = datatype.Get_extent(), datatype.Get_true_extent()
        self._step.log("type", "".join(self._unit), *self._calls, "has", datatype.size, *bounds)
        self._calls.clear()
        return datatype

    def _make(self, old, method, *args):
        shown = [arg for arg in args if not _are_types(arg)]
        self._calls.append(f"{method.removeprefix('Create_')}{shown}")
        return self._step.owns(getattr(old, method)(*args))

    def _of(self, n, depth):
        if not depth:
            unit = NAMED[self._unit[0]] if len(self._unit) == 1 else self._record()
            return unit if n == 1 else self._make(unit, "Create_contiguous", n)
        if n > 1 and self._rng.random() < 0.15:
            return self._struct(n, depth)
        inner = draw_divisor(self._rng, n)
        if self._rng.random() < 0.3:
            inner = n // inner
        ways = [self._vector, self._reversed, self._subarray, self._indexed, self._resized]
        return self._rng.choice(ways)(self._of(inner, depth - 1), n // inner)

    def _record(self):
        fields = [NAMED[code] for code in self._unit]
        starts, _ = draw_places(self._rng, [aligned(field.size) for field in fields], ALIGNMENT)
        return self._make(MPI.Datatype, "Create_struct", [1] * len(fields), starts, fields)

    def _struct(self, n, depth):
        first = self._rng.randrange(1, n)
        parts = [self._of(first, depth - 1), self._of(n - first, depth - 1)]
        starts, end = draw_places(self._rng, [aligned(span(it, 1)) for it in parts], ALIGNMENT)
        struct = self._make(MPI.Datatype, "Create_struct", [1, 1], starts, parts)
        # MPIs differ on the bounds of a struct that has both resized and other parts.
        return self._make(struct, "Create_resized", 0, end)

    def _vector(self, old, n):
        block = draw_divisor(self._rng, n)
        stride = block + self._rng.randrange(3)
        if self._rng.random() < 0.3:
            return self._make(
                old, "Create_hvector", n // block, block, aligned(stride * old.extent)
            )
        return self._make(old, "Create_vector", n // block, block, stride)

    def _reversed(self, old, n):
        backwards = self._make(old, "Create_vector", n, 1, -1)
        return self._make(backwards, "Create_hindexed", [1], [(n - 1) * old.extent])

    def _subarray(self, old, n):
        if old.lb:  # a subarray's bounds start at 0, so its last element would stick out
            old = self._make(old, "Create_resized", 0, span(old, 1))
        shape = [n]
        for _ in range(self._rng.randrange(3)):
            shape.append(draw_divisor(self._rng, shape[0]))
            shape[0] //= shape[-1]
        starts = [self._rng.randrange(2) for _ in shape]
        whole = [a + b + self._rng.randrange(2) for a, b in zip(shape, starts, strict=True)]
        order = self._rng.choice(["C", "F"])
        self._calls.append(f"subarray{[whole, shape, starts, order]}")
        made = old.Create_subarray(whole, shape, starts, getattr(MPI, f"ORDER_{order}"))
        return self._step.owns(made)

    def _indexed(self, old, n):
        if self._rng.random() < 0.3:
            blocks = draw_divisor(self._rng, n)
            starts, _ = draw_places(self._rng, [n // blocks] * blocks)
            return self._make(old, "Create_indexed_block", n // blocks, starts)
        cuts = sorted(self._rng.sample(range(1, n), min(n - 1, 3)))
        lengths = np.diff([0, *cuts, n]).tolist()
        starts, _ = draw_places(self._rng, lengths)
        if self._rng.random() < 0.3:
            return self._make(old, "Create_hindexed", lengths, [it * old.extent for it in starts])
        return self._make(old, "Create_indexed", lengths, starts)

    def _resized(self, old, n):
        if self._rng.random() < 0.2:
            one = self._make(old, "Dup")
        else:
            extent = old.extent + ALIGNMENT * self._rng.randrange(3)
            one = self._make(old, "Create_resized", old.lb, extent)
        return self._make(one, "Create_contiguous", n)


def _are_types(arg):
    return isinstance(arg, list) and isinstance(arg[0], MPI.Datatype)


class Buffer(NamedTuple):
    memory: np.ndarray  # random bytes, in the gaps too
    unit: tuple
    datatype: MPI.Datatype
    form: Callable  # which makes of the memory what mpi4py is given

    @property
    def spec(self):
        return self.form(self.memory)

    def copy(self):
        return self._replace(memory=self.memory.copy())


def noise(step, nbytes):
    return np.frombuffer(step.values.bytes(nbytes), np.uint8).copy()


def draw_buffer(step, unit, n, blocks=1):
    """Return a buffer for so many blocks of n units."""
    rng = step.own
    if len(unit) == 1 and rng.random() < 0.35:
        return _plain_buffer(step, unit[0], n, blocks)
    count = draw_divisor(rng, n) if n else 0
    if n and rng.random() < 0.3:
        count = n // count
    datatype = Types(step, unit).draw(n // count if n else 2, interleaved=count * blocks)
    memory = noise(step, span(datatype, count * blocks) + ALIGNMENT * rng.randrange(3))
    step.log("buffer", count, "a block, in", memory.size, "bytes")
    return Buffer(memory, unit, datatype, lambda it: [it, count, datatype])


def _plain_buffer(step, code, n, blocks):
    datatype, form = NAMED[code], step.own.choice(["array", "typed", "counted", "displaced"])
    slack = {"counted": 3, "displaced": 3}.get(form, 0)
    memory = noise(step, (n * blocks + slack) * datatype.size)
    step.log("buffer", form, n, "of", code)
    specs = {
        "array": lambda it: it.view(code),
        "typed": lambda it: [it.data, datatype],
        "counted": lambda it: [it.view(code), n, datatype],
        "displaced": lambda it: [it, (n, 2), datatype],
    }
    return Buffer(memory, (code,), datatype, specs[form])


def draw_uneven_buffer(step, unit, lengths, multiple):
    """Return a buffer for a v collective. Each block's length in units has this divisor."""
    each = draw_divisor(step.own, multiple)
    counts = [length // each for length in lengths]
    starts, end = draw_places(step.own, counts)
    form = step.own.randrange(3)
    datatype = Types(step, unit).draw(each, interleaved=end)
    memory = noise(step, span(datatype, end))
    specs = [counts], [counts, starts], [(counts, starts)]
    step.log("buffer", *specs[form], "in", memory.size, "bytes")
    return Buffer(memory, unit, datatype, lambda it: [it, *specs[form], datatype])


def draw_mixed_buffer(step, signatures):
    """Return a buffer for Alltoallw, with a block for each unit and length."""
    counts = [draw_divisor(step.own, n) if n else 0 for _, n in signatures]
    datatypes = [
        Types(step, unit).draw(n // count if n else 1)
        for (unit, n), count in zip(signatures, counts, strict=True)
    ]
    sizes = [aligned(span(*each)) for each in zip(datatypes, counts, strict=True)]
    starts, end = draw_places(step.own, sizes, ALIGNMENT)
    memory = noise(step, end)
    step.log("buffer", counts, starts, "in", end, "bytes")
    return Buffer(memory, None, None, lambda it: [it, counts, starts, datatypes])
