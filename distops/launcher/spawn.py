"""`distops.spawn`: a function on several ranks, from Python."""

import math
import pickle
import signal
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from distops.errors import RankError, in_call, name_ranks
from distops.launcher import channel, output, report, shipping, spawned
from distops.launcher.events import Exited, Message, Raised
from distops.launcher.failures import Supervisor
from distops.launcher.ranks import Ranks
from distops.launcher.settings import check_size, check_timeout

Result = TypeVar("Result")


class _JobTimeout(RankError, TimeoutError):
    """The job outlasted its time limit. `rank` is the lowest that was still running."""


def spawn(
    fn: Callable[..., Result], n: int, *, args: Iterable[Any] = (), timeout: float | None = None
) -> list[Result]:
    """Run `fn(comm, *args)` on `n` new ranks and return their results in rank order.

    A failure raises `RankError` for the rank that failed first. If the whole job takes more than
    `timeout` seconds, that error is also a `TimeoutError`. No rank outlives the call.
    """
    try:
        size = check_size(n)
        limit = math.inf if timeout is None else check_timeout(timeout)
        task = _pack(fn, args)
    except (TypeError, ValueError) as error:
        in_call(error, "spawn")
        raise
    command = channel.command_for(spawned.__name__)
    with Ranks(command, size, output.write_text, channels=True, with_notes=True) as ranks:
        supervisor = Supervisor(ranks, limit)
        try:
            ranks.send(task)
            results, failures = _gather(supervisor)
        except KeyboardInterrupt:
            supervisor.stop(signal.SIGINT)  # so that the ranks' `finally` blocks run
            _gather(supervisor)
            raise
    stacks = "".join(f"\n\n{stack}" for stack in report.stacks(supervisor, ranks))
    if abort := supervisor.abort:
        raise RankError(f"spawn: rank {abort.rank} of {size} {abort.describe()}", abort.rank)
    if late := supervisor.overdue:
        message = f"spawn: {name_ranks(late)} of {size} did not finish within timeout={limit:g} s"
        raise _JobTimeout(message + stacks, late[0])
    if (rank := supervisor.first_failure) is not None:
        crash = report.crash(ranks, rank)
        raise RankError(f"spawn: rank {rank} of {size} {failures[rank]}{crash}{stacks}", rank)
    return [results[rank] for rank in range(size)]


def _pack(fn: object, args: Iterable[Any]) -> bytes:
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the communicator, not {fn!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    try:
        return shipping.dumps((fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"fn and args cannot be sent to the ranks: {error}. Create that object inside fn."
        ) from error


def _gather(supervisor: Supervisor) -> tuple[dict[int, Any], dict[int, str]]:
    """Wait for the job's end, and return the ranks' results and what went wrong on each."""
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}
    for event in supervisor.events():
        if isinstance(event, Message):
            answer = _unpack(event.body)
            if isinstance(answer, spawned.Returned):
                results[event.rank] = answer.value
            else:
                failures[event.rank] = f"raised an exception:\n\n{answer.traceback.rstrip()}"
                if answer.lost is not None:
                    supervisor.note_loss(event.rank, answer.lost)
        elif isinstance(event, Raised):  # before it could answer
            failures[event.rank] = f"raised an exception:\n\n{event.traceback.rstrip()}"
        elif isinstance(event, Exited):
            if event.rank not in results:
                failures.setdefault(event.rank, f"{event.describe()} before it returned")
            elif event.status != 0:
                failures[event.rank] = f"{event.describe()} after it returned"
        if event.rank in failures:
            supervisor.fail(event.rank)
    return results, failures


def _unpack(body: bytearray) -> Any:
    try:
        return pickle.loads(body)
    except Exception:
        reason = f"Its result cannot be unpickled by the caller.\n{traceback.format_exc()}"
        return spawned.Raised(reason, None)
