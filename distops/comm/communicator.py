"""The Communicator.

The body of a method marked `express_first` runs only when `_express` has declined the call.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar
from weakref import WeakSet

from distops import cuda, job
from distops._core import Gate, express_first
from distops.arguments import as_int
from distops.comm import departure, empty, groups, moves, reductions
from distops.comm.background import Background, second_thread
from distops.comm.blame import attribute
from distops.comm.call import Call, Deliver
from distops.comm.gpus import Gpus
from distops.comm.timeouts import as_timeout
from distops.comm.transfers import Transfers
from distops.enums import ReduceExtremeOperation, ReduceOperation
from distops.errors import DistopsError, in_call
from distops.transport.alone import Alone
from distops.transport.contract import NoExpress, Transport

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
Op = ReduceOperation | str
Counts = Sequence[int] | None


class Communicator:
    """A set of ranks that make the same collective calls in the same order.

    Get one from `distops.init()`. Inputs are never modified. `out` must have the result's shape
    and dtype, may be or overlap the input, and is what the call returns.
    """

    def __init__(
        self, transport: Transport, world_ranks: Iterable[int], exact_order: bool = False
    ) -> None:
        self._transport: Transport | None = transport
        self._rank, self._size, self._name = transport.rank, transport.size, transport.name
        self._local_rank, self._local_size = transport.local_rank, transport.local_size
        self._timeout = transport.timeout
        self._world_ranks = tuple(world_ranks)
        self._gate = Gate()
        self._express = transport.express(self._gate)
        self._gpus = Gpus(transport, self._gate, exact_order)
        self._attribute = partial(
            attribute, rank=self._rank, world_ranks=self._world_ranks, explain=self._gpus.explain
        )
        mailbox = transport.mailbox()
        self._transfers = None if mailbox is None else Transfers(transport, mailbox, self._gpus)
        self._engines_groups: WeakSet[Communicator] = WeakSet()  # which end with this one
        self._background = Background(self._gate, self._attribute)
        self._id = transport.key
        self._successor: Communicator | None = None  # what shrink() made of it
        departure.enrol(self)
        if "DISTOPS_TRACE" in os.environ:
            from distops.comm import tracing

            tracing.attach(self)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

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
        """The GPU that this rank should select: its local rank modulo the visible GPUs."""
        try:
            return self._local_rank % int(cuda.load("it").cuda.runtime.getDeviceCount())
        except Exception as error:
            raise in_call(error, "device_index", self._rank) from None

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
        except Exception as error:
            raise in_call(error, "timeout", self._rank) from None

    @express_first
    def allreduce(self, x: Any, op: Op = "sum", *, out: Any = None) -> Any:
        """Return the reduction over all ranks of an array, a number, or a list or dict of them."""
        if (on_gpus := self._gpus.express) is not None:
            try:
                if (result := on_gpus.allreduce(x, op, out)) is not NotImplemented:
                    return result
            except Exception as error:
                self._attribute(error, "allreduce")
                raise
        return self._general(reductions.allreduce, x, op, out)

    @express_first
    def reduce(self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None) -> Any:
        """Return what `allreduce` would on `root`, and None elsewhere."""
        return self._general(reductions.reduce, x, op, root, out)

    @express_first
    def reduce_scatter(
        self, x: Any, op: Op = "sum", *, axis: int = 0, counts: Counts = None, out: Any = None
    ) -> Any:
        """Return this rank's piece of the reduction, cut by `counts` or as `numpy.array_split`."""
        return self._general(reductions.reduce_scatter, x, op, axis, counts, out)

    @express_first
    def scan(self, x: Any, op: Op = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """Return the fold of the ranks up to this one, or with `exclusive` of those before it."""
        return self._general(reductions.scan, x, op, exclusive, out)

    def reduce_extreme(self, x: Any, dim: int, op: ReduceExtremeOperation | str) -> Any:
        """Return `distops.reduce_extreme` of the inputs joined along `dim`, with int64 indices."""
        from distops.comm import extreme  # with the kernels, it would slow every start

        return self._general(extreme.reduce_extreme, x, dim, op)

    @express_first
    def allgather(self, x: Any, *, axis: int = 0, stack: bool = False, out: Any = None) -> Any:
        """Return the inputs joined along `axis` in rank order, or stacked on a new `axis`."""
        return self._general(moves.allgather, x, axis, stack, out)

    @express_first
    def gather(
        self, x: Any, *, root: int = 0, axis: int = 0, stack: bool = False, out: Any = None
    ) -> Any:
        """Return what `allgather` would on `root`, and None elsewhere."""
        return self._general(moves.gather, x, root, axis, stack, out)

    @express_first
    def broadcast(self, x: Any, *, root: int = 0, out: Any = None) -> Any:
        """Return the root's array, number, or list or dict of them. Others may pass None."""
        return self._general(moves.broadcast, x, root, out)

    @express_first
    def scatter(
        self, x: Any, *, root: int = 0, axis: int = 0, counts: Counts = None, out: Any = None
    ) -> Any:
        """Return this rank's piece of the root's `x`. Others may pass None."""
        return self._general(moves.scatter, x, root, axis, counts, out)

    @express_first
    def alltoall(self, x: Any, *, counts: Counts = None, out: Any = None) -> Any:
        """Send piece `r` of an array or a list to rank `r`, and return the pieces received."""
        return self._general(moves.alltoall, x, counts, out)

    @express_first
    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._general(moves.barrier)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's object, which travels pickled."""
        return self._general(moves.broadcast_object, obj, root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Return every rank's object in rank order. They travel pickled."""
        return list(self._general(moves.allgather_object, obj))

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Return a new NumPy array that the host's ranks map, so that collectives copy it less.

        Every rank calls this with the same arguments, and gets an array of its own.
        """
        return self._general(empty.empty, shape, dtype)

    def send(self, x: Any, dst: int | None, *, tag: int = 0) -> None:
        """Send an array or a number to rank `dst`. This may wait for its `recv`."""
        self._transfer("send", x, dst, None, tag, None)

    def recv(self, src: int | None, *, tag: int = 0, out: Any = None) -> Any:
        """Return the next array or number that rank `src` sent with this `tag`."""
        return self._transfer("recv", None, None, src, tag, out)

    def sendrecv(
        self, x: Any, dst: int | None, src: int | None, *, tag: int = 0, out: Any = None
    ) -> Any:
        """Send and receive at once, so that a ring of ranks cannot deadlock."""
        return self._transfer("sendrecv", x, dst, src, tag, out)

    def submit(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Run a bound method, such as `comm.allreduce`, in the background.

        Leave its arrays alone until the future is done. Collectives run in the order they were
        made, blocking ones included. Sends and receives progress independently.
        """
        try:
            return self._background.submit(self, self._open_transfers(), method, args, kwargs)
        except Exception as error:
            self._attribute(error, "submit")
            raise

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Return a communicator of the ranks that pass this `color`, in the order of their keys.

        Every rank calls this. A `color` of None gives None.
        """
        members = self._general(groups.split, color, key)
        return None if members is None else self._subgroup("split", members)

    def group(self, ranks: Iterable[int]) -> "Communicator":
        """Return a communicator of `ranks`, numbered in that order. Only they call this."""
        return self._subgroup("group", ranks)

    def shrink(self) -> "Communicator":
        """After a PeerLostError, return a communicator of the survivors in their old order.

        Every survivor calls it. This communicator is closed, and if it was the job's, `init()`
        returns the new one. A survivor that waits for this rank in one of its groups gets a
        PeerLostError there.
        """
        try:
            transport, members = self._open().shrink(self._background.has_collectives)
        except Exception as error:
            self._attribute(error, "shrink")
            raise
        self._successor = self._child(transport, members)
        self._background.finish()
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
            raise in_call(error, "abort", self._rank) from None
        departure.abort(code, self._transport)

    def close(self) -> None:
        """Wait for submitted calls and enqueued GPU work, and leave. Closing twice does nothing."""
        try:
            self._background.finish()
            for comm in self._with_engines_groups():
                comm._gpus.finish()
        except Exception as error:
            self._attribute(error, "close")
            raise
        finally:
            self._drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._drop()

    def __repr__(self) -> str:
        state = "closed" if self.closed else self._name
        return f"<distops.Communicator rank {self._rank} of {self._size}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its process. Call distops.init() in the other.")

    def _open(self) -> Transport:
        if self._transport is None:
            raise _closed()
        return self._transport

    def _open_transfers(self) -> Transfers:
        if self._transfers is None:
            raise _closed()
        return self._transfers

    def _drop(self, gpu_seconds: float = departure.HASTY_SECONDS) -> None:
        """Close without waiting for any peer. Submitted calls that are unfinished fail."""
        if (transport := self._transport) is not None:
            self._background.stop(self._abandon)
            self._transport, self._transfers, self._express = None, None, NoExpress()
            try:
                for group in self._with_engines_groups()[1:]:
                    group._drop(gpu_seconds)
                self._gpus.close(gpu_seconds)
            finally:
                transport.close()

    def _with_engines_groups(self) -> list["Communicator"]:
        return [self, *self._engines_groups]

    def _abandon(self) -> None:
        """Release the peers, since this rank will not make a call that they count on."""
        for comm in self._with_engines_groups():
            if comm._transport is not None:
                comm._transport.abandon()

    def _has_used_gpus(self) -> bool:
        return self._gpus.started is not None

    def _await_turn(self) -> None:
        """Let the collectives that were submitted earlier run first."""
        if self._gate.reserved_for:
            try:
                self._background.finish_collectives()
            except BaseException:
                self._abandon()
                raise

    def _in_one_turn(self, name: str, run: Callable[[], T]) -> T:
        """Make `run`, with all its collectives, one call in this communicator's order."""
        self._await_turn()
        if self.closed:
            raise in_call(_closed(), name, self._rank)
        return self._background.turn.hold(run, name, self._rank)

    def _group_for_engine(self, ranks: Sequence[int]) -> "Communicator":
        group = self.group(ranks) if len(ranks) > 1 else self._child(Alone(self._timeout), ranks)
        self._engines_groups.add(group)
        return group

    def _subgroup(self, call: str, ranks: Iterable[int]) -> "Communicator":
        try:
            members = groups.as_members(ranks, self._rank, self._size)
            self._await_turn()
            transport = self._open().subgroup(members)
        except Exception as error:
            self._attribute(error, call)
            raise
        return self._child(transport, members)

    def _child(self, transport: Transport, members: Iterable[int]) -> "Communicator":
        world_ranks = (self._world_ranks[rank] for rank in members)
        return Communicator(transport, world_ranks, self._gpus.exact_order)

    def _transfer(self, call: str, x: Any, dst: Any, src: Any, tag: Any, out: Any) -> Any:
        try:
            return self._open_transfers().run(call, x, dst, src, tag, out)
        except Exception as error:
            self._attribute(error, call)
            raise

    def _general(self, collective: Callable[..., Deliver], *arguments: Any, name: str = "") -> Any:
        name = name or collective.__name__
        try:
            self._await_turn()
            call = Call(self._open(), name, self._gpus)
            if not self._gate.enter():
                raise second_thread()
            try:
                return call.run(collective, *arguments)
            finally:
                self._gate.leave()
        except Exception as error:
            self._attribute(error, name)
            raise

    def _as_one_call(self, name: str, route: Callable[..., Any], /, *arguments: Any) -> Any:
        """Run a collective that chooses its own route. A tracer takes this method's place."""
        return route(*arguments)

    def _sums_in_rank_order(self, on_gpu: bool) -> bool:
        """Return whether float sums are sure to be the fold in rank order."""
        return self._gpus.exact_order or (not on_gpu and self._local_size == self._size)

    def _refuse(self, call: str, error: Exception) -> NoReturn:
        """Raise `error`, after making the peers' next collective raise a MismatchError about it."""

        def fail(_: Call) -> Deliver:
            raise error

        self._general(fail, name=call)
        raise error


def _closed() -> DistopsError:
    return DistopsError("the communicator is closed. distops.init() gives a new one.")
