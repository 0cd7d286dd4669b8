"""What the benchmarks of collectives share: ranks that have NCCL, and calls that take turns."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

import distops
from benchmarks.gpu.sharing import nccl_settings
from benchmarks.harness.contestant import BenchmarkError
from distops import cuda
from distops.bench import oracle
from distops.bench.devices import Gpu, describe_gpus
from distops.bench.sizes import format_size
from distops.bench.timing import Action, time_batch, typical_seconds
from distops.dtypes import DType

_TURNS = 5
_JOB_SECONDS = 400

Key = TypeVar("Key", bound=Hashable)
Row = TypeVar("Row")


class Sum:
    """A rank's part in an allreduce of `x` into `out`."""

    def __init__(self, comm: distops.Communicator, bare: Any, dtype: DType, size: int) -> None:
        self.comm, self.gpu, self._bare, self._size = comm, Gpu(), bare, size
        count = max(1, size // dtype.itemsize)
        # From 1 to 7, so that a 16-bit sum is exact in any order on up to 36 ranks.
        inputs = [oracle.make_input(rank, count, np.dtype("i1")) & 7 for rank in range(comm.size)]
        self._expected = np.sum(inputs, axis=0, dtype=np.int32).astype(dtype)
        self._source = self.gpu.xp.asarray(inputs[comm.rank].astype(dtype))
        self.x, self.out = self._source.copy(), self._source.copy()

    def by_distops(self) -> Action:
        comm, x, out = self.comm, self.x, self.out
        return lambda: comm.allreduce(x, "sum", out=out)

    def by_nccl(self) -> Action:
        nccl, stream = cuda.load_nccl(), self.gpu.xp.cuda.get_current_stream().ptr
        kind = getattr(nccl, f"NCCL_{self.x.dtype.name.upper()}")
        arguments = self.x.data.ptr, self.out.data.ptr, self.x.size, kind, nccl.NCCL_SUM, stream
        return partial(self._bare.allReduce, *arguments)

    def check(self, calls: Mapping[str, Action]) -> None:
        for name, call in calls.items():
            oracle.as_bits(self.out).fill(0)
            call()
            if not np.array_equal(self.gpu.to_host(self.out), self._expected):
                raise BenchmarkError(f"{name} got a wrong sum of {format_size(self._size)}.")

    def race(self, calls: Mapping[Key, Action], batch: int) -> dict[Key, float]:
        """Return the seconds of each call."""
        rewrite = self.gpu.finishing(partial(self.gpu.xp.copyto, self.x, self._source))
        batches: dict[Key, list[float]] = {key: [] for key in calls}
        for turn in range(_TURNS):
            for key in reversed(list(calls)) if turn % 2 else calls:
                batches[key].append(time_batch(calls[key], rewrite, self.comm.barrier, batch))
        self.gpu.drain()
        by_rank = self.comm.allgather_object(batches)
        return {
            key: typical_seconds(zip(*(theirs[key] for theirs in by_rank), strict=True))
            for key in calls
        }


def on_ranks(
    title: str, ranks: int, measure: Callable[[Sum], Row], cases: Sequence[tuple[DType, int]]
) -> list[Row]:
    """Return what `measure` gives for each dtype and size, and print the table's heading."""
    if cuda.load_nccl() is None:
        raise distops.BackendUnavailable(f"the allreduce benchmark needs NCCL. {cuda.INSTALL}")
    sharing = ranks > cuda.device_count()
    gpus, rows = distops.spawn(_run, ranks, args=(measure, cases, sharing), timeout=_JOB_SECONDS)[0]
    print(f"\n{title}, in microseconds; ranks: {ranks}, {gpus}")
    if sharing:
        print("Ranks take turns on a GPU and talk through sockets, so distrust finished calls.")
    return list(rows)


def _run(
    comm: distops.Communicator,
    measure: Callable[[Sum], Row],
    cases: Sequence[tuple[DType, int]],
    sharing: bool,
) -> tuple[str, list[Row]]:
    if sharing:
        os.environ.update(nccl_settings(comm.rank))
    warnings.filterwarnings("error", "distops: ")  # a staged call is not what is to be compared
    Gpu.of_rank(comm)
    nccl = cuda.load_nccl()
    unique_id = comm.broadcast_object(nccl.get_unique_id() if comm.rank == 0 else None)
    bare = nccl.NcclCommunicator(comm.size, unique_id, comm.rank)
    rows = [measure(Sum(comm, bare, dtype, size)) for dtype, size in cases]
    bare.destroy()
    return describe_gpus(comm), rows
