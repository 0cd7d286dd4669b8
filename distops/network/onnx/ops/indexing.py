"""Ops on indices."""

import numpy as np

from distops.arrays import Array
from distops.cuda import to_host
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.spec import Spec, can_be_equal


class FromFront(Op):
    """Indices, counted from the front of the lengths in the second input, which broadcast.

    One that is out of range is an error. On a GPU the host waits to know, since CuPy would wrap it.
    """

    kind = "from_front"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        if dtype.kind != "i":
            raise TypeError(f"indices has dtype {dtype}. Cast it to int64.")
        return (Spec(np.dtype(np.int64), shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        arrays = setting.arrays

        def count_from_front(indices: Array, lengths: Array, out: Array) -> None:
            arrays.add(indices, lengths * (indices < 0), out=out)
            if (is_outside := (out < 0) | (out >= lengths)).any():
                pairs = np.broadcast_arrays(to_host(indices), to_host(lengths))
                index, length = (x[to_host(is_outside)][0] for x in pairs)
                raise ValueError(f"index {index} is outside an axis of length {length}.")

        return count_from_front


class ScatterND(Op):
    """Its inputs are data, indices and updates."""

    kind = "scatter_nd"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        data, indices, updates = inputs
        shape = (*indices.shape[:-1], *data.shape[indices.shape[-1] :])
        if updates.dtype != data.dtype or not can_be_equal(updates.shape, shape):
            raise ValueError(
                f"updates is {updates}, but data of {data} and indices of shape {indices.shape} "
                f"need {data.dtype} {shape}."
            )
        return (Spec(data.dtype, data.shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        columns = [(..., axis) for axis in range(inputs[1].shape[-1])]

        def scatter(data: Array, indices: Array, updates: Array, out: Array) -> None:
            out[...] = data
            out[tuple(indices[column] for column in columns)] = updates

        return scatter
