"""Buffers that offer only DLPack. The core reads their capsules."""

from functools import cache
from typing import Any

import numpy as np

from distops.arrays import DLPACK_HOST_DEVICES
from distops.dtypes import DType, as_dtype
from distops.MPI import complaints

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # by DLPack's code
_BFLOAT = 4


def capsule_of(exporter: Any, argument: str) -> Any:
    if hasattr(exporter, "__cuda_array_interface__"):
        raise complaints.on_gpu(argument)
    if not hasattr(exporter, "__dlpack__"):
        raise complaints.no_buffer(argument, exporter)
    if exporter.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES:
        raise complaints.on_gpu(argument)
    try:
        return exporter.__dlpack__(max_version=(1, 0))
    except TypeError:  # it is older than that version
        return exporter.__dlpack__()


@cache
def dtype_of(code: int, bits: int, lanes: int) -> DType:
    if lanes == 1 and (code, bits) == (_BFLOAT, 16):
        return as_dtype("bfloat16")
    if (code, bits, lanes) == (2, 128, 2):  # `bits` cannot hold 256
        return np.dtype(np.clongdouble)
    if lanes == 1 and code in _KINDS:
        return np.dtype(f"{_KINDS[code]}{bits // 8}")
    return np.dtype(f"V{bits * lanes // 8}")
