"""Reductions by a function of the user's, which folds the ranks' whole arrays in rank order.

Each result is folded on one rank and sent from there, so all ranks get the same bits from any
function. If it raises, the next exchange tells the others.
"""

import functools
from collections.abc import Callable
from typing import Any

from distops._core import InnerCalls
from distops.arrays import as_operand
from distops.comm import trees

Function = Callable[[Any, Any], Any]
_DIGITS = "distops.digits"


def allreduce(call: InnerCalls, x: Any, function: Function, out: Any) -> Any:
    totals = _fold(call, x, function, 0)
    sent = call.broadcast(totals and list(map(_spell_long_int, totals)))
    return _deliver(call, x, list(map(_read_long_int, sent)), out)


def _spell_long_int(total: Any) -> Any:
    """`broadcast` holds ints as int64, but takes text."""
    return {_DIGITS: hex(total)} if type(total) is int and total.bit_length() > 63 else total


def _read_long_int(sent: Any) -> Any:
    return int(sent[_DIGITS], 16) if type(sent) is dict and _DIGITS in sent else sent


def reduce(call: InnerCalls, x: Any, function: Function, root: int, out: Any) -> Any:
    return _deliver(call, x, _fold(call, x, function, root), out if call.rank == root else None)


def scan(call: InnerCalls, x: Any, function: Function, exclusive: bool, out: Any) -> Any:
    """No function has an empty value, so rank 0 of an exclusive scan gets None."""
    ranks = call.rank + (not exclusive)
    totals = _fold(call, x, function, None, ranks, exclusive=exclusive)
    return _deliver(call, x, totals, out if ranks else None)


def reduce_scatter(
    call: InnerCalls, x: Any, function: Function, axis: Any, counts: Any, out: Any
) -> Any:
    as_operand(x)
    totals = _fold(call, x, function, 0)
    result = call.scatter(totals and totals[0], axis=axis, counts=counts, out=out)
    call.finish()
    return result


def _fold(
    call: InnerCalls, x: Any, function: Function, root: int | None, ranks: int = 0, **facts: Any
) -> list[Any] | None:
    """Return each leaf's fold of all ranks on `root`, or without one of the first `ranks`."""
    call.sign({"op": getattr(function, "__qualname__", type(function).__name__), **facts})
    leaves = trees.leaves(x)
    kinds = [
        as_operand(leaf, f"x{path}")[1] if leaf is not None or not path else None
        for path, leaf in leaves.items()
    ]
    if root is None:
        stacks = call.allgather(x, stack=True)
    else:
        stacks, ranks = call.gather(x, root=root, stack=True), call.size * (call.rank == root)
    if not ranks:
        return None

    def combine(a: Any, b: Any) -> Any:
        if (total := function(a, b)) is None:
            raise TypeError(f"op is {function!r}, which returned None. Have it return the result.")
        return total

    return [
        kind and functools.reduce(combine, (stack.tolist() if kind == "number" else stack)[:ranks])
        for kind, stack in zip(kinds, trees.leaves(stacks).values(), strict=True)
    ]


def _deliver(call: InnerCalls, x: Any, totals: list[Any] | None, out: Any) -> Any:
    """Put this rank's result in `out`, once all ranks are known to have theirs."""
    total = None if totals is None else trees.rebuild(x, totals)
    write = None if out is None else call.prepare_copy(x, total, out)
    call.agree()
    call.finish()
    return write() if write else total
