"""The connections between the launcher and the rank wrappers that mpiexec starts, on any host.

mpiexec cannot be the messenger: it drops or changes signals, merges output, and gives up on a slow
reader of input. So each wrapper dials the launcher, as mpiexec's own daemons do.

The job's token reaches the wrappers in a variable, and never crosses these connections. Each end
proves that it knows it, in a way that holds only for the address that was dialled. Until then,
nothing that it sends is used.
"""

import fcntl
import hmac
import json
import os
import queue
import select
import socket
import time
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from distops.errors import DistopsError
from distops.launcher.writer import start_helper

VARIABLE = "DISTOPS_LAUNCHER"

_NUMBER_BYTES = 4
_PROOF_BYTES = 32
GREETING_BYTES = _NUMBER_BYTES + _PROOF_BYTES

_DIAL_SECONDS = 60.0
_BUFFER_BYTES = 1 << 17  # bounds the output that is on its way when a reader stalls
_IDLE_SECONDS = 60  # before TCP starts to ask whether the other host is still there
_SIOCGIFADDR = 0x8915


class Contact(NamedTuple):
    """How to reach the launcher."""

    addresses: list[str]
    port: int
    token: str

    def encode(self) -> str:
        return json.dumps(self)

    def proof(self, role: str, number: int, address: str) -> bytes:
        claim = f"{role} {number} {_plain(address)}"
        return hmac.digest(self.token.encode(), claim.encode(), "sha256")


def _plain(address: str) -> IPv4Address | IPv6Address:
    return getattr(parsed := ip_address(address), "ipv4_mapped", None) or parsed


def route(connection: socket.socket) -> tuple[str, str] | None:
    """Return the addresses of a wrapper's host and of the launcher's, unless that is one host."""
    own, other = _plain(connection.getsockname()[0]), _plain(connection.getpeername()[0])
    return None if own.is_loopback else (str(own), str(other))


def _own_addresses() -> list[str]:
    """Return the addresses of this host's interfaces, but for those that cannot be routed."""
    found = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has none
                request = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                found.append(socket.inet_ntoa(request[20:24]))
    with suppress(FileNotFoundError), open("/proc/net/if_inet6") as table:
        addresses = (IPv6Address(bytes.fromhex(line[:32])) for line in table)
        found += (str(address) for address in addresses if not address.is_link_local)
    return [address for address in found if not ip_address(address).is_loopback]


def _tune(connection: socket.socket) -> socket.socket:
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def listen() -> tuple[socket.socket, Contact]:
    """Return a listener that never blocks. It is on all interfaces, as mpiexec's own is."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=1 << 16)
    _tune(listener).setblocking(False)
    return listener, Contact(_own_addresses(), listener.getsockname()[1], os.urandom(16).hex())


def check(connection: socket.socket, contact: Contact, greeting: bytes) -> int | None:
    """Return the number that `greeting` gives, or None if it is a stranger's."""
    number = int.from_bytes(greeting[:_NUMBER_BYTES])
    proof = contact.proof("wrapper", number, connection.getsockname()[0].partition("%")[0])
    return number if hmac.compare_digest(greeting[_NUMBER_BYTES:], proof) else None


def welcome(connection: socket.socket, contact: Contact, number: int) -> None:
    with suppress(OSError):  # reading will show that it has gone
        proof = contact.proof("launcher", number, connection.getsockname()[0])
        connection.send(proof, socket.MSG_NOSIGNAL)


def dial(contact: Contact, number: int) -> socket.socket:
    """Connect by whichever address works. The launcher welcomes each number once."""
    # An address that this host has too, such as a container bridge's, would lead back here.
    own = _own_addresses()
    addresses = [address for address in contact.addresses if address not in own] or ["127.0.0.1"]
    outcomes: queue.SimpleQueue[socket.socket | str] = queue.SimpleQueue()

    def attempt(address: str) -> None:
        try:
            outcomes.put(_greet(contact, number, address))
        except OSError as error:
            outcomes.put(f"{address}: {error}")

    for address in addresses:
        start_helper(partial(attempt, address))
    failures = []
    for _ in addresses:
        if not isinstance(outcome := outcomes.get(), str):
            return outcome
        failures.append(outcome)
    raise DistopsError(
        f"cannot reach the launcher on port {contact.port} ({'; '.join(failures)}). Let the job's "
        "hosts connect to the launcher's, or start the job with mpiexec itself."
    )


def _greet(contact: Contact, number: int, address: str) -> socket.socket:
    connection = _tune(socket.create_connection((address, contact.port), _DIAL_SECONDS))
    connection.sendall(number.to_bytes(_NUMBER_BYTES) + contact.proof("wrapper", number, address))
    connection.settimeout(None)  # the launcher may be suspended
    answer = connection.recv(_PROOF_BYTES, socket.MSG_WAITALL)
    if not hmac.compare_digest(answer, contact.proof("launcher", number, address)):
        connection.close()
        raise ConnectionRefusedError("it does not expect this rank")
    return connection


def carry_input(source: int, target: int) -> None:
    """Copy until the input ends or its reader goes, in a thread that then closes both."""

    def copy() -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(target, select.POLLRDHUP)  # or it would take input from a later attempt
        with suppress(OSError), open(source, "rb", 0) as reader, open(target, "wb") as writer:
            while target not in dict(poller.poll()):
                if os.isatty(source) and not _is_in_foreground(source):
                    time.sleep(0.1)  # what is typed is the shell's
                elif chunk := reader.read(_BUFFER_BYTES):
                    writer.write(chunk)
                    writer.flush()
                elif chunk is not None:
                    return

    start_helper(copy)


def _is_in_foreground(terminal: int) -> bool:
    with suppress(OSError):  # it is not this session's
        return os.tcgetpgrp(terminal) == os.getpgrp()
    return True
