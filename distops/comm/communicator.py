"""The Communicator. The core takes the calls of its `native` methods: see csrc/comm."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self
from weakref import WeakSet, proxy

from distops import _core, job
from distops.arguments import as_int, as_rank
from distops.comm import empty, groups, messages, objects, shutdown, unreceived, user_ops
from distops.comm.blame import attribute
from distops.comm.gpus import Gpus
from distops.comm.native import native
from distops.comm.probed import Probed
from distops.comm.timeouts import as_timeout
from distops.enums import ANY_SOURCE, ANY_TAG, ReduceExtremeOperation, ReduceOperation, Wildcard
from distops.errors import in_call
from distops.transport import contract
from distops.transport.contract import Transport

if TYPE_CHECKING:
    from distops.transport.gpu.rendezvous import Rendezvous

Op = ReduceOperation | str | user_ops.Function
Counts = Sequence[int] | None
Source = int | Wildcard | None
Tag = int | Wildcard

_STOP_SECONDS = 1.0  # for a helper to notice that its transport is broken


class Communicator(_core.Communicator):
    """A set of ranks that make the same collective calls in the same order.

    Get one from `distops.init()`. Inputs are never modified. `out` must have the result's shape
    and dtype, may be or overlap the input, and is what the call returns.
    """

    _successor: "Communicator | None" = None  # what shrink() made of it
    _inner_groups: "WeakSet[Communicator] | None" = None  # which end with this one
    _awaits_transfers = True  # at the end of the program
    _on_error: Callable[[Exception], None] | None = None  # of the interface that it serves

    def __init__(
        self, transport: Transport, world_ranks: Iterable[int], exact_order: bool = False
    ) -> None:
        super().__init__(transport)
        self._name, self._key, self._timeout = transport.name, transport.key, transport.timeout
        self._local_rank, self._local_size = transport.local_rank, transport.local_size
        self._world_ranks = tuple(world_ranks)
        self._gpus = Gpus(transport, self._world_ranks, exact_order)
        shutdown.enrol(self)
        if folder := os.environ.get("DISTOPS_TRACE"):
            from distops.comm import tracing

            member = tracing.Membership(
                transport.key, self._world_ranks, self._world_ranks[self.rank]
            )
            self._observers.append(tracing.Tracer(folder, member))

    @property
    def local_rank(self) -> int:
        """This rank's number among the members on its host."""
        return self._local_rank

    @property
    def local_size(self) -> int:
        """The number of members on this rank's host."""
        return self._local_size

    @property
    def device_index(self) -> int:
        """The GPU that this rank should select: its place on its host, modulo the visible GPUs.

        It is the same in every group.
        """
        try:
            return self._gpus.device_index()
        except Exception as error:
            raise in_call(error, "device_index", self.rank) from None

    @property
    def world_ranks(self) -> list[int]:
        """Each member's rank in the whole job."""
        return list(self._world_ranks)

    @property
    def transport(self) -> str:
        return self._name

    @property
    def closed(self) -> bool:
        return self._transport is None

    @property
    def timeout(self) -> float:
        """The seconds that a call waits for a peer before it raises CollectiveTimeout."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        try:
            self._open().timeout = self._timeout = as_timeout(seconds)
            self._gpus.set_timeout(self._timeout)
        except Exception as error:
            raise in_call(error, "timeout", self.rank) from None

    @native
    def allreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """Return the reduction over all ranks of an array, a number, or a list or dict of them."""

    @native
    def reduce(self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Any:
        """Return what `allreduce` would on `root`, and None elsewhere."""

    @native
    def reduce_scatter(
        self, x: Any, op: Op = "sum", *, axis: int = 0, counts: Counts = None, out: Any = None
    ) -> Any:
        """Return this rank's piece of the reduction, cut by `counts` or as `numpy.array_split`."""

    @native
    def scan(self, x: Any, op: Op = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """Return the fold of the ranks up to this one, or with `exclusive` of those before it."""

    @native
    def reduce_exact(
        self, x: Any, dim: int | None = None, op: ReduceOperation | str = "sum", *, out: Any = None
    ) -> Any:
        """Return the exact SUM or AVG along `dim` of the inputs joined along it, rounded once.

        Its bits do not depend on the number of ranks, or on how the data is cut among them. With no
        `dim`, all elements are reduced.
        """

    @native
    def reduce_extreme(self, x: Any, dim: int, op: ReduceExtremeOperation | str) -> Any:
        """Return `distops.reduce_extreme` of the inputs joined along `dim`, with int64 indices."""
        from distops.comm import extreme  # with the kernels, it would slow every start

        return extreme.reduce_extreme(self._inner, x, dim, op)

    @native
    def allgather(self, x: Any, *, axis: int = 0, stack: bool = False, out: Any = None) -> Any:
        """Return the inputs joined along `axis` in rank order, or stacked on a new `axis`."""

    @native
    def gather(
        self, x: Any, *, root: int = 0, axis: int = 0, stack: bool = False, out: Any = None
    ) -> Any:
        """Return what `allgather` would on `root`, and None elsewhere."""

    @native
    def broadcast(self, x: Any, *, root: int = 0, out: Any = None) -> Any:
        """Return the root's array, number, or list or dict of them. Others may pass None."""

    @native
    def scatter(
        self, x: Any, *, root: int = 0, axis: int = 0, counts: Counts = None, out: Any = None
    ) -> Any:
        """Return this rank's piece of the root's `x`. Others may pass None."""

    @native
    def alltoall(self, x: Any, *, counts: Counts = None, out: Any = None) -> Any:
        """Send piece `r` of an array or a list to rank `r`, and return the pieces received."""

    @native
    def barrier(self) -> None:
        """Return once every rank has called it."""

    @native
    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's object, which travels pickled."""
        return objects.broadcast(self._inner, obj, root)

    @native
    def allgather_object(self, obj: Any) -> list[Any]:
        """Return every rank's object in rank order. They travel pickled."""
        return objects.gather(self._inner, obj, None)

    @native
    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Return what `allgather_object` would on `root`, and None elsewhere."""
        return objects.gather(self._inner, obj, as_rank(root, self.size)) or None

    @native
    def scatter_object(self, objs: Iterable[Any] | None, *, root: int = 0) -> Any:
        """Return this rank's item of the root's list. Others may pass None."""
        return objects.scatter(self._inner, objs, root)

    @native
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Return a new NumPy array that the host's ranks map, so that collectives copy it less.

        Every rank calls this with the same arguments, and gets an array of its own.
        """
        return empty.empty(self._inner, self._open(), shape, dtype)

    @native
    def send(self, x: Any, dst: int | None, *, tag: int = 0) -> None:
        """Send an array or a number to rank `dst`. This may wait for its `recv`."""

    @native
    def recv(self, src: Source, *, tag: Tag = 0, out: Any = None) -> Any:
        """Return the next array or number that rank `src` sent with this `tag`."""

    @native
    def sendrecv(
        self, x: Any, dst: int | None, src: Source, *, tag: int = 0, out: Any = None
    ) -> Any:
        """Send and receive at once, so that a ring of ranks cannot deadlock."""

    @native
    def send_object(self, obj: Any, dst: int | None, *, tag: int = 0) -> None:
        """Send an object, pickled, to rank `dst`. This may wait for its `recv_object`."""

    @native
    def recv_object(self, src: Source, *, tag: Tag = 0) -> Any:
        """Return the next object that rank `src` sent with this `tag`."""

    @native
    def probe(
        self, src: Source = ANY_SOURCE, *, tag: Tag = ANY_TAG, wait: bool = True
    ) -> Probed | None:
        """Return the `src`, `tag`, `shape` and `dtype` of the message that a receive would get.

        The message stays. With `wait=False`, return None if none has come.
        """

    @native
    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Return a communicator of the ranks that pass this `color`, in the order of their keys.

        Every rank calls this. A `color` of None gives None.
        """
        members = groups.split(self._inner, color, key)
        return None if members is None else self._child(self._open().subgroup(members), members)

    def group(self, ranks: Iterable[int]) -> "Communicator":
        """Return a communicator of `ranks`, numbered in that order. Only they call this."""
        try:
            members = groups.as_members(ranks, self.rank, self.size)
        except Exception as error:
            raise in_call(error, "group", self.rank) from None
        return self._group(members, "group")

    def shrink(self) -> "Communicator":
        """After a PeerLostError, return a communicator of the survivors in their old order.

        Every survivor calls it. This communicator is closed, and if it was the job's, `init()`
        returns the new one. A survivor that waits for this rank in one of its groups gets a
        PeerLostError there.
        """
        try:
            transport, members = self._open().shrink(self._has_collectives)
        except Exception as error:
            self._attribute(error, "shrink")
            raise
        self._successor = self._child(transport, members)
        self._has_given_failure = self._is_ending = True
        self._finish_submitted()
        self._drop()
        # Some may have gone during the call, unseen by any collective.
        job.current().report_lost(set(self._world_ranks) - set(self._successor._world_ranks))
        job.current().report_recovered()
        return self._successor

    def abort(self, code: int = 1) -> NoReturn:
        """End the whole job with exit code `code`. This process runs no clean-up."""
        try:
            if not 0 <= (code := as_int(code, "code")) <= 255:
                raise ValueError(f"code is {code}, but an exit code is from 0 to 255.")
        except Exception as error:
            raise in_call(error, "abort", self.rank) from None
        shutdown.abort(code, self._transport)

    def close(self) -> None:
        """Wait for submitted calls and enqueued GPU work, and leave. Closing twice does nothing.

        Raise the error of a submitted call whose future nobody has read, and warn of messages that
        were never received.
        """
        if self._transport is None:
            return
        gpu_seconds = shutdown.HASTY_SECONDS
        try:
            self._finish_submitted()
            for comm in self._with_inner_groups():
                comm._gpus.finish()
            left_over = unreceived.find(self)
        except Exception as error:
            self._attribute(error, "close")
            self._note_given(error)
            raise
        else:
            gpu_seconds = math.inf
        finally:
            self._drop(gpu_seconds)
        shutdown.raise_unread(self)
        if left_over:
            unreceived.warn(self.rank, left_over)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object = None, trace: object = None
    ) -> None:
        if kind is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
        else:
            self._drop()

    def __repr__(self) -> str:
        state = "closed" if self.closed else self._name
        return f"<distops.Communicator rank {self.rank} of {self.size}, {state}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its process. Call distops.init() in the other.")

    def _open(self) -> Transport:
        transport: Transport | None = self._transport
        if transport is None:
            raise messages.closed()
        return transport

    def _drop(self, gpu_seconds: float = shutdown.HASTY_SECONDS) -> None:
        """Close without waiting for any peer. Submitted calls that are unfinished fail."""
        if (transport := self._transport) is None:
            return
        self._is_ending = True
        helpers: list[threading.Thread] = []
        try:
            if self._has_unfinished():
                self._abort()
            helpers = self._disconnect(_STOP_SECONDS)
            for group in shutdown.in_closing_order(self._inner_groups or ()):
                group._drop(gpu_seconds)
            self._gpus.close(gpu_seconds)
        finally:
            transport.close()
        for thread in helpers:
            if thread is not threading.current_thread():
                thread.join(_STOP_SECONDS)

    def _finish_for_exit(self) -> bool:
        """Return whether there was anything to finish."""
        if self._awaits_transfers:
            return self._finish_submitted()
        had_work = self._has_collectives()
        self._await_turn()
        self._has_given_failure = True  # a peer's exit fails the receives that are left
        return had_work

    def _group(self, members: Sequence[int], call: str, label: str = "") -> "Communicator":
        try:
            if not label:  # only its place in the order tells it from another
                self._await_turn()
            return self._child(self._open().subgroup(members, label), members)
        except Exception as error:
            self._attribute(error, call)
            self._note_given(error)
            raise

    def _adopt(self, group: "Communicator") -> None:
        if self._inner_groups is None:
            self._inner_groups = WeakSet()
        self._inner_groups.add(group)

    def _with_inner_groups(self) -> list["Communicator"]:
        return [self, *(self._inner_groups or ())]

    def _abort(self) -> None:
        for comm in self._with_inner_groups():
            if (transport := comm._transport) is not None:
                contract.abort(transport)

    def _await_turn(self) -> None:
        try:
            self._finish_earlier()
        except BaseException:
            self._abort()
            raise

    def _attribute(self, error: Exception, call: str) -> None:
        attribute(error, call, self.rank, self._world_ranks, self._gpus.explain)
        if self._on_error:
            self._on_error(error)

    def _child(self, transport: Transport, members: Iterable[int]) -> "Communicator":
        world_ranks = [self._world_ranks[rank] for rank in members]
        child = Communicator(transport, world_ranks, self._gpus.exact_order)
        child._gpus.first_local_rank = self._gpus.first_local_rank
        return child

    def _has_used_gpus(self) -> bool:
        return self._gpus.started is not None

    def _finish_gpu_work(self) -> None:
        try:
            self._gpus.finish()
        except Exception as error:
            self._attribute(error, "a GPU call")
            raise

    def _rendezvous(self) -> "Rendezvous":
        comm = proxy(self)
        return self._gpus.rendezvous(
            lambda *message: comm._send_control(*message),
            lambda *message: comm._recv_control(*message),
        )
