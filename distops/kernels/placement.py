"""Where a kernel runs when one of its arrays is on a GPU."""

from contextlib import AbstractContextManager
from typing import Any

from distops import cuda
from distops.arrays import Kind, on_gpu, place_name


def one_gpu(kind: Kind, **arrays: Any) -> AbstractContextManager[Any]:
    """Select the device and stream of the named arrays, which must share it. Skips None."""
    first_name, first = next((n, x) for n, x in arrays.items() if x is not None and on_gpu(x))
    for name, array in arrays.items():
        if array is None or array is first:
            continue
        if not on_gpu(array):
            raise TypeError(
                f"{name} is {place_name(False)}, but {first_name} is {place_name(True)}. "
                "Move one of them."
            )
        if array.device.id != first.device.id:
            raise ValueError(
                f"{name} is on GPU {array.device.id}, but {first_name} is on GPU "
                f"{first.device.id}. Move one of them."
            )
    return cuda.beside(first, kind)
