"""Starting the GPU side's threads, which exit handlers need too."""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

from distops.waits.own import LibraryThread

_bodies: list[Any] = []  # of native threads, which must outlive them


def start(
    name: str, target: Callable[[], object], kind: type[threading.Thread] = LibraryThread
) -> threading.Thread:
    thread = kind(target=target, name=f"distops {name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if "interpreter shutdown" not in str(error) or sys.is_finalizing():
            raise
        _start_natively(thread)
    return thread


def _start_natively(thread: Any) -> None:
    """Python 3.12 alone starts no thread for an exit handler. This is its `Thread.start`."""
    _bodies.append(body := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: thread._bootstrap()))
    vars(threading)["_limbo"][thread] = thread
    if ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_void_p()), None, body, None):
        raise RuntimeError("can't start new thread")
    thread._started.wait()
