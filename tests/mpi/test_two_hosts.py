"""The jobs in launch/, across two network namespaces."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from launcher.jobs import assert_all_end

from benchmarks.harness.peers import peer_at_hand
from benchmarks.hosts.cluster import HostsUnavailable, address, cluster

ROOT = Path(__file__).parents[2]
TRAINING = ROOT / "launch" / "train_digits.py"
EPOCHS = 2
# The float32 gradients of 17,226 weights, for 11 batches an epoch.
GRADIENT_BYTES = 4 * 17_226 * 11 * EPOCHS


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(cluster())
        except HostsUnavailable as reason:
            pytest.skip(str(reason))
        yield made


def environment():
    # The last bits of a matrix product depend on BLAS's threads.
    return os.environ | peer_at_hand().crowded | {"OPENBLAS_NUM_THREADS": "1"}


def run(*command):
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train(launcher, *flags):
    """Return the transport's name, the digest of the weights on all four ranks, and the losses."""
    output = run(*launcher, TRAINING, "--epochs", str(EPOCHS), *flags)
    digest, *others = re.findall(r"sha256 (\S+)", output)
    assert others == [digest] * 3
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    return re.search(r"ranks: 4 \((.*)\)", output)[1], digest, losses


@pytest.fixture(scope="module")
def on_one_host():
    transport, digest, losses = train([sys.executable, "-m", "distops", "run", "-n", "4"])
    assert transport == "shm"
    return digest, losses


@pytest.mark.parametrize(("ranks", "flags"), [((2, 2), []), ((1, 3), ["--overlap"])])
def test_exact_order_gives_the_weights_of_one_host(hosts, on_one_host, ranks, flags):
    transport, digest, _ = train([*hosts.mpiexec(ranks), sys.executable], "--exact-order", *flags)
    assert transport == "mpi"
    assert min(hosts.bytes_sent()) > GRADIENT_BYTES
    assert digest == on_one_host[0]


def test_the_hierarchical_sum_rounds_otherwise_and_sends_one_copy_each_way(hosts, on_one_host):
    transport, digest, losses = train([*hosts.mpiexec((2, 2)), sys.executable])
    assert transport == "shm+mpi"
    for sent in hosts.bytes_sent():
        assert GRADIENT_BYTES < sent < 1.25 * GRADIENT_BYTES
    assert digest != on_one_host[0]  # or the test above would pass in any order
    assert losses == pytest.approx(on_one_host[1], abs=2e-3)


def test_halos_cross_the_link(hosts):
    output = run(*hosts.mpiexec((2, 1)), sys.executable, ROOT / "launch/poisson.py", "--grid", "24")
    assert "ranks: 3 (shm+mpi)" in output
    assert "The solutions agree." in output


def test_cutting_the_link_ends_the_job_with_a_timeout(hosts, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output:
        job = subprocess.Popen(
            [*hosts.mpiexec((1, 1)), sys.executable, TRAINING, "--epochs", "1000000"],
            env=environment() | {"DISTOPS_TIMEOUT": "4"},
            stdout=output,
            stderr=output,
        )
    deadline = time.monotonic() + 60
    while "epoch   1/" not in log.read_text():
        assert job.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)
    hosts.cut_link()
    assert job.wait(60) != 0
    assert "CollectiveTimeout" in log.read_text()


STUCK_ON_TWO_HOSTS = """
import os, time, distops
comm = distops.init()
print(os.getpid())
while comm.rank == 2 and not os.path.exists("seen"):
    time.sleep(0.05)
comm.barrier() if comm.rank == 0 else comm.recv(3 - comm.rank)
"""


def test_status_and_a_deadlock_cross_the_link(hosts, tmp_path):
    (tmp_path / "job.py").write_text(STUCK_ON_TWO_HOSTS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*hosts.run((1, 2)), "--timeout", "60", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as job:
        for _ in range(3):
            job.stdout.readline()
        here, there = (
            run(*hosts.enter(n), sys.executable, "-m", "distops", "status") for n in (0, 1)
        )
        (tmp_path / "seen").touch()
        _, report = job.communicate(timeout=60)
    for table in (here, there):
        assert re.search(r"rank 0: barrier at .*, waits for ranks 1 and 2\n", table), table
        assert re.search(r"rank 1: recv\(src=2, tag=0\) at .*, waits for rank 2\n", table), table
        assert table.endswith("rank 2 holds the job up.\n")
    assert "rank 2: on another host" in here
    assert "rank 2: outside distops, here:" in there
    assert re.search("DeadlockError: .*: ranks 1 and 2 wait for each other", report), report


ON_TWO_HOSTS = """
import os, signal, socket, sys, time, distops
signal.signal(signal.SIGUSR2, lambda *_: print("warned on", socket.gethostname()))
comm = distops.init()
comm.timeout = 2
print(os.getpid())
while True:
    comm.barrier()
    if comm.rank and os.path.exists("fail"):
        raise KeyError("far away")
    time.sleep(0.05)
"""


@pytest.mark.parametrize("mishap", ["exception", "cut link"])
def test_the_launcher_signals_and_stops_ranks_on_another_host(hosts, tmp_path, mishap):
    (tmp_path / "job.py").write_text(ON_TWO_HOSTS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*hosts.run((1, 1)), "--timeout", "60", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(signal.SIGUSR2)
        assert sorted(job.stdout.readline().split()[-1] for _ in range(2)) == [address(0), address(1)]
        (tmp_path / "fail").touch() if mishap == "exception" else hosts.cut_link()
        report = job.communicate(timeout=60)[1]
    assert job.returncode == 1
    if mishap == "exception":
        assert report.endswith("KeyError: 'far away'\n")
    else:
        assert "rank 0 of 2 raised" in report
        assert "CollectiveTimeout" in report
    assert_all_end(pids)


@pytest.mark.usefixtures("hosts")
def test_the_hosts_and_their_processes_go_when_their_maker_is_killed():
    script = """
import os, subprocess
from benchmarks.hosts.cluster import cluster

with cluster() as hosts:
    print(*hosts.namespaces, flush=True)
    subprocess.run([*hosts.enter(1), "sh", "-c", "sleep 600 &"], check=True)
    os.kill(os.getpid(), 9)
"""
    # The output ends only once `sleep` is dead and the cleaning is done, since both inherit it.
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=30
    )
    assert done.returncode == -9, done.stderr
    first, second = done.stdout.split()
    assert not {first, second} & set(run("ip", "netns", "list").split())


def test_without_root_the_reason_is_given(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(HostsUnavailable, match="only root"), cluster():
        pass
