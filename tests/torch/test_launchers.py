"""init_process_group("distops") under each launcher. `distops run` starts the docs' example."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks.harness.peers import peer_at_hand
from benchmarks.hosts.two_hosts import HostsUnavailable, two_hosts
from distops.job import Job
from distops.launcher import mpiexec

PRELUDE = """
import os, torch, torch.distributed as dist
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
import sys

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
GLOO_WITHOUT_A_STORE = """
try:
    dist.init_process_group("gloo")
except Exception as error:
    say(comm.rank, "Set MASTER_ADDR and MASTER_PORT" in str(error))
"""
WITHOUT_MPI = """
store, rank = dist.FileStore("store", 2), comm.rank
say(total(store=store, rank=1 - rank, world_size=2), "reversed", rank)
for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
    os.environ.pop(name, None)
try:
    total(store=store, rank=rank, world_size=2)
except distops.BackendUnavailable as error:
    say(rank, "refused", "no host" in str(error) and "mpirun" in str(error))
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


def test_mpirun_even_from_a_rank_of_another_job(run):
    words, variables = mpiexec.command(2)
    variables |= Job("outer", 0, 1).environment() | {"RANK": "0", "WORLD_SIZE": "1"}
    lines = run([*words, sys.executable], BESIDE_INIT + GLOO_WITHOUT_A_STORE, **variables)
    assert lines == ["0 True", "0:11 0:11 2 shm", "1 True", "1:11 1:11 2 shm"]


def test_two_hosts_are_joined_by_mpi_and_refused_without(run):
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts())
        except HostsUnavailable as reason:
            pytest.skip(str(reason))
        mpirun = [*hosts.mpiexec((1, 1)), sys.executable]
        lines = run(mpirun, BESIDE_INIT + WITHOUT_MPI, **peer_at_hand().crowded)
    assert lines == [
        "0 refused True",
        "0:11 0:11 2 mpi",
        "0:11 reversed 1",
        "1 refused True",
        "1:11 1:11 2 mpi",
        "1:11 reversed 0",
    ]
