"""Running code at an exact point inside a call, where a timer would usually miss."""

import ctypes
import mmap
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import numpy as np

from distops.arrays import Array

_libc = ctypes.CDLL(None, use_errno=True)
_handlers: list[object] = []  # C holds no reference to them


def wired(array: Array, depth: float, action: Callable[[], object]) -> Array:
    """Return a copy of a flat array that runs `action` when touched `depth` of the way through.

    One page is made unreadable, and the handler of the fault opens it again. So a transfer stops
    there, inside the C++ core, and goes on if `action` returns.
    """
    copy = np.frombuffer(mmap.mmap(-1, array.nbytes), array.dtype)
    copy[:] = array
    page = copy.ctypes.data + int(array.nbytes * depth) // mmap.PAGESIZE * mmap.PAGESIZE

    def protect(access: int) -> None:
        if _libc.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), access):
            raise OSError(ctypes.get_errno(), "mprotect failed")

    def trip(_: int) -> None:
        _libc.signal(signal.SIGSEGV, None)  # `signal` would refuse in any thread but the main one
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        action()

    # A handler set through `signal` would run only once the core had returned.
    _handlers.append(ctypes.CFUNCTYPE(None, ctypes.c_int)(trip))
    _libc.signal(signal.SIGSEGV, _handlers[-1])
    protect(0)
    return copy


def signal_after_trip(sig: int) -> None:
    """From a `wired` action, deliver `sig` to the main thread once the transfer goes on.

    An exception that its handler raised inside the action would be lost.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [sig])  # the kernel undoes this when the action ends
    signal.pthread_kill(threading.main_thread().ident or 0, sig)


@contextmanager
def after_events(count: int, action: Callable[[], object], new_in: str = "") -> Iterator[None]:
    """Run `action` after `count` calls and returns in the block, or else at its end.

    With a folder `new_in`, only the first at each place there counts, so polling adds none.
    """
    seen = set()

    def see(frame: FrameType, event: str, _: object) -> None:
        nonlocal count
        if new_in:
            place = frame.f_code, frame.f_lasti, event
            if place in seen or not frame.f_code.co_filename.startswith(new_in):
                return
            seen.add(place)
        count -= 1
        if count < 0:
            sys.setprofile(None)
            action()

    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(None)
    if count >= 0:
        action()
