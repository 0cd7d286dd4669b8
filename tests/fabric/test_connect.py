"""`distops.connect`, and what its processes do with their connections."""

import socket
import textwrap

import pytest
from fabric.jobs import job, listening, output, started

import distops

WITHOUT_LIBFABRIC = """
from distops.transport.fabric import library
library._WHEELS, library._NAME = (), "libfabric.so.absent"
"""


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (("a", 0, 2), {}, ValueError, "address is 'a'.*'host:port'"),
        (("tcp://a:1", 0, 2), {}, ValueError, "'host:port'"),
        (("a:70000", 0, 2), {}, ValueError, "from 1 to 65535"),
        ((("a", 1), 0, 2), {}, TypeError, "'host:port'"),
        (("a:1", 2, 2), {}, ValueError, "rank is 2"),
        (("a:1", 0, 0), {}, ValueError, "size is 0"),
        (("a:1", 0, 2), {"token": " "}, ValueError, "token is empty"),
        (("a:1", 0, 2), {"token": 5}, TypeError, "token is of type int"),
        (("a:1", 0, 2), {"timeout": 0}, ValueError, "timeout is 0"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=f"^connect.*{words}"):
        distops.connect(*arguments, **options)


def test_ranks_of_one_host_need_neither_libfabric_nor_a_port_nor_a_token(tmp_path, port):
    source = WITHOUT_LIBFABRIC + "comm = join(); say(comm.transport, comm.allreduce(rank))"
    assert job("aaa", source, DISTOPS_HOST_ID=None) == ["shm 3"] * 3
    source = "say('about to'); say(join().transport)"
    plain = {"HOME": tmp_path, "DISTOPS_TOKEN": None, "DISTOPS_HOST_ID": None}
    with socket.create_server(("127.0.0.1", port)), started(source, port, 0, 2, "", **plain) as a:
        a.stdout.readline()
        with started(source, port, 1, 2, "", **plain) as b:
            assert listening(a.pid) == []
            assert [output(a), output(b)] == ["shm", "about to\nshm"]
    assert not list(tmp_path.iterdir())


def test_a_stranger_on_the_same_host_is_told_the_cure_and_disturbs_nothing(port):
    one_host = {"DISTOPS_HOST_ID": None}
    second = """
        say(failure(token="another"))
        token = os.environ.pop("DISTOPS_TOKEN")
        say(failure())
        say(join(token=token).allreduce(1))
        """
    with (
        started("say(join().allreduce(1))", port, 0, 2, "", **one_host) as a,
        started(second, port, 1, 2, "", **one_host) as b,
    ):
        *refusals, total = output(b).splitlines()
        assert [output(a), total] == ["2", "2"]
    assert ["another token. Give all ranks the same" in each for each in refusals] == [True] * 2


def test_without_libfabric_both_hosts_are_given_the_cure():
    for said in job("ab", WITHOUT_LIBFABRIC + "say(failure(timeout=0.5))"):
        assert "pip install 'distops[fabric]'" in said


def test_rank_0_says_once_that_it_lacks_libfabric_and_no_warning_filter_fails_it(port):
    source = """
        from distops.transport.fabric import rendezvous
        rendezvous._WARNING_SECONDS, sys.stderr = 0, sys.stdout
        say(join().allreduce(1))
        """
    source = WITHOUT_LIBFABRIC + textwrap.dedent(source)
    with started(source, port, 0, 2, "a", PYTHONWARNINGS="error") as first:
        notice = first.stdout.readline()
        assert notice.startswith("distops: rank 0 is waiting. No rank of another host can join")
        with started("say(join().allreduce(1))", port, 1, 2, "a") as second:
            assert [output(first), output(second)] == ["2", "2"]


def test_a_port_in_use_and_an_unknown_interface_are_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with started("say(failure())", port, 0, 2, "a") as first:
            assert f"cannot listen at 127.0.0.1:{port}: Address already in use" in output(first)
    with started("say(failure())", port, 1, 2, "b", DISTOPS_INTERFACE="eth77") as second:
        assert "'eth77', which has no address on this host. Use one of: lo" in output(second)


@pytest.mark.parametrize("hosts", [("a", "b"), (None, None)], ids=["two hosts", "one"])
def test_all_name_the_rank_that_never_comes(hosts, port):
    source = "say(); input(); say(failure(timeout=1 + 20 * (rank == 0)))"
    with (
        started(source, port, 0, 3, hosts[0]) as first,
        started(source, port, 1, 3, hosts[1]) as second,
    ):
        for each in (first, second):
            each.stdout.readline()
            print(file=each.stdin, flush=True)
        for said in map(output, (first, second)):
            assert said.startswith("CollectiveTimeout") and "rank 2 did not arrive" in said


def test_a_death_in_the_join_is_named_to_rank_0_and_then_to_one_that_comes_late(port):
    dies = """
        from distops.transport.hosts.monitor import Monitor
        Monitor._await_notes = lambda *_: (time.sleep(0.2), os._exit(0))
        join()
        """
    with (
        started("say(failure())", port, 0, 3, "a") as first,
        started("distops.connect; input(); say(failure())", port, 1, 3, "b") as late,
        started(dies, port, 2, 3, "c"),
    ):
        said = first.stdout.readline()
        print(file=late.stdin, flush=True)
        for text in (said, output(late)):
            assert text.startswith("PeerLostError") and "rank 2 died" in text


def test_connecting_again_and_again_leaves_nothing_behind():
    source = """
        import threading
        def use():
            with join(exact_order=True) as comm, comm.split(0, -rank) as group:
                assert group.allgather_object(rank) == [2, 1, 0]
                before = (rank - 1) % 3
                assert comm.sendrecv(np.array(rank), (rank + 1) % 3, before) == before
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        say(len({use() for _ in range(12)}))
        """
    assert job("aab", source) == ["1"] * 3


def test_groups_come_and_go_without_keeping_connections():
    source = """
        comm = join()
        def use():
            with comm.split(0, rank) as group:
                assert group.allreduce(np.arange(3) + rank).tolist() == [1, 3, 5]
                comm.barrier()
                count = len(os.listdir("/proc/self/fd"))
                comm.barrier()
                return count
        counts = [use() for _ in range(200)]
        say(max(counts) - min(counts) <= 2)
        """
    assert job("ab", source) == ["True"] * 2


@pytest.mark.parametrize("child", ["fork", "exec"])
def test_a_child_neither_hides_its_parents_death_nor_breaks_its_connections(child):
    source = f"""
        comm = join()
        comm.barrier()
        if rank == 0:
            if os.fork() == 0:
                try:
                    comm.barrier()
                except distops.DistopsError as error:
                    say("forked child" in str(error))
                sys.exit()
            os.wait()
        assert comm.allreduce(rank + 1) == 3
        if rank == 0:
            if "{child}" == "exec":
                os.system("sleep 5 >/dev/null &")
            elif os.fork() == 0:
                os.close(1)
                time.sleep(5)
                os._exit(0)
            os.kill(os.getpid(), 9)
        comm.timeout = 4
        try:
            comm.barrier()
        except distops.PeerLostError as error:
            say(error.ranks)
        """
    assert job("ab", source, codes=[-9, 0]) == ["True", "[0]"]


@pytest.mark.parametrize("ending", ["comm.close()", "pass"])
def test_what_a_rank_has_sent_outlasts_it_and_the_answers_to_it(ending):
    source = f"""
        comm = join()
        lengths = [3, 1000, 300_000, 5000, 4, 5, 6]
        if rank == 0:
            comm.send(np.arange(5), 1, tag=9)  # which nobody takes
            comm.barrier()
            for n in lengths:
                time.sleep(0.1)
                assert comm.recv(1).tolist() == list(range(n))
                comm.send(np.array(n), 1)
        else:
            comm.barrier()
            for n in lengths:
                comm.send(np.arange(n), 0)
                ours = os.popen("ss -Htnpi").read().split(f"pid={{os.getpid()}},")[1:]
                assert ours and not any("notsent" in each.splitlines()[1] for each in ours)
            {ending}
        """
    job("ab", source, PYTHONWARNINGS="ignore")


def test_a_rank_that_closes_while_its_thread_is_in_a_call_is_named_at_once():
    source = """
        import threading
        comm = join()
        comm.barrier()
        if rank == 0:
            threading.Timer(0.2, comm.close).start()
        else:
            time.sleep(0.6)
        try:
            comm.allreduce(np.ones(1 << 20))
        except distops.DistopsError as error:
            say(type(error).__name__, error.ranks)
        """
    assert job("ab", source)[1] == "PeerLostError [0]"


@pytest.mark.parametrize("ending", ["os._exit(0)", "ctypes.PyDLL(None).sleep(2)"])
def test_a_rank_that_has_closed_is_no_loss_to_those_that_are_not_its_neighbours(ending):
    source = f"""
        import ctypes
        from distops.transport.hosts import monitor
        monitor.FEW_RANKS, monitor._MOST_ASKED = 1, 0
        with join() as whole:
            comm = whole.split(0, rank)
            whole.barrier()
            if rank == 1:
                say(sorted(int(comm.recv(distops.ANY_SOURCE)) for _ in range(3)))
            else:
                time.sleep(1.5 * (rank != 3))
                comm.send(np.array(rank), 1)
            comm.close()
            if rank == 3:
                {ending}
        """
    assert job("aabb", source)[1] == "[0, 2, 3]"


@pytest.mark.parametrize("victim", [0, 1])
def test_survivors_agree_though_another_rank_dies_while_they_shrink(victim):
    """The first survivor decides. It dies having told one rank alone, or another dies joining."""
    source = f"""
        from distops.transport.hosts import survivors
        comm = join()
        comm.barrier()
        if rank == 4:
            os.kill(os.getpid(), 9)
        tell = survivors._Rounds._tell
        def tell_and_die(self, ranks, kind, *content):
            tell(self, list(ranks)[-1:], kind, *content)
            if kind == "decided" or rank:
                time.sleep(0.05)
                os.kill(os.getpid(), 9)
        if rank == {victim}:
            survivors._Rounds._tell = tell_and_die
        while True:
            try:
                say(comm.allgather_object(rank))
                break
            except distops.PeerLostError:
                comm = comm.shrink()
        """
    left = [rank for rank in range(4) if rank != victim]
    said = job("abcbd", source, codes=[0 if rank in left else -9 for rank in range(5)])
    assert [said[rank] for rank in left] == [str(left)] * 3


def test_a_rank_that_left_the_join_because_of_a_death_is_not_blamed():
    source = """
        from distops.transport.shm.transport import SharedMemory
        join_host = SharedMemory.join

        def interrupted(bootstrap, **options):
            if rank == 1:
                os._exit(9)
            while rank == 3 and not bootstrap.left_among([1]):  # which is rank 2
                time.sleep(0.01)
            return join_host(bootstrap, **options)

        SharedMemory.join = interrupted
        try:
            join().barrier()
        except distops.PeerLostError as error:
            say(*error.ranks)
    """
    assert job("abbb", source, codes=[0, 9, 0, 0]) == ["1", "", "1", "1"]
