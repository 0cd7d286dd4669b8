"""The transport of a rank that has no peer, for engines. It holds no thread and no segment."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from distops import job
from distops._core import Gate
from distops.arrays import Array
from distops.enums import ReduceOperation
from distops.errors import DistopsError
from distops.transport import failures
from distops.transport.contract import Counts, NoExpress
from distops.transport.pieces import as_bytes


class _Express(NoExpress):
    """With no peer, these collectives are copies. An engine has checked their arguments."""

    def _fill(self, *arguments: object) -> Any:
        x, out = arguments[0], arguments[-1]
        if type(x) is not np.ndarray or type(out) is not np.ndarray:
            return NotImplemented
        out[...] = x  # a gather's `out` has one more axis, of length 1
        return out

    allreduce = reduce = reduce_scatter = _fill
    allgather = gather = broadcast = scatter = alltoall = _fill


class Alone:
    name = "alone"
    rank = local_rank = 0
    size = local_size = 1
    sharers: Sequence[int] = (0,)

    def __init__(self, timeout: float) -> None:
        self.key, self.timeout = job.new_nonce(), timeout
        self._failure: Callable[[], DistopsError] | None = None

    def express(self, gate: Gate) -> _Express:
        return _Express()

    def mailbox(self) -> None:
        """There is nobody to send to."""

    def enter(self, call: str) -> None:
        """No peer can time out and ask."""

    def agree(self, signature: bytes, note: bytes) -> list[bytes]:
        return [note]

    def allreduce(self, signature: bytes, src: Array, dst: Array, op: ReduceOperation) -> bool:
        return _copy(src, dst)

    def scan(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, exclusive: bool
    ) -> bool:
        return exclusive or _copy(src, dst)

    def reduce_scatter(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> bool:
        return _copy(src, dst)

    def allgather(
        self, signature: bytes, src: Array, dst: Array | None, counts: Counts, root: int | None
    ) -> bool:
        return _copy(src, dst)

    def broadcast(self, signature: bytes, src: Array | None, dst: Array, root: int) -> bool:
        return _copy(src, dst)

    def alltoall(
        self, signature: bytes, src: Array | None, sent: Counts, dst: Array, received: Counts
    ) -> bool:
        return _copy(src, dst)

    def subgroup(self, members: Sequence[int]) -> "Alone":
        return Alone(self.timeout)

    def shrink(self, is_busy: Callable[[], bool]) -> NoReturn:
        raise failures.none_lost()

    # An exchange leaves nothing half done here, so only GPU work, which looks out, is affected.
    def abandon(self, *, aborting: bool = False) -> None:
        self._failure = self._failure or partial(failures.abandoned, [0])

    def give_up(self) -> None:
        self._failure = self._failure or partial(failures.timed_out, [], self.timeout)

    def look_out(self, peers: Iterable[int]) -> None:
        if self._failure:
            raise self._failure()

    def close(self) -> None:
        """There is nothing to give back."""


def _copy(src: Any, dst: Any) -> bool:
    as_bytes(dst)[:] = as_bytes(src)
    return True
