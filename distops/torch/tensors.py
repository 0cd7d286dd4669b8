"""Tensors as the communicator takes them fastest."""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distops.dtypes import DType, as_dtype
from distops.torch.errors import Refusal


class _Memory(ctypes.Array[ctypes.c_char]):
    """All memory from a tensor's first element on. It keeps the tensor alive for its array."""

    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    tensor: Tensor


def view(tensor: Tensor) -> Any:
    """Return a NumPy view of a CPU tensor. Any other is for the communicator to take or refuse.

    `Tensor.numpy()` would forbid resizing the storage for good, which FSDP lives by.
    """
    if tensor.layout is not torch.strided:
        raise Refusal(
            TypeError(
                f"sparse tensors are not supported, and this one has layout {tensor.layout}. "
                "Pass tensor.to_dense(), or give the embedding that it comes from sparse=False."
            )
        )
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return tensor.data
    dtype = _numpy_type(tensor.dtype)
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            kind = type(tensor).__name__
            raise Refusal(TypeError(f"this {kind} has no memory of its own. Pass a plain tensor."))
        return np.empty(tensor.shape, dtype)
    memory: Any = _Memory.from_address(address)
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    strides = [step * dtype.itemsize for step in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, strides=strides)


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise Refusal(
            ValueError(f"lists of {len(tensors)} tensors are not supported here. Pass one a call.")
        )
    return tensors[0]


@cache
def _numpy_type(dtype: torch.dtype) -> DType:
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except (TypeError, ValueError):
        raise Refusal(
            TypeError(f"tensors of {dtype} are not supported. Convert it, or view it as integers.")
        ) from None
