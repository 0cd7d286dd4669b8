"""A ProcessGroup over a Communicator: which thread makes a call, and how long the group lives."""

import os
from collections.abc import Callable
from copy import copy
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world

from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.enums import ANY_SOURCE, Wildcard
from distops.errors import in_call
from distops.system.cores import cpu_quota
from distops.torch import joining, moves, profiling, reductions
from distops.torch.errors import ArgumentError, for_torch
from distops.torch.tensors import data, only
from distops.torch.work import Finished, Submitted

NAME = "distops"
_OPTIONS_READ = ("reduceOp", "rootRank", "timeout")

Collective = Callable[..., list[Tensor]]


def _method(collective: Collective, options: type | None = None) -> Callable[..., Any]:
    """Give the type of `options` where PyTorch cannot fill them in and hand the call back."""
    name, without_options = collective.__name__, collective.__code__.co_argcount - 2

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if "opts" in named:
            arguments = (*arguments, named.pop("opts"))
        elif options and len(arguments) == without_options:
            arguments = (*arguments, options())
        in_background = getattr(arguments[-1], "asyncOp", None) if arguments else None
        if in_background is None or named:
            # A shorthand such as allreduce(tensor), which PyTorch spells out and hands back.
            return getattr(dist.ProcessGroup, name)(self, *arguments, **named)
        if in_background and not self._is_better_at_once():
            arguments = _snapshot(*arguments)
            return self._submit(name, arguments, None, self._run, collective, arguments)
        if profiling.is_on():
            with profiling.blocking(name, arguments):
                return Finished(self._run(collective, arguments))
        return Finished(self._run(collective, arguments))

    return call


def _snapshot(*arguments: Any) -> tuple[Any, ...]:
    """Copy a call's lists and options, which the caller may reuse before the call runs."""

    def lists(node: Any) -> Any:
        return list(map(lists, node)) if isinstance(node, list) else node

    *given, opts = arguments
    fields = {name: copy(getattr(opts, name)) for name in _OPTIONS_READ if hasattr(opts, name)}
    return *lists(given), SimpleNamespace(**fields)


def _has_spare_cores(comm: Communicator) -> bool:
    """Whether every rank could have a second core, or has a network or a GPU to wait for."""
    cores = set().union(*comm.allgather_object(os.sched_getaffinity(0)))
    return (
        min(len(cores), cpu_quota()) >= 2 * comm.size
        or comm.local_size < comm.size
        or torch.cuda.device_count() > 0
    )


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, comm: Communicator, origin: Communicator | None = None) -> None:
        """The default group has an `origin`, which makes groups. No call on it can break that."""
        super().__init__(comm.rank, comm.size)
        self._comm, self._origin = comm, origin
        self._name = self._description = ""
        self._has_no_spare_core = origin is not None and not _has_spare_cores(comm)

    allreduce = _method(reductions.allreduce)
    allreduce_coalesced = _method(reductions.allreduce_coalesced)
    reduce = _method(reductions.reduce, c10d.ReduceOptions)
    reduce_scatter = _method(reductions.reduce_scatter)
    reduce_scatter_single = _method(reductions.reduce_scatter_single, c10d.ReduceScatterOptions)
    reduce_scatter_single_coalesced = _method(reductions.reduce_scatter_single_coalesced)
    barrier = _method(moves.barrier)
    broadcast = _method(moves.broadcast)
    allgather = _method(moves.allgather)
    allgather_coalesced = _method(moves.allgather_coalesced)
    all_gather_single = _method(moves.all_gather_single, c10d.AllgatherOptions)
    all_gather_single_coalesced = _method(moves.all_gather_single_coalesced)
    gather = _method(moves.gather, c10d.GatherOptions)
    scatter = _method(moves.scatter, c10d.ScatterOptions)
    alltoall = _method(moves.alltoall, c10d.AllToAllOptions)
    all_to_all_single = _method(moves.all_to_all_single)

    # The names before PyTorch 2.13, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late."""
        opts = c10d.BarrierOptions()
        opts.timeout = max(timeout, timedelta(milliseconds=1))  # zero would mean the group's
        self._run(moves.barrier, (opts,))

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Submitted:
        x = self._message("send", tensors)
        return self._submit("send", tensors, tensors, self._comm.send, x, dst, tag=tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Submitted:
        return self._recv("recv", tensors, src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Submitted:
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

    # PyTorch keeps these in a group's C++ backends, and this group has none.
    _device_types = (torch.device("cpu"),)  # where checkpoints and object calls put their data

    def _get_backend(self, device: object) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _recv(self, call: str, tensors: list[Tensor], src: int | Wildcard, tag: int) -> Submitted:
        out = self._message("recv", tensors)
        return self._submit(call, tensors, tensors, self._comm.recv, src, tag=tag, out=out)

    def _submit(
        self, call: str, shown: Any, outputs: list[Tensor] | None, *job: Any, **named: Any
    ) -> Submitted:
        event = profiling.begin(call, shown) if profiling.is_on() else None
        request = self._comm.submit(*job, **named)
        future = request if event is None else profiling.end_with(event, request)
        return Submitted(future, outputs, request)

    def _is_better_at_once(self) -> bool:
        """Whether a call with async_op should be made in the caller's thread after all."""
        if extension.has_turn(self._comm):
            return True  # a callback that waits for its call, as PowerSGD's, would wait for itself
        # Without a core for the thread, DistributedDataParallel's buckets overlap with nothing.
        # Its ranks reach them in step, unless there are other groups to wait in.
        in_backward = torch._C._current_graph_task_id() != -1
        return in_backward and self._has_no_spare_core and len(_world.pg_map) == 1

    def _run(self, collective: Collective, arguments: tuple[Any, ...]) -> list[Tensor]:
        try:
            try:
                return collective(self._comm, *arguments)
            except ArgumentError as bad:
                extension.refuse(self._comm, collective.__name__, bad.error)
        except Exception as error:
            raise for_torch(error) from None

    def _message(self, call: str, tensors: list[Tensor]) -> Any:
        try:
            return data(only(tensors))
        except ArgumentError as bad:
            raise in_call(bad.error, call, self.rank()) from None


def create(group: Any, options: object) -> ProcessGroup:
    """Make the default group or a later one. Only its members call this."""
    members, everyone = list(group.global_ranks_in_group), range(group.group_size)
    default, timeout = dist.group.WORLD, group.timeout.total_seconds()
    try:
        if members and isinstance(default, ProcessGroup) and default._origin:
            default._origin.timeout = timeout
            return ProcessGroup(default._origin.group(members))
        comm = joining.join(group.store, group.group_rank, members or everyone, timeout)
        return ProcessGroup(comm) if members else ProcessGroup(comm.group(everyone), origin=comm)
    except Exception as error:
        raise for_torch(error) from None
