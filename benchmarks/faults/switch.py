"""How a victim has the campaign's own process strike it: now, or when an array is touched.

A socket's copy is made by the kernel, which would answer `tripwire.wired` with EFAULT. A
userfaultfd stops the kernel too. Another process reads it, since the victim may hold the GIL.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import select
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread

import numpy as np

from distops.arrays import Array

# From linux/userfaultfd.h
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_API, _REGISTER = 0xC018AA3F, 0xC020AA00
_VERSION, _FEATURE_MINOR_SHMEM, _MODE_MINOR = 0xAA, 1 << 10, 1 << 2


def pull(path: Path) -> None:
    """Ask to be struck, and wait until it is done."""
    with _request(path, []) as line:
        line.recv(1)


def wired(path: Path, array: Array, depth: float) -> Array:
    """Return a copy of a flat array. Whoever touches it `depth` of the way through pulls."""
    memory = mmap.mmap(-1, array.nbytes)
    copy = np.frombuffer(memory, array.dtype)
    copy[:] = array
    offset = int(array.nbytes * depth) // mmap.PAGESIZE * mmap.PAGESIZE
    memory.madvise(mmap.MADV_DONTNEED, offset, mmap.PAGESIZE)  # shared, so it keeps its contents
    libc = ctypes.CDLL(None, use_errno=True)
    if (faults := libc.syscall(_USERFAULTFD[platform.machine()], os.O_NONBLOCK)) < 0:
        raise OSError(ctypes.get_errno(), "userfaultfd failed")
    page = copy.ctypes.data + offset, mmap.PAGESIZE
    fcntl.ioctl(faults, _API, struct.pack("3Q", _VERSION, _FEATURE_MINOR_SHMEM, 0))
    fcntl.ioctl(faults, _REGISTER, struct.pack("4Q", *page, _MODE_MINOR, 0))
    _request(path, [faults]).close()
    os.close(faults)  # the access goes on once the other copy is closed too
    return copy


@contextmanager
def serving(path: Path, strike: Callable[[int], None]) -> Iterator[None]:
    """Meanwhile, answer one request by calling `strike` with the victim's process id."""

    def serve() -> None:
        with ExitStack() as stack:
            try:
                line = stack.enter_context(listener.accept()[0])
            except OSError:  # nobody has asked
                return
            pid, wires, *_ = socket.recv_fds(line, 32, 1)
            for wire in wires:
                stack.callback(os.close, wire)
                if listener.fileno() in select.select([wire, listener.fileno()], [], [])[0]:
                    return
            with suppress(ProcessLookupError):
                strike(int(pid))

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        thread = Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # which ends either wait
            thread.join()


def _request(path: Path, wires: list[int]) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.connect(str(path))
    socket.send_fds(line, [str(os.getpid()).encode()], wires)
    return line
