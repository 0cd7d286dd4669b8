"""Sizes at which collectives change course. They follow a core's caches, and cores may differ."""

from distops import _core


def thresholds(comm):
    """Return those of all the ranks, in bytes."""
    return sorted(set().union(*comm.allgather_object(_core.thresholds(comm.size))))


def stream_bytes(comm):
    """Return the size from which every rank writes its result past the caches."""
    return comm.allreduce(_core.STREAM_BYTES, "max")
