"""A worker's side: it runs one pickled task after another."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distops import MPI
from distops.mpi4py import _program

MAIN_NAME = "__worker__"  # under which a worker loads the program, so that its main guard holds

unloaded_program: Sequence[str] = ()  # under `python -m mpi4py.futures`
_own = threading.local()


class Task(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}


class Outcome(NamedTuple):
    result: Any
    error: BaseException | None = None
    traceback: str = ""


def get_comm_workers() -> MPI.Intracomm:
    """Return the communicator of all workers, in a task."""
    if not is_worker():
        raise RuntimeError("get_comm_workers: this is no worker. Call it in a submitted function.")
    comm: MPI.Intracomm = _own.workers
    return comm


def is_worker() -> bool:
    return hasattr(_own, "workers")


def serve(comm: MPI.Intracomm, root: int, workers: MPI.Intracomm) -> None:
    """Work for `root` until it sends None."""
    _own.workers = workers
    try:
        # From any source, since only such a receive has no deadline.
        while (task := comm.recv()) is not None:
            comm.send(_answer(task, comm.rank), root)
    finally:
        del _own.workers


def _answer(task: bytes, rank: int) -> bytes:
    try:
        function, args, kwargs = MPI.pickle.loads(task)
        return MPI.pickle.dumps(Outcome(function(*args, **kwargs)))
    except BaseException as error:
        text = f"on rank {rank}:\n{traceback.format_exc()}"
        try:
            return MPI.pickle.dumps(Outcome(None, error, text))
        except Exception as unpicklable:
            return MPI.pickle.dumps(Outcome(None, unpicklable, text))


def begin_thread(is_alone: bool, initializer: Task | None) -> None:
    """Prepare a thread that works in place of a rank."""
    if is_alone:
        _own.workers = MPI.COMM_SELF
    if initializer:
        initialize(initializer)


def initialize(initializer: Task) -> None:
    """Unlike a task's, its result stays here, and need not be picklable."""
    initializer.function(*initializer.args, **initializer.kwargs)


def adopt(options: Mapping[str, Any]) -> None:
    """Become what a worker that was spawned with `options` would be."""
    global unloaded_program
    sys.path += options.get("path", ())
    os.chdir(options.get("wdir", "."))
    os.environ.update(options.get("env", {}))
    given = dict(options.get("globals") or {})
    if options.get("main", True) and unloaded_program:
        words, unloaded_program = unloaded_program, ()
        _program.run(words, MAIN_NAME, given)
    else:
        vars(sys.modules["__main__"]).update(given)
