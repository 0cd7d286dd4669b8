"""What a process says of itself. Communicators go by a hash of their transport's key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

COLLECTIVE, JOIN, SEND, RECEIVE = "collective", "join", "send", "receive"

# Why a process may go on, even if none of its calls can finish.
RUNNING = "running"  # its program is not waiting at all
BOUNDED = "bounded"  # in a `result` or a `wait` that has a timeout
THREAD, TIMER = "another thread", "a timer's signal handler"

Frame = tuple[str, int, str]  # a file, a line and a function


class Place(NamedTuple):
    """A process's part in one communicator. The counts only grow."""

    rank: int
    calls: int = 0  # the collectives that it has begun
    is_in_call: bool = False
    changes: int = 0  # transfers that have begun, and parts of them that have ended
    sent: dict[int, int] = {}  # noqa: RUF012  (messages posted, by peer)
    arrived: dict[int, int] = {}  # noqa: RUF012  (and read whole)


class Wait(NamedTuple):
    """An unfinished call, or one direction of a transfer."""

    kind: str
    call: str
    site: str
    comm: int
    peers: Sequence[int]  # in `comm`. Any one serves a receive, and a collective leaves them out.
    # A collective's number; a tag; or what tells a join from others, until all have come to it.
    number: int | None
    is_awaited: bool  # a thread of the program is blocked until it ends
    awaited_at: str = ""


class Message(NamedTuple):
    comm: int
    peer: int
    number: int  # among that pair's, from 1
    tag: int
    site: str


class Facts(NamedTuple):
    rank: int  # in the job
    size: int
    places: dict[int, Place]
    members: dict[int, Sequence[int]]  # the job's ranks, for each communicator that it waits in
    waits: list[Wait]
    exits: list[list[int]]  # the program goes on once all the waits of any one have ended
    excuse: str
    # The rest may change while the process stands still.
    version: int  # of the fields above
    ages: list[float]  # of each wait, in seconds
    lefts: list[float]  # until its timeout
    polls: list[int]  # how often each thread that waits has looked
    # The rest is given only when asked for.
    sent: list[Message]
    unexpected: list[Message]
    inside: str  # the collective that the program is at work in
    line: str  # the innermost of the program's own that its main thread is at
    stacks: list[list[Frame]]  # of the threads that are not waiting, the main one's last

    @property
    def state(self) -> tuple[Any, ...]:
        return self[: self._fields.index("version")]

    @property
    def awaited(self) -> list[Wait]:
        return [wait for wait in self.waits if wait.is_awaited]

    def encode(self) -> tuple[Any, ...]:
        """Return it as plain data."""
        lists: Any = {name: [*map(tuple, getattr(self, name))] for name in _LISTS}
        places: Any = {comm: tuple(place) for comm, place in self.places.items()}
        return tuple(self._replace(places=places, **lists))

    @classmethod
    def decode(cls, plain: tuple[Any, ...]) -> "Facts":
        self = cls(*plain)
        lists: Any = {
            name: [*map(kind._make, getattr(self, name))] for name, kind in _LISTS.items()
        }
        places = {comm: Place._make(place) for comm, place in self.places.items()}
        return self._replace(places=places, **lists)


_LISTS: dict[str, Any] = {"waits": Wait, "sent": Message, "unexpected": Message}
