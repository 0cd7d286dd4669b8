"""Where a kernel runs when one of its arrays is on a GPU."""

from contextlib import AbstractContextManager
from typing import Any

from distops import cuda
from distops.arrays import Kind, on_gpu, place_name


def one_gpu(kind: Kind, **arrays: Any) -> AbstractContextManager[Any]:
    """Select the device and stream of the named arrays, which must share it. Skips None."""
    given = [(name, array) for name, array in arrays.items() if array is not None]
    first_name, first = next(pair for pair in given if on_gpu(pair[1]))
    for name, array in given:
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
