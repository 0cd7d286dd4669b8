"""The exceptions. Bad arguments are plain ValueError and TypeError."""

from collections.abc import Iterable


class DistopsError(Exception):
    """The base of every error that is not a bad argument."""


class MismatchError(DistopsError):
    """The ranks made different calls. Nothing was written and the communicator still works."""


class _AbsentRanksError(DistopsError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class PeerLostError(_AbsentRanksError):
    """`ranks` died, exited, closed or were interrupted. The communicator is broken."""


class CollectiveTimeout(_AbsentRanksError, TimeoutError):
    """`ranks` did not arrive within the timeout. The communicator is broken."""

    # The ranks of the whole job that were not waiting themselves. None if the ranks were not asked.
    held_up_by: list[int] | None = None


class DeadlockError(CollectiveTimeout):
    """The call waits for `ranks`, which can never make their part. The communicator is broken."""


BROKEN = (PeerLostError, CollectiveTimeout)


class BackendUnavailable(DistopsError):
    """A library or device that the call needs is missing. The message gives the cure."""


class RankError(DistopsError):
    """`rank` of a spawned job failed first. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def is_secondary(error: BaseException) -> bool:
    """Tell whether another rank may be the cause of `error`, which then shows no fault of its own.

    A lost peer and a mismatch are such errors, and so is one raised `from` them, unless they arose
    while the rank was handling an error of its own. One that merely arose in their handler is not.
    """
    return bool(secondary_roots(error))


def secondary_roots(error: BaseException) -> list[BaseException]:
    """Return the lost peers' and mismatches' errors that make `error` secondary, or none."""
    unjudged, seen, roots = [error], set(), list[BaseException]()
    while unjudged:
        if id(error := unjudged.pop()) in seen:  # causes can form a loop
            continue
        seen.add(id(error))
        if isinstance(error, PeerLostError | MismatchError):
            roots.append(error)
            # Their own causes and suppressed contexts are the library's business.
            if error.__context__ is not None and not error.__suppress_context__:
                unjudged.append(error.__context__)
        elif isinstance(error, BaseExceptionGroup):
            unjudged += error.exceptions
        elif error.__cause__ is not None:
            unjudged.append(error.__cause__)
        else:
            return []
    return roots


_OF_ARGUMENTS = (ValueError, TypeError, OverflowError, MemoryError, BufferError)


def in_call(error: Exception, call: str, rank: int | None = None) -> Exception:
    """Return `error`, naming the call and the rank if it is ours or about a bad argument.

    Checks describe only the value and the rule, so that any call can share them.
    """
    if type(error) in _OF_ARGUMENTS or isinstance(error, DistopsError):
        place = call if rank is None else f"{call} on rank {rank}"
        error.args = (f"{place}: {error}",)
    return error


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 0, 2 and 3"."""
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
