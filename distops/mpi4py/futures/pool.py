"""The executors."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Executor, Future
from itertools import islice
from typing import Any, Self

from distops import MPI
from distops.mpi4py.futures import _worker
from distops.mpi4py.futures._manager import RankExecutor, Workers, gather_workers
from distops.mpi4py.futures._worker import Task

Function = Callable[..., Any]

shared_workers: Workers | None = None  # on the root of `python -m mpi4py.futures`

_ADOPTED = ("path", "wdir", "env", "globals", "main")
_NO_SPAWN = "MPI_Comm_spawn, which distops lacks"


def apply_to_each(function: Function, chunk: Iterable[Iterable[Any]]) -> list[Any]:
    return [function(*args) for args in chunk]


def in_chunks(items: Iterable[Any], length: int) -> Iterator[list[Any]]:
    if length < 1:
        raise ValueError(f"chunksize is {length}. It must be 1 or more.")
    rest = iter(items)
    return iter(lambda: list(islice(rest, length)), [])


class MPIPoolExecutor(Executor):
    """Runs tasks on all other ranks of a job of `python -m mpi4py.futures`.

    As in mpi4py, `max_workers` and the other options for spawning have no say over those.
    """

    Future = Future

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if max_workers is not None and int(max_workers) < 1:
            raise ValueError(f"{name}: max_workers is {max_workers}. It must be 1 or more.")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"{name}: initializer must be a function, not {initializer!r}")
        self._thread_count = int(max_workers or 1)
        initkwargs = kwargs.get("initkwargs", {})
        self._initializer = Task(initializer, tuple(initargs), initkwargs) if initializer else None
        self._options = kwargs
        self._lock = threading.Lock()
        self._inner: Executor | None = None
        self._size = 0
        self._is_shut_down = False

    def _start(self) -> None:
        name = type(self).__name__
        if _worker.is_worker():
            raise RuntimeError(
                f"{name}: a worker cannot have workers. If this is the top of the program, which "
                "they load too, put it under `if __name__ == '__main__':`."
            )
        if shared_workers is None:
            raise NotImplementedError(
                f"{name} would start its workers with {_NO_SPAWN}. Make them of the job's ranks, "
                "with `distops run -n N -m mpi4py.futures script.py` or MPICommExecutor, or run it "
                "with `distops run --mpi`."
            )
        sys.modules.setdefault(_worker.MAIN_NAME, sys.modules["__main__"])  # for their results
        adopted = {name: self._options[name] for name in _ADOPTED if name in self._options}
        self._use(shared_workers, Task(_worker.adopt, [adopted]))

    def _use(self, workers: Workers, *setup: Task) -> None:
        if not workers.ranks:
            self._use_threads(1, is_alone=True)
            return
        if self._initializer:
            setup += (Task(_worker.initialize, [self._initializer]),)
        self._inner, self._size = RankExecutor(workers, setup), len(workers.ranks)

    def _use_threads(self, count: int, is_alone: bool) -> None:
        self._size = count
        self._inner = futures.ThreadPoolExecutor(
            count, initializer=_worker.begin_thread, initargs=(is_alone, self._initializer)
        )

    def _started(self, call: str) -> Executor:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(f"{call}: the executor has been shut down. Make another.")
            if self._inner is None:
                self._start()
            assert self._inner is not None
            return self._inner

    def bootup(self, wait: bool = True) -> Self:
        """Prepare the workers now, and not with the first task."""
        if isinstance(inner := self._started("bootup"), RankExecutor) and wait:
            futures.wait(inner.setups)
        return self

    @property
    def num_workers(self) -> int:
        return 0 if self._is_shut_down else self.bootup()._size

    _max_workers = num_workers  # which Dask and tqdm read of any executor

    def submit(self, fn: Function, /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        return self._started("submit").submit(fn, *args, **kwargs)

    def map(
        self,
        fn: Function,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        rows = zip(*iterables, strict=False)
        return self.starmap(fn, rows, timeout, chunksize, buffersize, unordered)

    def starmap(
        self,
        fn: Function,
        iterable: Iterable[Iterable[Any]],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        """Yield `fn(*args)` for each of `iterable`, with at most `buffersize` chunks under way."""
        if buffersize is not None and (unordered or buffersize < 1):
            raise ValueError(
                f"starmap: buffersize is {buffersize}. It must be 1 or more, and None if unordered."
            )
        deadline = None if timeout is None else time.monotonic() + timeout
        unsent = (self.submit(apply_to_each, fn, chunk) for chunk in in_chunks(iterable, chunksize))
        return _results(deque(islice(unsent, buffersize)), unsent, deadline, unordered)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
        if self._inner is not None:
            self._inner.shutdown(wait, cancel_futures=cancel_futures)


def _results(
    sent: deque[Future[Any]], unsent: Iterator[Future[Any]], deadline: float | None, unordered: bool
) -> Iterator[Any]:
    def left() -> float | None:
        return None if deadline is None else deadline - time.monotonic()

    try:
        if unordered:
            for future in futures.as_completed(sent, left()):
                yield from future.result()
            return
        while sent:
            chunk = sent[0].result(left())
            sent.popleft()
            sent += islice(unsent, 1)
            yield from chunk
    finally:
        for future in sent:
            future.cancel()


class ThreadPoolExecutor(MPIPoolExecutor):
    """Runs tasks in threads of this rank."""

    def _start(self) -> None:
        self._use_threads(self._thread_count, is_alone=False)


class ProcessPoolExecutor(MPIPoolExecutor):
    def _start(self) -> None:
        raise NotImplementedError(
            f"ProcessPoolExecutor starts its workers with {_NO_SPAWN}. Use MPIPoolExecutor, or "
            "run it with `distops run --mpi`."
        )


class MPICommExecutor:
    """`with` gives the root an executor. The other ranks are its workers, and then get None."""

    def __init__(self, comm: MPI.Intracomm | None = None, root: int = 0, **kwargs: Any) -> None:
        self._comm = MPI.COMM_WORLD if comm is None else comm
        if not 0 <= root < self._comm.size:
            raise ValueError(
                f"MPICommExecutor: root is {root}. It must be from 0 to {self._comm.size - 1}."
            )
        self._root, self._options = root, kwargs
        self._executor: MPIPoolExecutor | None = None
        self._workers: Workers | None = None

    def __enter__(self) -> MPIPoolExecutor | None:
        if self._executor is not None:
            raise RuntimeError("MPICommExecutor: this one is in use. Make another.")
        executor = MPIPoolExecutor(**self._options)
        if shared_workers is None:  # or the other ranks are at work already
            self._workers = gather_workers(self._comm, self._root)
            if self._workers is None:
                return None
            executor._use(self._workers)
        self._executor = executor
        return executor

    def __exit__(self, *_: object) -> bool:
        """A worker's errors are dropped, so that a block need not check for None."""
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()
            if self._workers is not None:
                self._workers.dismiss()
        return executor is None
