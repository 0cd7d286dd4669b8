"""The interface of `multiprocessing.Pool`, over `mpi4py.futures`."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import chain
from typing import Any, Self

from distops.mpi4py import futures
from distops.mpi4py.futures.pool import Function, apply_to_each, in_chunks

__all__ = ["ApplyResult", "AsyncResult", "MapResult", "Pool", "ThreadPool"]

Callback = Callable[[Any], object] | None
Items = Iterable[Any]

_CHUNKS_PER_WORKER = 4  # as in multiprocessing


class AsyncResult:
    """It is ready once the future is done and its callback has returned."""

    def __init__(
        self, future: Future[Any], callback: Callback = None, error_callback: Callback = None
    ) -> None:
        self.future = future
        self._ready = threading.Event()

        def finish(_: object) -> None:
            try:
                result = future.result()
            except BaseException as error:
                if error_callback:
                    error_callback(error)
            else:
                if callback:
                    callback(result)
            finally:
                self._ready.set()

        future.add_done_callback(finish)

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def ready(self) -> bool:
        return self._ready.is_set()

    def get(self, timeout: float | None = None) -> Any:
        if not self._ready.wait(timeout):
            raise TimeoutError(f"get: the result did not come within {timeout} s")
        return self.future.result()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("successful: the result is not ready. Call wait() first.")
        return not self.future.cancelled() and self.future.exception() is None


class ApplyResult(AsyncResult): ...


class MapResult(AsyncResult): ...


class Pool:
    Executor = futures.MPIPoolExecutor

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Items = (),
        **kwargs: Any,
    ) -> None:
        for name in ("maxtasksperchild", "context"):
            if kwargs.pop(name, None) is not None:
                warnings.warn(f"Pool: {name} has no effect on MPI's workers", stacklevel=2)
        self.executor = self.Executor(processes, initializer, initargs, **kwargs)

    def apply(self, func: Function, args: Items = (), kwds: Mapping[str, Any] = {}) -> Any:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Items = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult:
        return ApplyResult(self.executor.submit(func, *args, **kwds), callback, error_callback)

    def map(self, func: Function, iterable: Items, chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def starmap(self, func: Function, iterable: Items, chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def starmap_async(
        self,
        func: Function,
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        items = list(iterable)
        if chunksize is None:
            chunks = _CHUNKS_PER_WORKER * max(self.executor.num_workers, 1)
            chunksize = max(-(-len(items) // chunks), 1)
        parts = [self.executor.submit(apply_to_each, func, c) for c in in_chunks(items, chunksize)]
        whole = futures.compose(futures.collect(parts), lambda lists: list(chain(*lists)))
        return MapResult(whole, callback, error_callback)

    def imap(self, func: Function, iterable: Items, chunksize: int = 1) -> Iterator[Any]:
        return self.istarmap(func, zip(iterable), chunksize)

    def imap_unordered(self, func: Function, iterable: Items, chunksize: int = 1) -> Iterator[Any]:
        return self.istarmap_unordered(func, zip(iterable), chunksize)

    def istarmap(self, func: Function, iterable: Items, chunksize: int = 1) -> Iterator[Any]:
        return self.executor.starmap(func, iterable, chunksize=chunksize)

    def istarmap_unordered(
        self, func: Function, iterable: Items, chunksize: int = 1
    ) -> Iterator[Any]:
        return self.executor.starmap(func, iterable, chunksize=chunksize, unordered=True)

    def close(self) -> None:
        self.executor.shutdown(wait=False)

    def terminate(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        self.executor.shutdown(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()


class ThreadPool(Pool):
    Executor = futures.ThreadPoolExecutor
