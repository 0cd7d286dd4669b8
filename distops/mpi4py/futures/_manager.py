"""The root's side: handing tasks to the ranks that are free, and their results to futures."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from typing import Any, NamedTuple

from distops import MPI
from distops.mpi4py.futures import _worker
from distops.mpi4py.futures._worker import Outcome, Task


class RemoteTraceback(Exception):
    """The cause of a task's error, which shows where the worker was."""


class _Order(NamedTuple):
    future: Future[Any]
    task: Task
    executor: "RankExecutor"


def gather_workers(comm: MPI.Intracomm, root: int) -> "Workers | None":
    """Return the other ranks of `comm` on the root. They get None, once it has dismissed them."""
    private = comm.Dup()
    workers = comm.Split(MPI.UNDEFINED if comm.rank == root else 0, comm.rank)
    if comm.rank == root:
        return Workers(private)
    _worker.serve(private, root, workers)
    workers.Free()
    private.Free()
    return None


class Workers:
    """Each has one task at a time. Futures finish in a thread that lives while any is busy."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.ranks = [rank for rank in range(comm.size) if rank != comm.rank]
        self._changed = threading.Condition()  # reentrant, as a future's callback may submit
        self._idle = deque(self.ranks)
        self._busy: dict[int, _Order] = {}
        self._queue: deque[_Order] = deque()
        self._own_queues: dict[int, deque[_Order]] = {rank: deque() for rank in self.ranks}
        self._is_receiving = False
        self.failure: BaseException | None = None

    def put(self, order: _Order, rank: int | None = None) -> None:
        """Queue `order` for any worker, or for `rank` ahead of those."""
        with self._changed:
            (self._queue if rank is None else self._own_queues[rank]).append(order)
            if rank is None and self._idle:
                self._employ(self._idle.popleft())
            elif rank is not None and rank in self._idle:
                self._idle.remove(rank)
                self._employ(rank)
            if self._busy and not self._is_receiving:
                self._is_receiving = True
                threading.Thread(target=self._receive, name="mpi4py.futures", daemon=True).start()

    def _employ(self, rank: int) -> None:
        while queue := self._own_queues[rank] or self._queue:
            order = queue.popleft()
            if not order.future.set_running_or_notify_cancel():
                continue
            try:
                order.executor.check()
                self._comm.send(MPI.pickle.dumps(order.task), rank)
            except Exception as error:
                order.future.set_exception(error)
            else:
                self._busy[rank] = order
                return
        self._idle.append(rank)

    def _receive(self) -> None:
        status = MPI.Status()
        while self._has_busy():
            try:
                answer = self._comm.recv(status=status)
            except Exception as error:
                self._break(error)
                continue
            with self._changed:
                order = self._busy.pop(status.source)
            _finish(order.future, answer)  # first, since a failed setup must stop the next task
            with self._changed:
                self._employ(status.source)

    def _has_busy(self) -> bool:
        with self._changed:
            self._is_receiving = bool(self._busy)
            self._changed.notify_all()
            return self._is_receiving

    def _break(self, error: Exception) -> None:
        with self._changed:
            self.failure = error
            while self._busy:
                rank, order = self._busy.popitem()
                order.future.set_exception(broken("a worker was lost", error))
                self._employ(rank)  # which now fails all that is queued

    def dismiss(self) -> None:
        """Wait for every task, and let the workers go on with their own programs."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_receiving)
        if self.failure is None:
            for rank in self.ranks:
                self._comm.send(None, rank)
            self._comm.Free()


def broken(reason: str, cause: BaseException) -> BrokenExecutor:
    error = BrokenExecutor(f"the executor takes no more tasks, since {reason}: {cause!r}")
    error.__cause__ = cause
    return error


def _finish(future: Future[Any], answer: bytes) -> None:
    try:
        outcome: Outcome = MPI.pickle.loads(answer)
    except Exception as error:
        future.set_exception(error)
        return
    if outcome.error is None:
        future.set_result(outcome.result)
    else:
        outcome.error.__cause__ = RemoteTraceback(outcome.traceback)
        future.set_exception(outcome.error)


class RankExecutor(Executor):
    """One executor's tasks, on workers that others may share. Each runs `setup` first."""

    def __init__(self, workers: Workers, setup: Sequence[Task]) -> None:
        self._workers = workers
        self._failure: BaseException | None = None
        self._unfinished: set[Future[Any]] = set()
        self.setups: list[Future[Any]] = [Future() for _ in workers.ranks for _ in setup]
        places = [(rank, task) for task in setup for rank in workers.ranks]
        for future, (rank, task) in zip(self.setups, places, strict=True):
            future.add_done_callback(self._note_setup)
            workers.put(_Order(future, task, self), rank)

    def _note_setup(self, future: Future[Any]) -> None:
        self._failure = self._failure or future.exception()

    def check(self) -> None:
        if self._workers.failure:
            raise broken("a worker was lost", self._workers.failure)
        if self._failure:
            raise broken("a worker could not start", self._failure)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.check()
        future: Future[Any] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._workers.put(_Order(future, Task(fn, args, kwargs), self))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for future in list(self._unfinished) if cancel_futures else ():
            future.cancel()
        for future in [*self.setups, *self._unfinished] if wait else ():
            with suppress(futures.CancelledError):
                future.exception()
