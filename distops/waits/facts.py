"""What a process says of itself. Communicators go by a hash of their transport's key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

COLLECTIVE, JOIN, SEND, RECEIVE = "collective", "join", "send", "receive"

# Why a process may go on, even if none of its calls can finish.
RUNNING = "running"  # its program is not waiting at all
BOUNDED = "bounded"  # in a `result` or a `wait` that has a timeout
THREAD, TIMER = "another thread", "a timer's signal handler"

_LONG_TAG = 1 << 62  # kBigTag in csrc/comm/transfer.h: from here on a tag is only a hash

Link = tuple[int, int | None]  # a communicator, and a peer in it or None for all
Frame = tuple[str, int, str]  # a file, a line and a function


def tag_text(tag: int) -> str:
    return str(tag) if tag < _LONG_TAG else "(a long one)"


class Place(NamedTuple):
    """A process's part in one communicator. The counts only grow."""

    rank: int
    calls: int = 0  # the collectives that it has begun
    is_in_call: bool = False
    posted: int = 0  # transfers
    sent: dict[int, int] = {}  # noqa: RUF012  (messages posted, by peer)
    finished: dict[int, int] = {}  # noqa: RUF012  (those of them that have left)
    arrived: dict[int, int] = {}  # noqa: RUF012  (those read whole)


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
    is_receipt: bool = False  # the receive by which a synchronous send hears that it is over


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
    version: int  # of `state`
    ages: list[float]  # of each wait, in seconds
    lefts: list[float]  # until its timeout
    polls: dict[int, int]  # the looks of each waiting thread, and of each communicator's transfers
    # The rest is given only when asked for.
    sent: Sequence[Message] = ()
    unexpected: Sequence[Message] = ()
    inside: str = ""  # the collective that the program is at work in
    line: str = ""  # the innermost of the program's own that its main thread is at, unless it waits
    is_at_work: bool = False  # its main thread waits neither in distops nor for other threads
    stacks: Sequence[list[Frame]] = ()  # of the threads that are not waiting, the main one's last
    # If a timeout has just taken it out of a wait: the age of its facts then, and those, encoded.
    before_timeout: tuple[float, Any] | None = None

    @property
    def state(self) -> object:
        """What only its program changes, or the end of a wait that holds its program up."""
        posted = {comm: place.posted for comm, place in self.places.items()}
        exits = [[self.waits[at] for at in waits] for waits in self.exits]
        return self.excuse, exits, self.awaited, posted

    @property
    def links(self) -> dict[Link, object]:
        """What else changes, as calls in the background move on with ranks that can."""
        links: dict[Link, object] = {}
        for comm, place in self.places.items():
            links[comm, None] = place.calls, place.is_in_call
            for peer in place.sent.keys() | place.arrived.keys():
                links[comm, peer] = (
                    place.sent.get(peer),
                    place.finished.get(peer),
                    place.arrived.get(peer),
                )
        reads = {
            (w.comm, w.peers[0] if len(w.peers) == 1 else None)
            for w in self.waits
            if w.kind == RECEIVE
        }
        return links | {link: (links.get(link), "is read") for link in reads}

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
