"""Pickling the memory of NumPy's arrays and PyTorch's CPU tensors as buffers.

NumPy does so too, but also pickles a dtype and a function, which is half of a small object's time.
PyTorch runs each storage through torch.save, which copies it several times. It still pickles all
else about a tensor. It has no public names for this; the tests of objects fail if these change.
"""

import pickle
import sys
from typing import Any

import numpy as np

from distops._core import array_at

_BYTE = np.dtype(np.uint8)


def reduce(value: object) -> Any:
    """A pickler's `reducer_override`."""
    if type(value) is np.ndarray:
        return _reduce_array(value)
    if (module := sys.modules.get("torch.storage")) is None:
        return NotImplemented
    storage: Any = value
    if type(storage) is module.TypedStorage and _is_plain(storage._untyped_storage):
        # Each tensor has a wrapper of its own. Pickle's memo finds those that share what is in it.
        return _retyped, (storage._untyped_storage, storage.dtype)
    if type(storage) is module.UntypedStorage and _is_plain(storage):
        # Tensor.numpy() would forbid resizing the sender's storage for good.
        memory = array_at(storage.data_ptr(), _BYTE, (storage.nbytes(),), (1,), storage)
        return _of_buffer, (pickle.PickleBuffer(memory.data),)
    return NotImplemented


def _reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biufc" and array.flags.c_contiguous:
        return np.ndarray, (array.shape, dtype.str, pickle.PickleBuffer(array))
    # NumPy would copy those that no buffer format describes, such as bfloat16 and dates.
    if dtype.kind in "VmM" and not dtype.hasobject and array.flags.forc and array.nbytes:
        memory = pickle.PickleBuffer(array.ravel("A").view(_BYTE))
        return np.ndarray, (array.shape, dtype, memory, 0, array.strides)
    return NotImplemented


def _is_plain(storage: Any) -> bool:
    return bool(storage.device.type == "cpu" and storage.nbytes() and storage.data_ptr())


def _of_buffer(buffer: Any) -> Any:
    """Return a typed storage of bytes, as torch.load does for an untyped one."""
    import torch

    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    if isinstance(buffer, bytearray):  # it was inside the pickle, so it is small, and ill aligned
        storage = storage.clone()
    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)


def _retyped(storage: Any, dtype: Any) -> Any:
    return type(storage)(wrap_storage=storage._untyped_storage, dtype=dtype, _internal=True)
