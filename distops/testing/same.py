"""Asserting that all ranks hold the same bits."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distops.arrays import Array, as_array, plain
from distops.comm import extension, trees
from distops.comm.communicator import Communicator
from distops.errors import in_call, name_ranks
from distops.testing.faults import check_communicator

_OTHER_PATHS_SHOWN = 5
_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


class _Summary(NamedTuple):
    form: str
    digest: bytes = b""  # of an array's elements


def assert_same(comm: Communicator, value: Any) -> None:
    """Raise AssertionError on every rank unless all hold the same `value`, bit for bit.

    It is an array, a number, a string, None, or lists, tuples and dicts of them. All ranks call it.
    """
    __tracebackhide__ = True
    try:
        check_communicator(comm)
    except TypeError as error:
        raise in_call(error, "assert_same") from None
    # One call, which planned faults do not count.
    if difference := extension.run(comm, "assert_same", _compare, value):
        raise AssertionError(difference)


def _compare(call: extension.InnerCalls, value: Any) -> str | None:
    nodes = dict(_nodes(value))
    own = {path: tuple(_summarise(node)) for path, node in nodes.items()}
    everyone = [{path: _Summary(*it) for path, it in each.items()} for each in call.agree(own)]
    paths = dict.fromkeys(path for summaries in everyone for path in summaries)
    by_path = {path: [each.get(path, _Summary("nothing")) for each in everyone] for path in paths}
    differing = [path for path, summaries in by_path.items() if len(set(summaries)) > 1]
    if not differing:
        return None
    path, *others = differing
    place, held = f"value{path}", [summary.form for summary in by_path[path]]
    if len(set(held)) == 1:
        where, held = _first_difference(call, nodes[path])
        place += where
    holders = defaultdict(list)
    for rank, text in enumerate(held):
        holders[text].append(rank)
    lines = [f"the ranks differ at {place}"]
    lines += [f"  {name_ranks(ranks)}: {text}" for text, ranks in holders.items()]
    if others := [f"value{other}" for other in others if not other.startswith(path)]:
        rest = len(others) - _OTHER_PATHS_SHOWN
        more = f" and {rest} more" if rest > 0 else ""
        lines.append(f"They also differ at {', '.join(others[:_OTHER_PATHS_SHOWN])}{more}.")
    return "\n".join(lines)


def _nodes(value: Any) -> Iterator[tuple[str, Array | str]]:
    """Yield each path with its array, or with words that tell all about what is there."""
    for path, node in sorted(trees.walk(value, "value"), key=lambda each: each[0]):
        if isinstance(node, trees.CONTAINERS):
            yield path, f"a {trees.container_name(node)}"
        elif isinstance(node, str | bytes | None) or (type(node) is int and abs(node) >= 2**63):
            yield path, repr(node)
        else:
            yield from _fields(path, as_array(node, f"value{path}")[0])


def _fields(path: str, array: Array) -> Iterator[tuple[str, Array]]:
    """Take records apart, since the gaps between their fields hold anything."""
    if array.dtype.names is None:
        yield path, plain(array)
    for name in array.dtype.names or ():
        yield from _fields(f"{path}[{name!r}]", array[name])


def _bits(array: Array) -> Array:
    """Return a row of bytes for each element, leaving out a long double's padding."""
    rows = array.reshape(-1, 1).view(np.uint8)
    if array.dtype.char in "gG" and np.finfo(array.dtype).nmant == _X87_MANTISSA_BITS:
        return rows[:, np.arange(array.itemsize) % np.longdouble().itemsize < _X87_BYTES].copy()
    return rows


def _summarise(node: Array | str) -> _Summary:
    if isinstance(node, str):
        return _Summary(node)
    form = f"{node.dtype} of shape {node.shape}" if node.ndim else f"the {node.dtype} {_show(node)}"
    return _Summary(form, hashlib.sha256(_bits(node).data).digest())


def _show(element: Array) -> str:
    """Write a 0-d array so that different bits never read the same."""
    if element.dtype.kind in "iuSU":
        return repr(element.item())
    return f"{element[()]!s} (0x{_bits(element)[0, ::-1].tobytes().hex()})"


def _first_difference(call: extension.InnerCalls, array: Any) -> tuple[str, list[str]]:
    """Return where arrays of one dtype and shape first differ, and what each rank has there."""
    bits = _bits(array)
    unlike_root = (bits != call.broadcast(bits)).any(axis=1)
    differs = call.allreduce(unlike_root, "max")
    index = np.unravel_index(differs.argmax(), array.shape)
    where = f"[{', '.join(map(str, index))}] ({differs.sum()} of {array.size} elements differ)"
    return where, call.agree(_show(array[(*index, ...)]))
