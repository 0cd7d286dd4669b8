"""Which of this host's addresses the other hosts can reach."""

import fcntl
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

from distops.errors import BackendUnavailable

INTERFACE = "DISTOPS_INTERFACE"

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def split(address: object) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"address is {address!r}. Pass rank 0's, as 'host:port'.")
    host, _, port = address.strip().rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError(
            f"address is {address!r}. Pass rank 0's as 'host:port', with a port from 1 to 65535."
        )
    return host.removeprefix("[").removesuffix("]"), int(port)


def resolve(host: str) -> str:
    """Raise OSError if it has no address so far.

    Many hosts give their own name a loopback address, by which no other host knows them.
    """
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ip = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    if is_loopback(ip) and host != ip and not host.startswith("localhost"):
        return outward() or ip
    return ip


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def is_own(ip: str) -> bool:
    with suppress(OSError), _probe(ip) as probe:
        probe.bind((ip, 0))
        return True
    return False


def own(towards: str | None) -> str:
    """Return the address of the interface to use: the user's choice, or that which leads there."""
    if name := os.environ.get(INTERFACE, "").strip():
        if ip := _of_interface(name):
            return ip
        raise BackendUnavailable(
            f"{INTERFACE} is {name!r}, which has no address on this host. Use one of: "
            f"{', '.join(_interfaces())}."
        )
    if towards is None:
        return outward() or "127.0.0.1"
    try:
        with _probe(towards) as probe:
            probe.connect((towards, 9))  # which sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise BackendUnavailable(
            f"this host has no route to {towards} ({error.strerror}). Give an address of rank 0's "
            "host that all hosts can reach."
        ) from None


def outward() -> str | None:
    """Return the address of the default route's interface, or else of the first that has one."""
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    defaults = [route[0] for route in routes if route[1] == "00000000"]
    ips = filter(None, map(_of_interface, [*defaults, *_interfaces()]))
    return next((ip for ip in ips if not is_loopback(ip)), None)


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex() if _of_interface(name)]


def _of_interface(name: str) -> str | None:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        request = os.fsencode(name).ljust(40, b"\0")
        return socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
    with suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, interface = line.split()
            if interface == name and scope == "00":
                return str(ipaddress.IPv6Address(int(digits, 16)))
    return None


def _probe(ip: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM)
