"""`init()` under the real torchrun, whose agents meet at a loopback address."""

import socket
import subprocess
import sys

import pytest

LOOPBACK = "127.0.0.1"
JOB = """
import os, pathlib
import distops

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
try:
    comm = distops.init(timeout=30)
    result = f"{comm.rank} of {comm.size}: {comm.allgather(10 + rank).tolist()}"
except distops.BackendUnavailable as error:
    pathlib.Path(f"refused{rank}").write_text(str(error))
else:
    pathlib.Path(f"attempt{attempt}-rank{rank}").write_text(result)
    comm.barrier()
    if (attempt, rank) == (0, 1):
        os._exit(1)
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

    def torchrun(*flags):
        agents.extend(subprocess.Popen([*command, *own, "job.py"], cwd=tmp_path) for own in flags)
        return [agent.wait(timeout=90) for agent in agents]

    yield torchrun
    for agent in agents:
        with agent:
            agent.terminate()  # which, unlike a kill, lets it stop its workers


def test_ranks_on_one_host_find_each_other_and_again_after_a_restart(torchrun, tmp_path):
    assert torchrun(["--nproc-per-node=3", "--max-restarts=1"]) == [0]
    assert {path.name: path.read_text() for path in tmp_path.glob("attempt*")} == {
        f"attempt{attempt}-rank{rank}": f"{rank} of 3: [10, 11, 12]"
        for attempt in range(2)
        for rank in range(3)
    }


def test_several_hosts_are_refused_on_every_rank(torchrun, tmp_path):
    assert torchrun(*(["--nnodes=2", f"--node-rank={node}"] for node in range(2))) == [0, 0]
    for rank in range(2):
        message = (tmp_path / f"refused{rank}").read_text()
        assert "2 ranks, only 1 of them on this host" in message
        assert "--nnodes 1" in message
