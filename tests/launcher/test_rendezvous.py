"""MASTER_ADDR and the other variables by which the ranks of other libraries find each other."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from itertools import permutations

import pytest
from launcher.jobs import COMMAND, distops

from benchmarks.hosts.cluster import HostsUnavailable, cluster
from benchmarks.hosts.cluster import address as address_of
from distops import DistopsError, spawn
from distops.launcher import rendezvous

NAMES = ["MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
SHOW = f"""
import json, os
print(json.dumps([os.environ[name] for name in ["RANK", *{NAMES}]]))
"""
# As PyTorch's store does. A plain bind also fails if the launcher still holds the port.
MEET = """
import socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
with socket.socket() as own:
    if os.environ["RANK"] == "0":
        own.bind(address)
        own.listen()
        for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
            own.accept()
    else:
        while own.connect_ex(address):
            time.sleep(0.01)
"""


def shown(done):
    assert done.returncode == 0, done.stderr
    return [row[1:] for row in sorted(map(json.loads, done.stdout.splitlines()))]


def test_ranks_meet_at_the_address_in_each_attempt(run, either):
    fail_once = "sys.exit(os.environ['DISTOPS_RESTART'] == '0')"
    last = f"if os.environ['DISTOPS_RESTART'] == '1': exec({SHOW!r})\n"
    first, second = shown(run(2, MEET, last, fail_once, flags=[*either, "--restarts", "1"]))
    assert first == second == ["127.0.0.1", first[1], "2", "0"]


def test_spawn_sets_them_and_leaves_the_callers_alone():
    first, second = spawn(lambda comm: [os.environ[name] for name in NAMES], 2)
    assert first == second == ["127.0.0.1", first[1], "2", "0"]
    assert "MASTER_PORT" not in os.environ


@pytest.mark.ranks(2)
def test_the_plugins_ranks_have_them(comm):
    first, second = comm.allgather_object([os.environ[name] for name in NAMES])
    assert first == second == ["127.0.0.1", first[1], "2", "0"]


@pytest.mark.parametrize("users", [{"MASTER_ADDR": "localhost"}, dict.fromkeys(NAMES[1:], "7")])
def test_each_value_of_the_users_is_kept(run, either, users):
    [values] = shown(run(1, SHOW, flags=either, env=os.environ | users))
    usual = dict(zip(NAMES, ["127.0.0.1", values[1], "1", "0"], strict=True))
    assert values == list((usual | users).values())
    assert values[1].isdigit()


def test_a_job_within_a_rank_takes_only_what_was_set_for_it(run, either, tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    inner = [*COMMAND, "run", "-n", "1", *either, "show.py"]
    source = f"subprocess.run({inner}, env=os.environ | {{'GROUP_RANK': '5'}}, check=True)"
    [[address, port, *rest]] = shown(run(1, source, env=os.environ | dict.fromkeys(NAMES, "7")))
    assert (address, rest) == ("127.0.0.1", ["1", "5"])
    assert port != "7"


def test_spawn_under_torchrun_is_a_job_with_a_store_of_its_own():
    outer = dict.fromkeys(NAMES, "7") | {"RANK": "3", "WORLD_SIZE": "7"}
    outer |= {"TORCHELASTIC_RUN_ID": "outer", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    names = [*NAMES, "TORCHELASTIC_USE_AGENT_STORE"]
    source = f"""if True:
        import distops, os
        print(*distops.spawn(lambda comm: [comm.size, *map(os.getenv, {names})], 2)[1])
        """
    said = subprocess.check_output([sys.executable, "-c", source], env=os.environ | outer)
    size, address, port, *rest = said.decode().split()
    assert (size, address, rest) == ("2", "127.0.0.1", ["2", "0", "False"])
    assert port != "7"


def test_a_job_files_values_count_even_within_a_rank(tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "job.toml").write_text('command = "show.py"\n[environment]\nMASTER_PORT = 7')
    outer = os.environ | dict.fromkeys(NAMES, "7") | {"RANK": "0"}
    done = distops("run", "job.toml", "-n", "1", cwd=tmp_path, env=outer)
    assert shown(done) == [["127.0.0.1", "7", "1", "0"]]


def test_a_port_is_neither_in_use_nor_another_jobs(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as idle:
        idle.bind(("", 0))
        ports = [busy.getsockname()[1], idle.getsockname()[1]]
        idle.close()
        monkeypatch.setattr(rendezvous, "PORTS", ports)
        for _ in range(2):  # it comes back when the job ends
            with rendezvous.free_port() as port:
                assert port == ports[1]
                with pytest.raises(DistopsError, match="no port"), rendezvous.free_port():
                    pass


@pytest.mark.mpi
def test_the_address_is_that_of_rank_0s_host_wherever_the_launcher_is(tmp_path):
    (tmp_path / "job.py").write_text(SHOW + MEET)
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(cluster())
        except HostsUnavailable as reason:
            pytest.skip(str(reason))
        for first, second in permutations(map(address_of, range(2))):
            command = [*hosts.run((1, 1))[:-1], f"{first}:2,{second}:1", "--timeout=50", "job.py"]
            rows = shown(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))
            port = rows[0][1]
            assert rows == [[first, port, "2", "0"]] * 2 + [[first, port, "1", "1"]]
