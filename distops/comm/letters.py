"""One send, receive or both: its arguments, the label that travels with the data, its result."""

import marshal
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distops.arrays import Array, Kind, Shape, as_array, as_int, as_kind, as_out, plain
from distops.comm.call import as_rank, encode
from distops.comm.operands import Layout
from distops.dtypes import DType


class Letter(NamedTuple):
    data: Array
    kind: Kind


@lru_cache(maxsize=1024)
def write_label(tag: int, dtype: DType, shape: Shape, kind: Kind = "numpy") -> bytes:
    return encode((tag, Layout(dtype, shape, kind).encode()))


@lru_cache(maxsize=1024)
def read_label(label: bytes) -> tuple[int, Layout]:
    tag, layout = marshal.loads(label)
    return tag, Layout.decode(layout)


def fresh_room(label: bytes, tag: int) -> Array | None:
    """Return an array for the letter, if that is all that a receive of `tag` needs."""
    its_tag, (dtype, shape, kind) = read_label(label)
    return np.empty(shape, dtype) if its_tag == tag and kind == "numpy" else None


class Transfer:
    """`dst` and `src` each turn to None as that half is finished."""

    then: Callable[[], None] | None = None  # to call when both are
    _letter: Letter | None = None
    _error: Exception | None = None

    def __init__(self, size: int, x: Any, dst: Any, src: Any, tag: Any, out: Any) -> None:
        self.dst = None if dst is None else as_rank(dst, size, "dst")
        self.src = None if src is None else as_rank(src, size, "src")
        self.tag = as_int(tag, "tag")
        if self.tag < 0:
            raise ValueError(f"tag is {tag}. Pass an integer that is 0 or more.")
        self._out = out
        if dst is not None:
            array, self.kind = as_array(x)
            self.data = data = plain(array)
            self.label = write_label(self.tag, data.dtype, data.shape, self.kind)

    def is_done(self) -> bool:
        return self.dst is None and self.src is None

    def peers(self) -> list[int]:
        return sorted({peer for peer in (self.dst, self.src) if peer is not None})

    def room_for(self, layout: Layout) -> Array:
        """Return where the letter for this receive should arrive: in `out` itself, if it can."""
        dtype, shape, _ = layout
        out = self._out
        if (
            type(out) is np.ndarray
            and (out.dtype, out.shape) == (dtype, shape)
            and out.flags.carray
            and dtype.names is None  # the gaps between fields are not ours to write
            and (self.dst is None or not np.may_share_memory(out, self.data))
        ):
            return out
        return np.empty(shape, dtype)

    def take(self, letter: Letter) -> bool:
        """Return whether the letter fits `out`. If it does not, it is left for the next receive."""
        if self._out is not None and self._out is not letter.data:
            try:
                self._view = as_out(self._out, letter.data.shape, letter.data.dtype)
            except Exception as error:
                error.args = (f"{error} The message is kept for the next recv.",)
                self._error = error
                return False
        self._letter = letter
        return True

    def result(self) -> Any:
        if self._error:
            raise self._error
        if self._letter is None or self._out is self._letter.data:
            return self._out
        if self._out is None:
            return as_kind(*self._letter)
        np.copyto(self._view, self._letter.data)  # only now, since `out` may be what was sent
        return self._out
