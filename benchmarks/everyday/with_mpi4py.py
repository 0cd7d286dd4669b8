"""Each form in plain mpi4py, as a practised user would write it, and in every way that can win.

A way takes the `MPI` module and returns the call. Whatever stays the same from call to call is made
beforehand: results, scratch space, datatypes, buffer descriptions. SUM and root 0 are the defaults.
"""

import weakref
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.everyday.slot import Call, Slot

Floats = NDArray[np.float32]


def _floats(MPI: Any, x: Floats) -> tuple[memoryview, Any]:
    """Given a bare array, mpi4py would ask NumPy for a buffer and look up its type on each call."""
    return x.data, MPI.FLOAT


def _like(MPI: Any, x: Floats) -> tuple[Floats, tuple[memoryview, Any]]:
    """Return a new contiguous array, and its description."""
    new = np.zeros(x.shape, x.dtype)
    return new, _floats(MPI, new)


def _started(MPI: Any, requests: list[Any], result: object) -> Call:
    start, wait = MPI.Prequest.Startall, MPI.Request.Waitall

    def call() -> object:
        start(requests)
        wait(requests)
        return result

    for request in requests:
        weakref.finalize(call, request.Free)
    return call


def iallreduce(MPI: Any, slot: Slot) -> Call:
    iallreduce, send = MPI.COMM_WORLD.Iallreduce, _floats(MPI, slot.x)
    out, receive = _like(MPI, slot.x)

    def call() -> object:
        iallreduce(send, receive).Wait()
        return out

    return call


def persistent_allreduce(MPI: Any, slot: Slot) -> Call:
    out, receive = _like(MPI, slot.x)
    return _started(MPI, [MPI.COMM_WORLD.Allreduce_init(_floats(MPI, slot.x), receive)], out)


def iallreduce_buckets(MPI: Any, slot: Slot) -> Call:
    iallreduce, wait, in_place = MPI.COMM_WORLD.Iallreduce, MPI.Request.Waitall, MPI.IN_PLACE
    buffers = [_floats(MPI, bucket) for bucket in slot.x]

    def call() -> object:
        wait([iallreduce(in_place, buffer) for buffer in buffers])
        return slot.x

    return call


def persistent_buckets(MPI: Any, slot: Slot) -> Call:
    init = MPI.COMM_WORLD.Allreduce_init
    return _started(MPI, [init(MPI.IN_PLACE, _floats(MPI, bucket)) for bucket in slot.x], slot.x)


def packed_allreduce(MPI: Any, slot: Slot) -> Call:
    """The predefined operations take no derived datatype, so packing is the only way."""
    allreduce, x = MPI.COMM_WORLD.Allreduce, slot.x
    (packed, send), (out, receive) = _like(MPI, x), _like(MPI, x)

    def call() -> object:
        packed[...] = x
        allreduce(send, receive)
        return out

    return call


def packed_broadcast(MPI: Any, slot: Slot) -> Call:
    bcast, x = MPI.COMM_WORLD.Bcast, slot.x
    packed, buffer = _like(MPI, x)

    def send() -> object:
        packed[...] = x
        bcast(buffer)
        return x

    def receive() -> object:
        bcast(buffer)
        x[...] = packed
        return x

    return receive if MPI.COMM_WORLD.rank else send


def vector_broadcast(MPI: Any, slot: Slot) -> Call:
    bcast, x = MPI.COMM_WORLD.Bcast, slot.x
    block = MPI.FLOAT.Create_vector(*x.shape, x.strides[0] // x.itemsize).Commit()
    buffer = x.base.data, 1, block

    def call() -> object:
        bcast(buffer)
        return x

    return call


def allgatherv(MPI: Any, slot: Slot) -> Call:
    world, kind = MPI.COMM_WORLD, MPI.FLOAT
    allgather, allgatherv = world.Allgather, world.Allgatherv
    mine, counts = array("i", [0]), array("i", [0] * world.size)
    send_count, receive_counts = (mine, MPI.INT), (counts, MPI.INT)
    out = np.zeros(slot.most * world.size, np.float32)
    memory = out.data

    def call() -> object:
        x = slot.x
        mine[0] = len(x)
        allgather(send_count, receive_counts)
        allgatherv((x, kind), (memory, counts, kind))
        return out[: sum(counts)]

    return call


def alltoallv(MPI: Any, slot: Slot) -> Call:
    world, kind, integer = MPI.COMM_WORLD, MPI.FLOAT, MPI.INT
    alltoall, alltoallv = world.Alltoall, world.Alltoallv
    theirs = array("i", [0] * world.size)
    receive_counts = theirs, integer
    out = np.zeros(slot.most, np.float32)
    memory = out.data

    def call() -> object:
        x, counts = slot.x
        alltoall((array("i", counts), integer), receive_counts)
        alltoallv((x, counts, kind), (memory, theirs, kind))
        return out[: sum(theirs)]

    return call


def transposed_allgather(MPI: Any, slot: Slot) -> Call:
    allgather, ranks, x = MPI.COMM_WORLD.Allgather, MPI.COMM_WORLD.size, slot.x
    stacked, receive = _like(MPI, np.stack([x] * ranks))
    send, out = _floats(MPI, x), np.tile(x, ranks)
    blocks = out.reshape(len(x), ranks, -1).swapaxes(0, 1)

    def call() -> object:
        allgather(send, receive)
        blocks[...] = stacked
        return out

    return call


def vector_allgather(MPI: Any, slot: Slot) -> Call:
    allgather, ranks, x = MPI.COMM_WORLD.Allgather, MPI.COMM_WORLD.size, slot.x
    out = np.tile(x, ranks)
    block = MPI.FLOAT.Create_vector(*x.shape, out.shape[1]).Create_resized(0, x.strides[0])
    send, receive = _floats(MPI, x), (out.data, 1, block.Commit())

    def call() -> object:
        allgather(send, receive)
        return out

    return call


def transposed_reduce_scatter(MPI: Any, slot: Slot) -> Call:
    reduce_scatter, x = MPI.COMM_WORLD.Reduce_scatter_block, slot.x
    blocks = x.reshape(len(x), MPI.COMM_WORLD.size, -1).swapaxes(0, 1)
    (stacked, send), (out, receive) = _like(MPI, blocks), _like(MPI, blocks[0])

    def call() -> object:
        stacked[...] = blocks
        reduce_scatter(send, receive)
        return out

    return call


def _flat_result(MPI: Any, slot: Slot) -> tuple[Any, tuple[memoryview, Any]]:
    """Return a dict like the input, of views of one buffer, and the buffer's description."""
    flat, start, out = np.zeros(slot.most, np.float32), 0, type(slot.x)()
    for key, leaf in slot.x.items():
        view = flat[start : start + leaf.nbytes // flat.itemsize].reshape(leaf.shape)
        start += view.size
        out[key] = view if isinstance(leaf, np.ndarray) else _torch().from_numpy(view)
    return out, _floats(MPI, flat)


def _torch() -> Any:
    import torch

    return torch


def allreduce_leaves_packed(MPI: Any, slot: Slot) -> Call:
    allreduce, in_place = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE
    out, buffer = _flat_result(MPI, slot)
    views = list(out.values())

    def call() -> object:
        for view, leaf in zip(views, slot.x.values(), strict=True):
            view[...] = leaf
        allreduce(in_place, buffer)
        return out

    return call


def allreduce_tensors_packed(MPI: Any, slot: Slot) -> Call:
    allreduce, in_place = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE
    out, buffer = _flat_result(MPI, slot)
    views, copy = list(out.values()), _torch()._foreach_copy_  # as PyTorch's own FSDP packs

    def call() -> object:
        copy(views, list(slot.x.values()))
        allreduce(in_place, buffer)
        return out

    return call


def allreduce_each_leaf(MPI: Any, slot: Slot) -> Call:
    allreduce, kind = MPI.COMM_WORLD.Allreduce, MPI.FLOAT
    out, _ = _flat_result(MPI, slot)
    buffers = [_floats(MPI, np.asarray(view)) for view in out.values()]

    def call() -> object:
        for leaf, receive in zip(slot.x.values(), buffers, strict=True):
            allreduce((leaf, kind), receive)
        return out

    return call


def allreduce_metrics(MPI: Any, slot: Slot) -> Call:
    allreduce, in_place, kind = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.DOUBLE

    def call() -> object:
        metrics = slot.x
        values = array("d", metrics.values())
        allreduce(in_place, (values, kind))
        return dict(zip(metrics, values, strict=True))

    return call


def _through_cells(method: Callable[..., None], slot: Slot, cells: Any, kind: Any) -> Call:
    """Pass a number through the first of two cells, and take the result from the second."""
    send, receive = (memoryview(cells)[:1], kind), (memoryview(cells)[1:], kind)

    def call() -> object:
        cells[0] = slot.x
        method(send, receive)
        return cells[1]

    return call


def allreduce_float(MPI: Any, slot: Slot) -> Call:
    return _through_cells(MPI.COMM_WORLD.Allreduce, slot, array("d", [0, 0]), MPI.DOUBLE)


def allreduce_numpy_scalar(MPI: Any, slot: Slot) -> Call:
    return _through_cells(MPI.COMM_WORLD.Allreduce, slot, np.zeros(2, np.float32), MPI.FLOAT)


def allreduce_pickled(MPI: Any, slot: Slot) -> Call:
    allreduce = MPI.COMM_WORLD.allreduce
    return lambda: allreduce(slot.x)


def allreduce_by_dlpack(MPI: Any, slot: Slot) -> Call:
    allreduce, in_place, kind = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.FLOAT

    def call() -> object:
        allreduce(in_place, (slot.x, kind))
        return slot.x

    return call


def allreduce_by_numpy(MPI: Any, slot: Slot) -> Call:
    allreduce, in_place, kind = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.FLOAT

    def call() -> object:
        allreduce(in_place, (slot.x.numpy(), kind))
        return slot.x

    return call


def exscan_array(MPI: Any, slot: Slot) -> Call:
    """Rank 0's result is undefined. These MPIs leave its zeros alone, which the check confirms."""
    exscan, send = MPI.COMM_WORLD.Exscan, _floats(MPI, slot.x)
    out, receive = _like(MPI, slot.x)

    def call() -> object:
        exscan(send, receive)
        return out

    return call


def exscan_int(MPI: Any, slot: Slot) -> Call:
    return _through_cells(MPI.COMM_WORLD.Exscan, slot, array("q", [0, 0]), MPI.INT64_T)


def bcast_pickled(MPI: Any, slot: Slot) -> Call:
    bcast = MPI.COMM_WORLD.bcast
    return lambda: bcast(slot.x)


def bcast_pkl5(MPI: Any, slot: Slot) -> Call:
    from mpi4py.util import pkl5

    bcast = pkl5.Intracomm(MPI.COMM_WORLD).bcast
    return lambda: bcast(slot.x)


def allgather_pickled(MPI: Any, slot: Slot) -> Call:
    """The records hold no arrays, so pkl5 has nothing to gain."""
    allgather = MPI.COMM_WORLD.allgather
    return lambda: allgather(slot.x)


def ping_pong(MPI: Any, slot: Slot) -> Call:
    send, recv, mine = MPI.COMM_WORLD.Send, MPI.COMM_WORLD.Recv, _floats(MPI, slot.x)
    out, theirs = _like(MPI, slot.x)

    def ping() -> object:
        send(mine, 1)
        recv(theirs, 1)
        return out

    def pong() -> object:
        recv(theirs, 0)
        send(mine, 0)
        return out

    return pong if MPI.COMM_WORLD.rank else ping


def sendrecv(MPI: Any, slot: Slot) -> Call:
    sendrecv, peer, send = MPI.COMM_WORLD.Sendrecv, 1 - MPI.COMM_WORLD.rank, _floats(MPI, slot.x)
    out, receive = _like(MPI, slot.x)

    def call() -> object:
        sendrecv(send, peer, 0, receive, peer)
        return out

    return call


def isend_irecv(MPI: Any, slot: Slot) -> Call:
    world, send = MPI.COMM_WORLD, _floats(MPI, slot.x)
    isend, irecv, peer = world.Isend, world.Irecv, 1 - world.rank
    out, receive = _like(MPI, slot.x)

    def call() -> object:
        received = irecv(receive, peer)
        isend(send, peer).Wait()
        received.Wait()
        return out

    return call


def persistent_exchange(MPI: Any, slot: Slot) -> Call:
    world, peer, send = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank, _floats(MPI, slot.x)
    out, receive = _like(MPI, slot.x)
    return _started(MPI, [world.Recv_init(receive, peer), world.Send_init(send, peer)], out)


def packed_halo(MPI: Any, slot: Slot) -> Call:
    sendrecv, peer, grid = MPI.COMM_WORLD.Sendrecv, 1 - MPI.COMM_WORLD.rank, slot.x
    left_halo, left_edge, *_, right_edge, right_halo = grid.T
    (edge, send), (halo, receive) = _like(MPI, left_edge), _like(MPI, left_halo)

    def call() -> object:
        edge[...] = right_edge
        sendrecv(send, peer, 0, receive, peer)
        left_halo[...] = halo
        edge[...] = left_edge
        sendrecv(send, peer, 0, receive, peer)
        right_halo[...] = halo
        return grid

    return call


def vector_halo(MPI: Any, slot: Slot) -> Call:
    sendrecv, peer, grid = MPI.COMM_WORLD.Sendrecv, 1 - MPI.COMM_WORLD.rank, slot.x
    rows, columns = grid.shape
    column = MPI.FLOAT.Create_vector(rows, 1, columns).Commit()
    left_halo, left_edge, *_, right_edge, right_halo = (
        (grid.reshape(-1)[first:].data, 1, column) for first in range(columns)
    )

    def call() -> object:
        sendrecv(right_edge, peer, 0, left_halo, peer)
        sendrecv(left_edge, peer, 0, right_halo, peer)
        return grid

    return call


def split_free(MPI: Any, slot: Slot) -> Call:
    split, key = MPI.COMM_WORLD.Split, -MPI.COMM_WORLD.rank

    def call() -> object:
        group = split(0, key)
        rank = group.rank
        group.Free()
        return rank

    return call


WAYS: dict[str, list[Callable[[Any, Slot], Call]]] = {
    "background-allreduce": [iallreduce, persistent_allreduce],
    "background-buckets": [iallreduce_buckets, persistent_buckets],
    "strided-allreduce": [packed_allreduce],
    "strided-broadcast": [packed_broadcast, vector_broadcast],
    "uneven-allgather": [allgatherv],
    "uneven-alltoall": [alltoallv],
    "axis-allgather": [transposed_allgather, vector_allgather],
    "axis-reduce-scatter": [transposed_reduce_scatter],
    "nested-dict": [allreduce_leaves_packed, allreduce_each_leaf],
    "nested-ordered": [allreduce_leaves_packed, allreduce_each_leaf],
    "nested-state-dict": [allreduce_tensors_packed, allreduce_each_leaf],
    "nested-metrics": [allreduce_metrics],
    "scalar-python": [allreduce_float, allreduce_pickled],
    "scalar-numpy": [allreduce_numpy_scalar],
    "tensor-allreduce": [allreduce_by_dlpack, allreduce_by_numpy],
    "exscan-array": [exscan_array],
    "exscan-int": [exscan_int],
    "object-broadcast": [bcast_pickled, bcast_pkl5],
    "object-allgather": [allgather_pickled],
    "ping-pong": [ping_pong],
    "sendrecv": [sendrecv],
    "background-exchange": [isend_irecv, persistent_exchange],
    "strided-halo": [packed_halo, vector_halo],
    "split-close": [split_free],
}
