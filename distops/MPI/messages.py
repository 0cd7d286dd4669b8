"""The messages that a matched probe has taken, and that only its caller can receive."""

from typing import Any, Self

from distops import _core
from distops.errors import in_call
from distops.MPI import place
from distops.MPI.complaints import judge_message
from distops.MPI.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from distops.MPI.errors import ERR_REQUEST, null_handle
from distops.MPI.handles import Handle, predefine
from distops.MPI.requests import Outcome, Request
from distops.MPI.status import Status

__all__ = ["MESSAGE_NO_PROC", "MESSAGE_NULL", "Message"]


class Message(Handle):
    _fields = ("_outcome", "_loads")
    _outcome: Outcome | None  # whose value is the data, and the code of its elements
    _loads: Any

    @classmethod
    def _of(cls, taken: _core.Request, loads: Any) -> Self:
        if taken.src is None:
            return cls(MESSAGE_NO_PROC)
        self = cls()
        self._outcome = Outcome(taken.src, taken.tag, taken._nbytes, taken._result)
        self._loads = loads
        return self

    @classmethod
    def Probe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self:
        return cls(comm.Mprobe(source, tag, status))

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self | None:
        message = comm.Improbe(source, tag, status)
        return None if message is None else cls(message)

    probe, iprobe = Probe, Iprobe

    def _take(self, call: str) -> Outcome:
        if (outcome := self._outcome) is None:
            raise null_handle(ERR_REQUEST, f"Message.{call}", self)
        if not self._is_constant():
            self._outcome = None
        return outcome

    def Irecv(self, buf: Any) -> Request:
        if self._outcome and self._outcome.value:
            (data, code), source = self._outcome.value, self._outcome.src or 0

            def judge(typemap: _core.TypeMap | None, room: int) -> None:
                self._take("Recv")
                judge_message(typemap, room, len(data), code, source)

            outcome = self._outcome
            try:
                _core.unpack(buf, data, judge)
            except Exception as error:
                raise in_call(error, "Message.Recv", place.rank()) from None
            return Request._of(outcome)
        return Request._of(self._take("Recv"))

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self.Irecv(buf).Wait(status)

    def irecv(self) -> Request:
        return Request._of(self._take("recv"), self._loads)

    def recv(self, status: Status | None = None) -> Any:
        return self.irecv().wait(status)


MESSAGE_NULL = predefine(Message(), "MESSAGE_NULL")
MESSAGE_NO_PROC = predefine(Message(), "MESSAGE_NO_PROC")
MESSAGE_NO_PROC._outcome = Outcome(PROC_NULL, ANY_TAG)
