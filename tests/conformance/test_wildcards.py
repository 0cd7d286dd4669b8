"""Receives from any source or with any tag, and `probe`."""

import random
import time
from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import values

from distops import ANY_SOURCE, ANY_TAG, CollectiveTimeout, PeerLostError

pytestmark = pytest.mark.any_order
host_only = pytest.mark.host_only("the matching is the same for GPU arrays")

LONG = 300_007  # more float32 values than any transport holds on their way


@host_only
@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", ["receives", "messages"])
def test_the_earliest_receive_that_fits_takes_each_message(comm, first):
    if comm.rank:
        if first == "receives":
            comm.barrier()
        for number, tag in enumerate([5, 2**70, 5, 5]):
            comm.submit(comm.send, number, 0, tag=tag)
        if first == "messages":
            comm.barrier()
        return
    if first == "messages":
        comm.barrier()
    wanted = [(ANY_SOURCE, ANY_TAG), (1, 5), (ANY_SOURCE, 5), (1, ANY_TAG)]
    futures = [comm.submit(comm.recv, src, tag=tag) for src, tag in wanted]
    if first == "receives":
        comm.barrier()
    got = [(future.result(), future.src, future.tag) for future in futures]
    assert got == [(0, 1, 5), (2, 1, 5), (3, 1, 5), (1, 1, 2**70)]


def message(src, number, length):
    return np.arange(length, dtype="int32") * (src + 1) + number


@host_only
@pytest.mark.ranks(3)
def test_random_traffic_is_matched_as_the_rules_say(comm):
    count = 40  # messages from each rank
    for seed in range(4):
        shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
        lengths = [1, 1, 12, 13, 900, 70_001]
        plans = [
            [
                (shared.randrange(3), shared.randrange(3), shared.choice(lengths))
                for _ in range(count)
            ]
            for _ in range(comm.size)
        ]
        incoming = [
            (src, tag, number, length)
            for src, plan in enumerate(plans)
            for number, (dst, tag, length) in enumerate(plan)
            if dst == comm.rank
        ]
        receives, sends = [], []
        for number, (dst, tag, length) in enumerate(plans[comm.rank]):
            sends.append(comm.submit(comm.send, message(comm.rank, number, length), dst, tag=tag))
            for _ in range(own.randrange(3)):
                src, tag = own.choice([0, 1, 2, ANY_SOURCE]), own.choice([0, 1, 2, ANY_TAG])
                future = comm.submit(comm.recv, src, tag=tag)
                if not (own.random() < 0.2 and future.cancel()):
                    receives.append((src, tag, future))
            if own.random() < 0.2:
                comm.probe(wait=False)
        for _ in incoming:
            receives.append((ANY_SOURCE, ANY_TAG, comm.submit(comm.recv, ANY_SOURCE, tag=ANY_TAG)))
        pending = {future for *_, future in receives}
        while len(receives) - len(pending) < len(incoming):
            pending = wait(pending, return_when=FIRST_COMPLETED).not_done
        assert all(future.cancel() for future in pending)

        # Whatever the timing, a receive gets its sender's first that earlier receives have left.
        for src, tag, future in receives:
            fits = [m for m in incoming if src in (ANY_SOURCE, m[0]) and tag in (ANY_TAG, m[1])]
            if future.cancelled():
                assert not fits, seed
                continue
            first = next(each for each in fits if each[0] == future.src)
            assert future.tag == first[1], seed
            assert_result(future.result(), message(future.src, *first[2:]), seed)
            incoming.remove(first)
        assert not incoming
        assert [future.result() for future in sends] == [None] * count
        comm.barrier()


@pytest.mark.ranks(3)
def test_a_server_answers_whoever_asks(comm):
    if comm.rank:
        comm.send(values(LONG // comm.rank, seed=comm.rank), 0, tag=10 + comm.rank)
        assert comm.recv(ANY_SOURCE, tag=ANY_TAG) == -comm.rank
        return
    for _ in range(1, comm.size):
        src, tag, shape, dtype = comm.probe()
        assert (tag, shape, dtype) == (10 + src, (LONG // src,), np.float32)
        out = np.zeros(shape, dtype)
        assert comm.recv(ANY_SOURCE, tag=ANY_TAG, out=out) is out
        assert_result(out, values(LONG // src, seed=src))
        comm.send(-src, src)


@host_only
@pytest.mark.ranks(2)
def test_probe_names_the_message_that_the_receive_would_get_and_leaves_it(comm):
    assert comm.probe(wait=False) is None
    comm.barrier()
    if comm.rank:
        time.sleep(0.02)
        comm.submit(comm.send, values((LONG, 1)), 0, tag=3)
        comm.submit(comm.send_object, {"a": 1}, 0, tag=4)
        comm.submit(comm.send, 2.5, 0, tag=3)
        comm.submit(comm.send, np.zeros((0, 2), "M8[s]"), 0, tag=2**70)
        return
    last = comm.probe(1, tag=2**70)
    assert (last.src, last.tag, last.shape, last.dtype) == (1, 2**70, (0, 2), "M8[s]")
    assert comm.probe(tag=4, wait=False) == (1, 4, None, None)
    assert comm.probe(0, wait=False) is comm.probe(tag=5, wait=False) is None
    assert comm.probe() == comm.probe(1, tag=3) == (1, 3, (LONG, 1), np.float32)
    claimed = comm.submit(comm.recv, 1, tag=3)
    assert comm.probe(tag=3) == (1, 3, (), np.float64)
    assert (comm.recv(1, tag=3), comm.recv_object(1, tag=ANY_TAG)) == (2.5, {"a": 1})
    assert_result(claimed.result(), values((LONG, 1)))
    assert comm.recv(1, tag=ANY_TAG).shape == (0, 2)
    assert comm.probe(wait=False) is None


@host_only
@pytest.mark.ranks(2)
def test_polling_with_probe_finds_a_long_message_behind_others(comm):
    if comm.rank:
        for tag in range(3):
            comm.submit(comm.send, values(LONG, seed=tag), 0, tag=tag)
        return
    while comm.probe(tag=2, wait=False) is None:
        time.sleep(0.0005)
    for tag in (2, 0, 1):
        assert_result(comm.recv(ANY_SOURCE, tag=tag), values(LONG, seed=tag))


@host_only
@pytest.mark.ranks(2)
def test_a_wildcard_is_only_for_receiving(comm):
    other = 1 - comm.rank
    for call, arguments, words in (
        (comm.send, {"x": 1, "dst": ANY_SOURCE}, "dst is .*ANY_SOURCE"),
        (comm.send, {"x": 1, "dst": other, "tag": ANY_TAG}, "tag is .*ANY_TAG"),
        (comm.send_object, {"obj": 1, "dst": other, "tag": ANY_TAG}, "tag is .*ANY_TAG"),
        (comm.sendrecv, {"x": 1, "dst": other, "src": other, "tag": ANY_TAG}, "tag is .*ANY_TAG"),
        (comm.recv, {"src": ANY_TAG}, "src is .*ANY_TAG"),
        (comm.recv, {"src": other, "tag": ANY_SOURCE}, "tag is .*ANY_SOURCE"),
        (comm.broadcast, {"x": 1, "root": ANY_SOURCE}, "root is .*ANY_SOURCE"),
        (comm.probe, {"wait": "no"}, "wait is 'no'"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"on rank {comm.rank}: {words}"):
            call(**arguments)
    assert comm.sendrecv(10 + comm.rank, other, ANY_SOURCE) == 10 + other
    assert_usable(comm)


@host_only
@pytest.mark.ranks(3)
def test_any_source_waits_while_any_peer_is_left(comm):
    with comm.group(range(3)) as group:
        if comm.rank == 2:
            time.sleep(0.1)
            group.send(22, 0)
        elif comm.rank == 0:
            assert group.recv(ANY_SOURCE) == 22
            with pytest.raises(PeerLostError) as raised:
                group.recv(ANY_SOURCE)
            assert raised.value.ranks == [1, 2]


@host_only
@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["recv", "probe"])
def test_waiting_for_any_source_times_out(comm, call):
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            group.timeout = 0.05
            with pytest.raises(CollectiveTimeout, match=f"^{call} on rank 0") as raised:
                getattr(group, call)(ANY_SOURCE)
            assert raised.value.ranks == [1]
        comm.barrier()
