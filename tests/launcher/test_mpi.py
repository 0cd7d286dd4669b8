"""`distops run --mpi`, with the real mpiexec and programs that do not call MPI."""

import json
import os
import signal
import socket
import sys

import pytest
from launcher.jobs import assert_all_end, distops

from distops import BackendUnavailable
from distops.launcher import jobfile, mpi_link, mpiexec
from distops.launcher.events import Exited
from distops.launcher.failures import Supervisor
from distops.launcher.mpi_ranks import MpiRanks

pytestmark = pytest.mark.mpi

MPI = ["--mpi"]


def test_ranks_get_their_place_arguments_and_share_of_the_cores(run):
    words = [":", "two words", "-n", "$HOME", "é"]
    source = """
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "SEED"]
        print(json.dumps([*map(os.getenv, names), sys.argv[1:], sorted(os.sched_getaffinity(0))]))
        """
    env = {name: text for name, text in os.environ.items() if not name.endswith("_NUM_THREADS")}
    done = run(2, source, flags=["--hosts", "localhost:2"], args=words, env=env | {"SEED": "a b"})
    alone = run(2, source, args=words, env=env | {"SEED": "a b"})
    assert done.returncode == 0, done.stderr
    first, second = sorted(map(json.loads, done.stdout.splitlines()))
    assert (first[:3], second[:3], first[4:6]) == (["0", "0", "2"], ["1", "1", "2"], ["a b", words])
    assert [first, second] == sorted(map(json.loads, alone.stdout.splitlines()))


def test_more_ranks_than_cores_give_whole_tagged_lines_and_logs(run, tmp_path):
    size = min(len(os.sched_getaffinity(0)) + 1, 9)
    source = """
        for line in range(200):
            print(rank, line, "x" * 300)
        print("done", rank, end="", file=sys.stderr)
        """
    done = run(size, source, flags=[*MPI, "--tag-output", "--log-dir", "logs"])
    assert done.returncode == 0, done.stderr
    assert sorted(done.stderr.splitlines()) == [f"[{r}] done {r}" for r in range(size)]
    for rank in range(size):
        lines = [f"{rank} {line} {'x' * 300}" for line in range(200)]
        shown = [line for line in done.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert [line[4:] for line in shown] == lines
        assert (tmp_path / f"logs/rank{rank}.out").read_text().splitlines() == lines


def test_rank_0_reads_long_input_late_and_to_its_end(run):
    text = "".join(f"{line}\n" for line in range(300_000))
    source = "time.sleep(0.3); print(rank, sum(map(int, open('/dev/stdin'))))"
    done = run(2, source, flags=MPI, text=text)
    assert sorted(done.stdout.splitlines()) == [f"0 {sum(range(300_000))}", "1 0"]


def test_rank_0_reads_standard_input(run):
    done = run(2, "rank or print(input().upper())", flags=MPI, text="hello\n")
    assert (done.returncode, done.stdout) == (0, "HELLO\n")


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [("sys.exit(7)", 7, "exited with code 7"), ("os.kill(os.getpid(), 9)", 137, "SIGKILL")],
)
def test_a_failure_before_init_stops_the_rest(run, ending, code, words):
    done = run(2, f"{ending} if rank == 1 else time.sleep(600)", flags=MPI)
    assert done.returncode == code
    assert done.stderr.startswith("distops run: rank 1 of 2")
    assert words in done.stderr


def test_restarts(run):
    source = """
        if os.environ["DISTOPS_RESTART"] == "0":
            sys.exit(3)
        print(rank, os.environ["DISTOPS_RESTART"])
        """
    done = run(2, source, flags=[*MPI, "--restarts", "2"])
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["0 1", "1 1"])
    assert "restart 1 of 2" in done.stderr


def test_the_timeout_is_final(run):
    done = run(2, "time.sleep(600)", flags=[*MPI, "--timeout", "1", "--restarts", "5"])
    assert done.returncode == 124
    assert done.stderr.endswith("of 2 did not finish within the job's timeout of 1 s\n")
    assert "restart" not in done.stderr


@pytest.mark.parametrize("sig", [signal.SIGINT, signal.SIGKILL])
def test_no_orphans(start, sig):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(os.getpid(), os.getppid(), child.pid)
        time.sleep(600)
        """
    job = start(2, source, flags=[*MPI, "--grace", "0.2"])
    pids = (job.stdout.readline() + job.stdout.readline()).split()
    job.send_signal(sig)
    assert job.wait(20) == (130 if sig == signal.SIGINT else -sig)
    assert_all_end(pids)


def test_a_job_file_with_hosts(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os\nprint(os.environ['WORLD_SIZE'], os.environ['mpi'], os.getcwd(),"
        "'PMI_FD' in os.environ or 'OMPI_COMM_WORLD_SIZE' in os.environ)"
    )
    file = tmp_path / "job.toml"
    file.write_text('command = "job.py"\nhosts = ["localhost:2"]\n[environment]\nmpi = "x"')
    assert distops("run", file).stdout == f"2 x {tmp_path} True\n" * 2
    assert distops("run", file, "--hosts", "localhost").stdout == f"1 x {tmp_path} True\n"
    assert distops("run", file, "--no-mpi").stdout == f"2 x {tmp_path} False\n" * 2


def test_hosts_as_people_type_them(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('command = "job.py"\nhosts = "gpu-1.example:4, b"')
    assert jobfile.load(str(file))["hosts"] == {"gpu-1.example": 4, "b": 1}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mpi -n 2 --keep-going", "--keep-going cannot work under mpiexec"),
        ("--hosts localhost:2 --trace t.json", "--trace cannot work under mpiexec"),
        ("--hosts localhost:2 -n 3", "3 ranks, but those of its hosts add up to 2"),
        ("--hosts localhost:2 --no-mpi", "hosts need MPI"),
        ("--hosts localhost:0", "must be from 1"),
        ("--hosts localhost:two", "'localhost:two' is not a host and its number"),
        ("--hosts localhost,localhost", "localhost is named twice"),
    ],
)
def test_what_cannot_work_is_refused(flags, words, tmp_path):
    done = distops("run", *flags.split(), "-m", "this", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def fake_mpiexec(folder, banner):
    folder.mkdir()
    (folder / "mpiexec").write_text(f"#!/bin/sh\necho '{banner}'")
    (folder / "mpiexec").chmod(0o755)
    return str(folder / "mpiexec")


@pytest.mark.parametrize(
    ("banner", "options"),
    [
        ("HYDRA build details:\n Version: 4.2.0", "-hosts a:4,b:2"),
        (
            "mpiexec (OpenRTE) 4.1.6",
            "--allow-run-as-root --oversubscribe --bind-to none --host a:4,b:2",
        ),
        ("Intel(R) MPI Library for Linux* OS, Version 2021.9 Build", "-ppn 2 -hosts a,a,b"),
    ],
)
def test_each_dialect_and_the_mpiexec_beside_python_first(banner, options, tmp_path, monkeypatch):
    path = fake_mpiexec(tmp_path / "bin", banner)
    fake_mpiexec(tmp_path / "other", "mpiexec (Open MPI) 5.0.1")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    monkeypatch.setenv("PATH", str(tmp_path / "other"))
    assert mpiexec.command(6, {"a": 4, "b": 2})[0] == [path, "-n", "6", *options.split()]


@pytest.mark.parametrize("vendor", [mpiexec.MPICH, mpiexec.OPEN_MPI])
def test_each_node_of_slurm_keeps_its_own_gpus(vendor, monkeypatch):
    def exported(*added):
        return set(",".join(mpiexec.Mpiexec("", vendor, "5").exporting(added)).split(","))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "CUDA_VISIBLE_DEVICES" in exported()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert exported() & {"CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "PATH"} == {"PATH"}
    assert "CUDA_VISIBLE_DEVICES" in exported("CUDA_VISIBLE_DEVICES")


def test_a_missing_or_unknown_mpiexec_comes_with_the_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(BackendUnavailable, match=r"no mpiexec .* pip install 'distops\[mpich\]'"):
        mpiexec.command(2)
    fake_mpiexec(tmp_path / "bin", "Other MPI 1")
    with pytest.raises(BackendUnavailable, match=r"'Other MPI 1'.* first on PATH"):
        mpiexec.command(2)


def test_strangers_neither_join_nor_disturb_a_starting_job(monkeypatch):
    contacts, printed = [], []
    listen = mpi_link.listen
    monkeypatch.setattr(mpi_link, "listen", lambda: contacts.append(listen()) or contacts[0])
    program = [sys.executable, "-c", "import os; print(os.getenv('DISTOPS_LAUNCHER'))"]
    with MpiRanks(program, 2, lambda *piece: printed.append(piece[2]), print) as ranks:
        contact = contacts[0][1]
        wrong_token = contact._replace(token="guess").proof("wrapper", 0, "127.0.0.1")
        wrong_address = contact.proof("wrapper", 0, "192.0.2.1")
        strangers = []
        for greeting in (b"", b"GET /", bytes(4) + wrong_token, bytes(4) + wrong_address):
            strangers.append(socket.create_connection(("127.0.0.1", contact.port), 30))
            strangers[-1].sendall(greeting)
        events = list(Supervisor(ranks, 30).events())
        for stranger in strangers:
            with stranger:
                assert stranger.recv(1) == b""
        assert contacts[0][0].fileno() == -1  # it has stopped listening
    assert sorted(events) == [Exited(0, 0), Exited(1, 0)]
    assert b"".join(printed).count(b"None") == 2
