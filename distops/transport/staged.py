"""GPU arrays by way of pinned host memory, where NCCL cannot serve. This waits for the stream."""

from collections.abc import Callable
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.enums import ReduceOperation
from distops.transport.contract import Counts, Transport

_AGREED = b"staged"


def pinned(shape: Shape, dtype: DType) -> Array:
    cuda.load()
    empty = import_module("cupyx").empty_pinned if prod(shape) else np.empty
    array: Array = empty(shape, dtype)
    return array


def download(array: Any) -> Array:
    copy = pinned(array.shape, array.dtype)
    if copy.nbytes:
        array.get(out=copy)
    return copy


def upload(array: Any, copy: Array) -> None:
    if copy.nbytes:
        array.set(copy)
        cuda.load().cuda.get_current_stream().synchronize()  # until then, `copy` is being read


class Staged:
    """An `Engine`."""

    def __init__(self, host: Transport) -> None:
        self._host = host

    def allreduce(self, src: Array, dst: Array, op: ReduceOperation) -> None:
        self._through(self._host.allreduce, src, dst, op)

    def scan(self, src: Array, dst: Array, op: ReduceOperation, exclusive: bool) -> None:
        self._through(self._host.scan, src, dst, op, exclusive)

    def reduce_scatter(self, src: Array, dst: Array, op: ReduceOperation, counts: Counts) -> None:
        self._through(self._host.reduce_scatter, src, dst, op, counts)

    def allgather(self, src: Array, dst: Array | None, counts: Counts, root: int | None) -> None:
        self._through(self._host.allgather, src, dst, counts, root)

    def broadcast(self, src: Array | None, dst: Array, root: int) -> None:
        self._through(self._host.broadcast, src, dst, root)

    def alltoall(self, src: Array | None, sent: Counts, dst: Array, received: Counts) -> None:
        def exchange(signature: bytes, src: Array | None, dst: Array) -> bool:
            return self._host.alltoall(signature, src, sent, dst, received)

        self._through(exchange, src, dst)

    def _through(
        self, exchange: Callable[..., bool], src: Array | None, dst: Array | None, *rest: Any
    ) -> None:
        room = None if dst is None else pinned(dst.shape, dst.dtype)
        exchange(_AGREED, None if src is None else download(src), room, *rest)
        if room is not None:
            upload(dst, room)
