"""Each form in distops, as its manual would write it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.everyday.slot import Call, Slot

if TYPE_CHECKING:  # the peers' ranks import this file too, and have no native core
    from distops import Communicator


def background_allreduce(comm: Communicator, slot: Slot) -> Call:
    submit, allreduce, x, out = comm.submit, comm.allreduce, slot.x, np.empty_like(slot.x)
    return lambda: submit(allreduce, x, out=out).result()


def background_buckets(comm: Communicator, slot: Slot) -> Call:
    submit, allreduce, buckets = comm.submit, comm.allreduce, slot.x

    def call() -> object:
        for future in [submit(allreduce, bucket, out=bucket) for bucket in buckets]:
            future.result()
        return buckets

    return call


def allreduce_to_out(comm: Communicator, slot: Slot) -> Call:
    allreduce, x, out = comm.allreduce, slot.x, slot.x.copy()
    return lambda: allreduce(x, out=out)


def allreduce_in_place(comm: Communicator, slot: Slot) -> Call:
    allreduce = comm.allreduce
    return lambda: allreduce(slot.x, out=slot.x)


def allreduce(comm: Communicator, slot: Slot) -> Call:
    allreduce = comm.allreduce
    return lambda: allreduce(slot.x)


def allreduce_leaves(comm: Communicator, slot: Slot) -> Call:
    """Into one result that is kept from call to call, as the peers' is."""
    allreduce, out = comm.allreduce, comm.allreduce(slot.x)
    return lambda: allreduce(slot.x, out=out)


def broadcast_in_place(comm: Communicator, slot: Slot) -> Call:
    broadcast, x = comm.broadcast, slot.x
    return lambda: broadcast(x, out=x)


def uneven_allgather(comm: Communicator, slot: Slot) -> Call:
    allgather = comm.allgather
    return lambda: allgather(slot.x)


def uneven_alltoall(comm: Communicator, slot: Slot) -> Call:
    alltoall = comm.alltoall

    def call() -> object:
        x, counts = slot.x
        return alltoall(x, counts=counts)

    return call


def axis_allgather(comm: Communicator, slot: Slot) -> Call:
    allgather, x, out = comm.allgather, slot.x, np.tile(slot.x, comm.size)
    return lambda: allgather(x, axis=1, out=out)


def axis_reduce_scatter(comm: Communicator, slot: Slot) -> Call:
    reduce_scatter, x, out = comm.reduce_scatter, slot.x, np.hsplit(slot.x, comm.size)[0].copy()
    return lambda: reduce_scatter(x, axis=1, out=out)


def exscan_array(comm: Communicator, slot: Slot) -> Call:
    scan, x, out = comm.scan, slot.x, np.empty_like(slot.x)
    return lambda: scan(x, exclusive=True, out=out)


def exscan_int(comm: Communicator, slot: Slot) -> Call:
    scan = comm.scan
    return lambda: scan(slot.x, exclusive=True)


def object_broadcast(comm: Communicator, slot: Slot) -> Call:
    broadcast_object = comm.broadcast_object
    return lambda: broadcast_object(slot.x)


def object_allgather(comm: Communicator, slot: Slot) -> Call:
    allgather_object = comm.allgather_object
    return lambda: allgather_object(slot.x)


def ping_pong(comm: Communicator, slot: Slot) -> Call:
    send, recv, x, out = comm.send, comm.recv, slot.x, np.empty_like(slot.x)

    def ping() -> object:
        send(x, 1)
        recv(1, out=out)
        return out

    def pong() -> object:
        recv(0, out=out)
        send(x, 0)
        return out

    return pong if comm.rank else ping


def sendrecv(comm: Communicator, slot: Slot) -> Call:
    sendrecv, x, out, peer = comm.sendrecv, slot.x, np.empty_like(slot.x), 1 - comm.rank
    return lambda: sendrecv(x, peer, peer, out=out)


def background_exchange(comm: Communicator, slot: Slot) -> Call:
    submit, send, recv = comm.submit, comm.send, comm.recv
    x, out, peer = slot.x, np.empty_like(slot.x), 1 - comm.rank

    def call() -> object:
        received = submit(recv, peer, out=out)
        submit(send, x, peer).result()
        return received.result()

    return call


def strided_halo(comm: Communicator, slot: Slot) -> Call:
    sendrecv, grid, peer = comm.sendrecv, slot.x, 1 - comm.rank
    left_halo, left_edge, *_, right_edge, right_halo = grid.T

    def call() -> object:
        sendrecv(right_edge, peer, peer, out=left_halo)
        sendrecv(left_edge, peer, peer, out=right_halo)
        return grid

    return call


def split_close(comm: Communicator, slot: Slot) -> Call:
    split, key = comm.split, -comm.rank

    def call() -> int:
        group = split(0, key)
        assert group is not None
        rank = group.rank
        group.close()
        return rank

    return call


CALLS: dict[str, Callable[[Communicator, Slot], Call]] = {
    "background-allreduce": background_allreduce,
    "background-buckets": background_buckets,
    "strided-allreduce": allreduce_to_out,
    "strided-broadcast": broadcast_in_place,
    "uneven-allgather": uneven_allgather,
    "uneven-alltoall": uneven_alltoall,
    "axis-allgather": axis_allgather,
    "axis-reduce-scatter": axis_reduce_scatter,
    "nested-dict": allreduce_leaves,
    "nested-ordered": allreduce_leaves,
    "nested-state-dict": allreduce_leaves,
    "nested-metrics": allreduce,
    "scalar-python": allreduce,
    "scalar-numpy": allreduce,
    "tensor-allreduce": allreduce_in_place,
    "exscan-array": exscan_array,
    "exscan-int": exscan_int,
    "object-broadcast": object_broadcast,
    "object-allgather": object_allgather,
    "ping-pong": ping_pong,
    "sendrecv": sendrecv,
    "background-exchange": background_exchange,
    "strided-halo": strided_halo,
    "split-close": split_close,
}
