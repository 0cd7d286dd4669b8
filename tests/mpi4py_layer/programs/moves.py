"""Steps with a collective that only moves data."""

from mpi4py import MPI
from mpi4py_layer.programs.layouts import (
    draw_buffer,
    draw_mixed_buffer,
    draw_signature,
    draw_uneven_buffer,
)


def _watched(step, buffer):
    step.watch("holds", buffer.memory)
    return buffer.spec


class Blocks:
    """What each rank gives or gets, in a collective with or without its v."""

    def __init__(self, step):
        rng = step.shared
        self._step, self._unit, self._length = step, *draw_signature(rng)
        self.v = rng.choice(["", "v"])
        self.root, self.in_place = rng.randrange(step.size), rng.random() < 0.3
        step.log("root", self.root, "in place" * self.in_place)

    def draw_lengths(self):
        rng = self._step.shared
        return [self._length * (rng.randrange(3) if self.v else 1) for _ in range(self._step.size)]

    def one(self, lengths):
        return _watched(self._step, draw_buffer(self._step, self._unit, lengths[self._step.rank]))

    def all(self, lengths):
        if self.v:
            buffer = draw_uneven_buffer(self._step, self._unit, lengths, self._length)
        else:
            buffer = draw_buffer(self._step, self._unit, self._length, len(lengths))
        return _watched(self._step, buffer)

    def one_and_all_at_the_root(self):
        lengths = self.draw_lengths()
        if self._step.rank != self.root:
            return self.one(lengths), None
        return MPI.IN_PLACE if self.in_place else self.one(lengths), self.all(lengths)


def barrier(step):
    step.collective("Barrier")


def bcast(step):
    buffer = draw_buffer(step, *draw_signature(step.shared))
    step.collective("Bcast", _watched(step, buffer), step.shared.randrange(step.size))


def gather(step):
    blocks = Blocks(step)
    step.collective(f"Gather{blocks.v}", *blocks.one_and_all_at_the_root(), blocks.root)


def scatter(step):
    blocks = Blocks(step)
    step.collective(f"Scatter{blocks.v}", *blocks.one_and_all_at_the_root()[::-1], blocks.root)


def allgather(step):
    blocks = Blocks(step)
    lengths = blocks.draw_lengths()
    send = MPI.IN_PLACE if blocks.in_place else blocks.one(lengths)
    step.collective(f"Allgather{blocks.v}", send, blocks.all(lengths))


def _sent_and_received(step, matrix, in_place):
    """Return this rank's row and column. In place, a pair's two blocks must be alike."""
    ranks, rank = range(step.size), step.rank
    if in_place:
        return None, [matrix[min(rank, peer)][max(rank, peer)] for peer in ranks]
    return matrix[rank], [matrix[peer][rank] for peer in ranks]


def alltoall(step):
    blocks = Blocks(step)
    matrix = [blocks.draw_lengths() for _ in range(step.size)]
    row, column = _sent_and_received(step, matrix, blocks.in_place)
    send = blocks.all(row) if row else MPI.IN_PLACE
    step.collective(f"Alltoall{blocks.v}", send, blocks.all(column))


def alltoallw(step):
    rng, ranks = step.shared, range(step.size)
    matrix = [[draw_signature(rng) for _ in ranks] for _ in ranks]
    row, column = _sent_and_received(step, matrix, rng.random() < 0.3)
    send = _watched(step, draw_mixed_buffer(step, row)) if row else MPI.IN_PLACE
    step.collective("Alltoallw", send, _watched(step, draw_mixed_buffer(step, column)))


STEPS = [barrier, bcast, alltoallw, *[gather, scatter, allgather, alltoall] * 2]
