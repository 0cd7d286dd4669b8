"""init_process_group under each launcher, and the store that it gets there."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks.harness.peers import peer_at_hand
from benchmarks.hosts.cluster import HostsUnavailable, cluster
from distops.job import OWN_PORT, Job
from distops.launcher import mpiexec

PRELUDE = """
import os, pathlib, sys, torch, torch.distributed as dist
import distops, distops.torch

def say(*words):  # in one write, since launchers mix pieces of lines
    os.write(1, f"{' '.join(map(str, words))}\\n".encode())

def total(*where, **how):
    dist.init_process_group("distops", *where, **how)
    rank = dist.get_rank()
    dist.all_reduce(x := torch.tensor([10**rank]), group=dist.new_group(), async_op=True).wait()
    dist.broadcast(x, 1)
    dist.destroy_process_group()
    return f"{rank}:{x.item()}"
"""
BESIDE_INIT = """
first, comm = total(), distops.init()
say(first, total(), comm.allreduce(1), comm.transport)
"""
FORKED = """
def work(rank, port):
    store = dist.FileStore("store", -1)  # which keeps the first group's entries for the second
    sums = [total(store=store, rank=rank, world_size=3) for _ in range(2)]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="3")
    dist.init_process_group("gloo")
    ours = dist.new_group(backend="distops")
    if rank == 1:
        dist.barrier(ours)
        os._exit(0)
    try:
        dist.barrier(ours)
        dist.recv(torch.ones(1), group=ours)
    except distops.PeerLostError as error:
        say(*sums, "lost", error.ranks)
    os._exit(0)

torch.multiprocessing.start_processes(work, (sys.argv[1],), 3, start_method="fork")
"""
PORTS = """
def held():
    return {os.path.realpath(path) for path in pathlib.Path("/proc/self/fd").iterdir()}

def ports():
    own = {os.path.basename(path) for path in held()}
    tables = [path.read_text() for path in pathlib.Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return {int(row[1].rpartition(":")[2], 16) for row in listening}
"""
# Twice, since Gloo must not find the first group's addresses in the store. MPI has its own ports.
BESIDE_GLOO = (
    PORTS
    + """
distops.init()
before, opened, sums = ports(), [], []
for _ in range(2):
    dist.init_process_group("distops")
    dist.barrier()
    opened.append(len(ports() - before))
    dist.new_group([1], backend="gloo")  # whose store rank 0 may have to serve
    dist.barrier()
    side, rank = dist.new_group(backend="gloo"), dist.get_rank()
    assert isinstance(side._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    dist.all_reduce(x := torch.tensor([10**rank]), group=side)
    sums.append(x.item())
    dist.destroy_process_group()
    del side
say(rank, "opened", opened[0], "gloo", *sums)
"""
)
UNDER_OUR_LAUNCHER = """
[store] = [path for path in held() if "distops-store" in path]
say(rank, "unlinked", store.endswith("(deleted)"))

if (child := os.fork()) == 0:
    say(total(), "child")
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0

os.environ["MASTER_PORT"] = sys.argv[1]
dist.init_process_group("distops")
say(rank, "serves", int(sys.argv[1]) in ports())
dist.barrier()
"""
WITHOUT_MPI = """
store, rank = dist.FileStore("store", 2), comm.rank
say(total(store=store, rank=1 - rank, world_size=2), "reversed", rank)
for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
    os.environ.pop(name, None)
os.environ["DISTOPS_TOKEN"] = "a secret"
say(total(store=store, rank=rank, world_size=2), "without MPI")
"""


@pytest.fixture
def run(tmp_path):
    def run(launcher, source, *arguments, **variables):
        (tmp_path / "job.py").write_text(PRELUDE + source)
        done = subprocess.run(
            [*launcher, "job.py", *arguments],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return sorted(line for line in done.stdout.splitlines() if line[:1].isdigit())

    return run


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_torchrun(run, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    assert run(torchrun, BESIDE_INIT) == ["0:11 0:11 2 shm", "1:11 1:11 2 shm"]


def test_pytorchs_multiprocessing_with_a_used_store_and_a_rank_that_dies(run, port):
    lines = run([sys.executable], FORKED, port)
    assert lines == ["0:111 0:111 lost [1]", "2:111 2:111 lost [1]"]


def test_our_launchers_address_opens_no_port_but_the_users_does(run, port):
    launcher = [sys.executable, "-m", "distops", "run", "-n", "2"]
    assert run(launcher, BESIDE_GLOO + UNDER_OUR_LAUNCHER, port) == [
        *("0 opened 0 gloo 11 11", "0 serves True", "0 unlinked True", "0:11 child"),
        *("1 opened 0 gloo 11 11", "1 serves False", "1 unlinked True", "1:11 child"),
    ]


def test_mpirun_even_from_a_rank_of_another_job(run, port):
    words, variables = mpiexec.command(2)
    variables |= Job("outer", 0, 1).environment() | {"RANK": "0", "WORLD_SIZE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, OWN_PORT: port}
    assert run([*words, sys.executable], BESIDE_GLOO + BESIDE_INIT, **variables) == [
        *("0 opened 0 gloo 11 11", "0:11 0:11 2 shm"),
        *("1 opened 0 gloo 11 11", "1:11 1:11 2 shm"),
    ]


def test_two_hosts_are_joined_by_mpi_and_without(run):
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(cluster())
        except HostsUnavailable as reason:
            pytest.skip(str(reason))
        mpirun = [*hosts.mpiexec((1, 1)), sys.executable]
        variables = {"GLOO_SOCKET_IFNAME": "link0", **peer_at_hand().crowded}
        lines = run(mpirun, BESIDE_GLOO + BESIDE_INIT + WITHOUT_MPI, **variables)
    assert lines == [
        "0 opened 0 gloo 11 11",
        "0:11 0:11 2 mpi",
        "0:11 reversed 1",
        "0:11 without MPI",
        "1 opened 0 gloo 11 11",
        "1:11 1:11 2 mpi",
        "1:11 reversed 0",
        "1:11 without MPI",
    ]
