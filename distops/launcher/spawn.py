"""`distops.spawn`: a function on several ranks, from Python."""

import math
import pickle
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from distops import shipping
from distops.errors import RankError, in_call, name_ranks
from distops.job import GRACE_SECONDS
from distops.launcher import channel, output, report, resources, signals, spawned
from distops.launcher.events import Exited, Message, Raised
from distops.launcher.failures import Supervisor
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.ranks import Ranks
from distops.launcher.settings import check_size, check_timeout
from distops.launcher.writer import RETRY_SECONDS, Writer

T = TypeVar("T")


class _JobTimeout(RankError, TimeoutError):
    """The job outlasted its time limit. `rank` is the lowest that was still running."""


def spawn(
    fn: Callable[..., T], n: int, *, args: Iterable[Any] = (), timeout: float | None = None
) -> list[T]:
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
    places, writer = resources.of_job(size), Writer(output.write_text)
    lines = output.Lines(lambda _, stream, text: writer.put(stream, text))
    with (
        signals.deferred(),
        writer,
        LocalRanks(command, places, lines.take, channels=True, with_diagnostics=True) as ranks,
    ):
        supervisor = Supervisor(ranks, limit)
        try:
            ranks.send(task)
            results, failures = _gather(supervisor, ranks, lines, writer)
        except BaseException as error:  # the ranks may save their work, until there is another
            writer.give_way()
            supervisor.interrupt(signals.behind(error), GRACE_SECONDS)
            _gather(supervisor, ranks, lines, writer)
            raise
    if writer.error:
        raise writer.error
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


def _gather(
    supervisor: Supervisor, ranks: Ranks, lines: output.Lines, writer: Writer
) -> tuple[dict[int, Any], dict[int, str]]:
    """Wait for the job's end, and return the ranks' results and what went wrong on each."""
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}

    def keep_pace() -> float:
        ranks.pause_output(is_paused := not writer.has_room())
        return RETRY_SECONDS if is_paused else math.inf

    for event in supervisor.events(keep_pace):
        if isinstance(event, Message):
            if isinstance(answer := _unpack(event), spawned.Returned):
                results[event.rank] = answer.value
            else:
                supervisor.record(event := answer)
        if isinstance(event, Raised):
            failures[event.rank] = f"raised an exception:\n\n{event.traceback.rstrip()}"
        elif isinstance(event, Exited):
            lines.finish(event.rank)
            if event.rank not in results:
                failures.setdefault(event.rank, f"{event.describe()} before it returned")
                supervisor.fail(event.rank)
            elif event.status != 0:
                failures[event.rank] = f"{event.describe()} after it returned"
    for rank in range(ranks.size):
        lines.finish(rank)  # of what its children wrote after it
    return results, failures


def _unpack(message: Message) -> Any:
    try:
        return pickle.loads(message.body)
    except Exception as error:
        reason = f"Its result cannot be unpickled by the caller.\n{traceback.format_exc()}"
        return Raised(message.rank, reason, type(error).__name__, is_secondary=False)
