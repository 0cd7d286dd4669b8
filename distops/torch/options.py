"""The forms in which a group's methods take their arguments, such as `group.reduce(x, 0)`."""

from collections.abc import Callable
from copy import copy
from datetime import timedelta
from inspect import signature
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributed import AllreduceOptions, ReduceOp

from distops._core import blocking_op

# A short form's parameters, in their order, and the option that each one sets.
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_DEPTHS = {list[Tensor]: 1, list[list[Tensor]]: 2}

Arguments = tuple[Any, ...]


class Forms:
    """Of the method that `collective(comm, *data, opts)` serves."""

    def __init__(self, collective: Callable[..., Any], options: type) -> None:
        _, *data, _ = signature(collective).parameters.values()
        self._call, self._options = collective.__name__, options
        self._depths = [_DEPTHS.get(each.annotation, 0) for each in data]
        self._short = [name for name, field in _FIELDS.items() if hasattr(options, field)]
        self.arity = len(data) + 1

    def spell_out(self, given: Arguments, named: dict[str, Any]) -> Arguments:
        """Return the data, in lists as deep as the long form's, and then the options."""
        data, rest = [*given[: self.arity - 1]], given[self.arity - 1 :]
        opts = named.pop("opts", None)
        if len(rest) == 1 and isinstance(rest[0], self._options):
            opts, rest = rest[0], ()
        fields = dict(zip(self._short, rest, strict=False))
        fields |= {name: named.pop(name) for name in self._short if name in named}
        # The data's names differ between the forms, but outputs come first and split sizes last.
        keywords = sorted(named, key=lambda name: ("split" in name, "output" not in name))
        data += map(named.get, keywords)
        if len(data) != len(self._depths) or len(rest) > len(self._short) or (opts and fields):
            raise TypeError(
                f"{self._call} takes {len(self._depths)} arguments of data, and then opts or "
                f"{', '.join(self._short)}. It got {len(given)} by position and {keywords} by name."
            )
        opts = opts or self._options()
        for name, value in fields.items():
            if value is not None:
                setattr(opts, _FIELDS[name], value)
        return *map(_nested, data, self._depths), opts

    def snapshot(self, arguments: Arguments) -> Arguments:
        """Copy a call's lists and options, which the caller may reuse before the call runs."""
        *data, opts = arguments
        fields = SimpleNamespace(timeout=opts.timeout)
        if "root" in self._short:
            fields.rootRank = opts.rootRank
        if "op" in self._short:
            fields.reduceOp = copy(opts.reduceOp)
        return *_copied(data), fields


def readable_options() -> type | None:
    """Return AllreduceOptions, if it is laid out as `_core.blocking_op` expects."""

    def read(op: Any, **fields: Any) -> int | None:
        opts = AllreduceOptions()
        for name, value in {"reduceOp": op, "asyncOp": False, **fields}.items():
            setattr(opts, name, value)
        return blocking_op(opts)

    is_right = (
        all(read(op) == int(op) for op in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BXOR))
        and read(ReduceOp.SUM, asyncOp=True) is None
        and read(ReduceOp.SUM, timeout=timedelta(milliseconds=1)) is None
    )
    return AllreduceOptions if is_right else None


def _nested(data: Any, depth: int) -> Any:
    inner = data
    while depth and not isinstance(inner, Tensor):
        if not inner:
            return data
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        data = [data]
    return data


def _copied(node: Any) -> Any:
    return list(map(_copied, node)) if isinstance(node, list) else node
