"""Sends and receives of GPU arrays. Messages on the host arrange what NCCL then moves.

NCCL has no tags, and its kernels spin until the peer's run. So nothing is enqueued until both ranks
are there. The sender's request to send has its place among the pair's messages, and is matched as
any is. The receiver answers each as it arrives, in order, with one of:

    clear    the receive is enqueued, so enqueue the send;
    connect  start a link with this NCCL id, say when it is ready, and wait for another answer;
    stage    NCCL cannot join us, so send the data itself through the host.

Each side of a transfer is a generator, which yields the futures that it waits for.
"""

import itertools
import marshal
import threading
from collections import defaultdict
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distops import cuda
from distops.arrays import Array, Kind, Shape, as_kind, as_out, is_plain, may_overlap, on_gpu, plain
from distops.dtypes import DType
from distops.transport.contract import abort
from distops.transport.gpu import staged
from distops.transport.gpu.nccl_link import Link
from distops.transport.gpu.sites import Site, obstacle
from distops.transport.gpu.streams import Selection, gpu_arrays, mark, placed
from distops.transport.gpu.transport import GpuTransport

_ANSWER, _READY, _DATA = -1, -2, -3  # tags, which no receive of the program's can match

Steps = Generator[Future[Any], Any, Any]
Control = Callable[[Any, int, int], Future[Any]]  # takes an `x` or an `out`, a peer and a tag


class _Message(NamedTuple):
    data: Array  # in host memory if it was staged
    kind: Kind
    filled: Any = None  # the event after which it may be read
    is_for_its_receive: bool = False  # it is `out`, or lies where the result should


class _Receive(NamedTuple):
    out: Any
    x: Any  # of a sendrecv
    selection: Selection | None


class Rendezvous:
    def __init__(self, gpu: GpuTransport, send: Control, recv: Control) -> None:
        self._gpu, self._send, self._recv = gpu, send, recv
        self._site = cache(Site.of)
        self._links: dict[tuple[bool, int, int, int], Link] = {}
        self._numbers: defaultdict[int, itertools.count[int]] = defaultdict(itertools.count)
        # By direction, peer and number. Each side of a transfer begins once the last one is over.
        self._over: dict[tuple[bool, int, int], Future[None]] = {}
        self._messages: dict[tuple[int, int], Future[_Message]] = {}

    def request_to_send(
        self, x: Any, kind: Kind, dst: int, selection: Selection
    ) -> tuple[bytes, Future[Any]]:
        """Return the request, and the future of a function that orders the stream after it."""
        is_own = dst == self._gpu.host.rank
        with placed(self._gpu, kind, [(x, kind)], selection):
            data, filled = x.copy() if is_own else plain(x), mark()

        def order_after(event: Any) -> None:
            with placed(self._gpu, kind, [(x, kind)], selection):
                cuda.load().cuda.get_current_stream().wait_event(event)

        def steps() -> Steps:
            event = yield from self._send_data(data, kind, filled, dst, selection)
            return event and (lambda: order_after(event))

        request = marshal.dumps((number := next(self._numbers[dst]), *self._site(x.device.id)))
        sent: Future[Any] = Future()
        if is_own:
            self._message(dst, number).set_result(_Message(data, kind, filled))
            sent.set_result(None)
        else:
            _drive(self._in_order(True, dst, number, steps()), sent)
        return request, sent

    def answer(
        self, layout: tuple[DType, Shape, Kind], src: int, request: bytes, *receive: Any
    ) -> None:
        """`receive` is the one that has taken the message, or else any other, with no `out`."""
        number, *site = marshal.loads(request)
        steps = self._receive_data(layout, src, Site(*site), _Receive(*receive))
        _drive(self._in_order(False, src, number, steps), self._message(src, number))

    def finish(
        self,
        sent: Future[Any] | None,
        taken: tuple[int, bytes] | None,
        result: Any,
        error: Exception | None,
        *receive: Any,
    ) -> Future[Any]:
        """Return the outcome of a call whose messages on the host have come and gone."""

        def steps() -> Steps:
            order_after_send = sent and (yield sent)
            if taken:
                key = taken[0], marshal.loads(taken[1])[0]
                message = yield self._message(*key)
                del self._messages[key]
            if order_after_send:  # only now, or a ring's receives would wait for its sends
                order_after_send()
            if error:
                raise error
            return self._deliver(message, _Receive(*receive)) if taken else result

        _drive(steps(), outcome := Future[Any]())
        return outcome

    def _message(self, src: int, number: int) -> Future[_Message]:
        return self._messages.setdefault((src, number), Future())

    def _in_order(self, sends: bool, peer: int, number: int, steps: Steps) -> Steps:
        own = self._over.setdefault((sends, peer, number), Future())
        if number:
            yield self._over.setdefault((sends, peer, number - 1), Future())
            del self._over[sends, peer, number - 1]
        try:
            result = yield from steps
        except BaseException:
            abort(self._gpu.host)  # the peer counts on this side
            raise
        own.set_result(None)
        return result

    def _send_data(
        self, data: Any, kind: Kind, filled: Any, dst: int, selection: Selection
    ) -> Steps:
        """Give the event after which `data` may be overwritten, if that is not now."""
        while data.size:
            what, theirs, name = marshal.loads((yield self._recv(None, dst, _ANSWER)))
            key = True, dst, data.device.id, theirs
            if what == "connect":
                link = self._links[key] = Link(self._gpu.watchdog, key[2], dst, name, sends=True)
                yield self._started(link)
                yield self._tell(dst, _READY)
                continue
            with placed(self._gpu, kind, [(data, kind)], selection):
                if what == "clear":
                    return self._links[key].move(data, filled)
                copy = staged.download(data)
            self._gpu.warned = True  # by the receiver
            yield self._send(copy, dst, _DATA)
            break
        return None

    def _receive_data(
        self, layout: tuple[DType, Shape, Kind], src: int, theirs: Site, receive: _Receive
    ) -> Steps:
        dtype, shape, kind = layout
        if 0 in shape:
            return _Message(np.empty(shape, dtype), kind)
        outs = gpu_arrays(receive.out)
        with placed(self._gpu, kind, outs, receive.selection, receive.x) as device:
            reason = obstacle({src: theirs, self._gpu.host.rank: self._site(device)})
            room = staged.pinned(shape, dtype) if reason else _room_for(shape, dtype, receive)
            free = mark()
        if reason:
            self._gpu.warn_of_staging(reason)
            yield self._tell(src, _ANSWER, "stage", device, b"")
            yield self._recv(room, src, _DATA)
            return _Message(room, kind)
        if (key := (False, src, device, theirs.device)) not in self._links:
            name = cuda.load_nccl().get_unique_id()
            self._links[key] = Link(self._gpu.watchdog, device, src, name, sends=False)
            yield self._tell(src, _ANSWER, "connect", device, name)
            yield self._recv(None, src, _READY)
        with placed(self._gpu, kind, [(room, kind)], receive.selection):
            filled = self._links[key].move(room, free)
        yield self._tell(src, _ANSWER, "clear", device, b"")
        return _Message(room, kind, filled, receive.out is not _UNMATCHED)

    def _deliver(self, message: _Message, receive: _Receive) -> Any:
        cupy, data, out = cuda.load(), message.data, receive.out
        hint = data if message.is_for_its_receive else receive.x
        with placed(self._gpu, message.kind, gpu_arrays(out), receive.selection, hint) as device:
            stream = cupy.cuda.get_current_stream()
            if message.filled:
                stream.wait_event(message.filled)
            if not message.is_for_its_receive:
                data = cupy.empty(data.shape, data.dtype)
                (cupy.copyto if on_gpu(message.data) else staged.upload)(data, message.data)
            if out is not None:
                view = as_out(out, data.shape, data.dtype, gpu=True)
                if not may_overlap(view, data):
                    cupy.copyto(view, data)
            self._gpu.watchdog.follow(device, stream, (), (message, data))
            return as_kind(data, message.kind) if out is None else out

    def _tell(self, peer: int, tag: int, *content: Any) -> Future[Any]:
        return self._send(marshal.dumps(content), peer, tag)

    def _started(self, link: Link) -> Future[None]:
        started: Future[None] = Future()

        def wait() -> None:
            try:
                self._gpu.watchdog.wait_for(link.start)
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(None)

        threading.Thread(target=wait, name="distops NCCL", daemon=True).start()
        return started


_UNMATCHED = ...  # the `out` of a request that no receive has taken yet


def _room_for(shape: Shape, dtype: DType, receive: _Receive) -> Array:
    """Return `out` itself, if NCCL can write it."""
    with suppress(TypeError, ValueError):
        view = as_out(receive.out, shape, dtype, gpu=True)
        if is_plain(view) and not any(may_overlap(view, x) for x, _ in gpu_arrays(receive.x)):
            return view
    room: Array = cuda.load().empty(shape, dtype)
    return room


def _drive(steps: Steps, outcome: Future[Any]) -> None:
    def resume(done: Future[Any] | None = None) -> None:
        try:
            error = done and done.exception()
            awaited = steps.throw(error) if error else steps.send(done and done.result())
        except StopIteration as stop:
            outcome.set_result(stop.value)
        except BaseException as raised:
            outcome.set_exception(raised)
            if not isinstance(raised, Exception):
                raise
        else:
            awaited.add_done_callback(resume)

    resume()
