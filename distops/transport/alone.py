"""The transport of a rank that has no peer, for engines. It holds no thread and no segment."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import NoReturn

from distops import job
from distops._core import Fault, Presence
from distops.errors import CollectiveTimeout, PeerLostError
from distops.transport import failures


class Alone:
    name = "alone"
    rank = local_rank = only_thread = 0
    size = local_size = 1
    neighbours: Sequence[int] = (0,)
    local_peers: Sequence[int] = neighbours
    channel = network = None
    is_usable = True

    def __init__(self, timeout: float) -> None:
        self.key, self.timeout = job.new_nonce(), timeout
        self._failure: PeerLostError | CollectiveTimeout | None = None

    def poll(self, peers: Iterable[int]) -> dict[int, Presence]:
        # A copy leaves nothing half done, so only GPU work, which polls, is affected.
        if self._failure:
            raise copy(self._failure)
        return {}

    def subgroup(self, members: Sequence[int], label: str = "") -> "Alone":
        return Alone(self.timeout)

    def shrink(self, is_busy: Callable[[], bool]) -> NoReturn:
        raise failures.none_lost()

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        self._failure = self._failure or error or failures.of(fault, ranks, self.timeout)

    def close(self) -> None:
        """There is nothing to give back."""
