"""One rank's part in one collective: agreeing on it, or finding out why the ranks do not."""

import marshal
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from distops.arrays import as_int
from distops.comm.callsite import call_site
from distops.comm.mismatch import Account, mismatch_error
from distops.errors import DistopsError
from distops.transport.contract import Transport

T = TypeVar("T")
Facts = dict[str, Any]

# A collective is a function of a Call and the user's arguments. It returns straight after its last
# exchange, with a function that gives the result, so an error in it always finds the peers waiting.
Deliver = Callable[[], Any]


def encode(data: Any) -> bytes:
    # Later versions mark shared and interned objects, so equal data could give different bytes.
    return marshal.dumps(data, 2)


class Call:
    def __init__(self, transport: Transport, name: str) -> None:
        self.transport = transport
        self.rank, self.size = transport.rank, transport.size
        self._name = name
        self._facts: Facts = {}
        self._signature = b""
        self._peers_wait = True

    def run(self, collective: Callable[..., Deliver], *arguments: Any) -> Any:
        self.transport.enter(self._name)
        try:
            deliver = collective(self, *arguments)
        except Exception as error:
            if self._peers_wait:
                self._refuse(error)
            raise
        except BaseException:
            self.transport.abandon()
            raise
        return deliver()

    def sign(self, equal: Facts, shown: Facts | None = None) -> None:
        """State what must be equal on all ranks, and what else a mismatch should show."""
        self._signature = encode((self._name, equal))
        self._facts = equal | shown if shown else equal

    def exchange(self, method: Callable[..., T | None], *arguments: Any) -> T:
        """Call a method of the transport, and raise MismatchError if the ranks disagree."""
        result = self._guarded(method, self._signature, *arguments)
        if not result:
            self.disagree()
        return result

    def agree(self, note: Any = None) -> list[Any]:
        """Return every rank's note, which is plain data."""
        return [marshal.loads(each) for each in self.exchange(self.transport.agree, encode(note))]

    def disagree(self, **shown: Any) -> NoReturn:
        """Raise MismatchError. All ranks must have reached this verdict."""
        self._facts = self._facts | shown
        raise mismatch_error(self._accounts(None))

    def as_rank(self, value: Any, argument: str = "root") -> int:
        return as_rank(value, self.size, argument)

    def _refuse(self, error: Exception) -> None:
        """Take part as a rank with bad arguments, so that the peers are not left waiting."""
        with suppress(DistopsError):  # this rank's own error says more than a broken transport
            self._guarded(self.transport.agree, b"refusal", b"")
            self._accounts(f"{type(error).__name__}: {error}")

    def _accounts(self, refusal: str | None) -> list[Account]:
        self._peers_wait = False
        own = Account(self._name, self._facts, call_site(), refusal)
        notes = self._guarded(self.transport.agree, b"accounts", encode(tuple(own)))
        return [Account(*marshal.loads(note)) for note in notes or ()]

    def _guarded(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return method(*arguments)
        except BaseException:
            self._peers_wait = False
            self.transport.abandon()
            raise


def as_rank(value: Any, size: int, argument: str) -> int:
    rank = as_int(value, argument)
    if not 0 <= rank < size:
        raise ValueError(
            f"{argument} is {rank}, but this communicator has only ranks 0 to {size - 1}. "
            "Use a rank of the communicator that the call is made on."
        )
    return rank
