"""Where a transport writes, and how that reaches the user."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from distops.arrays import Array, address, as_kind, as_out, is_plain, may_overlap, module_of, plain
from distops.comm import trees
from distops.comm.operands import Layout
from distops.dtypes import DType


def axis_first(array: Array, axis: int) -> Array:
    """Transports cut and join along the first axis only."""
    return module_of(array).moveaxis(array, axis, 0) if axis else array


def copy(dst: Array, src: Array) -> None:
    (np if type(dst) is np.ndarray else module_of(dst)).copyto(dst, src)


class Result:
    """One array. `buffer` is `out` itself where a transport can write that."""

    def __init__(
        self, layout: Layout, out: Any, src: Array | None, axis: int = 0, *, in_place: bool = True
    ) -> None:
        dtype, shape, self._kind = layout
        self._out = out
        self._array = (
            layout.empty() if out is None else as_out(out, shape, dtype, gpu=layout.on_gpu)
        )
        self._target = self.buffer = axis_first(self._array, axis)
        clashes = (
            out is not None
            and src is not None
            and may_overlap(self._target, src)
            and not (in_place and _same_bytes(self._target, src))
        )
        # The gaps in a view of some fields hold the other fields, which are not ours to write.
        has_fields = out is not None and dtype.names is not None
        if clashes or has_fields or not is_plain(self._target):
            self.buffer = layout._replace(shape=self._target.shape).empty()

    def deliver(self) -> Any:
        if self.buffer is not self._target:
            copy(self._target, self.buffer)
        return as_kind(self._array, self._kind) if self._out is None else self._out


def _same_bytes(a: Array, b: Array) -> bool:
    return (address(a), a.nbytes) == (address(b), b.nbytes)


class Outs:
    """The `out` of a nested result. A leaf that is None or a number is replaced by its result."""

    def __init__(self, template: Any, layouts: Mapping[str, Layout], out: Any) -> None:
        self._template, self._layouts, self._out = template, layouts, out
        self._views: dict[str, Array] = {}
        if out is None:
            return
        leaves = trees.leaves(out, "out")
        if odd := sorted(leaves.keys() ^ layouts.keys()):
            owner, other = ("out", "the result") if odd[0] in leaves else ("the result", "out")
            raise ValueError(
                f"{owner} has an array at {odd[0] or 'its top'}, but {other} has none there. "
                "Give out the structure of the result."
            )
        self._places = trees.places(out)
        for path, leaf in leaves.items():
            if leaf is not None and not np.isscalar(leaf):
                dtype, shape, _ = layouts[path]
                self._views[path] = as_out(leaf, shape, dtype, f"out{path}", layouts[path].on_gpu)
            elif isinstance(self._places[path][0], tuple):
                raise TypeError(
                    f"out{path} is {leaf!r}, which cannot be replaced inside a tuple. Use a list, "
                    "or pass no out."
                )

    def deliver(self, arrays: Mapping[str, Array]) -> Any:
        fresh = {}
        for path, array in arrays.items():
            if path in self._views:
                copy(self._views[path], array)
            else:
                fresh[path] = as_kind(array, self._layouts[path].kind)
        if self._out is None:
            return trees.rebuild(self._template, fresh)
        for path, value in fresh.items():
            container, key = self._places[path]
            container[key] = value
        return self._out


class Bundle:
    """An array or a nested structure, as the fewest transfers: one a dtype and place.

    `layouts` and `sources` are by path. A rank that only receives has no sources.
    """

    def __init__(
        self, template: Any, layouts: Mapping[str, Layout], sources: Mapping[str, Array], out: Any
    ) -> None:
        self.transfers: list[tuple[Any, Array]] = []
        if not isinstance(template, trees.CONTAINERS):
            src = plain(sources[""]) if sources else None
            result = Result(layouts[""], out, src)
            self.transfers.append((src, result.buffer))
            self.deliver = result.deliver
            return

        outs = Outs(template, layouts, out)
        paths_by_type: dict[tuple[DType, bool], list[str]] = {}
        for path, layout in layouts.items():
            paths_by_type.setdefault((layout.dtype, layout.on_gpu), []).append(path)
        views = {}
        for (dtype, _), paths in paths_by_type.items():
            sizes = [prod(layouts[path].shape) for path in paths]
            packed = Layout(dtype, (sum(sizes),), layouts[paths[0]].kind).empty()
            at = 0
            for path, size in zip(paths, sizes, strict=True):
                views[path] = packed[at : at + size].reshape(layouts[path].shape)
                at += size
            self.transfers.append((packed if sources else None, packed))
        for path, array in sources.items():
            copy(views[path], array)
        self.deliver = lambda: outs.deliver(views)
