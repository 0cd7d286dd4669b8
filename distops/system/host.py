"""What tells one host from another."""

import os
from pathlib import Path


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def identity() -> str:
    """Equal in the processes that share a host, whatever its name.

    They can reach one abstract Unix socket as one user, and so share memory.
    """
    network, label = os.readlink("/proc/self/ns/net"), os.environ.get("DISTOPS_HOST_ID", "")
    return f"{boot_id()} {network} {os.geteuid()} {label}"
