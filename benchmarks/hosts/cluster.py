"""Hosts on one machine, for tests and benchmarks: network namespaces with a link each.

Each has its own address, host name, /dev/shm, System V IPC and share of the cores. They share the
file system, as the nodes of a cluster do. Two are joined by a veth pair, and more by a bridge in a
namespace of its own. The link is a host's only route, so no packet can leave.

`ranks` is everywhere the number of ranks on each host. A method that returns words gives those that
go before a command.
"""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from distops.launcher import mpiexec
from distops.launcher.resources import usable_cores

LINK = "link0"
PORT = 29500  # always free, since the hosts are new

# The host name is the address, so that nothing has to be looked up.
_BOOT = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'

_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
address=$1
shift
case $address in
{cases}
esac
echo "$address is not one of the test hosts" >&2
exit 255
"""

# All are stopped first, so that none sees another's end.
_KILL = """
kill_all() {
    while pids=$(ip netns pids "$1") && [ "$pids" ]; do kill -STOP $pids; kill -KILL $pids; done
    true  # one may have ended by itself meanwhile
} 2>/dev/null
"""

# Waits for the end of its input, which comes however the process that made the hosts ends.
_JANITOR = f"""{_KILL}
read -r _
for namespace; do
    [ -e "/run/netns/$namespace" ] || continue
    kill_all "$namespace"
    ip netns delete "$namespace"
done
rm -r "$0"
"""

_WAIT_FOR_ALL = """
trap 'kill $pids' TERM
code=0
for pid in $pids; do wait "$pid" || code=$?; done
exit $code
"""


class HostsUnavailable(Exception):
    """This machine or user cannot make the hosts. The message says why."""


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"  # reserved for examples, so never that of a real host


def together(starts: Iterable[Sequence[str]]) -> list[str]:
    """Return the words that run a command behind each of `starts` at once, and wait for all.

    The exit code is the last of theirs that is not 0.
    """
    lines = (f'{shlex.join(words)} "$@" & pids="$pids $!"\n' for words in starts)
    return ["sh", "-c", f"pids=\n{''.join(lines)}{_WAIT_FOR_ALL}", "together"]


class Cluster:
    def __init__(self, folder: Path, count: int, bridged: bool) -> None:
        self.addresses = [address(host) for host in range(count)]
        self.namespaces = [f"{folder.name}-{host}" for host in range(count)]
        self.token = secrets.token_hex(16)  # or a job would put one in the user's home
        self._switches = [f"{folder.name}-switch"] * (bridged or count != 2)
        self._ssh = folder / "ssh"

    def enter(self, host: int) -> list[str]:
        """Return the words that run a command on one host."""
        return [
            *("ip", "netns", "exec", self.namespaces[host]),
            # MPICH would otherwise find the other host's shared memory, and leave the link idle.
            *("unshare", "--uts", "--ipc"),
            *("taskset", "--cpu-list", ",".join(map(str, self.cores(host)))),
            *("sh", "-c", _BOOT, self.addresses[host]),
        ]

    def cores(self, host: int) -> list[int]:
        """Return a host's cores: all, if there are too few to share out."""
        cores = list(usable_cores())
        each = len(cores) // len(self.addresses)
        return cores[host * each : (host + 1) * each] or cores

    def by_variables(self, ranks: Sequence[int], port: int = PORT) -> list[list[str]]:
        """Return each rank's words, which give it the four usual variables and no launcher."""
        return self.placed([host for host, count in enumerate(ranks) for _ in range(count)], port)

    def placed(self, hosts: Sequence[int], port: int = PORT) -> list[list[str]]:
        """As `by_variables`, given each rank's host."""
        job = f"WORLD_SIZE={len(hosts)}", f"MASTER_ADDR={address(0)}", f"MASTER_PORT={port}"
        return [[*self._trusted(host), *job, f"RANK={rank}"] for rank, host in enumerate(hosts)]

    def nodes(self, ranks: Sequence[int], port: int = PORT) -> list[list[str]]:
        """Return each host's words of `distops run --nnodes`."""
        return self._launchers(("distops", "run", "-n"), ranks, port)

    def torchrun(self, ranks: Sequence[int], port: int = PORT) -> list[list[str]]:
        """Return each host's words of `torchrun --nnodes`."""
        return self._launchers(("torch.distributed.run", "--nproc-per-node"), ranks, port)

    def mpiexec(self, ranks: Sequence[int]) -> list[str]:
        found, ssh = mpiexec.find(), str(self._ssh)
        words, _ = found.command(sum(ranks), dict(zip(self.addresses, ranks, strict=True)))
        if found.vendor == mpiexec.OPEN_MPI:
            words += ["--prtemca", "plm_ssh_agent", ssh, "--mca", "btl", "self,sm,tcp"]
        else:
            words += ["-launcher", "ssh", "-launcher-exec", ssh, "-iface", LINK]
        return [*self.enter(0), *words]

    def run(self, ranks: Sequence[int]) -> list[str]:
        """Return the words of `distops run --hosts`, which goes through mpiexec."""
        agent = (
            f"{name}={self._ssh}" for name in ("HYDRA_LAUNCHER_EXEC", "PRTE_MCA_plm_ssh_agent")
        )
        hosts = ",".join(f"{name}:{n}" for name, n in zip(self.addresses, ranks, strict=True))
        start = ["env", *agent, "HYDRA_LAUNCHER=ssh", "OMPI_MCA_btl=self,sm,tcp", sys.executable]
        return [*self.enter(0), *start, "-m", "distops", "run", "--hosts", hosts]

    def bytes_sent(self) -> list[int]:
        """Return what each host has put on its link so far, packet headers included."""
        return [self._link(host)["stats64"]["tx"]["bytes"] for host in range(len(self.addresses))]

    def connections(self, host: int) -> list[int]:
        """Return the host at the far end of each of a host's TCP connections, by the kernel."""
        listing = "ss", "-N", self.namespaces[host], "-Htn4", "state", "established"
        ends = (line.split()[-1].rpartition(":")[0] for line in _output(*listing).splitlines())
        return [self.addresses.index(end) if end in self.addresses else host for end in ends]

    def cut_link(self, host: int = 1) -> None:
        """Pull a host's cable: connections stay open, and nothing arrives."""
        if self._switches:
            _ip(self._switches[0], f"link set port{host} down")
        else:
            _ip(self.namespaces[host], f"link set {LINK} down")

    def kill(self, host: int) -> None:
        """Kill all that runs on a host. Its kernel closes the connections, so peers soon know."""
        _output("sh", "-c", f'{_KILL} kill_all "$0"', self.namespaces[host])

    def power_off(self, host: int) -> None:
        """Lose a host without a word to its peers."""
        self.cut_link(host)
        self.kill(host)

    def _trusted(self, host: int) -> list[str]:
        return [*self.enter(host), "env", f"DISTOPS_TOKEN={self.token}"]

    def _launchers(self, start: Sequence[str], ranks: Sequence[int], port: int) -> list[list[str]]:
        job = "--nnodes", str(len(ranks)), "--master-addr", address(0), "--master-port", str(port)
        return [
            [*self._trusted(n), sys.executable, "-m", *start, str(count), *job, f"--node-rank={n}"]
            for n, count in enumerate(ranks)
        ]

    def _build(self) -> None:
        for namespace in self.namespaces + self._switches:
            made = subprocess.run(["ip", "netns", "add", namespace], capture_output=True, text=True)
            if made.returncode:  # root in a container may lack the capability
                raise HostsUnavailable(f"`ip netns add` was refused: {made.stderr.strip()}")
        self._lay_cables()
        cases = []
        for host, namespace in enumerate(self.namespaces):
            own = f"address add {address(host)}/24 dev {LINK}"
            _ip(namespace, own, *_bring_up(LINK), "link set lo up")
            cases.append(f'{address(host)}) exec {shlex.join(self.enter(host))} sh -c "$*" ;;')
        self._ssh.write_text(_SSH.format(cases="\n".join(cases)))
        self._ssh.chmod(0o700)
        # The kernel takes up to a second to report the carrier, and MPI passes over a link without.
        deadline = time.monotonic() + 10
        while not self._is_up():
            if time.monotonic() > deadline:
                raise TimeoutError("the links between the test hosts did not come up")
            time.sleep(0.02)

    def _lay_cables(self) -> None:
        cable = f"type veth peer {LINK} netns"
        if not self._switches:  # a bridge would add its time to every message
            _ip(self.namespaces[0], f"link add {LINK} {cable} {self.namespaces[1]}")
            return
        commands = ["link add hub type bridge mcast_snooping 0", *_bring_up("hub")]
        for host, namespace in enumerate(self.namespaces):
            port = f"port{host}"
            commands += [f"link add {port} master hub {cable} {namespace}", *_bring_up(port)]
        _ip(self._switches[0], *commands)

    def _is_up(self) -> bool:
        links = (link for each in self.namespaces + self._switches for link in _links(each))
        return all(link["operstate"] == "UP" for link in links if link["link_type"] == "ether")

    def _link(self, host: int) -> Any:
        return _links(self.namespaces[host], LINK)[0]


@contextmanager
def cluster(count: int = 2, *, bridged: bool = False) -> Iterator[Cluster]:
    """Make so many hosts. Afterwards, kill whatever still runs on them and remove them.

    `bridged` joins two as more are. A host whose link is cut then keeps its route.
    """
    if os.geteuid() != 0:
        raise HostsUnavailable("test hosts are network namespaces, which only root can make")
    if not shutil.which("ip"):
        raise HostsUnavailable("test hosts need the `ip` command. Install iproute2")
    folder = mkdtemp(prefix=f"distops-{os.getpid()}-")
    hosts = Cluster(Path(folder), count, bridged)
    janitor = ["sh", "-c", _JANITOR, folder, *hosts.namespaces, *hosts._switches]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        hosts._build()
        yield hosts


def _bring_up(link: str) -> list[str]:
    return [f"link set {link} addrgenmode none", f"link set {link} up"]  # no IPv6 chatter


def _links(namespace: str, *name: str) -> Any:
    return json.loads(_output("ip", "-n", namespace, "-json", "-stats", "link", "show", *name))


def _ip(namespace: str, *commands: str) -> None:
    batch = "\n".join(commands)
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input=batch, text=True, check=True)


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True)
