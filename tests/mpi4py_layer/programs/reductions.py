"""Steps that reduce, with values that make every result exact in any order of summation."""

import numpy as np
from mpi4py import MPI
from mpi4py_layer.programs.layouts import draw_length

INTEGERS, FLOATS = "bBhHiIlL", "fdg"
CODES = {
    **dict.fromkeys(["SUM", "PROD"], INTEGERS + FLOATS + "FD"),
    **dict.fromkeys(["MIN", "MAX"], INTEGERS + FLOATS),
    **dict.fromkeys(["LAND", "LOR", "LXOR"], INTEGERS + "?"),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], INTEGERS),
}
PAIRS = {"h": "SHORT_INT", "i": "TWOINT", "l": "LONG_INT", "f": "FLOAT_INT", "d": "DOUBLE_INT"}
MOST_RANKS = 4
PRIME = 1_000_003


def _maps(memory, datatype):
    """View elements that are two longs, perhaps with a gap between them, as rows."""
    rows = np.frombuffer(memory, "l").reshape(-1, datatype.extent // 8)
    return rows[:, 0], rows[:, -1]


def _compose(first, second, datatype):
    """Of maps x -> ax + b, which is associative but shows the ranks' order."""
    (a, b), (c, d) = _maps(first, datatype), _maps(second, datatype)
    c[:], d[:] = a * c % PRIME, (b * c + d) % PRIME


def _add(first, second, datatype):
    for theirs, ours in zip(_maps(first, datatype), _maps(second, datatype), strict=True):
        ours[:] = (theirs + ours) % PRIME


class Reduction:
    def __init__(self, step):
        self._step, rng = step, step.shared
        self.in_place, self.length = rng.random() < 0.3, draw_length(rng)
        self._datatype = None
        self.name = rng.choice([*CODES, "SUM", "SUM", "MINLOC", "MAXLOC", *["compose", "add"] * 2])
        if self.name in CODES:
            self.op, self._dtype = getattr(MPI, self.name), np.dtype(rng.choice(CODES[self.name]))
        elif self.name.endswith("LOC"):
            code = rng.choice(list(PAIRS))
            self.op, self._datatype = getattr(MPI, self.name), getattr(MPI, PAIRS[code])
            self._dtype = np.dtype([("value", code), ("index", "i")], align=True)
        else:
            commutes, stride = self.name == "add", rng.randint(1, 2)
            self.op = step.owns(MPI.Op.Create(_add if commutes else _compose, commutes))
            self._datatype = step.owns(MPI.LONG.Create_vector(2, 1, stride).Commit())
            self._dtype = np.dtype(("l", stride + 1))
        step.log(self.name, self.length, "of", self._dtype, "in place" * self.in_place)

    def _array(self, n):
        draw, array = self._step.values.integers, np.zeros(n, self._dtype)
        if self.name.endswith("LOC"):
            array["value"], array["index"] = draw(-2, 3, n), draw(0, 1000, n)  # with ties
        elif self.name not in CODES:
            array[:] = draw(0, PRIME, array.shape)
        elif self.name.startswith("L"):
            array[:] = draw(0, 3, n)
        else:
            kind = self._dtype.kind
            most = 2**20 if kind in "fc" else min(np.iinfo(self._dtype).max, 2**62)
            limits = {"SUM": most // MOST_RANKS, "PROD": int(most ** (1 / MOST_RANKS))}
            most = limits.get(self.name, most)
            array[:] = draw(0 if kind == "u" else -most, most + 1, n)
            if kind == "c":
                array.imag = draw(-most, most + 1, n)
        return array

    def buffer(self, n, defined=None):
        """Return a buffer of n elements, of which the first `defined` are logged afterwards."""
        array = self._array(n)
        self._step.watch("holds", array[:defined])
        return array if self._datatype is None else [array, self._datatype]

    def buffers(self, sent, received):
        if self.in_place:
            return MPI.IN_PLACE, self.buffer(sent, received)
        return self.buffer(sent), self.buffer(received)


def reduce(step):
    it, root = Reduction(step), step.shared.randrange(step.size)
    buffers = (
        it.buffers(it.length, it.length) if step.rank == root else (it.buffer(it.length), None)
    )
    step.collective("Reduce", *buffers, it.op, root)


def allreduce_or_scan(step):
    it, name = Reduction(step), step.shared.choice(["Allreduce", "Allreduce", "Scan", "Exscan"])
    step.collective(name, *it.buffers(it.length, it.length), it.op)


def reduce_scatter(step):
    it = Reduction(step)
    if step.shared.random() < 0.5:
        step.collective(
            "Reduce_scatter_block", *it.buffers(it.length * step.size, it.length), it.op
        )
    else:
        most = 1 if it.in_place else 2  # MPICH aborts if a block overlaps the place that it goes to
        counts = [it.length * step.shared.randint(0, most) for _ in range(step.size)]
        step.collective(
            "Reduce_scatter", *it.buffers(sum(counts), counts[step.rank]), counts, it.op
        )


STEPS = [reduce, reduce_scatter, allreduce_or_scan] * 2 + [allreduce_or_scan]
