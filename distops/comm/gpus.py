"""A communicator's GPU side, which is imported and started by its first GPU call."""

import math
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from distops import cuda, exit_status, job
from distops.comm import messages
from distops.comm.blame import attribute
from distops.errors import BROKEN, DistopsError
from distops.transport.contract import Transport
from distops.transport.mpi import finalize
from distops.waits.own import LibraryThread

if TYPE_CHECKING:
    from distops.transport.gpu.background import Background
    from distops.transport.gpu.rendezvous import Control, Rendezvous
    from distops.transport.gpu.transport import GpuTransport

_starting = threading.RLock()  # a collective and a transfer may both be the first


class Gpus:
    started: "GpuTransport | None" = None
    opaque_calls = 0  # see background.py
    _rendezvous: "Rendezvous | None" = None
    _pid = 0  # that started it. In a forked child, the work and the threads are the parent's.
    _has_raised = False  # whether a call has said that the communicator is broken

    def __init__(self, host: Transport, world_ranks: Sequence[int], exact_order: bool) -> None:
        self._host: Transport | None = host
        self._rank, self._world_ranks = host.rank, world_ranks
        self.exact_order, self._timeout = exact_order, host.timeout
        self.first_local_rank = host.local_rank  # in the communicator that this one descends from

    def device_index(self) -> int:
        place = job.current()
        rank, ranks_on_host = job.on_host(place)
        if place.size == 1:  # no launcher of ours started the ranks, so they share a host
            rank = self._world_ranks[self._rank]
        elif ranks_on_host == 1:  # as is also said if the launcher does not say
            rank = self.first_local_rank
        return rank % int(cuda.load("it").cuda.runtime.getDeviceCount())

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if started := self.started:
            started.watchdog.timeout = seconds

    def transport(self) -> "GpuTransport":
        if started := self.started:
            return started
        from distops.transport.gpu.transport import GpuTransport

        with _starting:
            if self._host is None:
                raise messages.closed_during_call()
            if self.started is None:
                self._pid = os.getpid()
                end_process = partial(_end_process, self._rank, self._world_ranks)
                self.started = GpuTransport(self._host, self.exact_order, end_process)
                self.set_timeout(self._timeout)
                self._if_dropped = weakref.finalize(self, _close_dropped, self.started, self._pid)
                self._if_dropped.atexit = False
            return self.started

    def rendezvous(self, send: "Control", recv: "Control") -> "Rendezvous":
        from distops.transport.gpu.rendezvous import Rendezvous

        gpu = self.transport()
        with _starting:
            self._rendezvous = self._rendezvous or Rendezvous(weakref.proxy(self), gpu, send, recv)
            return self._rendezvous

    def background(self, method: Any, arguments: Any, is_opaque: bool) -> "Background":
        """For a submitted `method`, or with None for a transfer."""
        from distops.transport.gpu.background import Background, leaves_of_engine
        from distops.transport.gpu.streams import gpu_leaves

        leaves = gpu_leaves(arguments)
        if (device := getattr(getattr(method, "__self__", None), "_runs_on_gpu", None)) is not None:
            leaves += leaves_of_engine(device)
        return Background(self, leaves, is_transfer=method is None, is_opaque=is_opaque)

    def join_submitted(self) -> bool:
        return self.started is None or self.started.join_submitted()

    def explain(self, error: Exception) -> None:
        if self.started and isinstance(error, BROKEN):
            self._has_raised = True
            self.started.watchdog.explain(error)

    def finish(self) -> None:
        """Wait for the work that is enqueued. Raise if some was aborted and no call has said so."""
        if (started := self.started) and self._pid == os.getpid():
            started.watchdog.drain(math.inf)
            if started.watchdog.cut_short and not self._has_raised:
                started.watchdog.check()

    def close(self, patience: float) -> None:
        started, self._host, self.started, self._rendezvous = self.started, None, None, None
        if started and self._pid == os.getpid():
            self._if_dropped.detach()
            started.close(patience)


def _close_dropped(gpu: "GpuTransport", pid: int) -> None:
    """CuPy would destroy NCCL's communicators, which waits for peers, in whichever thread collects.

    The peers drop theirs at other times, so this rank finishes its work and leaves alone.
    """
    if pid == os.getpid():
        LibraryThread(target=gpu.close, args=(gpu.watchdog.timeout,), name="distops NCCL").start()


def has_gpu_arrays(arguments: Any) -> bool:
    from distops.transport.gpu.streams import gpu_leaves

    return bool(gpu_leaves(arguments))


def _end_process(
    rank: int,
    world_ranks: Sequence[int],
    cause: DistopsError,
    reason: str,
    leaving: BaseException | None,
) -> NoReturn:
    """The program may be in a synchronise, so nothing of its own can run first."""
    try:
        if (
            leaving
            and not isinstance(leaving, SystemExit)
            and leaving is not exit_status.uncaught()
        ):
            traceback.print_exception(leaving)
        attribute(cause, "a GPU call", rank, world_ranks)
        text = "".join(traceback.format_exception_only(cause))
        sys.stderr.write(f"{text}distops: rank {world_ranks[rank]} ends, because {reason}\n")
    finally:
        finalize.abort(exit_status.code() or 1)
