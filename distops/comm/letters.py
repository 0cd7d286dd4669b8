"""One send, receive or both: its arguments, the label that travels with the data, its result."""

import marshal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distops import cuda
from distops.arguments import as_int
from distops.arrays import (
    GPU_KINDS,
    Array,
    Kind,
    Shape,
    as_array,
    as_kind,
    as_out,
    is_plain,
    may_overlap,
    on_gpu,
    plain,
)
from distops.comm import streams
from distops.comm.call import as_rank, encode
from distops.comm.gpus import Gpus
from distops.comm.operands import Layout
from distops.dtypes import DType, native
from distops.transport import staged

NOTICE = b"!"  # begins a label that arranges a GPU transfer, and no other


class AnySource:
    """The `src` of a receive that takes the first letter with its tag, and learns who sent it."""

    rank: int | None = None


class Letter(NamedTuple):
    data: Array  # of a GPU kind, it is in host memory if it was staged
    kind: Kind
    filled: Any = None  # on a GPU, the event after which it may be read


@lru_cache(maxsize=1024)
def write_label(tag: int, dtype: DType, shape: Shape, kind: Kind = "numpy") -> bytes:
    return encode((tag, Layout(dtype, shape, kind).encode()))


@lru_cache(maxsize=1024)
def read_label(label: bytes) -> tuple[int, Layout]:
    tag, layout = marshal.loads(label)
    return tag, Layout.decode(layout)


def fresh_room(label: bytes, tag: int) -> Array | None:
    """Return an array for the letter, if that is all that a receive of `tag` needs."""
    if label.startswith(NOTICE):
        return None
    its_tag, (dtype, shape, kind) = read_label(label)
    return np.empty(shape, dtype) if its_tag == tag and kind == "numpy" else None


def host_room(layout: Layout) -> Array:
    if layout.on_gpu:
        return staged.pinned(layout.shape, layout.dtype)
    return np.empty(layout.shape, layout.dtype)


class Transfer:
    """`dst` and `src` each turn to None as that half is finished."""

    then: Callable[[], None] | None = None  # to call when both are
    undecided: AnySource | None = None  # until a letter comes, for a receive from any rank
    candidates: Sequence[int] = ()  # the ranks that it waits for until then
    _letter: Letter | None = None
    _error: Exception | None = None
    from_gpu = False
    filled: Any = None  # the events after which `data` may be read, and may be overwritten
    sent: Any = None
    selection: streams.Selection | None = None
    _room: Array | None = None  # the GPU array that was chosen for this receive

    def __init__(
        self, size: int, gpus: Gpus, x: Any, dst: Any, src: Any, tag: Any, out: Any
    ) -> None:
        self.dst = None if dst is None else as_rank(dst, size, "dst")
        if isinstance(src, AnySource):
            self.undecided, src = src, 0
        self.src = None if src is None else as_rank(src, size, "src")
        self.tag = as_int(tag, "tag")
        if self.tag < 0:
            raise ValueError(f"tag is {tag}. Pass an integer that is 0 or more.")
        self._out, self._gpus = out, gpus
        if dst is not None:
            self.data, self.kind = as_array(x)
            self.from_gpu = self.kind in GPU_KINDS
            self.label = write_label(self.tag, native(self.data.dtype), self.data.shape, self.kind)
        if self.from_gpu or (src is not None and type(out) is not np.ndarray):
            self.selection = streams.Selection.of_this_thread()  # any thread may move it along
        if self.from_gpu:
            self._x = self.data
            with self.sending():
                self.data = plain(self.data)
                self.filled = streams.mark()
        elif dst is not None:
            self.data = plain(self.data)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Work on the device and the stream of `x`."""
        found = {"x": (self._x, self.kind)}
        with (
            streams.adopted(self.selection),
            streams.beside_all(self._gpus.transport(), self.kind, found),
        ):
            yield

    @contextmanager
    def receiving(self, kind: Kind) -> Iterator[int]:
        """Work on the device, which this gives, and the stream of the result."""
        found = streams.gpu_arrays(out=self._out)
        hint = self._room if self._room is not None else self._x if self.from_gpu else None
        with (
            streams.adopted(self.selection),
            streams.beside_all(self._gpus.transport(), kind, found, hint) as device,
        ):
            yield device

    def to_self(self) -> Letter:
        if not self.from_gpu:
            return Letter(self.data.copy(), self.kind)
        with self.sending():
            return Letter(self.data.copy(), self.kind, streams.mark())

    def is_done(self) -> bool:
        return self.dst is None and self.src is None

    def peers(self) -> list[int]:
        if self.undecided:
            return list(self.candidates)
        return sorted({peer for peer in (self.dst, self.src) if peer is not None})

    def room_for(self, layout: Layout) -> Array:
        """Return where the letter for this receive should arrive: in `out` itself, if it can."""
        dtype, shape, _ = layout
        out = self._out
        if (
            not layout.on_gpu
            and type(out) is np.ndarray
            and (out.dtype, out.shape) == (dtype, shape)
            and out.flags.carray
            and dtype.names is None  # the gaps between fields are not ours to write
            and (self.dst is None or not may_overlap(out, self.data))
        ):
            return out
        return host_room(layout)

    def gpu_room_for(self, layout: Layout) -> Array:
        """The same, for a letter that NCCL brings."""
        with suppress(TypeError, ValueError):  # `take` says what is wrong with `out`
            view = as_out(self._out, layout.shape, layout.dtype, gpu=True)
            if is_plain(view) and not (self.from_gpu and may_overlap(view, self.data)):
                self._room = view
                return view
        self._room = layout.empty()
        return self._room

    def take(self, letter: Letter) -> bool:
        """Return whether the letter fits `out`. If it does not, it is left for the next receive."""
        if self._out is not None and (self._out is not letter.data or letter.kind in GPU_KINDS):
            try:
                self._view = as_out(
                    self._out, letter.data.shape, letter.data.dtype, gpu=letter.kind in GPU_KINDS
                )
            except Exception as error:
                error.args = (f"{error} The message is kept for the next recv.",)
                self._error = error
                return False
        self._letter = letter
        return True

    def result(self) -> Any:
        if self.sent:
            with self.sending():
                cuda.load().cuda.get_current_stream().wait_event(self.sent)
        if self._error:
            raise self._error
        if self._letter is not None and self._letter.kind in GPU_KINDS:
            with self.receiving(self._letter.kind) as device:
                return self._gpu_result(self._letter, device)
        if self._letter is None or self._out is self._letter.data:
            return self._out
        if self._out is None:
            return as_kind(self._letter.data, self._letter.kind)
        np.copyto(self._view, self._letter.data)  # only now, since `out` may be what was sent
        return self._out

    def _gpu_result(self, letter: Letter, device: int) -> Any:
        cupy, data = cuda.load(), letter.data
        stream = cupy.cuda.get_current_stream()
        for event in filter(None, (letter.filled, self.sent)):  # `out` may be what was sent
            stream.wait_event(event)
        if data is not self._room:  # staged, or held somewhere that was not chosen for this receive
            data = cupy.empty(data.shape, data.dtype)
            (cupy.copyto if on_gpu(letter.data) else staged.upload)(data, letter.data)
        if self._out is not None and not may_overlap(self._view, data):
            cupy.copyto(self._view, data)
        self._gpus.transport().watchdog.follow(device, stream, (), (letter, data))
        return as_kind(data, letter.kind) if self._out is None else self._out
