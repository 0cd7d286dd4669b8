"""Starting, ending, and what a program may ask about the library."""

import math
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import distops
from distops.comm import future, shutdown  # noqa: F401  (it hooks the program's end)
from distops.MPI import world
from distops.MPI.buffers import buffer
from distops.MPI.constants import BUFFER_AUTOMATIC, SUBVERSION, THREAD_MULTIPLE, VERSION
from distops.MPI.errors import ERR_BUFFER, ERR_OTHER, Exception
from distops.MPI.requests import Request

__all__ = [
    "Attach_buffer", "Detach_buffer", "Finalize", "Flush_buffer", "Get_library_version",
    "Get_processor_name", "Get_version", "Iflush_buffer", "Init", "Init_thread", "Is_finalized",
    "Is_initialized", "Is_thread_main", "Pcontrol", "Query_thread", "Wtick", "Wtime", "get_vendor",
]  # fmt: skip

_main_thread: int | None = None
_owner = os.getpid()  # a forked child must not finalise for its parent
_is_finalized = False
before_finalize: list[Callable[[], None]] = []


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    global _main_thread
    if Is_initialized():
        raise Exception(
            ERR_OTHER,
            "Init: MPI is initialised already. Set mpi4py.rc.initialize = False before the import.",
        )
    _main_thread = threading.get_ident()
    world.start()
    return THREAD_MULTIPLE


def Init() -> None:
    Init_thread()


def Finalize() -> None:
    global _is_finalized
    check_running("Finalize")
    while before_finalize:
        before_finalize.pop()()
    _is_finalized = True
    world.leave()


def check_running(call: str) -> None:
    if _is_finalized:
        raise Exception(ERR_OTHER, f"{call}: MPI.Finalize() has been called. Call that last.")
    if not Is_initialized():
        raise Exception(ERR_OTHER, f"{call}: MPI is not initialised. Call MPI.Init() first.")


def _setting(name: str) -> Any:
    """Return one of `mpi4py.rc`'s, if the program has imported that."""
    return getattr(getattr(sys.modules.get("distops.mpi4py"), "rc", None), name, None)


def begin() -> None:
    """Do what importing mpi4py.MPI does."""
    initializes, finalizes = _setting("initialize") is not False, _setting("finalize")

    def end() -> None:
        if os.getpid() == _owner and Is_initialized() and not _is_finalized:
            wanted = initializes if finalizes is None else finalizes
            Finalize() if wanted else world.leave()

    shutdown.last_calls.append(end)
    if initializes:
        Init()


def Is_initialized() -> bool:
    return _main_thread is not None


def Is_finalized() -> bool:
    return _is_finalized


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.get_ident() == _main_thread


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"distops {distops.__version__}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "distops", tuple(map(int, re.findall(r"\d+", distops.__version__)[:3]))


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """It is for a profiling library, and does nothing in MPI itself."""


Get_processor_name, Wtime = socket.gethostname, time.perf_counter


class SendBuffer:
    """What a program attaches for Bsend. Messages are copied elsewhere, so it is never full."""

    def __init__(self) -> None:
        self.attached: Any = None

    def attach(self, buf: Any) -> None:
        if self.attached is not None:
            raise Exception(ERR_BUFFER, "Attach_buffer: one is attached already. Detach it first.")
        is_automatic = buf is None or buf is BUFFER_AUTOMATIC
        self.attached = BUFFER_AUTOMATIC if is_automatic else buffer.frombuffer(buf)

    def room(self) -> float:
        if self.attached is None:
            return -1
        return math.inf if self.attached is BUFFER_AUTOMATIC else len(self.attached)

    def detach(self) -> Any:
        attached, self.attached = self.attached, None
        return attached


send_buffer = SendBuffer()
Attach_buffer, Detach_buffer = send_buffer.attach, send_buffer.detach


def Flush_buffer() -> None:
    """No message lies in it."""


def Iflush_buffer() -> Request:
    return Request._of(True)
