"""Sends and receives of GPU arrays. Messages on the host arrange what NCCL then moves.

NCCL has no tags, and its kernels spin until the peer's run. So nothing is enqueued until both ranks
are there. The sender's request to send has its place among the pair's messages, and is matched as
any is. The receiver answers each as it arrives, in order, with one of:

    clear    here is my stamp for the launch order. The sender replies with the one that holds.
    stage    NCCL cannot join us, so send the data itself through the host.

Each side of a transfer is a generator, which yields the futures that it waits for.
"""

import itertools
import marshal
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from distops import arrays, cuda
from distops.arrays import Array, Kind, Shape, as_array, as_out, is_plain, may_overlap, on_gpu
from distops.dtypes import DType
from distops.transport.contract import abort
from distops.transport.gpu import staged
from distops.transport.gpu.background import Background, GpuSide, Held
from distops.transport.gpu.launch_order import order_of
from distops.transport.gpu.nccl_link import Link, Move
from distops.transport.gpu.placement import choose_device
from distops.transport.gpu.promise import Awaited, Promise
from distops.transport.gpu.sites import Site, obstacle
from distops.transport.gpu.streams import Leaf, gpu_leaves, mark
from distops.transport.gpu.transport import GpuTransport

_ANSWER, _STAMP, _DATA = -1, -2, -3  # tags, which no receive of the program's can match
_UNMATCHED = ...  # the `out` of a request that no receive has taken yet

Steps = Generator[Awaited, Any, Any]
Control = Callable[[Any, int, int], Awaited]  # takes an `x` or an `out`, a peer and a tag


class _Message(NamedTuple):
    data: Array  # in host memory if it was staged
    kind: Kind
    filled: Any = None  # the event after which it may be read
    is_for_its_receive: bool = False  # it lies on the device where the result should
    held: Held | None = None  # by the link that fills it


class _Receive(NamedTuple):
    out: Any
    x: Any  # of a sendrecv
    background: Background | None


class Rendezvous:
    def __init__(self, side: GpuSide, gpu: GpuTransport, send: Control, recv: Control) -> None:
        self._side, self._gpu, self._send, self._recv = side, gpu, send, recv
        self._site = cache(Site.of)
        self._links: dict[tuple[int, int, int], Link] = {}
        self._numbers: defaultdict[int, itertools.count[int]] = defaultdict(itertools.count)
        # By direction, peer and number. Each side of a transfer is arranged after the last one's.
        self._over: dict[tuple[bool, int, int], Promise] = {}
        self._messages: dict[tuple[int, int], Promise] = {}

    def request_to_send(
        self, x: Any, kind: Kind, dst: int, background: Background
    ) -> tuple[bytes, Promise, Callable[[], None]]:
        """Return the request, the future of the send's launch, and what to call once it is posted.

        Awaiting the answer any sooner would take in the peer's request before the receive of a
        sendrecv is there for it.
        """
        is_own = dst == self._gpu.host.rank
        device = self._gpu.last_device = x.device.id
        with cuda.beside(x, kind):
            data = x if is_plain(x) and not is_own else arrays.copy_on_gpu(x)
            filled = mark()

        def steps() -> Steps:
            held = Held([Leaf(data, kind, device)])
            arranged = self._send_data(Move("send", data, filled, held), kind, dst, background)
            if launched := (yield from self._in_order(True, dst, number, arranged)):
                background.end_after(device, kind, "link", (yield launched), held)

        request = marshal.dumps((number := next(self._numbers[dst]), *self._site(device)))
        sent = Promise()
        if is_own:
            self._message(dst, number).finish(_Message(data, kind, filled))
            return request, sent, sent.finish
        return request, sent, partial(_drive, steps(), sent)

    def answer(
        self, layout: tuple[DType, Shape, Kind], src: int, request: bytes, *receive: Any
    ) -> None:
        """`receive` is the one that has taken the message, or else any other, with no `out`."""
        number, *site = marshal.loads(request)

        def steps() -> Steps:
            arranged = self._receive_data(layout, src, Site(*site), _Receive(*receive))
            message, launched = yield from self._in_order(False, src, number, arranged)
            return message._replace(filled=(yield launched)) if launched else message

        _drive(steps(), self._message(src, number))

    def finish(
        self,
        sent: Promise | None,
        taken: tuple[int, bytes] | None,
        result: Any,
        error: Exception | None,
        *receive: Any,
    ) -> Promise:
        """Return the outcome of a call whose messages on the host have come and gone."""

        def steps() -> Steps:
            if sent:
                yield sent
            if taken:
                key = taken[0], marshal.loads(taken[1])[0]
                message = yield self._message(*key)
                del self._messages[key]
            if error:
                raise error
            return self._deliver(message, _Receive(*receive)) if taken else result

        _drive(steps(), outcome := Promise())
        return outcome

    def _message(self, src: int, number: int) -> Promise:
        return self._messages.setdefault((src, number), Promise())

    def _in_order(self, sends: bool, peer: int, number: int, steps: Steps) -> Steps:
        own = self._over.setdefault((sends, peer, number), Promise())
        if number:
            yield self._over.setdefault((sends, peer, number - 1), Promise())
            del self._over[sends, peer, number - 1]
        try:
            result = yield from steps
        except BaseException:
            abort(self._gpu.host)  # the peer counts on this side
            raise
        own.finish()
        return result

    def _send_data(self, move: Move, kind: Kind, dst: int, background: Background) -> Steps:
        """Give the future of the launch, if there is one."""
        if not move.data.size:
            return None
        what, theirs, stamp, name = marshal.loads((yield self._recv(None, dst, _ANSWER)))
        device = gpu_leaves(move.data)[0].device
        if what == "stage":
            with background.on_own_stream(device, kind, []):
                cuda.load().cuda.get_current_stream().wait_event(move.after)
                copy = staged.download(move.data)
            self._gpu.warned = True  # by the receiver
            yield self._send(copy, dst, _DATA)
            return None
        link = self._link(dst, device, theirs)
        link.learn(name)
        ticket = self._gpu.watchdog.draw(order_of(device), [dst])
        launched = self._gpu.launch_thread.submit(ticket, link.launch, move)
        ticket.fix(stamp)
        yield self._tell(dst, _STAMP, ticket.stamp, link.name)
        return launched

    def _receive_data(
        self, layout: tuple[DType, Shape, Kind], src: int, theirs: Site, receive: _Receive
    ) -> Steps:
        """Give the message, and the future of the launch that fills it, if there is one."""
        dtype, shape, kind = layout
        if 0 in shape:
            return _Message(np.empty(shape, dtype), kind), None
        is_matched = receive.out is not _UNMATCHED
        if not (is_matched and receive.background):
            selection = receive.background.selection if receive.background else None
            stand_in = Background(self._side, [], is_transfer=True, selection=selection)
            receive = receive._replace(background=stand_in)
        with self._receiving(kind, receive, receive.x) as device:
            reason = obstacle({src: theirs, self._gpu.host.rank: self._site(device)})
            room = staged.pinned(shape, dtype) if reason else _room_for(shape, dtype, receive)
            free = mark()
        if reason:
            self._gpu.warn_of_staging(reason)
            yield self._tell(src, _ANSWER, "stage", device, b"", b"")
            yield self._recv(room, src, _DATA)
            return _Message(room, kind), None
        link = self._link(src, device, theirs.device)
        ticket = self._gpu.watchdog.draw(order_of(device), [src])
        held = Held([Leaf(room, kind, device)])
        move = Move("recv", room, free, held)
        launched = self._gpu.launch_thread.submit(ticket, link.launch, move)
        yield self._tell(src, _ANSWER, "clear", device, ticket.stamp, link.name)
        stamp, name = marshal.loads((yield self._recv(None, src, _STAMP)))
        link.learn(name)
        ticket.fix(stamp)
        return _Message(room, kind, None, is_matched, held), launched

    def _deliver(self, message: _Message, receive: _Receive) -> Any:
        data, out, background = message.data, receive.out, receive.background
        assert background
        hint = data if message.is_for_its_receive else receive.x
        with self._receiving(message.kind, receive, hint) as device:
            stream = cuda.load().cuda.get_current_stream()
            if message.filled:
                stream.wait_event(message.filled)
            if message.held and gpu_leaves(data)[0].device == device:
                message.held.release()  # it was made on this stream, or is `out`
            else:
                data = arrays.empty_on_gpu(data.shape, data.dtype)
                (arrays.copy if on_gpu(message.data) else staged.upload)(data, message.data)
                self._gpu.watchdog.follow(device, stream, (), message.data)
            if out is None:
                return arrays.as_kind(data, message.kind)
            view = as_out(out, data.shape, data.dtype, gpu=True)
            if not may_overlap(view, data):
                background.await_ends(stream)  # `out` may be what this call sends
                arrays.copy(view, data)
            return out

    @contextmanager
    def _receiving(self, kind: Kind, receive: _Receive, hint: Any) -> Iterator[int]:
        """Select the transfers' stream on the device of the result, and give that device."""
        assert receive.background
        if outs := gpu_leaves(receive.out):
            _, kind, device = outs[0]
        else:
            device = choose_device(self._gpu, kind, hint, receive.background.selection)
        self._gpu.last_device = device
        with receive.background.on_own_stream(device, kind, outs), cuda.allocating_for(kind):
            yield device

    def _link(self, peer: int, device: int, its_device: int) -> Link:
        if (key := (peer, device, its_device)) not in self._links:
            link = Link(self._gpu.watchdog, device, peer, is_first=self._gpu.host.rank < peer)
            self._links.setdefault(key, link)  # the other direction may be in another thread
        return self._links[key]

    def _tell(self, peer: int, tag: int, *content: Any) -> Awaited:
        return self._send(marshal.dumps(content), peer, tag)


def _room_for(shape: Shape, dtype: DType, receive: _Receive) -> Array:
    """Return `out` itself, if NCCL can write it."""
    with suppress(TypeError, ValueError):
        view = as_out(receive.out, shape, dtype, gpu=True)
        sent = (as_array(leaf.value)[0] for leaf in gpu_leaves(receive.x))
        if is_plain(view) and not any(may_overlap(view, x) for x in sent):
            return view
    room: Array = arrays.empty_on_gpu(shape, dtype)
    return room


def _drive(steps: Steps, outcome: Promise, done: Awaited | None = None) -> None:
    """It makes no cycle of references, which would keep arrays until the collector runs."""
    error = done and done.exception()
    try:
        awaited = steps.throw(error) if error else steps.send(done and done.result())
    except StopIteration as stop:
        outcome.finish(stop.value)
    except BaseException as raised:
        outcome.finish(error=raised)
        if raised is not error and not isinstance(raised, Exception):  # Ctrl-C, in this thread
            raise
    else:
        awaited.add_done_callback(partial(_drive, steps, outcome))
