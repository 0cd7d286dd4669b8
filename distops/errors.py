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


class BackendUnavailable(DistopsError):
    """A library or device that the call needs is missing. The message gives the cure."""


class RankError(DistopsError):
    """`rank` of a spawned job failed first. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def in_call(error: Exception, call: str, rank: int | None = None) -> Exception:
    """Return `error`, naming the call and the rank if it is ours or about a bad argument.

    Checks describe only the value and the rule, so that any call can share them.
    """
    if type(error) in (ValueError, TypeError) or isinstance(error, DistopsError):
        place = call if rank is None else f"{call} on rank {rank}"
        error.args = (f"{place}: {error}",)
    return error


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 0, 2 and 3"."""
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
