"""What each rank does: time and check one size after another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from distops.arrays import Array
from distops.bench import devices, oracle
from distops.bench.collectives import Collective
from distops.bench.timing import time_batch, typical_seconds
from distops.dtypes import DType
from distops.enums import ReduceOperation

if TYPE_CHECKING:
    from distops import Communicator

BATCHES = 5


@dataclass(frozen=True)
class Sweep:
    collective: Collective
    ranks: int
    counts: list[int]  # elements in a block, for each row
    dtype: DType
    op: ReduceOperation  # NONE if the collective does not reduce
    root: int  # -1 if it has none
    iterations: int
    warmups: int
    checks: int
    device: str = "cpu"


@dataclass(frozen=True)
class Result:
    time_us: float
    algbw: float  # GB/s
    busbw: float
    wrong: int | None  # over all ranks; None if unchecked


@dataclass(frozen=True)
class Row:
    size: int
    count: int
    out_of_place: Result
    in_place: Result


def measure(comm: Communicator, sweep: Sweep) -> Iterator[Row]:
    """Yield the same rows on every rank."""
    for count in sweep.counts:
        size = count * sweep.collective.blocks(sweep.ranks) * sweep.dtype.itemsize
        yield Row(size, count, *(_measure(comm, sweep, count, form) for form in (False, True)))


def _measure(comm: Communicator, sweep: Sweep, count: int, in_place: bool) -> Result:
    device = devices.select(comm, sweep.device)
    xp = device.xp
    x, out = _buffers(xp, sweep, comm.rank, count, in_place)
    call = device.finishing(sweep.collective.bind(comm, x, out, sweep.op, sweep.root))
    source = xp.asarray(oracle.make_input(comm.rank, x.size, x.dtype))
    rewrite = device.finishing(partial(xp.copyto, x, source))
    if sweep.warmups:
        time_batch(call, rewrite, comm.barrier, sweep.warmups)
    batches = [time_batch(call, rewrite, comm.barrier, sweep.iterations) for _ in range(BATCHES)]

    wrong = 0
    for seed in range(1, sweep.checks + 1):
        input_of = partial(oracle.make_input, length=x.size, dtype=x.dtype, seed=seed)
        expected = oracle.expected_output(
            sweep.collective, input_of, comm.rank, sweep.ranks, sweep.op, sweep.root
        )
        if expected is not None:  # so that an element which the call leaves alone is wrong
            xp.copyto(oracle.as_bits(out), xp.asarray(~oracle.as_bits(expected)))
        xp.copyto(x, xp.asarray(input_of(comm.rank)))
        call()
        if expected is not None:
            wrong += oracle.count_wrong(device.to_host(out), expected)

    seconds = typical_seconds(zip(*comm.allgather_object(batches), strict=True))
    algbw = max(x.nbytes, out.nbytes) / seconds / 1e9
    return Result(
        time_us=seconds * 1e6,
        algbw=algbw,
        busbw=algbw * sweep.collective.bus_factor(sweep.ranks),
        wrong=sum(comm.allgather_object(wrong)) if sweep.checks else None,
    )


def _buffers(xp: Any, sweep: Sweep, rank: int, count: int, in_place: bool) -> tuple[Array, Array]:
    """Return the input and the output. In place, the shorter is this rank's block of the other."""
    x_length = sweep.collective.input_length(count, sweep.ranks)
    out_length = sweep.collective.output_length(count, sweep.ranks)
    if not in_place:
        return xp.zeros(x_length, sweep.dtype), xp.zeros(out_length, sweep.dtype)
    whole = xp.zeros(max(x_length, out_length), sweep.dtype)
    block = whole[rank * count : (rank + 1) * count]
    return whole if x_length == whole.size else block, whole if out_length == whole.size else block
