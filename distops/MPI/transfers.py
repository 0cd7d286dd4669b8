"""A communicator's sends, receives and probes."""

# mypy: disable-error-code="empty-body"

import warnings
from typing import Any, Literal, NoReturn

from distops import _core
from distops.MPI import environment
from distops.MPI.constants import ANY_SOURCE, ANY_TAG
from distops.MPI.context import CommBase
from distops.MPI.declarations import Timing, Verb, immediate, native, persistent, renamed
from distops.MPI.errors import ERR_BUFFER, Exception, refusal
from distops.MPI.messages import Message
from distops.MPI.pickling import pickle
from distops.MPI.requests import Request
from distops.MPI.status import Status

Spec = Any  # a buffer, or a list of one with its count, displacement and datatype


class Transfers(CommBase):
    __slots__ = ()

    _dumps: Any = pickle.dumps
    _loads: Any = pickle.loads

    @native(Verb.SEND)
    def Send(self, buf: Spec, dest: int, tag: int = 0) -> None: ...

    @native(Verb.BSEND)
    def Bsend(self, buf: Spec, dest: int, tag: int = 0) -> None: ...

    @native(Verb.SSEND)
    def Ssend(self, buf: Spec, dest: int, tag: int = 0) -> None: ...

    Rsend = renamed(Send, "Rsend")
    Isend, Ibsend = immediate(Send), immediate(Bsend)
    Issend, Irsend = immediate(Ssend), immediate(Rsend)
    Send_init, Bsend_init = persistent(Send), persistent(Bsend)
    Ssend_init, Rsend_init = persistent(Ssend), persistent(Rsend)

    @native(Verb.RECV)
    def Recv(
        self, buf: Spec, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None: ...

    @native(Verb.RECV, timing=Timing.IMMEDIATE)
    def Irecv(self, buf: Spec, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request: ...

    Recv_init = persistent(Irecv, "Recv_init")

    @native(Verb.SENDRECV)
    def Sendrecv(
        self,
        sendbuf: Spec,
        dest: int,
        sendtag: int = 0,
        recvbuf: Spec = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None: ...

    @native(Verb.SENDRECV, timing=Timing.IMMEDIATE)
    def Isendrecv(
        self,
        sendbuf: Spec,
        dest: int,
        sendtag: int = 0,
        recvbuf: Spec = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request: ...

    @native(Verb.SENDRECV_REPLACE)
    def Sendrecv_replace(
        self,
        buf: Spec,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None: ...

    @native(Verb.SENDRECV_REPLACE, timing=Timing.IMMEDIATE)
    def Isendrecv_replace(
        self,
        buf: Spec,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request: ...

    @native(Verb.PROBE)
    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Literal[True]: ...

    @native(Verb.PROBE, timing=Timing.IMMEDIATE)
    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool: ...

    @native(Verb.MPROBE)
    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message: ...

    @native(Verb.MPROBE, timing=Timing.IMMEDIATE)
    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None: ...

    probe, iprobe, mprobe, improbe = renamed(Probe, "probe"), Iprobe, Mprobe, Improbe

    @native(Verb.SEND)
    def send(self, obj: Any, dest: int, tag: int = 0) -> None: ...

    @native(Verb.BSEND)
    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None: ...

    @native(Verb.SSEND)
    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None: ...

    isend, ibsend, issend = immediate(send), immediate(bsend), immediate(ssend)

    # An object gets the room that it needs, so these leave the buffer that they are given alone.
    @native(Verb.RECV)
    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any: ...

    @native(Verb.RECV, timing=Timing.IMMEDIATE)
    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request: ...

    @native(Verb.SENDRECV)
    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any: ...

    def Psend_init(self, *args: object, **kwargs: object) -> NoReturn:
        raise refusal("partitioned transfers")

    Precv_init = Psend_init

    def Attach_buffer(self, buf: Any) -> None:
        self._live("Attach_buffer").send_buffer.attach(buf)

    def Detach_buffer(self) -> Any:
        return self._live("Detach_buffer").send_buffer.detach()

    Flush_buffer = staticmethod(environment.Flush_buffer)
    Iflush_buffer = staticmethod(environment.Iflush_buffer)

    def _check_attached(self, nbytes: int) -> None:
        """So that a program that is tested here also runs on MPI."""
        buffers = environment.send_buffer, self._live("Bsend").send_buffer
        if nbytes > (room := max(each.room() for each in buffers)):
            raise Exception(
                ERR_BUFFER,
                f"the message has {nbytes} bytes, and the attached buffer {max(room, 0)}. Call "
                "MPI.Attach_buffer with one that holds it.",
            )

    def _matched(self, taken: _core.Request) -> Message:
        return Message._of(taken, self._loads)

    def _warn_of_buffer(self) -> None:
        """`recv(0)` looks as if it named the source."""
        warnings.warn(
            "an object needs no receive buffer. Leave it out, and name source=.", stacklevel=2
        )
