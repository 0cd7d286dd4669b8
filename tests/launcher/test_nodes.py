"""`distops run --nnodes`. Each launcher has a DISTOPS_HOST_ID, so that its ranks are a host."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack

import pytest
from launcher.conftest import PRELUDE, default_signals
from launcher.jobs import COMMAND, distops
from support.hosts import do_without_hosts

from benchmarks.hosts import cluster as namespaces
from distops.launcher import cli, rendezvous
from distops.launcher.signals import Copies

SECONDS = 60
JOIN = "import distops\ncomm = distops.init()\n"
READY = "pathlib.Path(f'ready{rank}').touch()\n"
SURVIVE = """
try:
    while True:
        comm.barrier()
        time.sleep(0.01)
except distops.PeerLostError:
    comm = comm.shrink()
print(comm.world_ranks, comm.allreduce(10**rank))
"""


class Cluster:
    def __init__(self, folder, cleanup):
        self.folder, self.launchers, self._cleanup = folder, [], cleanup
        self.port = cleanup.enter_context(rendezvous.free_port())

    def write(self, *sources):
        (self.folder / "job.py").write_text(PRELUDE + "".join(map(textwrap.dedent, sources)))

    def add(self, count, node, *words, before=(), address="127.0.0.1", timeout=30):
        place = [f"--nnodes={count}", f"--node-rank={node}", f"--master-addr={address}"]
        env = os.environ | {"DISTOPS_HOST_ID": str(node), "DISTOPS_TOKEN": "a token for the tests"}
        launcher = subprocess.Popen(
            [*before, *COMMAND, "run", *place, f"--master-port={self.port}", *words],
            cwd=self.folder,
            env=env | {"DISTOPS_TIMEOUT": str(timeout)},
            text=True,
            preexec_fn=default_signals,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.launchers.append(self._cleanup.enter_context(launcher))
        self._cleanup.callback(launcher.kill)

    def start(self, sizes, *sources, flags=()):
        self.write(*sources)
        for node, size in enumerate(sizes):
            self.add(len(sizes), node, "-n", str(size), *flags, "job.py")

    def wait_for(self, *names):
        deadline = time.monotonic() + SECONDS
        while not all((self.folder / name).exists() for name in names):
            assert time.monotonic() < deadline, names
            assert all(each.poll() is None for each in self.launchers), self.finish()
            time.sleep(0.01)

    def finish(self, text=None):
        """Return each launcher's exit code, sorted lines of output, and standard error."""
        said = [each.communicate(text, timeout=SECONDS) for each in self.launchers]
        codes = [each.returncode for each in self.launchers]
        return codes, [sorted(out.splitlines()) for out, _ in said], [err for _, err in said]

    def run(self, *arguments, **options):
        self.start(*arguments, **options)
        return self.finish()


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as cleanup:
        yield Cluster(tmp_path, cleanup)


def test_hosts_of_different_sizes_make_one_job(cluster):
    source = """
        from mpi4py import MPI
        names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
        meetings = comm.allgather_object((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
        sums = comm.allreduce(10**comm.rank), MPI.COMM_WORLD.allreduce(10**comm.rank)
        print(*map(os.getenv, names), len(set(meetings)), comm.transport, *sums, sys.stdin.read())
    """
    cluster.start((3, 1), JOIN, source, flags=["--tag-output", "--log-dir=logs"])
    codes, outs, errs = cluster.finish("typed")
    assert (codes, errs) == ([0, 0], ["", ""])
    same = "1 shm+fabric 1111 1111"
    assert outs == [
        [f"[0] 0 4 0 3 0 {same} typed", f"[1] 1 4 1 3 0 {same} ", f"[2] 2 4 2 3 0 {same} "],
        [f"[3] 3 4 0 1 1 {same} "],
    ]
    logs = [(cluster.folder / f"logs/rank{rank}.out").read_text() for rank in range(4)]
    assert [log[:3] for log in logs] == ["0 4", "1 4", "2 4", "3 4"]


@pytest.mark.parametrize(
    ("ending", "code", "cause"),
    [
        ("raise KeyError('mine')", 1, r"raised an exception:\n.*KeyError: 'mine'"),
        pytest.param(
            "os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL", marks=pytest.mark.slow
        ),
        pytest.param("comm.abort(7)", 7, r"called abort\(7\)", marks=pytest.mark.slow),
    ],
)
def test_every_launcher_names_the_cause_and_has_its_code(cluster, ending, code, cause):
    source = f"comm.barrier()\nif rank == 2: {ending}\ncomm.barrier()"
    codes, _, errs = cluster.run((1, 2), JOIN, source)
    assert codes == [code, code], errs
    for err in errs:
        assert re.search(rf"rank 2 of 3, on node 1 \(\S+\), {cause}\n$", err, re.S), err


@pytest.mark.slow
def test_a_failure_stops_ranks_that_do_not_use_distops(cluster):
    codes, _, errs = cluster.run((1, 1, 1), "sys.exit(3) if rank == 1 else time.sleep(99)")
    assert codes == [3, 3, 3], errs


def test_no_rank_waits_for_one_that_has_left_without_joining(cluster):
    codes, _, errs = cluster.run((1, 1), "if rank: sys.exit()\n", JOIN)
    assert codes == [1, 1], errs
    assert all(re.search("PeerLostError: init on rank 0: rank 1 ", err) for err in errs), errs


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--keep-going"]])
def test_a_cut_link_is_noticed_on_both_sides(cluster, flags):
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(namespaces.cluster())
        except namespaces.HostsUnavailable as reason:
            do_without_hosts(reason)
        cluster.write(JOIN, "comm.barrier()\n", READY, SURVIVE if flags else "time.sleep(99)")
        for node, size in enumerate("21"):
            words = "-n", size, *flags, "job.py"
            cluster.add(2, node, *words, before=hosts.enter(node), address=namespaces.address(0))
        cluster.wait_for("ready0", "ready1", "ready2")
        hosts.cut_link()
        start = time.monotonic()
        codes, outs, errs = cluster.finish()
    assert time.monotonic() - start < 20
    assert re.search("node 1 .* is out of reach", errs[0]), errs
    assert re.search("node 0 .* is out of reach", errs[1]), errs
    assert (codes[0], outs[0]) == ((0, ["[0, 1] 11"] * 2) if flags else (1, []))


def test_all_hosts_restart_together_as_a_new_job(cluster):
    source = """
        print(os.environ["DISTOPS_RESTART"], comm.allreduce(10**rank), os.environ["DISTOPS_JOB"])
        sys.exit(rank == 1 and os.environ["DISTOPS_RESTART"] == "0")
    """
    codes, (first, second), errs = cluster.run((1, 1), JOIN, source, flags=["--restarts=2"])
    assert codes == [0, 0], errs
    assert first == second
    assert [line[:4] for line in first] == ["0 11", "1 11"]
    assert first[0][4:] != first[1][4:]


def test_a_lost_launcher_ends_the_job_for_good(cluster):
    cluster.start((1, 1), READY, "time.sleep(99)", flags=["--restarts=1"])
    cluster.wait_for("ready0", "ready1")
    cluster.launchers[0].kill()
    codes, _, (_, err) = cluster.finish()
    assert codes == [-9, 1]
    assert "no restart without node 0" in err
    assert re.search(r"rank 0 of 2, on node 0 \S+ was lost with its host or its launcher\n$", err)


@pytest.mark.parametrize(
    ("sig", "code"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow)],
)
def test_keeping_going_outlives_the_first_host(cluster, sig, code):
    flags = ["--keep-going", "--trace=trace.json"]
    cluster.start((2, 1, 1), JOIN, "comm.barrier()\n", READY, SURVIVE, flags=flags)
    cluster.wait_for(*(f"ready{rank}" for rank in range(4)))
    cluster.launchers[0].send_signal(sig)
    codes, outs, errs = cluster.finish()
    assert codes == [code, 0, 0], errs
    assert outs[1:] == [["[2, 3] 1100"]] * 2
    assert all(err.endswith("the job finished without ranks 0 and 1\n") for err in errs[1:]), errs
    assert "Trace written" in errs[1]
    assert "never entered" not in errs[1]


def test_signals_reach_each_rank_once_whichever_launchers_get_them(cluster):
    source = """
        got = []
        def note(sig, _):
            got.append(signal.Signals(sig).name)
            pathlib.Path(f"{got[-1]}-{rank}").touch()
        signal.signal(signal.SIGUSR1, note)
        signal.signal(signal.SIGTERM, note)
    """
    cluster.start((1, 1), source, READY, "wait_for(f'SIGTERM-{rank}')\nprint(*got)")
    cluster.wait_for("ready0", "ready1")
    for launcher in cluster.launchers:
        launcher.send_signal(signal.SIGUSR1)
    cluster.wait_for("SIGUSR1-0", "SIGUSR1-1")
    time.sleep(0.2)  # for the copies to cross
    cluster.launchers[1].terminate()
    codes, outs, errs = cluster.finish()
    assert (codes, outs) == ([143, 143], [["SIGUSR1 SIGTERM"]] * 2), errs
    assert re.fullmatch(r"distops run: the launcher of node 1 \S+ got SIGTERM\n", errs[0])


def test_a_second_signal_to_one_launcher_is_no_copy():
    copies = Copies()
    sent = [(2, 0), (2, 1), (15, 1), (2, 1), (2, 0), (2, 2)]
    assert [copies.is_new(*each) for each in sent] == [True, False, True, True, False, False]


@pytest.mark.slow
def test_a_second_ctrl_c_ends_all_hosts_at_once(cluster):
    source = "signal.signal(signal.SIGINT, lambda *_: pathlib.Path(f'asked{rank}').touch())\n"
    cluster.start((1, 1), source, READY, "time.sleep(99)", flags=["--keep-going"])
    cluster.wait_for("ready0", "ready1")
    cluster.launchers[1].send_signal(signal.SIGINT)
    cluster.wait_for("asked0", "asked1")
    cluster.launchers[1].send_signal(signal.SIGINT)
    codes, _, errs = cluster.finish()
    assert codes == [130, 130]
    assert all("of 2 at the second Ctrl-C" in err for err in errs), errs


@pytest.mark.slow
def test_the_time_limit_shows_every_hosts_stacks(cluster):
    source = "def here(): time.sleep(99)\ndef there(): time.sleep(99)\n[here, there][rank]()"
    codes, _, errs = cluster.run((1, 1), JOIN, source, flags=["--timeout=5"])
    assert codes == [124, 124]
    assert all("in here" in err and "in there" in err for err in errs), errs
    assert "In a thread" not in errs[0]


@pytest.mark.slow
def test_a_suspended_launcher_does_not_keep_a_failed_job(cluster):
    cluster.start((1, 1), READY, "wait_for('go' if rank == 0 else 'never')\nsys.exit(3)")
    cluster.wait_for("ready0", "ready1")
    cluster.launchers[1].send_signal(signal.SIGSTOP)
    (cluster.folder / "go").touch()
    assert cluster.launchers[0].wait(25) == 3
    cluster.launchers[1].send_signal(signal.SIGCONT)
    assert cluster.launchers[1].wait(25) in (1, 3)  # 3 if the news left before the link closed


def test_one_trace_has_all_hosts_by_one_clock(cluster):
    ahead = ["unshare", "--time", "--monotonic=1000", "--fork", "--kill-child"]
    if subprocess.run([*ahead, "true"], capture_output=True).returncode:
        ahead = []  # only root can give a process a clock of its own
    cluster.write(JOIN, "comm.barrier()\ntime.sleep(0.5 * (rank == 0))\ncomm.allreduce(1)")
    for node, before in enumerate([[], ahead]):
        cluster.add(2, node, "-n", "1", f"--trace={node}.json", "job.py", before=before)
    codes, _, errs = cluster.finish()
    assert codes == [0, 0], errs
    assert re.search(r"Rank 0 kept the others waiting longest: .* in allreduce at", errs[0])
    assert "left to node 0" in errs[1]
    events = json.loads((cluster.folder / "0.json").read_text())["traceEvents"]
    first, second = (each["ts"] + each["dur"] for each in events if each["name"] == "allreduce")
    assert abs(first - second) < 250_000


def test_status_shows_the_ranks_and_not_the_launchers(cluster):
    cluster.start((1, 1), JOIN, READY, "wait_for('go' if rank else 'ready1')\ncomm.barrier()")
    cluster.wait_for("ready0", "ready1")
    shown = distops("status", str(cluster.launchers[0].pid)).stdout
    (cluster.folder / "go").touch()
    assert cluster.finish()[0] == [0, 0]
    assert shown.count("A job of") == 1, shown
    assert re.search(r"A job of 2 ranks, .*python\S* -- job.py\n +rank 0\b.*barrier", shown), shown


def test_launchers_with_different_options_start_nothing(cluster):
    cluster.write(READY)
    (cluster.folder / "job.toml").write_text('command = "job.py"\nranks = 1\nrestarts = 3')
    cluster.add(2, 0, "-n", "1", "job.py")
    cluster.add(2, 1, "job.toml")
    codes, _, errs = cluster.finish()
    assert codes == [2, 2]
    assert all(re.search("--restarts is 0 on node 0 .* 3 on node 1", err) for err in errs), errs
    assert not list(cluster.folder.glob("ready*"))


@pytest.mark.slow
@pytest.mark.parametrize("node", [0, 1])
def test_a_launcher_that_waits_for_the_others_can_be_ended(cluster, node):
    cluster.write(READY)
    cluster.add(2, node, "-n", "1", "--timeout=2", "job.py")
    codes, _, [err] = cluster.finish()
    assert codes == [124]
    assert f"at 127.0.0.1:{cluster.port} did not all come" in err
    cluster.launchers.clear()
    cluster.add(2, node, "-n", "1", "job.py")
    time.sleep(2)
    cluster.launchers[0].send_signal(signal.SIGINT)
    assert cluster.finish() == ([130], [[]], [""])


@pytest.mark.slow
def test_a_rank_that_is_slow_to_die_does_not_lose_its_node(cluster):
    """A tracer that does not wait for the rank keeps it from being reaped."""
    source = """
        if os.environ["DISTOPS_RESTART"] == "0":
            import ctypes
            ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))  # PR_SET_PTRACER_ANY
            pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
            pathlib.Path(f"ready{rank}").touch()
            wait_for("never" if rank else "held")
            sys.exit(3)
    """
    cluster.start((1, 1), source, flags=["--restarts=1"])
    cluster.wait_for("ready0", "ready1")
    hold = (
        "import ctypes, sys, time\n"
        "if ctypes.CDLL(None).ptrace(0x4206, int(open('pid1').read()), 0, 0): sys.exit(77)\n"
        "open('held', 'w').close(); time.sleep(9)"
    )
    if subprocess.run([sys.executable, "-c", hold], cwd=cluster.folder).returncode == 77:
        pytest.skip("this system does not allow PTRACE_SEIZE")
    codes, _, errs = cluster.finish()
    assert codes == [0, 0], errs


@pytest.mark.parametrize("ending", ["os._exit", pytest.param("comm.abort", marks=pytest.mark.slow)])
def test_ranks_that_fail_together_give_all_launchers_one_cause(cluster, ending):
    source = f"""
        start = comm.allreduce(time.time(), "max") + 0.1
        time.sleep(max(start - time.time(), 0))
        {ending}(3 + rank)
    """
    codes, _, errs = cluster.run((1, 1), JOIN, source)
    assert codes in ([3, 3], [4, 4]), errs
    assert errs[0].splitlines()[-1] == errs[1].splitlines()[-1]


def test_a_latecomer_learns_of_a_rank_that_left_though_rank_0_has_given_up(cluster):
    source = """
        if rank == 2:
            sys.exit(5)
        import distops
        if rank == 1:
            wait_for("given up")
        try:
            distops.init(timeout=10)
        except distops.PeerLostError as error:
            print(2 in error.ranks)
            raise
        finally:
            pathlib.Path("given up").touch()
    """
    _, outs, errs = cluster.run((1, 2), source, flags=["--keep-going"])
    assert outs == [["True"], ["True"]], errs


def test_the_trace_of_a_killed_launcher_does_not_blame_other_hosts(cluster):
    cluster.write(JOIN, "comm.barrier()\n", READY, "time.sleep(99)")
    for node in range(2):
        cluster.add(2, node, "-n", "1", f"--trace={node}.json", "job.py")
    cluster.wait_for("ready0", "ready1")
    cluster.launchers[0].kill()
    cluster.launchers[1].kill()
    trace, deadline = cluster.folder / "0.json", time.monotonic() + SECONDS
    while not (trace.exists() and trace.read_text().endswith("]}\n")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    names = {each["name"] for each in json.loads(trace.read_text())["traceEvents"]}
    assert "barrier" in names and "waiting" not in names


@pytest.mark.slow
def test_a_second_ctrl_c_neither_waits_for_a_suspended_launcher_nor_claims_its_ranks(cluster):
    source = "signal.signal(signal.SIGINT, lambda *_: pathlib.Path(f'asked{rank}').touch())\n"
    cluster.start((1, 1), source, READY, "time.sleep(99)")
    cluster.wait_for("ready0", "ready1")
    first, second = cluster.launchers
    second.send_signal(signal.SIGSTOP)
    first.send_signal(signal.SIGINT)
    cluster.wait_for("asked0")
    first.send_signal(signal.SIGINT)
    assert first.wait(4.5) == 130
    said = first.stderr.read()
    assert "killed rank 0 of 2 at the second" in said and "rank 1 of 2 was given up" in said, said


@pytest.mark.parametrize(
    "flag", ["--replace-gloo", pytest.param("--no-mpi4py", marks=pytest.mark.slow)]
)
def test_launchers_whose_ranks_would_use_different_libraries_start_nothing(cluster, flag):
    cluster.write(READY)
    cluster.add(2, 0, "-n", "1", "job.py")
    cluster.add(2, 1, "-n", "1", flag, "job.py")
    codes, _, errs = cluster.finish()
    assert codes == [2, 2]
    assert all(re.search(f"{flag} is False on node 0 .* True on node 1", err) for err in errs), errs


@pytest.mark.slow
def test_a_launcher_outwaits_the_ranks_timeout_and_says_why_it_waits(cluster):
    cluster.write(READY)
    cluster.add(2, 1, "-n", "1", "job.py", timeout=1)
    notice = cluster.launchers[0].stderr.readline()
    assert re.search(rf"node 1 is waiting for .*{cluster.port}\. .*127.0.0.1", notice), notice


PLACE = ["--nnodes=2", "--node-rank=0", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nnodes=0"], "nnodes must be from 1"),
        (["--nnodes=1:4"], "'1:4' is not a whole number of launchers"),
        (["--nnodes=2"], "--nnodes 2 needs --node-rank and --master-addr"),
        (["--node-rank=0"], "--node-rank is for a job of several launchers. Add --nnodes"),
        ([*PLACE, "--node-rank=2"], "--node-rank is 2, but --nnodes is 2"),
        ([*PLACE, "--node-rank=-1"], "cannot be -1"),
        ([*PLACE, "--master-addr=a:5"], "'a:5' is not a host's.*--master-port"),
        ([*PLACE, "--master-port=0"], "from 1 to 65535, not 0"),
        ([*PLACE, "--master_addr", "a", "--master_port=5", "--node_rank", "2"], "-rank is 2, but"),
        ([*PLACE, "--mpi"], "--nnodes 2 has a launcher on each host.*--mpi"),
        ([*PLACE, "--hosts=localhost:1"], "--nnodes 2 has a launcher on each host.*--hosts"),
    ],
)
def test_options_that_make_no_job(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["-n", "1", *flags, __file__])
    assert re.search(message, capsys.readouterr().err)


def test_a_job_file_has_the_keys_and_one_node_needs_no_link(tmp_path):
    (tmp_path / "job.py").write_text("import os; print(os.environ['WORLD_SIZE'])")
    keys = 'nnodes = 2\nnode_rank = 0\nmaster_addr = "[::1]"\nmaster_port = 5\n'
    (tmp_path / "job.toml").write_text(f'command = "job.py"\nranks = 1\n{keys}')
    source = "import sys, distops.cli; distops.cli.main(); print('numpy' in sys.modules)"
    command = [sys.executable, "-c", source, "run", "job.toml", "--nnodes=1"]
    assert (
        subprocess.check_output(command, cwd=tmp_path, text=True, timeout=SECONDS) == "1\nFalse\n"
    )
