"""The calls that pickle. An object's large arrays and tensors travel from where they lie."""

import pickle
import struct
from collections import deque
from functools import partial
from types import SimpleNamespace
from typing import Any

from distops._core import InnerCalls
from distops.arguments import as_rank
from distops.comm import messages, storages

_APART_BYTES = 64 << 10  # from here on a copy costs more than another part
_ALIGNMENT = 64
_PADDING = memoryview(bytes(_ALIGNMENT))
_HAS_PARTS = 0  # begins no pickle
_COUNT = struct.Struct("<BQ")  # of the parts, whose lengths follow
_NOBODY = -1


class _Pickler(pickle.Pickler):
    """It costs more to make than a small object to pickle, so it is used again."""

    reducer_override = staticmethod(storages.reduce)

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.parts: list[Any] = []
        self.stays_inside = partial(_stays_inside, self.parts)
        super().__init__(
            SimpleNamespace(write=self.chunks.append), 5, buffer_callback=self.stays_inside
        )


_idle: deque[_Pickler] = deque(maxlen=4)  # taken out for use, as threads and reducers also pickle


def _stays_inside(parts: list[Any], buffer: pickle.PickleBuffer) -> bool:
    if (raw := buffer.raw()).nbytes >= _APART_BYTES:
        parts.append(raw)
    return raw.nbytes < _APART_BYTES


def dumps(obj: Any) -> bytes | list[Any]:
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    parts = pickler.parts
    try:
        try:
            pickler.dump(obj)
            data = b"".join(pickler.chunks)
            if not parts:
                pickler.memo = {}  # clear_memo would keep a table that has grown
                pickler.chunks.clear()
                _idle.append(pickler)
                return data
        except (pickle.PicklingError, AttributeError):  # code that the peers could not import
            from distops import shipping

            parts.clear()
            data = shipping.dumps(obj, pickler.stays_inside, storages.reduce)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"obj, a {type(obj).__name__}, cannot be pickled ({error}). Send plain data instead."
        ) from error
    except RecursionError:
        raise ValueError(
            f"obj, a {type(obj).__name__}, is nested too deep to be pickled. Flatten it."
        ) from None
    if not parts:
        return data
    parts.insert(0, data)
    table = _COUNT.pack(_HAS_PARTS, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    return [
        each for part in (table, *parts) for each in (part, _PADDING[: -len(part) % _ALIGNMENT])
    ]


def loads(data: Any) -> Any:
    """Large arrays of the result are views of `data`."""
    if data[0] != _HAS_PARTS:
        return pickle.loads(data)
    count = _COUNT.unpack_from(data)[1]
    parts, end = [], _COUNT.size + 8 * count
    for length in struct.unpack_from(f"<{count}Q", data, _COUNT.size):
        start = end + -end % _ALIGNMENT
        parts.append(data[start : (end := start + length)])
    return pickle.loads(parts[0], buffers=parts[1:])


def loads_parts(parts: list[Any]) -> Any:
    """Of the list that `dumps` gave. Large arrays of the result are views of the original's."""
    _table, data, *buffers = parts[::2]
    return pickle.loads(data, buffers=buffers)


def broadcast(call: InnerCalls, obj: Any, root: Any) -> Any:
    root = as_rank(root, call.size)
    is_root = call.rank == root
    received = call.gather_bytes(dumps(obj) if is_root else b"", root, _NOBODY)
    call.finish()
    return obj if is_root else loads(received[root])


def gather(call: InnerCalls, obj: Any, root: int | None) -> list[Any]:
    received = call.gather_bytes(dumps(obj), _NOBODY, _NOBODY if root is None else root)
    call.finish()
    return list(map(loads, received))


def scatter(call: InnerCalls, objs: Any, root: Any) -> Any:
    root = as_rank(root, call.size)
    sent = []
    if call.rank == root:
        if not hasattr(objs, "__iter__"):
            raise TypeError(f"objs is {objs!r}. Pass a list with an object for each rank.")
        if len(objs := list(objs)) != call.size:
            raise messages.not_one_for_each_rank("objs", len(objs), call.size)
        sent = [b"" if rank == root else dumps(obj) for rank, obj in enumerate(objs)]
    received = call.alltoall_bytes(sent, root)
    call.finish()
    return objs[root] if call.rank == root else loads(received[root])
