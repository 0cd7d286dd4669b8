"""One rank's part in one collective: agreeing on it, or finding out why the ranks do not."""

import marshal
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

from distops.arguments import as_int
from distops.arrays import GPU_KINDS, Array, Kind, on_gpu
from distops.comm import streams
from distops.comm.callsite import call_site
from distops.comm.gpus import Gpus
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
    _beside: ExitStack | None = None

    def __init__(self, transport: Transport, name: str, gpus: Gpus) -> None:
        self.transport, self._gpus = transport, gpus
        self.rank, self.size = transport.rank, transport.size
        self._name = name
        self.facts: Facts = {}
        self.signature = b""
        self._peers_wait = True

    def run(self, collective: Callable[..., Deliver], *arguments: Any) -> Any:
        try:
            result = self._exchanges(collective, arguments)()
        except BaseException as error:
            if self._beside:
                self._beside.__exit__(type(error), error, error.__traceback__)
            raise
        if self._beside:
            self._beside.close()
        return result

    def place(self, kinds: Iterable[Kind], x: Any, out: Any, hint: Any = None) -> None:
        """If any result is on a GPU, do the rest of the call on the arrays' device and stream."""
        for kind in kinds:
            if kind in GPU_KINDS:
                found = streams.gpu_arrays(x=x, out=out)
                self._beside = ExitStack()
                self._beside.enter_context(
                    streams.beside_all(self._gpus.transport(), kind, found, hint)
                )
                return

    def teach_express(self, x: Any, op: Any) -> None:
        """Let later allreduces like this one, which is enqueued, take the GPU's express route."""
        if self._beside:
            self._gpus.express.learn(x, op, self)

    def carrier(self, array: Array) -> Any:
        """Return the transport whose exchanges take `array`."""
        return self._gpus.transport() if on_gpu(array) else self.transport

    def sign(self, equal: Facts, shown: Facts | None = None) -> None:
        """State what must be equal on all ranks, and what else a mismatch should show."""
        self.signature = encode((self._name, equal))
        self.facts = equal | shown if shown else equal

    def exchange(self, method: Callable[..., T | None], *arguments: Any) -> T:
        """Call a method of the transport, and raise MismatchError if the ranks disagree."""
        result = self._guarded(method, self.signature, *arguments)
        if not result:
            self.disagree()
        return result

    def agree(self, note: Any = None) -> list[Any]:
        """Return every rank's note, which is plain data."""
        return [marshal.loads(each) for each in self.exchange(self.transport.agree, encode(note))]

    def disagree(self, **shown: Any) -> NoReturn:
        """Raise MismatchError. All ranks must have reached this verdict."""
        self.facts = self.facts | shown
        raise mismatch_error(self._accounts(None))

    def as_rank(self, value: Any, argument: str = "root") -> int:
        return as_rank(value, self.size, argument)

    def _exchanges(self, collective: Callable[..., Deliver], arguments: Any) -> Deliver:
        self.transport.enter(self._name)
        try:
            return collective(self, *arguments)
        except Exception as error:
            if self._peers_wait:
                self._refuse(error)
            raise
        except BaseException:
            self.transport.abandon()
            raise

    def _refuse(self, error: Exception) -> None:
        """Take part as a rank with bad arguments, so that the peers are not left waiting."""
        with suppress(DistopsError):  # this rank's own error says more than a broken transport
            self._guarded(self.transport.agree, b"refusal", b"")
            self._accounts(f"{type(error).__name__}: {error}")

    def _accounts(self, refusal: str | None) -> list[Account]:
        self._peers_wait = False
        own = Account(self._name, self.facts, call_site(), refusal)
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
