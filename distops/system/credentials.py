"""Who is at the other end of a local socket."""

import os
import socket
import struct


def is_same_user(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so anybody on the host can bind or reach one."""
    return _credentials(connection)[1] == os.geteuid()


def process_of(connection: socket.socket) -> int:
    return _credentials(connection)[0]


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
