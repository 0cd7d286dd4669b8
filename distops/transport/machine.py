"""What tells one machine from another."""

import os
from pathlib import Path


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def socket_space() -> str:
    """Equal in the processes that can meet at an abstract Unix socket, and so share memory."""
    return boot_id() + os.readlink("/proc/self/ns/net")
