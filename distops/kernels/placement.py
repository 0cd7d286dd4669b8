"""Where a kernel runs when one of its arrays is on a GPU."""

from contextlib import AbstractContextManager
from typing import Any

from distops import cuda
from distops.arrays import Kind, on_gpu, place_name


def one_gpu(kind: Kind, **arrays: Any) -> AbstractContextManager[Any]:
    """Select the device and stream of the named arrays, which must share it. Skips None."""
    device, first = -1, ""
    for name, array in arrays.items():
        if array is None:
            continue
        if not on_gpu(array):
            other = next(name for name, x in arrays.items() if x is not None and on_gpu(x))
            raise TypeError(
                f"{name} is {place_name(False)}, but {other} is {place_name(True)}. "
                "Move one of them."
            )
        if not first:
            device, first = array.data.device_id, name
        elif array.data.device_id != device:
            raise ValueError(
                f"{name} is on GPU {array.data.device_id}, but {first} is on GPU {device}. "
                "Move one of them."
            )
    return cuda.selected(device, kind)
