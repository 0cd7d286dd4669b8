"""The express route over MPI: allreduce of plain arrays, without the general route's Python.

Like that of shared memory, it declines on anything unusual, and on any disagreement or failure.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from distops import dtypes
from distops._core import Gate
from distops.arrays import Shape
from distops.dtypes import DType
from distops.enums import ReduceOperation, as_reduction
from distops.errors import DistopsError
from distops.transport.contract import NoExpress, Transport
from distops.transport.mpi_wire import EXPRESS


class MpiExpress(NoExpress):
    def __init__(self, transport: Transport, gate: Gate) -> None:
        self._transport, self._gate = transport, gate

    def allreduce(self, x: Any, op: Any, out: Any) -> Any:  # type: ignore[override]
        if type(x) is not np.ndarray or not x.flags.carray:
            return NotImplemented
        try:
            signature, op = _sign(x.dtype, x.shape, op)
            if out is None:
                out = np.empty(x.shape, x.dtype)
        except (TypeError, ValueError, MemoryError):
            return NotImplemented
        if out is not x and not (
            type(out) is np.ndarray
            and out.flags.carray
            and (out.shape, out.dtype) == (x.shape, x.dtype)
            and not np.may_share_memory(x, out)
        ):
            return NotImplemented
        if not self._gate.enter():
            return NotImplemented
        try:
            self._transport.enter("allreduce")
            return out if self._transport.allreduce(signature, x, out, op) else NotImplemented
        except DistopsError:
            return NotImplemented
        except BaseException:
            self._transport.abandon()
            raise
        finally:
            self._gate.leave()


@lru_cache(maxsize=1024, typed=True)  # typed, as other enums' members compare equal to these
def _sign(dtype: DType, shape: Shape, op: Any) -> tuple[bytes, ReduceOperation]:
    op = as_reduction(op)
    dtypes.check_reducible(dtype, op)
    if not dtype.isnative:
        raise ValueError(dtype)
    return EXPRESS + f"{dtype.name} {shape} {op.name}".encode(), op
