"""What engines, other interfaces and the test tools need of a communicator, beyond its calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from distops._core import InnerCalls as InnerCalls
from distops.comm import shutdown
from distops.comm.communicator import Communicator
from distops.comm.messages import came_second as came_second
from distops.comm.observers import Observer
from distops.transport.alone import Alone

T = TypeVar("T")


def run(comm: Communicator, name: str, composite: Callable[..., T], *arguments: Any) -> T:
    """Make `composite(calls, *arguments)` one collective, which makes its exchanges with `calls`.

    Until it has called `calls.finish()`, an error in it is a MismatchError on the other ranks.
    """
    return comm._run(name, composite, *arguments)


def refuse(comm: Communicator, call: str, error: Exception) -> NoReturn:
    """Raise `error`, after making the peers' next collective raise a MismatchError about it."""

    def fail(calls: InnerCalls) -> NoReturn:
        raise error

    run(comm, call, fail)


def observe(comm: Communicator, observer: Observer) -> None:
    comm._observers.append(observer)


def in_one_turn(comm: Communicator, name: str, body: Callable[[], T]) -> T:
    """Make `body`, with all its collectives, one call in the communicator's order."""
    has_begun = False

    def begin() -> T:
        nonlocal has_begun
        has_begun = True
        return body()

    try:
        return comm._hold_turn(begin)
    except Exception as error:
        if not has_begun:
            comm._attribute(error, name)
        raise


@contextmanager
def timeout_of(comm: Communicator, seconds: float) -> Iterator[None]:
    """Limit the collectives that run meanwhile, in any thread. Other work keeps its timeout."""
    transport = comm._open()
    transport.timeout = seconds
    try:
        yield
    finally:
        transport.timeout = comm.timeout


def with_timeout(comm: Communicator, name: str, seconds: float, body: Callable[[], T]) -> T:
    """Give the collectives of `body` a timeout of their own."""
    return in_one_turn(comm, name, timeout_of(comm, seconds)(body))


def leave_transfers_at_exit(comm: Communicator) -> None:
    """For an interface whose programs may end with a receive that nobody answers."""
    comm._awaits_transfers = False


def take_turns(owner: Any, comm: Communicator) -> None:
    """Have `owner`'s methods keep their order in `comm`, whichever communicator submits them."""
    owner._takes_turns_in = comm


def run_on_gpu(owner: Any, device: int) -> None:
    """Have `owner`'s submitted methods count as GPU calls, whatever their arguments."""
    owner._runs_on_gpu = device


def await_turn(comm: Communicator) -> None:
    """Let the collectives that were submitted earlier run first."""
    comm._await_turn()


def has_turn(comm: Communicator) -> bool:
    """Whether this thread is in a submitted collective's callback, which holds up later ones."""
    return comm._has_turn()


def abort(comm: Communicator) -> None:
    """Release the peers, since this rank will not make a call that they count on."""
    comm._abort()


def drop(comm: Communicator, *, waits_for_gpus: bool = False) -> None:
    """Close without waiting for any peer. Submitted calls that are unfinished fail."""
    comm._drop(math.inf) if waits_for_gpus else comm._drop()


def light_group(
    comm: Communicator, ranks: Sequence[int], call: str = "group", label: str = ""
) -> Communicator:
    """Return a group of checked `ranks`, which takes no shared memory if there is only one."""
    if len(ranks) == 1:
        return comm._child(Alone(comm.timeout), ranks)
    return comm._group(ranks, call, label)


def inner_group(comm: Communicator, ranks: Sequence[int]) -> Communicator:
    """Return a group that ends with `comm`."""
    comm._adopt(group := light_group(comm, ranks))
    return group


def first_on_host(comm: Communicator) -> int:
    return min(comm._open().neighbours, default=comm.rank)


def serve(comm: Communicator, on_error: Callable[[Exception], None]) -> None:
    """Keep `comm` for an interface whose programs may abandon requests, errors and all.

    Its futures have only the core's methods, which makes them cheaper.
    """
    comm._on_error, comm._is_ending, comm._has_bare_futures = on_error, True, True


def served() -> list[Communicator]:
    return [it for it in list(shutdown.enrolled) if isinstance(it, Communicator) and it._on_error]


def mark_if_blank(comm: Communicator) -> int | None:
    """Return a number, which all members have only if it is as good as new on all.

    Return None if it has carried a message, which could still be on its way, or is in use.
    """
    return comm._mark()


def let_go(comm: Communicator) -> None:
    """Close it now, or else leave it to its unfinished requests."""
    if comm._is_idle():
        comm._drop()


def finish_submitted(comm: Communicator) -> None:
    comm._finish_submitted()


def sums_in_rank_order(comm: Communicator, on_gpu: bool) -> bool:
    """Return whether float sums are sure to be the fold in rank order."""
    return comm._gpus.exact_order or (not on_gpu and comm.local_size == comm.size)
