"""Two hosts on one machine, for tests and benchmarks: network namespaces joined by a veth pair.

Each has its own address, host name, /dev/shm, System V IPC and half of the cores. They share the
file system, as the nodes of a cluster do. The link is their only route, so no packet can leave.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from distops.launcher import mpiexec
from distops.launcher.resources import usable_cores

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, so never those of a real host
_LINK = "link0"

# The host name is the address, so that nothing has to be looked up.
_BOOT = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'

_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
address=$1
shift
case $address in
{cases}
esac
echo "$address is not one of the two test hosts" >&2
exit 255
"""

# Waits for the end of its input, which comes however the process that made the hosts ends.
_JANITOR = """
read -r _
for namespace; do
    [ -e "/run/netns/$namespace" ] || continue
    while pids=$(ip netns pids "$namespace") && [ "$pids" ]; do kill -KILL $pids 2>/dev/null; done
    ip netns delete "$namespace"
done
rm -r "$0"
"""


class HostsUnavailable(Exception):
    """This machine or user cannot make the hosts. The message says why."""


class TwoHosts:
    def __init__(self, folder: Path) -> None:
        self.namespaces = f"{folder.name}-a", f"{folder.name}-b"
        self._ssh = folder / "ssh"

    def enter(self, host: int) -> list[str]:
        """Return the words that run the command after them on host 0 or 1."""
        cores = usable_cores()
        half = len(cores) // 2
        share = cores[host * half : (host + 1) * half] or cores
        return [
            *("ip", "netns", "exec", self.namespaces[host]),
            # MPICH would otherwise find the other host's shared memory, and leave the link idle.
            *("unshare", "--uts", "--ipc"),
            *("taskset", "--cpu-list", ",".join(map(str, share))),
            *("sh", "-c", _BOOT, ADDRESSES[host]),
        ]

    def mpiexec(self, ranks: tuple[int, int]) -> list[str]:
        """Return the words that start the command after them with so many ranks on each host."""
        found, ssh = mpiexec.find(), str(self._ssh)
        words, _ = found.command(sum(ranks), dict(zip(ADDRESSES, ranks, strict=True)))
        if found.vendor == mpiexec.OPEN_MPI:
            words += ["--prtemca", "plm_ssh_agent", ssh, "--mca", "btl", "self,sm,tcp"]
        else:
            words += ["-launcher", "ssh", "-launcher-exec", ssh, "-iface", _LINK]
        return [*self.enter(0), *words]

    def run(self, ranks: tuple[int, int]) -> list[str]:
        """Return the words of `distops run` with so many ranks on each host."""
        agent = (
            f"{name}={self._ssh}" for name in ("HYDRA_LAUNCHER_EXEC", "PRTE_MCA_plm_ssh_agent")
        )
        hosts = ",".join(f"{name}:{count}" for name, count in zip(ADDRESSES, ranks, strict=True))
        start = ["env", *agent, "HYDRA_LAUNCHER=ssh", "OMPI_MCA_btl=self,sm,tcp", sys.executable]
        return [*self.enter(0), *start, "-m", "distops", "run", "--hosts", hosts]

    def bytes_sent(self) -> tuple[int, int]:
        """Return what each host has put on the link so far, packet headers included."""
        counters = self._link(0)["stats64"]
        return counters["tx"]["bytes"], counters["rx"]["bytes"]

    def cut_link(self) -> None:
        """Pull the cable: connections stay open, and nothing arrives."""
        self._ip(1, "link", "set", _LINK, "down")

    def _build(self) -> None:
        for namespace in self.namespaces:
            made = subprocess.run(["ip", "netns", "add", namespace], capture_output=True, text=True)
            if made.returncode:  # root in a container may lack the capability
                raise HostsUnavailable(f"`ip netns add` was refused: {made.stderr.strip()}")
        self._ip(
            0, "link", "add", _LINK, "type", "veth", "peer", _LINK, "netns", self.namespaces[1]
        )
        cases = []
        for host, address in enumerate(ADDRESSES):
            self._ip(host, "address", "add", f"{address}/24", "dev", _LINK)
            self._ip(host, "link", "set", _LINK, "addrgenmode", "none")  # no IPv6 chatter
            self._ip(host, "link", "set", _LINK, "up")
            self._ip(host, "link", "set", "lo", "up")
            cases.append(f'{address}) exec {shlex.join(self.enter(host))} sh -c "$*" ;;')
        self._ssh.write_text(_SSH.format(cases="\n".join(cases)))
        self._ssh.chmod(0o700)
        # The kernel takes up to a second to report the carrier, and MPI passes over a link without.
        deadline = time.monotonic() + 10
        while any(self._link(host)["operstate"] != "UP" for host in (0, 1)):
            if time.monotonic() > deadline:
                raise TimeoutError("the link between the test hosts did not come up")
            time.sleep(0.02)

    def _link(self, host: int) -> Any:
        return json.loads(self._ip(host, "-json", "-stats", "link", "show", _LINK))[0]

    def _ip(self, host: int, *arguments: str) -> str:
        return subprocess.check_output(["ip", "-n", self.namespaces[host], *arguments], text=True)


@contextmanager
def two_hosts() -> Iterator[TwoHosts]:
    """Make the hosts. Afterwards, kill whatever still runs on them and remove them."""
    if os.geteuid() != 0:
        raise HostsUnavailable("two test hosts are network namespaces, which only root can make")
    if not shutil.which("ip"):
        raise HostsUnavailable("two test hosts need the `ip` command. Install iproute2")
    folder = mkdtemp(prefix=f"distops-{os.getpid()}-")
    hosts = TwoHosts(Path(folder))
    janitor = ["sh", "-c", _JANITOR, folder, *hosts.namespaces]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        hosts._build()
        yield hosts
