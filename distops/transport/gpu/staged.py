"""GPU arrays by way of pinned host memory, where NCCL cannot serve. This waits for the stream."""

from collections.abc import Callable
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.enums import Reduction
from distops.transport.contract import Counts, Engine


def pinned(shape: Shape, dtype: DType) -> Array:
    cuda.load()
    empty = import_module("cupyx").empty_pinned if prod(shape) else np.empty
    array: Array = empty(shape, dtype)
    return array


def download(array: Any) -> Array:
    copy = pinned(array.shape, array.dtype)
    if copy.nbytes:
        cuda.to_host(array, copy)
    return copy


def upload(array: Any, copy: Array) -> None:
    if copy.nbytes:
        array.set(copy)
        cuda.load().cuda.get_current_stream().synchronize()  # until then, `copy` is being read


class Staged:
    """An `Engine`."""

    def __init__(self, host: Engine) -> None:
        self._host = host

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        _through(self._host.allreduce, src, dst, op)

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        _through(self._host.scan, src, dst, op, exclusive)

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        _through(self._host.reduce_scatter, src, dst, op, counts)

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        _through(self._host.allgather, src, dst, counts, sender, receiver)

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        _through(lambda src, dst: self._host.alltoall(src, sent, dst, received), src, dst)


def _through(exchange: Callable[..., None], src: Array, dst: Array, *rest: Any) -> None:
    room = pinned(dst.shape, dst.dtype)
    exchange(download(src), room, *rest)
    upload(dst, room)
