"""What tells one host from another."""

import os
from pathlib import Path

_LABEL = "DISTOPS_HOST_ID"


def is_divided() -> bool:
    """Whether this machine stands for several hosts, as in tests."""
    return bool(os.environ.get(_LABEL))


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def identity() -> str:
    """Equal in the processes that share a host, whatever its name.

    They can reach one abstract Unix socket as one user, and so share memory.
    """
    network, label = os.readlink("/proc/self/ns/net"), os.environ.get(_LABEL, "")
    return f"{boot_id()} {network} {os.geteuid()} {label}"
