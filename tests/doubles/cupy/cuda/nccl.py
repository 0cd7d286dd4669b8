"""NCCL between real processes, with its own arithmetic and its own ways of waiting.

A call returns once it is on its stream, and stays there until its peers have made theirs or the
communicator is aborted. Only connecting holds up the host: in the constructor, in the first
collective, and in the first transfer in each direction between two ranks. So does `destroy`, until
the host's other ranks have ended the communicator too. Those in one group wait side by side.

Where NCCL would hang or corrupt memory, as when counts differ, this raises `NcclError`: at once
if it can, or else when the host next waits for the device. That includes calls from two threads at
once on a device, ending a communicator under a running call, and ranks that launch the calls that
they share in different orders.
"""

import functools
import operator
import os
import threading
import weakref
from collections import namedtuple
from contextlib import ExitStack, contextmanager, suppress

import numpy

from cupy import _devices, _memory, _rules, _streams, _wire

available = True

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_DTYPES = dict(enumerate(("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "bfloat16")))
_OPS = dict(enumerate((numpy.add, numpy.multiply, numpy.fmax, numpy.fmin, numpy.add)))
_CUDA_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE = 1, 4, 5
_ERRORS = {
    1: "NCCL_ERROR_UNHANDLED_CUDA_ERROR",
    2: "NCCL_ERROR_SYSTEM_ERROR",
    3: "NCCL_ERROR_INTERNAL_ERROR",
    4: "NCCL_ERROR_INVALID_ARGUMENT",
    5: "NCCL_ERROR_INVALID_USAGE",
    6: "NCCL_ERROR_REMOTE_ERROR",
}
_ID_BYTES = 128
_FAR_SIDE = {"send": "recv", "recv": "send", "ring": "ring"}

_Call = namedtuple("_Call", "name stream count dtype")
# On the stream, all of a group's steps are taken stage by stage, so that none waits for another.
_Step = namedtuple("_Step", "owner name key connections stages")
_hooks = []  # of rig.before_nccl
_communicators = weakref.WeakSet()


class _Group(threading.local):
    def __init__(self):
        self.depth, self.steps, self.destroyed = 0, [], []


_group = _Group()


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


def _require(condition, status, reason):
    if not condition:
        error = NcclError(status)
        error.add_note(reason)
        raise error


@contextmanager
def _inside(device, owner):
    """A call whose peer has gone will never launch, so it is in nobody's way."""
    with _rules.running(device, owner) as (call, others):
        is_alone = all(other.is_lost() for other in others)
        _require(is_alone, _INVALID_USAGE, f"two threads call NCCL at once on device {device}")
        yield call


def get_version():
    return 22703


def get_build_version():
    return get_version()


def get_unique_id():
    return os.urandom(_ID_BYTES)


def groupStart():
    _group.depth += 1


def groupEnd():
    _require(_group.depth, _INVALID_USAGE, "not in a group")
    _group.depth -= 1
    if not _group.depth and _group.steps:
        steps, _group.steps = _group.steps, []
        with _inside(steps[0].owner._device, steps[0].owner) as call:
            _connect(steps, call)
            _launch(steps)
    if not _group.depth and _group.destroyed:
        owners, _group.destroyed = _group.destroyed, []
        _destroy(owners)


def _destroy(owners):
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(owner._ending("destroy"))
            _streams.synchronize("NcclCommunicator.destroy", owner._work)
            for peer in owner._neighbours:
                owner._wire.put(peer, "destroy")
        for owner in owners:
            owner._wire.await_all(owner._neighbours, "destroy")


def _report_order():
    error = NcclError(_INVALID_USAGE)
    error.add_note("the ranks launch their calls in different orders")
    _streams._faults.append(error)


def _launch(steps):
    for watch in _streams.watches:
        watch.launches.append([step.name for step in steps])
    for owner in dict.fromkeys(step.owner for step in steps):  # each has a kernel of its own
        own = [step for step in steps if step.owner is owner]
        number, notice = owner._launches.number()
        for peer, side in (connection for step in own for connection in step.connections):
            if peer != owner._rank:
                owner._launches.note_own(peer, side, number)
                owner._wire.put(peer, "launch", (_FAR_SIDE[side], notice))
        _streams.enqueue(functools.partial(_take_steps, own), *{step.key for step in own})
        owner._work = [flag for step in own for flag in _streams.ahead_of(step.key)]


def _connect(steps, call):
    wanted = [(step.owner, *connection) for step in steps for connection in step.connections]
    for owner in {step.owner for step in steps}:
        sends, receives = (wanted.count((owner, owner._rank, side)) for side in ("send", "recv"))
        _require(sends == receives, _INVALID_USAGE, "a send to self needs its recv in one group")
    new = [entry for entry in dict.fromkeys(wanted) if entry[1:] not in entry[0]._connected]
    for owner, peer, side in new:
        owner._connected.add((peer, side))
        owner._wire.put(peer, f"connect {side}")
    for owner, peer, side in new:
        call.is_lost = functools.partial(owner._wire.gone.__contains__, peer)
        try:
            owner._wire.take(peer, f"connect {_FAR_SIDE[side]}")
        except _wire.Closed:
            raise NcclError(3) from None


def _take_steps(steps):
    with suppress(_wire.Closed), numpy.errstate(all="ignore"):
        for stage in range(3):
            for step in steps:
                if stage in step.stages:
                    step.stages[stage]()


def _dtype(datatype):
    _require(datatype in _DTYPES, _INVALID_ARGUMENT, f"invalid type {datatype}")
    if datatype == NCCL_BFLOAT16:
        import ml_dtypes  # noqa: F401
    return numpy.dtype(_DTYPES[datatype])


def _fold(rows, op):
    """Reduce as a ring does: each share starts at another rank, and every step is rounded."""
    size, dtype = len(rows), rows[0].dtype
    if op == NCCL_AVG and dtype.kind not in "iu":
        rows = [row * dtype.type(1 / size) for row in rows]
    shares = [numpy.array_split(row, size) for row in rows]
    rings = ([shares[(last + 1 + hop) % size][last] for hop in range(size)] for last in range(size))
    total = numpy.concatenate([functools.reduce(_OPS[op], ring) for ring in rings])
    if op == NCCL_AVG and dtype.kind in "iu":
        return (total - numpy.fmod(total, size)) // size
    return total


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        if not (isinstance(commId, bytes) and len(commId) == _ID_BYTES):
            raise TypeError("commId must be the bytes that get_unique_id returned")
        _require(0 <= rank < ndev, _INVALID_ARGUMENT, f"invalid rank {rank} of {ndev}")
        self._rank, self._size, self._device = rank, ndev, _devices.current()
        self._enter("init")
        self._launches = _rules.Launches(self._device, self._refuse_order, _report_order)
        self._connected, self._work, self._async_error = set(), [], 0
        handlers = {"launch": self._launches.note_theirs}
        self._wire = _wire.Wire(f"nccl-double-{commId[:16].hex()}", rank, ndev, handlers)
        self._is_open = True
        place = os.environ.get("NCCL_HOSTID"), _devices.number_on_machine(self._device)
        for peer in range(ndev):
            self._wire.put(peer, "place", place)
        places = [self._wire.take(peer, "place") for peer in range(ndev)]
        self._neighbours = [peer for peer in range(ndev) if places[peer][0] == place[0]]
        if len(set(places)) < ndev and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            self._close()
            _require(False, _INVALID_USAGE, "Duplicate GPU detected")
        _communicators.add(self)

    @property
    def comm(self):
        return id(self) if self._is_open else 0

    def destroy(self):
        groupStart()
        _group.destroyed += [self] * self._is_open
        groupEnd()

    def abort(self):
        if self._is_open:
            with self._ending("abort"):
                pass

    @contextmanager
    def _ending(self, how):
        with _rules.running(self._device, self) as (_, others):
            is_free = all(other.owner is not self and other.is_lost() for other in others)
            _require(is_free, _INVALID_USAGE, f"{how} under another thread's running call")
            for watch in _streams.watches:
                watch.endings.append(how)
            yield
            self._close()

    def _close(self):
        self._is_open = False
        self._wire.close()

    def _refuse_order(self):
        """End the kernels, which on a GPU could wait for each other for ever."""
        self._async_error = _INVALID_USAGE
        self._wire.stop_waiting()

    def _enter(self, name):
        with _inside(self._device, self):
            for hook in list(_hooks):
                hook(name)

    def _check_open(self):
        _require(self._is_open, _INVALID_ARGUMENT, "comm argument is NULL")

    def check_async_error(self):
        with _inside(self._device, self):
            self._check_open()
        _require(not self._async_error, self._async_error, "reported by the network")

    def device_id(self):
        self._check_open()
        return self._device

    def rank_id(self):
        self._check_open()
        return self._rank

    def size(self):
        self._check_open()
        return self._size

    def _begin(self, name, count, datatype, stream, peer=0, op=NCCL_SUM):
        self._enter(name)
        self._check_open()
        if operator.index(count) < 0:
            raise OverflowError("can't convert negative value to size_t")
        _require(0 <= peer < self._size, _INVALID_ARGUMENT, f"invalid root or peer {peer}")
        _require(op in _OPS, _INVALID_ARGUMENT, f"invalid reduction operation {op}")
        call = _Call(name, operator.index(stream), count, _dtype(datatype))
        for watch in _streams.watches:
            watch.nccl_calls.append(call)
        return call

    def _buffer(self, address, count, dtype):
        address, size = operator.index(address), count * dtype.itemsize
        if not size:
            return numpy.empty(0, dtype)
        memory = _memory.find(address, size)
        is_ours = memory and memory.device_id == self._device
        _require(is_ours, _INVALID_ARGUMENT, f"{size} bytes are not on device {self._device}")
        _require(address % dtype.itemsize == 0, _CUDA_ERROR, "misaligned address")
        return _memory.bytes_of(memory)[address - memory.ptr :][:size].view(dtype)

    def _submit(self, call, connections, stages):
        with _devices.Device(self._device):
            step = _Step(self, call.name, _streams.key_of(call.stream), connections, stages)
        groupStart()
        _group.steps.append(step)
        groupEnd()

    def _collective(self, call, sent, received, combine, *, terms=(), in_place_at=0):
        """Every rank gets all ranks' `sent`, and `combine`s them into `received`."""
        is_in_place = received.ctypes.data - sent.ctypes.data == in_place_at * call.dtype.itemsize
        is_apart = not numpy.may_share_memory(sent, received)
        _require(is_in_place or is_apart, _INVALID_ARGUMENT, "buffers overlap, but not in place")
        ours, peers = (call.name, call.count, call.dtype.name, *terms), range(self._size)

        def post():
            for peer in peers:
                self._wire.put(peer, "collective", (ours, sent.tobytes()))

        def finish():
            calls, rows = zip(*(self._wire.take(peer, "collective") for peer in peers), strict=True)
            _require(set(calls) == {ours}, _INVALID_USAGE, f"the ranks' calls differ: {calls}")
            if received.size:
                received[:] = combine([numpy.frombuffer(row, call.dtype) for row in rows])

        if call.count:  # NCCL drops an empty collective
            self._submit(call, [(peer, "ring") for peer in peers], {0: post, 1: finish})

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        call = self._begin("allReduce", count, datatype, stream, op=op)
        buffers = (self._buffer(address, count, call.dtype) for address in (sendbuf, recvbuf))
        self._collective(call, *buffers, lambda rows: _fold(rows, op), terms=[op])

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        call = self._begin("reduce", count, datatype, stream, root, op)
        sent = self._buffer(sendbuf, count, call.dtype)
        received = self._buffer(recvbuf, count * (root == self._rank), call.dtype)
        self._collective(call, sent, received, lambda rows: _fold(rows, op), terms=[op, root])

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        call = self._begin("broadcast", count, datatype, stream, root)
        sent = self._buffer(sendbuff, count * (root == self._rank), call.dtype)
        received = self._buffer(recvbuff, count, call.dtype)
        self._collective(call, sent, received, operator.itemgetter(root), terms=[root])

    def bcast(self, buff, count, datatype, root, stream):
        self.broadcast(buff, buff, count, datatype, root, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        call = self._begin("reduceScatter", recvcount, datatype, stream, op=op)
        sent = self._buffer(sendbuf, recvcount * self._size, call.dtype)
        received = self._buffer(recvbuf, recvcount, call.dtype)
        start = self._rank * recvcount

        def combine(rows):
            return _fold(rows, op)[start : start + recvcount]

        self._collective(call, sent, received, combine, terms=[op], in_place_at=start)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        call = self._begin("allGather", count, datatype, stream)
        sent = self._buffer(sendbuf, count, call.dtype)
        received = self._buffer(recvbuf, count * self._size, call.dtype)
        self._collective(call, sent, received, numpy.concatenate, in_place_at=-self._rank * count)

    def send(self, sendbuf, count, datatype, peer, stream):
        call = self._begin("send", count, datatype, stream, peer)
        sent = self._buffer(sendbuf, count, call.dtype)
        stages = {
            0: lambda: self._wire.put(peer, "transfer", sent.tobytes()),
            2: lambda: self._wire.take(peer, "receipt"),
        }
        self._submit(call, [(peer, "send")], stages)

    def recv(self, recvbuf, count, datatype, peer, stream):
        call = self._begin("recv", count, datatype, stream, peer)
        received = self._buffer(recvbuf, count, call.dtype)

        def finish():
            data = self._wire.take(peer, "transfer")
            self._wire.put(peer, "receipt")
            sizes = f"{len(data)} bytes were sent to a recv of {received.nbytes}"
            _require(len(data) == received.nbytes, _INVALID_USAGE, sizes)
            received[:] = numpy.frombuffer(data, call.dtype)

        self._submit(call, [(peer, "recv")], {1: finish})
