"""`init()` under the real torchrun, whose agents meet at a loopback address."""

import os
import socket
import subprocess
import sys

import pytest

LOOPBACK = "127.0.0.1"
TOKEN = "a token for the tests"
JOB = """
import os, pathlib, time
import distops

rank = int(os.environ["RANK"])
attempt = len(list(pathlib.Path().glob("attempt*"))) // int(os.environ["WORLD_SIZE"])
comm = distops.init(timeout=30)
result = f"{comm.rank} of {comm.size}, {comm.transport}: {comm.allgather(10 + rank).tolist()}"
pathlib.Path(f"attempt{attempt}-rank{rank}").write_text(result)
comm.barrier()
if (attempt, rank) == (0, 1):
    os._exit(1)
if attempt == 0:  # until its agent stops it, or it sees rank 1 go
    time.sleep(99) if os.environ.get("IS_PATIENT") else comm.barrier()
"""


@pytest.fixture
def torchrun(tmp_path):
    """Run one agent for each list of flags, as one job."""
    (tmp_path / "job.py").write_text(JOB)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--log-dir={tmp_path / 'logs'}"]
    command += [f"--master-addr={LOOPBACK}", f"--master-port={port}", f"--local-addr={LOOPBACK}"]
    agents = []

    def torchrun(*flags, **variables):
        for node, own in enumerate(flags):
            env = os.environ | variables | {"DISTOPS_HOST_ID": str(node), "DISTOPS_TOKEN": TOKEN}
            words = [*command, *(flag.format(port=port) for flag in own), "job.py"]
            agents.append(subprocess.Popen(words, cwd=tmp_path, env=env))
        return [agent.wait(timeout=90) for agent in agents]

    yield torchrun
    for agent in agents:
        with agent:
            agent.terminate()  # which, unlike a kill, lets it stop its workers


def assert_joined_twice(folder, size, transport):
    everyone = list(range(10, 10 + size))
    assert {path.name: path.read_text() for path in folder.glob("attempt*")} == {
        f"attempt{attempt}-rank{rank}": f"{rank} of {size}, {transport}: {everyone}"
        for attempt in range(2)
        for rank in range(size)
    }


def test_ranks_on_one_host_find_each_other_and_again_after_a_restart(torchrun, tmp_path):
    assert torchrun(["--nproc-per-node=3", "--max-restarts=1"]) == [0]
    assert_joined_twice(tmp_path, 3, "shm")


@pytest.mark.slow
def test_so_do_those_of_two_hosts(torchrun, tmp_path):
    flags = (["--nnodes=2", f"--node-rank={node}", "--max-restarts=1"] for node in range(2))
    assert torchrun(*flags) == [0, 0]
    assert_joined_twice(tmp_path, 2, "fabric")


@pytest.mark.slow
def test_and_those_whose_agents_disagree_on_the_number_of_restarts(torchrun, tmp_path):
    """An agent that restarts only to let another back in does not count that."""
    flags = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    flags += [f"--rdzv-endpoint={LOOPBACK}:{{port}}"]
    assert torchrun(flags, flags, IS_PATIENT="1") == [0, 0]
    assert_joined_twice(tmp_path, 4, "shm+fabric")
