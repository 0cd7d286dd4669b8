"""Allocating an array that the host's ranks map."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from distops import dtypes
from distops._core import DIRECT_LEAST_BYTES, InnerCalls
from distops.arguments import as_int
from distops.arrays import Array
from distops.errors import name_ranks
from distops.system.memory import available_bytes
from distops.transport.contract import Transport
from distops.transport.shm.regions import RegionSetup


class _Shortage(Exception):
    """Some rank could not do its part. Every rank gets this, from the same exchange."""


def empty(call: InnerCalls, transport: Transport, shape: Any, dtype: Any) -> Array:
    shape, dtype = _as_shape(shape), dtypes.as_dtype(dtype)
    if dtype.hasobject:
        raise TypeError(
            f"dtype is {dtype}, which holds Python objects, and ranks cannot share those. Use "
            "numpy.empty."
        )
    call.sign({"shape": shape, "dtype": dtypes.encode(dtype)})
    try:
        array = _allocate(call, transport, shape, dtype)
    except _Shortage as shortage:
        call.finish()
        raise MemoryError(
            f"empty on rank {call.rank}: no room for shape {shape} of {dtype} on {shortage}. Ask "
            "for less or drop other arrays; the communicator is usable."
        ) from None
    call.finish()
    return array


def _as_shape(value: Any) -> tuple[int, ...]:
    if np.iterable(value) and not isinstance(value, str | bytes):
        shape = tuple(as_int(length, f"shape[{at}]") for at, length in enumerate(value))
    else:
        shape = (as_int(value, "shape"),)
    if any(length < 0 for length in shape):
        raise ValueError(f"shape is {shape}, which has a negative length. Use lengths from 0 up.")
    return shape


def _allocate(
    call: InnerCalls, transport: Transport, shape: tuple[int, ...], dtype: dtypes.DType
) -> Array:
    nbytes, local_peers = prod(shape) * dtype.itemsize, transport.local_peers
    if nbytes < DIRECT_LEAST_BYTES:  # no collective would use the mapping
        call.agree()
        return np.empty(shape, dtype)

    _together(call, partial(_check_room, nbytes * transport.local_size))
    arrays: list[Array] = []
    with RegionSetup(call.rank, local_peers) as setup:

        def attach() -> None:
            buffer = setup.attach(nbytes) if len(local_peers) > 1 else None
            arrays.append(np.ndarray(shape, dtype, buffer))

        notes = _together(call, setup.prepare)
        _together(call, partial(setup.deliver, notes))
        _together(call, attach)
    return arrays.pop()


def _check_room(nbytes: int) -> None:
    """The kernel never refuses shared memory: it ends some process instead."""
    if nbytes > (room := available_bytes()):
        raise MemoryError(f"the host's ranks need {nbytes:,} bytes, and {room:,} are available")


def _together(call: InnerCalls, step: Callable[[], Any]) -> list[Any]:
    """Return what `step` gave on each rank, once all have taken it."""
    note, trouble = None, None
    try:
        note = step()
    except (OSError, MemoryError) as error:
        trouble = str(error)
    notes, troubles = zip(*call.agree((note, trouble)), strict=True)
    if short := [rank for rank, each in enumerate(troubles) if each is not None]:
        raise _Shortage(f"{name_ranks(short)}: {troubles[short[0]]}")
    return list(notes)
