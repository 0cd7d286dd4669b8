"""The test hosts themselves, on which the other tests' proof rests."""

import signal
import subprocess
import sys

import pytest

from benchmarks.hosts.cluster import together

# Rank 0 takes 1,000 bytes from each other rank, and says so. All then wait for a line of input.
STAR = """
import os, socket, sys
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    server = socket.create_server(master)
    print("listening", flush=True)
    peers = [server.accept()[0] for _ in range(size - 1)]
    print(*(len(peer.recv(1000, socket.MSG_WAITALL)) for peer in peers), flush=True)
    input()
    peers[-1].settimeout(0.2)
    try:
        print("closed" if peers[-1].recv(1) == b"" else "data")
    except TimeoutError:
        print("silent")
else:
    link = socket.create_connection(master)
    link.sendall(bytes(1000))
    input()
"""


@pytest.mark.parametrize(
    ("ranks", "loss", "seen"),
    [
        ((1, 2), "kill", "closed"),
        ((1, 2), "power_off", "silent"),
        ((2, 1, 1), "power_off", "silent"),
    ],
)
def test_hosts_count_their_bytes_and_connections_and_can_be_lost(make_hosts, ranks, loss, seen):
    hosts = make_hosts(len(ranks))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = []
    for words in hosts.by_variables(ranks):
        started.append(subprocess.Popen([*words, sys.executable, "-S", "-c", STAR], **pipes))
        if len(started) == 1:
            assert started[0].stdout.readline() == "listening\n"
        elif len(started) < sum(ranks):
            while len(set(hosts.connections(0))) < len(started) - 1:
                assert started[-1].poll() is None
    assert started[0].stdout.readline().split() == ["1000"] * (sum(ranks) - 1)
    assert [sent // 1000 for sent in hosts.bytes_sent()] == [0, *ranks[1:]]
    far = [host for host, count in enumerate(ranks) for _ in range(count) if host]
    assert sorted(filter(None, hosts.connections(0))) == far
    getattr(hosts, loss)(len(ranks) - 1)
    assert started[-1].wait(10) == -signal.SIGKILL
    assert started[0].communicate("\n", timeout=10)[0] == f"{seen}\n"
    for rank in started[1:]:
        rank.communicate("\n", timeout=10)


@pytest.mark.parametrize("count", [2, 3])
def test_a_host_has_no_route_but_to_the_others(make_hosts, count):
    hosts = make_hosts(count)
    everywhere = together(map(hosts.enter, range(count)))
    routes = subprocess.check_output([*everywhere, "ip", "route"], text=True).splitlines()
    assert [route.split()[0] for route in routes] == ["192.0.2.0/24"] * count


def test_commands_that_run_together_fail_if_any_does():
    starts = [["env", f"CODE={code}"] for code in (0, 3, 0)]
    assert subprocess.run([*together(starts), "sh", "-c", "exit $CODE"]).returncode == 3
