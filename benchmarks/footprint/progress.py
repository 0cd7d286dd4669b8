"""How large calls get on while the program does something else."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

import numpy as np

import distops
from benchmarks.footprint.memory import DTYPE
from distops.bench import oracle
from distops.bench.timing import time_batch, typical_seconds

CALLS = ("allreduce", "sendrecv")
LARGE_BYTES = 32 << 20
WAIT_SECONDS = 1
BATCHES = 5


class LargeCall:
    """An allreduce, or a sendrecv in a ring."""

    def __init__(self, comm: distops.Communicator, name: str) -> None:
        input_of = partial(oracle.make_input, length=LARGE_BYTES // DTYPE.itemsize, dtype=DTYPE)
        self._comm, self._name, self._source = comm, name, input_of(comm.rank)
        self._x, self._out = np.zeros_like(self._source), np.zeros_like(self._source)
        self._method: Callable[..., Any] = getattr(comm, name)
        self._peers: tuple[int, ...] = ()
        senders = list(range(comm.size))
        if name == "sendrecv":
            senders = [(comm.rank - 1) % comm.size]
            self._peers = (comm.rank + 1) % comm.size, *senders
        self._expected = np.sum(list(map(input_of, senders)), axis=0)

    def rewrite(self) -> None:
        self._x[:] = self._source
        self._out[:] = 0

    def make(self) -> None:
        self._method(self._x, *self._peers, out=self._out)

    def submit(self) -> Future[Any]:
        return self._comm.submit(self._method, self._x, *self._peers, out=self._out)

    def check(self) -> None:
        if wrong := oracle.count_wrong(self._out, self._expected):
            raise RuntimeError(f"{self._name} got {wrong} elements wrong")


def _compute(seconds: float) -> None:
    """Run Python, which holds the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


PASTIMES: dict[str, Callable[[float], None]] = {"sleeps": time.sleep, "computes": _compute}


def left_after(comm: distops.Communicator, name: str, pastime: str) -> tuple[bool, float]:
    """Return whether a submitted call is done after the pastime, and the seconds it then needs."""
    call = LargeCall(comm, name)
    call.rewrite()
    comm.barrier()
    future = call.submit()
    PASTIMES[pastime](WAIT_SECONDS)  # with no look at the future, which could set it going
    start = time.perf_counter()
    done = future.done()
    future.result()
    left = time.perf_counter() - start
    call.check()
    return done, left


def beside_a_busy_thread(comm: distops.Communicator, name: str) -> tuple[float, float]:
    """Return a blocking call's seconds alone, and while another thread of each rank runs Python."""
    call, stop = LargeCall(comm, name), Event()

    def seconds() -> float:
        times = [time_batch(call.make, call.rewrite, comm.barrier, 1) for _ in range(BATCHES)]
        call.check()
        return typical_seconds(zip(*comm.allgather_object(times), strict=True))

    def keep_busy() -> None:
        while not stop.is_set():
            pass

    alone = seconds()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_busy)
        try:
            return alone, seconds()
        finally:
            stop.set()
