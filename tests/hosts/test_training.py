"""The jobs in launch/ across hosts, with no MPI."""

import re
import signal
import sys

import pytest
from hosts.jobs import LAUNCH, Job

from benchmarks.hosts.cluster import LINK, PORT

# The float32 gradients of 17,226 weights, for 11 batches.
EPOCH_BYTES = 4 * 17_226 * 11

# Where the job's doomed rank would kill itself, it waits for its whole host to be lost.
UNTIL_THE_HOST_IS_LOST = """
import os, sys, time, types
import survive_digits

def wait(*_):
    print("halfway", flush=True)
    time.sleep(600)

survive_digits.DOOMED_RANK = int(sys.argv.pop())
survive_digits.os = types.SimpleNamespace(kill=wait, getpid=os.getpid)
sys.exit(survive_digits.main())
"""


def digests(output):
    return re.findall(r"sha256 ([0-9a-f]{64})", output)


def accuracy(output):
    correct, total = re.search(r"Test accuracy: .* \((\d+) of (\d+)", output).groups()
    return int(correct) / int(total)


def test_ddp_under_torchrun_on_two_nodes_ends_with_gloos_weights(make_hosts, tmp_path):
    hosts, program = make_hosts(2), [LAUNCH / "ddp_digits.py", "--epochs", "5"]
    ours, _ = Job(tmp_path, hosts.torchrun((1, 1)), *program).finish()
    assert "ranks: 2 (distops)" in ours
    assert min(hosts.bytes_sent()) > 5 * EPOCH_BYTES
    ranks, command = hosts.by_variables((1, 1), PORT + 1), [sys.executable, *program]
    gloo, _ = Job(tmp_path, ranks, *command, "--backend", "gloo", GLOO_SOCKET_IFNAME=LINK).finish()
    assert "ranks: 2 (gloo)" in gloo
    assert digests(ours) == digests(gloo) == [digests(gloo)[0]] * 2
    assert accuracy(ours) > 0.85


@pytest.mark.parametrize(
    ("host", "loss"),
    [
        (0, "kill"),
        (1, "power_off"),
        pytest.param(1, "kill", marks=pytest.mark.slow),
        pytest.param(0, "power_off", marks=pytest.mark.slow),
    ],
)
def test_a_job_that_loses_a_whole_host_finishes_at_full_accuracy(make_hosts, tmp_path, host, loss):
    hosts, ranks = make_hosts(3), [[0, 1], [2, 3], [4]]
    (tmp_path / "job.py").write_text(UNTIL_THE_HOST_IS_LOST)
    job = Job(tmp_path, hosts.nodes((2, 2, 1)), "--keep-going", "job.py", str(ranks[host][1]))
    job.wait_for("halfway")
    before = hosts.bytes_sent()
    getattr(hosts, loss)(host)
    output = "".join(job.finish([-signal.SIGKILL * (n == host) for n in range(3)]))
    assert "ranks: 5 (shm+fabric)" in output
    left = [rank for rank in range(5) if rank not in ranks[host]]
    assert f"Lost {ranks[host]}; ranks {left} go on from step 550" in output
    assert digests(output) == [digests(output)[0]] * 3
    assert accuracy(output) >= 0.95
    assert min(before) > 49 * EPOCH_BYTES
    assert hosts.bytes_sent()[2] - before[2] > 49 * EPOCH_BYTES


def test_exact_sums_give_the_weights_of_one_rank(make_hosts, tmp_path):
    program = [LAUNCH / "train_digits.py", "--epochs", "2", "--exact"]
    (alone,) = digests(Job(tmp_path, [[sys.executable]], *program).finish()[0])
    output = Job(tmp_path, make_hosts(2).nodes((1, 2)), *program).finish()[0]
    assert "ranks: 3 (shm+fabric)" in output
    assert digests(output) == [alone] * 3


def test_exact_order_gives_the_weights_of_one_host(make_hosts, tmp_path):
    def train(starts, *flags):
        job = Job(tmp_path, starts, LAUNCH / "train_digits.py", "--epochs", "2", *flags)
        output = job.finish()[0]
        assert digests(output) == [digests(output)[0]] * 4
        return re.search(r"ranks: 4 \((.*)\)", output)[1], digests(output)[0]

    hosts = make_hosts(2)
    transport, by_hosts = train(hosts.nodes((2, 2)))
    assert transport == "shm+fabric"
    for sent in hosts.bytes_sent():  # one copy each way
        assert 2 * EPOCH_BYTES < sent < 1.25 * 2 * EPOCH_BYTES
    transport, on_one_host = train([[sys.executable, "-m", "distops", "run", "-n", "4"]])
    assert transport == "shm"
    assert by_hosts != on_one_host  # or any order would pass
    assert train(hosts.nodes((2, 2)), "--exact-order") == ("fabric", on_one_host)
