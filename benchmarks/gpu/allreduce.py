"""What distops adds to an allreduce of bare cupy.cuda.nccl, in the same ranks."""

import os
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np

import distops
from benchmarks.gpu.sharing import nccl_settings
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels.table import print_row
from distops import cuda
from distops.bench import oracle
from distops.bench.devices import Gpu, describe_gpus
from distops.bench.sizes import format_size
from distops.bench.timing import Action, time_batch, typical_seconds

TARGET_MICROSECONDS = 10
_TURNS = 5
_JOB_SECONDS = 180
_LIBRARIES = ("distops", "NCCL")
_MOMENTS = ("enqueued", "finished")

Seconds = dict[tuple[str, str], float]  # by moment and library


def compare(ranks: int, sizes: Sequence[int], batch: int) -> None:
    if cuda.load_nccl() is None:
        raise distops.BackendUnavailable(f"the allreduce benchmark needs NCCL. {cuda.INSTALL}")
    sharing = ranks > cuda.device_count()
    gpus, rows = distops.spawn(_run, ranks, args=(sizes, batch, sharing), timeout=_JOB_SECONDS)[0]
    print(f"\nfloat32 allreduce, in microseconds; ranks: {ranks}, {gpus}")
    if sharing:
        print("Ranks take turns on a GPU and talk through sockets, so trust only `enqueued`.")
    print_row("", *(f"{moment:^33}" for moment in _MOMENTS))
    print_row("", *(*_LIBRARIES, "added") * len(_MOMENTS))
    for size, seconds in zip(sizes, rows, strict=True):
        cells = [
            f"{figure * 1e6:.1f}"
            for moment in _MOMENTS
            for figure in (*(seconds[moment, name] for name in _LIBRARIES), _added(seconds, moment))
        ]
        print_row(format_size(size), *cells)
    print(f"All results were right. The target is under {TARGET_MICROSECONDS} microseconds added.")
    for moment in _MOMENTS:
        met = sum(_added(seconds, moment) * 1e6 < TARGET_MICROSECONDS for seconds in rows)
        print(f"{met} of {len(rows)} sizes meet it until the call is {moment}.")


def _added(seconds: Seconds, moment: str) -> float:
    return seconds[moment, "distops"] - seconds[moment, "NCCL"]


def _run(
    comm: distops.Communicator, sizes: Sequence[int], batch: int, sharing: bool
) -> tuple[str, list[Seconds]]:
    if sharing:
        os.environ.update(nccl_settings(comm.rank))
    warnings.filterwarnings("error", "distops: ")  # a staged call is not what is to be compared
    gpu, nccl = Gpu.of_rank(comm), cuda.load_nccl()
    unique_id = comm.broadcast_object(nccl.get_unique_id() if comm.rank == 0 else None)
    bare = nccl.NcclCommunicator(comm.size, unique_id, comm.rank)
    stream = gpu.xp.cuda.get_current_stream().ptr

    def time_size(size: int) -> Seconds:
        count = max(1, size // 4)
        input_of = partial(oracle.make_input, length=count, dtype=np.dtype(np.float32))
        source = gpu.xp.asarray(input_of(comm.rank))
        x, out = source.copy(), source.copy()
        arguments = x.data.ptr, out.data.ptr, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
        calls: dict[str, Action] = {
            "distops": lambda: comm.allreduce(x, "sum", out=out),
            "NCCL": lambda: bare.allReduce(*arguments),
        }
        expected = sum(map(input_of, range(comm.size)))
        for name, call in calls.items():
            out.fill(np.nan)
            call()
            if not np.array_equal(gpu.to_host(out), expected):
                raise BenchmarkError(f"{name} got a wrong sum of {format_size(size)}.")

        timed = {("enqueued", name): call for name, call in calls.items()}
        timed |= {("finished", name): gpu.finishing(call) for name, call in calls.items()}
        rewrite = gpu.finishing(partial(gpu.xp.copyto, x, source))
        batches: dict[tuple[str, str], list[float]] = {key: [] for key in timed}
        for turn in range(_TURNS):
            for key in sorted(timed, reverse=turn % 2 == 1):
                batches[key].append(time_batch(timed[key], rewrite, comm.barrier, batch))
        gpu.drain()
        by_rank = comm.allgather_object(batches)
        return {
            key: typical_seconds(zip(*(theirs[key] for theirs in by_rank), strict=True))
            for key in timed
        }

    rows = list(map(time_size, sizes))
    bare.destroy()
    return describe_gpus(comm), rows
