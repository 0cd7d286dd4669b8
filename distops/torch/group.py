"""A ProcessGroup over a Communicator: which thread makes a call, and how long the group lives."""

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import partial
from inspect import unwrap
from sys import _getframe
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from distops._core import blocking_op, view_plain_tensor
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.enums import ANY_SOURCE, Wildcard
from distops.errors import in_call
from distops.torch import moves, profiling, reductions, tracers
from distops.torch.errors import ArgumentError, for_torch
from distops.torch.options import Arguments, Forms, readable_options
from distops.torch.profiling import is_profiling
from distops.torch.reductions import OPS
from distops.torch.tensors import data, only
from distops.torch.tracers import count_modes, is_jit_tracing
from distops.torch.work import Finished, Submitted, Work

NAME = "distops"
_UNSET = timedelta(0)  # a call's own timeout is at most this, unless it has one
_READABLE_OPTIONS, _ALL_REDUCE = readable_options(), unwrap(dist.all_reduce).__code__

Collective = Callable[..., None]


def _method(collective: Collective, options: type) -> Callable[..., Any]:
    """The first of a collective's arguments holds its outputs, and the last is of `options`."""
    forms = Forms(collective, options)
    arity = forms.arity

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != arity or type(arguments[-1]) is not options:
            arguments = forms.spell_out(arguments, named)
        if tracers.is_active():
            return getattr(tracers.twin_of(self), collective.__name__)(*arguments)
        if not (arguments[-1].asyncOp or is_profiling()):
            try:
                self._run(collective, arguments)
            except Exception as error:
                if not extension.came_second(error):  # then it is queued, as with Gloo
                    raise
            else:
                work = Finished()
                work.written = arguments[0]
                return work
        return self._submit_collective(collective, forms.snapshot(arguments), arguments[-1].asyncOp)

    return call


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, comm: Communicator, store: Any, origin: Communicator | None = None) -> None:
        """The default group has an `origin`, which makes groups. No call on it can break that."""
        super().__init__(comm.rank, comm.size)
        self._comm, self._store, self._origin = comm, store, origin
        extension.leave_transfers_at_exit(comm)
        self._backend_name, self._name, self._description = NAME, "", ""

    def allreduce(self, tensors: Any = None, opts: Any = None, /, *rest: Any, **named: Any) -> Any:
        """A blocking `dist.all_reduce` skips the steps that would take longer than the call."""
        if (
            type(opts) is _READABLE_OPTIONS
            and (op := OPS.get(blocking_op(opts)))
            and _getframe(1).f_code is _ALL_REDUCE
            and (x := view_plain_tensor(tensors[0])) is not None
            and not (is_profiling() or count_modes() or is_jit_tracing())
        ):
            try:
                self._comm.allreduce(x, op, out=x)
                return None  # as NCCL's backend does
            except Exception as error:
                if not extension.came_second(error):
                    raise for_torch(error) from None
        return self._allreduce(*(it for it in (tensors, opts) if it is not None), *rest, **named)

    _allreduce = _method(reductions.allreduce, c10d.AllreduceOptions)
    allreduce_coalesced = _method(reductions.allreduce_coalesced, c10d.AllreduceCoalescedOptions)
    reduce = _method(reductions.reduce, c10d.ReduceOptions)
    reduce_scatter = _method(reductions.reduce_scatter, c10d.ReduceScatterOptions)
    reduce_scatter_single = _method(reductions.reduce_scatter_single, c10d.ReduceScatterOptions)
    reduce_scatter_single_coalesced = _method(
        reductions.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions
    )
    barrier = _method(moves.barrier, c10d.BarrierOptions)
    broadcast = _method(moves.broadcast, c10d.BroadcastOptions)
    allgather = _method(moves.allgather, c10d.AllgatherOptions)
    allgather_coalesced = _method(moves.allgather_coalesced, c10d.AllgatherOptions)
    all_gather_single = _method(moves.all_gather_single, c10d.AllgatherOptions)
    all_gather_single_coalesced = _method(moves.all_gather_single_coalesced, c10d.AllgatherOptions)
    gather = _method(moves.gather, c10d.GatherOptions)
    scatter = _method(moves.scatter, c10d.ScatterOptions)
    alltoall = _method(moves.alltoall, c10d.AllToAllOptions)
    all_to_all_single = _method(moves.all_to_all_single, c10d.AllToAllOptions)

    # The names before PyTorch 2.13, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier names all the ranks that are late. This limits earlier calls too."""
        if timeout is None:
            timeout = timedelta(seconds=self._comm.timeout)
        timeout = max(timeout, timedelta(milliseconds=1))  # zero would mean the group's
        work = self.barrier(timeout=timeout)
        if isinstance(work, Submitted):  # under a tracer it is PyTorch's own
            futures.wait([work._request], timeout.total_seconds())
        with extension.timeout_of(self._comm, timeout.total_seconds()):
            work.wait()

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Any:
        if tracers.is_active():
            return tracers.twin_of(self).send(tensors, dstRank, tag)
        x = self._message("send", tensors)
        return self._submit("send", tensors, tensors, None, self._comm.send, x, dstRank, tag=tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Any:
        if tracers.is_active():
            return tracers.twin_of(self).recv(tensors, srcRank, tag)
        return self._recv("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        if tracers.is_active():
            return tracers.twin_of(self).recv_anysource(tensors, tag)
        if not all(tensor.is_cpu for tensor in tensors):
            error = TypeError("receiving from any rank is not supported on a GPU. Pass src.")
            raise in_call(error, "recv", self.rank())
        return self._recv("recvAnySource", tensors, ANY_SOURCE, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Finish the collectives, but not the transfers, since a receive may never be answered."""
        extension.await_turn(self._comm)
        extension.drop(self._comm, waits_for_gpus=True)
        self.abort()

    def abort(self) -> None:
        extension.drop(self._comm)
        if self._origin:
            self._origin.close()

    # PyTorch asks the rest of a group's C++ backends. This group has none, and stands in for them.
    supports_splitting = False  # or new groups of NCCL's would be split from it
    supports_coalescing = supports_time_estimate = supports_shrinking = False

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, dist.Backend.backend_capability[NAME]))

    @property
    def options(self) -> Any:
        timeout = timedelta(seconds=self._comm.timeout)
        return SimpleNamespace(backend=self._backend_name, _timeout=timeout)

    def _get_backend(self, device: object) -> "ProcessGroup":
        return self

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def get_group_store(self) -> Any:
        return self._store

    def name(self) -> str:
        return self._backend_name

    _get_backend_name = name

    def getBackendName(self) -> str:
        return NAME  # C++ would take a group that is named "gloo" for Gloo's own class

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _recv(self, call: str, tensors: list[Tensor], src: int | Wildcard, tag: int) -> Work:
        out = self._message("recv", tensors)
        return self._submit(call, tensors, tensors, None, self._comm.recv, src, tag=tag, out=out)

    def _submit_collective(
        self, collective: Collective, arguments: Arguments, in_background: bool
    ) -> Work:
        name, job = collective.__name__, (self._run, collective, arguments)
        inputs = arguments[1:2] if len(arguments) > 2 else arguments[:1]
        work = self._submit(name, inputs, arguments[0], self._comm, *job)
        if not in_background:
            work.wait()
        return work

    def _submit(
        self, call: str, shown: Any, written: Any, turn: Any, *job: Any, **named: Any
    ) -> Work:
        event = profiling.begin(self._backend_name, call, shown) if is_profiling() else None
        request = self._comm.submit(*job, **named)
        work = Submitted(request, written, turn)
        if event is not None:
            work.recorded = profiling.end_with(event, request)
        if c10d._allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def _run(self, collective: Collective, arguments: Arguments) -> None:
        comm, timeout = self._comm, arguments[-1].timeout
        try:
            try:
                if timeout <= _UNSET:
                    return collective(comm, *arguments)
                body = partial(collective, comm, *arguments)
                extension.with_timeout(comm, collective.__name__, timeout.total_seconds(), body)
            except ArgumentError as bad:
                extension.refuse(comm, collective.__name__, bad.error)
        except Exception as error:
            raise for_torch(error) from None

    def _message(self, call: str, tensors: list[Tensor]) -> Any:
        try:
            return data(only(tensors))
        except ArgumentError as bad:
            raise in_call(bad.error, call, self.rank()) from None
