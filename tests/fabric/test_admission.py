"""Only those who know the token join a job, and nobody else disturbs it."""

import os
import random
import socket
import stat
import struct
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from fabric.jobs import TOKEN, job, listening, output, started

from distops.transport.fabric.greeting import Greeter, Greeting, Purpose, RefusedError

SUM = "say(join().allreduce(rank + 1))"


def await_port(port):
    end = time.monotonic() + 30
    while True:
        with suppress(ConnectionError):
            return socket.create_connection(("127.0.0.1", port))
        assert time.monotonic() < end
        time.sleep(0.02)


def framed(data, claimed=None):
    """As libfabric's tcp provider frames a call: a version, a type, and the length of the data."""
    return struct.pack(">BBH4x", 3, 0, claimed or len(data)) + struct.pack("<3Q", 0, 0, 1) + data


def test_a_wrong_token_is_told_the_cure_and_the_right_one_still_joins(port):
    with started(SUM, port, 0, 2, "a") as first:
        with started("say(failure())", port, 1, 2, "b", DISTOPS_TOKEN="a guess") as stranger:
            said = output(stranger)
        assert "another token" in said and "set DISTOPS_TOKEN" in said
        with started("say(failure())", port, 1, 3, "b") as misfit:
            assert "the size is 3 here, but 2 on rank 0" in output(misfit)
        with started(SUM, port, 1, 2, "b") as second:
            assert [output(first), output(second)] == ["3", "3"]


def test_junk_silence_and_half_a_greeting_disturb_neither_the_join_nor_the_job(port):
    source = """
        comm = join()
        say("joined")
        input()
        say(comm.allreduce(rank + 1), comm.sendrecv(np.array(rank), 1 - rank, 1 - rank))
        say(len(os.listdir("/proc/self/fd")) < 250)
        """
    draw = random.Random(0)

    def pester(stack, port):
        stack.enter_context(await_port(port))
        junk = [draw.randbytes(draw.choice([1, 31, 32, 33, 300, 70_000])) for _ in range(20)]
        forged = [framed(draw.randbytes(76)), framed(b"distops1"), framed(b""), framed(b"x", 200)]
        for data in [*junk, *forged, *[b""] * 400]:
            line = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            with suppress(ConnectionError):
                line.sendall(data)
        line = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20))
        line.sendall(framed(draw.randbytes(76)))
        assert line.recv(100)[32:] == b"T"  # so `framed` does reach our own check

    with ExitStack() as stack:
        ranks = [stack.enter_context(started(source, port, 0, 2, "a"))]
        with ExitStack() as lines:
            pester(lines, port)
            ranks.append(stack.enter_context(started(source, port, 1, 2, "b")))
            assert [each.stdout.readline() for each in ranks] == ["joined\n"] * 2
        for each in ranks:
            ((ip, own),) = listening(each.pid)  # the address of the meeting is free again
            assert ip == "127.0.0.1"
            with ExitStack() as lines:
                pester(lines if each is ranks[0] else stack, own)
        for each in ranks:
            print(file=each.stdin, flush=True)
        assert [output(each) for each in ranks] == ["3 1\nTrue", "3 0\nTrue"]


def test_the_token_does_not_travel_and_a_recorded_greeting_is_refused(port):
    recorded = []

    def pipe(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                recorded.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        with suppress(OSError):
            while True:
                ends = stack.enter_context(tap.accept()[0]), stack.enter_context(await_port(port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pipe, args=pair, daemon=True).start()

    with ExitStack() as stack:
        tap = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=relay, daemon=True).start()
        first = stack.enter_context(started("(c := join()).allreduce(1); input()", port, 0, 2, "a"))
        second = stack.enter_context(started(SUM, tap.getsockname()[1], 1, 2, "b"))
        assert output(second) == "3"
        (greeting,) = [data for data in recorded if data[32:40] == b"distops1" and len(data) > 40]
        with socket.create_connection(listening(first.pid)[0], timeout=20) as line:
            line.sendall(greeting)
            assert len(line.recv(100)) == 32  # an acceptance would carry a proof
        tap.shutdown(socket.SHUT_RDWR)
    assert b"cards" in b"".join(recorded)
    assert TOKEN.encode() not in b"".join(recorded)


def test_a_listener_must_prove_itself_too():
    def pretend():
        with suppress(OSError):
            while True:
                with server.accept()[0] as line:
                    line.recv(1000)
                    line.sendall(b"\3\1" + framed(os.urandom(32))[2:])  # an acceptance
                    heard.append(line.recv(1000))

    heard = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=pretend)).start()
        with started("say(failure())", server.getsockname()[1], 1, 2, "b") as caller:
            said = output(caller)
        server.shutdown(socket.SHUT_RDWR)
        thread.join()
    assert "another token" in said
    assert heard == [b""]


def test_a_greeting_holds_only_for_its_listener_and_unchanged():
    caller, listener, other = (Greeter(b"token") for _ in range(3))
    said = Greeting(Purpose.TRANSFERS, 3, 5, 7, 2)
    data = caller.greet(said, listener.challenge)
    for at in range(len(data)):
        with pytest.raises(RefusedError):
            listener.hear(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.raises(RefusedError):
        other.hear(data)
    assert listener.hear(data) == said
    listener.forget(said.wire + 1)
    with pytest.raises(RefusedError):
        listener.hear(data)
    assert caller.is_answer(listener.answer(data), data)
    assert not caller.is_answer(Greeter(b"other").answer(data), data)


def test_ranks_that_share_a_home_share_a_private_token(tmp_path, port):
    assert job("abc", SUM, HOME=tmp_path, DISTOPS_TOKEN=None) == ["6"] * 3
    (file,) = (tmp_path / ".distops").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert len(file.read_text().strip()) == 64
    with (
        started(SUM, port, 0, 2, "a", HOME=tmp_path, DISTOPS_TOKEN=None) as first,
        started(SUM, port, 1, 2, "b", DISTOPS_TOKEN=file.read_text()) as second,
    ):
        assert [output(first), output(second)] == ["3", "3"]
    file.chmod(0o644)
    with started("say(failure())", port, 1, 2, "b", HOME=tmp_path, DISTOPS_TOKEN=None) as alone:
        assert "is open to other users" in output(alone)


def test_hosts_with_homes_of_their_own_both_hear_of_the_variable(tmp_path, port):
    source = "say(failure(timeout=3))"
    with ExitStack() as stack:
        ranks = []
        for rank, host in enumerate("ab"):
            (home := tmp_path / host).mkdir()
            own = {"HOME": home, "DISTOPS_TOKEN": None}
            ranks.append(stack.enter_context(started(source, port, rank, 2, host, **own)))
        for said in map(output, ranks):
            assert "another token" in said and "set DISTOPS_TOKEN" in said
