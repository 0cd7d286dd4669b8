"""Who is at the other end of a local socket."""

import os
import socket
import struct


def is_same_user(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so anybody on the host can bind or reach one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())
