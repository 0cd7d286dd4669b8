"""Where an engine keeps its tensors and runs its layers."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array, Kind, on_gpu, plain


class Device:
    """The CPU."""

    is_gpu = False
    index: int | None = None  # of the GPU
    arrays: Any = np  # the module that makes them

    def take(self, array: Array, argument: str) -> Array:
        """Return an input of a run, on this device."""
        if on_gpu(array):
            raise TypeError(
                f"{argument} is on a GPU, but the engine runs on the CPU. Copy it to the host, or "
                "build with device='cuda'."
            )
        return array

    def keep(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        return constants

    def result_kind(self, from_torch: bool) -> Kind:
        return "torch" if from_torch else "numpy"

    def selected(self, kind: Kind) -> AbstractContextManager[Any]:
        """Make this device current, with the stream of the library that results are for."""
        return nullcontext()

    def stream(self) -> int:
        """Return a number for the queue that work goes to now."""
        return 0

    def __str__(self) -> str:
        return "cpu"


class Gpu(Device):
    is_gpu = True

    def __init__(self, index: int | None) -> None:
        self.arrays = cuda.load("device='cuda'")
        if index is not None and index >= (count := cuda.device_count()):
            raise ValueError(
                f"device is 'cuda:{index}', but this rank sees {count} GPUs, numbered from 0. "
                "Use comm.device_index."
            )
        self._device = self.arrays.cuda.Device(index)
        self.index = self._device.id
        with cuda.on_device(self._device.id):
            self._sample = self.arrays.empty(1)

    def take(self, array: Any, argument: str) -> Any:
        if not on_gpu(array):
            return self.arrays.asarray(plain(array))
        if array.size and array.device.id != self._device.id:
            raise ValueError(
                f"{argument} is on cuda:{array.device.id}, but the engine runs on {self}. Move it, "
                f"or build with device='cuda:{array.device.id}'."
            )
        return array

    def keep(self, constants: Mapping[int, Array]) -> Mapping[int, Array]:
        with cuda.on_device(self._device.id):
            kept = {tensor: self.arrays.asarray(value) for tensor, value in constants.items()}
            self.arrays.cuda.get_current_stream().synchronize()  # runs may use other streams
        return kept

    def result_kind(self, from_torch: bool) -> Kind:
        return "torch-cuda" if from_torch else "cupy"

    def selected(self, kind: Kind) -> AbstractContextManager[Any]:
        return cuda.beside(self._sample, kind)

    def stream(self) -> int:
        return int(self.arrays.cuda.get_current_stream().ptr)

    def __str__(self) -> str:
        return f"cuda:{self._device.id}"


def as_device(value: Any) -> Device:
    if value == "cpu":
        return Device()
    if named := re.fullmatch(r"cuda(?::(\d+))?", str(value)):
        return Gpu(None if named[1] is None else int(named[1]))
    raise ValueError(
        f"device is {value!r}. Use 'cpu', 'cuda' for CuPy's current GPU, or one such as 'cuda:1'."
    )
