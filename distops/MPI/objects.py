"""A communicator's collectives on objects, as composites."""

import functools
import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from distops._core import InnerCalls
from distops.MPI import complaints
from distops.MPI.handles import as_int
from distops.MPI.ops import SUM, Op
from distops.MPI.transfers import Transfers

Function = Op | Callable[[Any, Any], Any]

_ALL = -1


class Objects(Transfers):
    """As in mpi4py, a rank gets a copy even of its own object."""

    __slots__ = ()

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return self._compose("bcast", _bcast, obj, root, self)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        gathered: list[Any] = self._compose("gather", _gather, sendobj, root, self)
        return gathered or None

    def allgather(self, sendobj: Any) -> list[Any]:
        gathered: list[Any] = self._compose("allgather", _allgather, sendobj, self)
        return gathered

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        return self._compose("scatter", _scatter, sendobj, root, self)

    def alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        received: list[Any] = self._compose("alltoall", _alltoall, sendobj, self)
        return received

    def reduce(self, sendobj: Any, op: Function = SUM, root: int = 0) -> Any:
        return self._compose("reduce", _reduce, sendobj, op, root, self)

    def allreduce(self, sendobj: Any, op: Function = SUM) -> Any:
        return self._compose("allreduce", _allreduce, sendobj, op, self)

    def scan(self, sendobj: Any, op: Function = SUM) -> Any:
        return self._compose("scan", _scan, sendobj, op, 1, self)

    def exscan(self, sendobj: Any, op: Function = SUM) -> Any:
        return self._compose("exscan", _scan, sendobj, op, 0, self)

    def _own_copy(self, pickled: Any) -> Any:
        return self._loads(pickled)


def _as_root(call: InnerCalls, given: Any) -> int:
    if not 0 <= (root := as_int(given)) < call.size:
        raise complaints.bad_root(root, call.size)
    call.show_root(root)
    return root


def _bcast(call: InnerCalls, obj: Any, root: Any, comm: Objects) -> Any:
    root = _as_root(call, root)
    own = comm._dumps(obj) if call.rank == root else b""
    received = call.gather_bytes(own, root, _ALL)
    call.finish()
    return comm._loads(received[root]) if received else comm._own_copy(own)


def _gather(call: InnerCalls, obj: Any, root: Any, comm: Objects) -> list[Any]:
    received = call.gather_bytes(comm._dumps(obj), _ALL, _as_root(call, root))
    call.finish()
    return list(map(comm._loads, received))


def _allgather(call: InnerCalls, obj: Any, comm: Objects) -> list[Any]:
    received = call.gather_bytes(comm._dumps(obj), _ALL, _ALL)
    call.finish()
    return list(map(comm._loads, received))


def _pickles(objs: Any, size: int, comm: Objects) -> list[Any]:
    if len(objs := [None] * size if objs is None else list(objs)) != size:
        raise complaints.not_one_for_each_rank("sendobj", len(objs), size)
    return list(map(comm._dumps, objs))


def _scatter(call: InnerCalls, objs: Any, root: Any, comm: Objects) -> Any:
    root = _as_root(call, root)
    received = call.alltoall_bytes(
        _pickles(objs, call.size, comm) if call.rank == root else [], root
    )
    call.finish()
    return comm._loads(received[root])


def _alltoall(call: InnerCalls, objs: Any, comm: Objects) -> list[Any]:
    received = call.alltoall_bytes(_pickles(objs, call.size, comm), _ALL)
    call.finish()
    return list(map(comm._loads, received))


def _operands(call: InnerCalls, obj: Any, op: Any, to: int, comm: Objects, **facts: int) -> Any:
    if not callable(op):
        raise complaints.no_op(op)
    # A function's name need not be the same on all ranks.
    call.sign(
        {"op": op._constant_name() or "an Op" if isinstance(op, Op) else "a function", **facts}
    )
    return call.gather_bytes(comm._dumps(obj), _ALL, to)


def _fold(pickles: list[Any], op: Function, comm: Objects) -> tuple[Any, Exception | None]:
    """Return the result, or else the error, which all ranks are to raise."""
    try:
        return functools.reduce(op, map(comm._loads, pickles)) if pickles else None, None
    except Exception as error:
        return None, error


def _raise_on_all(call: InnerCalls, error: Exception | None) -> None:
    try:
        own = b"" if error is None else standard.dumps(error)
        standard.loads(own) if own else None
    except Exception:
        own = standard.dumps(RuntimeError(repr(error)))
    pickles = call.gather_bytes(own, _ALL, _ALL)
    call.finish()
    if error is not None:
        raise error
    for rank, pickled in enumerate(pickles):
        if len(pickled):
            theirs = standard.loads(pickled)
            theirs.add_note(f"The operation raised this on rank {rank}.")
            raise theirs


def _reduce(call: InnerCalls, obj: Any, op: Function, root: Any, comm: Objects) -> Any:
    root = _as_root(call, root)
    result, error = _fold(_operands(call, obj, op, root, comm, root=root), op, comm)
    _raise_on_all(call, error)
    return result


def _allreduce(call: InnerCalls, obj: Any, op: Function, comm: Objects) -> Any:
    """One rank folds, so that all get the same from any function."""
    result, error = _fold(_operands(call, obj, op, 0, comm), op, comm)
    own = comm._dumps(result) if call.rank == 0 and error is None else b""
    received = call.gather_bytes(own, 0, _ALL)
    if not (len(received[0]) if received else own):
        _raise_on_all(call, error)
    call.finish()
    return comm._loads(received[0]) if received else result


def _scan(call: InnerCalls, obj: Any, op: Function, inclusive: int, comm: Objects) -> Any:
    pickles = _operands(call, obj, op, _ALL, comm)
    result, error = _fold(pickles[: call.rank + inclusive], op, comm)
    _raise_on_all(call, error)
    return result
