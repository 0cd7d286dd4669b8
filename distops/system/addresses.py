"""The addresses at which a job's processes meet."""

# Below the ports that Linux hands out by itself, and below 29400 and 29500, which are torchrun's.
PORTS = range(20_000, 29_000)


def join(host: str, port: int) -> str:
    """Return "host:port", with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def check_port(port: int) -> int:
    if type(port) is not int or not 0 < port < 65_536:
        raise ValueError(f"a port must be a whole number from 1 to 65535, not {port!r}")
    return port
