"""The express route on GPUs: a contiguous float sum, in one host step and one NCCL call.

It posts the very signature and note that the general route would, so its peers may take either.
"""

import sys
from typing import Any, NamedTuple, NoReturn

from distops import cuda
from distops._core import Gate
from distops.arrays import as_array
from distops.comm.call import Call, Facts
from distops.comm.gpus import Gpus
from distops.enums import ReduceOperation, as_reduction
from distops.transport.gpu import GpuTransport, device_note
from distops.transport.nccl import Nccl

_OP_TYPES = (str, ReduceOperation)  # other enums' members compare equal to ours
_PLANS = 1024
_LARGE_BYTES = 1 << 20  # from here on, it is worth freeing finished buffers before making another


class _Plan(NamedTuple):
    """What a call that went by the general route leaves for its like."""

    facts: Facts
    signature: bytes
    note: bytes
    notes: list[bytes]
    engine: Nccl
    enqueue: Any
    codes: tuple[int, int, int]  # the count, the dtype and the operation
    nbytes: int
    op: ReduceOperation


class GpuExpress:
    def __init__(self, gpu: GpuTransport, gate: Gate) -> None:
        self._gpu, self._host, self._watchdog, self._gate = gpu, gpu.host, gpu.watchdog, gate
        cupy = cuda.load()
        self._ndarray, self._empty = cupy.ndarray, cupy.empty
        self._device, self._stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
        self._wrap_stream = cupy.cuda.Stream.from_external
        self._torch_streams: dict[tuple[int, int], Any] = {}
        self._plans: dict[Any, _Plan] = {}

    def allreduce(self, x: Any, op: Any, out: Any) -> Any:
        """Return NotImplemented, with nothing posted, for anything but the common case."""
        if type(op) not in _OP_TYPES:
            return NotImplemented
        kind = type(x)
        if kind is self._ndarray:
            device = self._device()
            plan = self._plans.get((x.dtype, x.shape, op, device))
            memory = x.data
            if plan is None or memory.device_id != device or not x.flags.c_contiguous:
                return NotImplemented
            src = dst = memory.ptr
            if out is None:
                if plan.nbytes >= _LARGE_BYTES:
                    self._watchdog.make_room()
                try:
                    out = self._empty(x.shape, x.dtype)
                except MemoryError:
                    return NotImplemented
                dst = out.data.ptr
            elif out is not x:
                if not (
                    type(out) is kind
                    and out.flags.c_contiguous
                    and (out.shape, out.dtype, out.data.device_id) == (x.shape, x.dtype, device)
                ):
                    return NotImplemented
                dst = out.data.ptr
            stream = self._stream(device)
        elif self._torch_streams and isinstance(x, sys.modules["torch"].Tensor):
            device = self._device()
            if x.get_device() != device or x.is_nested:
                return NotImplemented
            plan = self._plans.get((x.dtype, x.shape, op, device))
            if plan is None or (tensors := self._tensors(x, out, device)) is None:
                return NotImplemented
            out, stream = tensors
            src, dst = x.data_ptr(), out.data_ptr()
        else:
            return NotImplemented

        if (src != dst and abs(src - dst) < plan.nbytes) or not self._gate.enter():
            return NotImplemented
        host, watchdog = self._host, self._watchdog
        try:
            host.enter("allreduce")
            notes = host.agree(plan.signature, plan.note)
            if notes == plan.notes:
                with watchdog.lock:
                    watchdog.before_call(device)
                    try:
                        plan.enqueue(src, dst, *plan.codes, stream.ptr)
                    except Exception as error:
                        watchdog.fail(error)
                    watchdog.follow(device, stream, plan.engine.wire.peers, (x, out))
                if plan.op is ReduceOperation.AVG:
                    with cuda.on_stream(stream):
                        plan.engine.finish_sum(as_array(out)[0], plan.op)
            elif notes:  # a peer has moved to another GPU
                self._plans.clear()
                with cuda.on_stream(stream):
                    self._gpu.engine(notes).allreduce(as_array(x)[0], as_array(out)[0], plan.op)
        except BaseException:
            host.abandon()
            raise
        else:
            return out if notes else self._disagree(plan)
        finally:
            self._gate.leave()

    def learn(self, x: Any, op: Any, call: Call) -> None:
        """Remember an allreduce that has just succeeded, if its like can come this way."""
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(x, torch.Tensor) and x.is_cuda
        if not (is_tensor or type(x) is self._ndarray):
            return
        array: Any = as_array(x)[0]
        notes, engine = self._gpu.last_exchange
        operation, device = as_reduction(op), array.device.id
        if not (array.size and isinstance(engine, Nccl) and engine.wire.has_called("allReduce")):
            return
        if codes := engine.own_sum(array.dtype, operation):
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            self._plans[x.dtype, x.shape, op, device] = _Plan(
                call.facts,
                call.signature,
                device_note(device),
                notes,
                engine,
                engine.wire.comm.allReduce,
                (array.size, *codes),
                array.nbytes,
                operation,
            )
            if is_tensor:
                self._torch_stream(device)

    def _disagree(self, plan: _Plan) -> NoReturn:
        Call(self._host, "allreduce", Gpus(self._host, self._gate, False)).disagree(**plan.facts)

    def _tensors(self, x: Any, out: Any, device: int) -> tuple[Any, Any] | None:
        """Return the result's tensor and the stream, if `x` and `out` are plain."""
        torch = sys.modules["torch"]
        if not _is_plain(torch, x):
            return None
        if out is None:
            try:
                out = torch.empty_like(x)
            except torch.OutOfMemoryError:
                return None
        elif out is x or (
            isinstance(out, torch.Tensor)
            and _is_plain(torch, out)
            and (out.shape, out.dtype, out.get_device()) == (x.shape, x.dtype, device)
        ):
            torch.autograd.graph.increment_version(out)
        else:
            return None
        return out, self._torch_stream(device)

    def _torch_stream(self, device: int) -> Any:
        theirs = sys.modules["torch"].cuda.current_stream(device)
        key = device, theirs.cuda_stream
        if key not in self._torch_streams:
            self._torch_streams[key] = self._wrap_stream(theirs)
        return self._torch_streams[key]


def _is_plain(torch: Any, tensor: Any) -> bool:
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )
