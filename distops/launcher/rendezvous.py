"""The variables by which other libraries' ranks find each other, under torchrun's names."""

import errno
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from distops import job
from distops.errors import DistopsError
from distops.origin import Origin
from distops.system.addresses import PORTS
from distops.torchrun import AGENT_STORE

LOOPBACK = "127.0.0.1"

_NAMES = ("MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def chosen(added: Mapping[str, str]) -> dict[str, str]:
    """Return those that the user has set, in this process's environment or among `added`."""
    given = Origin().set_for_a_new_job(_NAMES) | dict(added)
    return {name: value for name in _NAMES if (value := given.get(name))}


def variables(
    users: Mapping[str, str], address: str, port: int, host: int, local_size: int
) -> dict[str, str]:
    """Return them all for a rank. `users` are `chosen`, and rank 0's host has `address`."""
    ours = dict(zip(_NAMES, map(str, (address, port, local_size, host)), strict=True))
    if AGENT_STORE in os.environ:  # or rank 0 would leave the port to a torchrun around the job
        ours[AGENT_STORE] = "False"
    return {**ours, **users, job.OWN_PORT: str(port)}


@contextmanager
def free_port() -> Iterator[int]:
    """Give a port that is free on this host, and that no other job of ours gets meanwhile.

    An abstract socket that is named after it is the lock, so the port itself stays free to bind.
    """
    first = int.from_bytes(os.urandom(4)) % len(PORTS)
    for step in range(len(PORTS)):
        port = PORTS[first - step]
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as lock:
            try:
                lock.bind(f"\0distops-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # a job that may not use TCP at all still runs
                    continue
            yield port
            return
    raise DistopsError(
        f"no port from {PORTS[0]} to {PORTS[-1]} is free for MASTER_PORT. End the programs that "
        "hold them."
    )
