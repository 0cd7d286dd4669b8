import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.collectives import assert_result, assert_usable
from support.inputs import (
    LAYOUTS,
    NUMPY_DTYPES,
    WRITABLE_LAYOUTS,
    column,
    contiguous,
    every_rank,
    read_only,
    values,
)

from distops import CollectiveTimeout, DistopsError, PeerLostError

LONG = 300_007  # more float32 values than any transport holds on their way


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.ranks(1, 2, 3)
def test_a_ring_passes_any_dtype_and_size(comm):
    right, left = neighbours(comm)
    cases = [(shape, dtype) for dtype in NUMPY_DTYPES for shape in ((), (0, 3), (2, 3, 5))]
    cases += [(2**power + odd, "uint8") for power in (11, 16, 18, 22) for odd in (-1, 0, 1)]
    for shape, dtype in [*cases, (LONG, "float32")]:
        inputs = every_rank(comm.size, shape, dtype)
        assert_result(comm.sendrecv(inputs[comm.rank], right, left), inputs[left], (shape, dtype))


@pytest.mark.host_only("numbers, text and records are never on a GPU")
@pytest.mark.ranks(2)
def test_kind_shape_and_dtype_travel(comm):
    wide = np.dtype([(f"{field}" + "x" * 300, "u1") for field in range(1000)])  # a long header
    messages = [3, 2.5, True, 1j, np.float16(1.5), np.array(7), np.array(["ab", "c"])]
    messages += [np.array(["2024-02-29"], "M8[D]"), values(2000, "uint8").view(wide)]
    for message in messages:
        if comm.rank:
            assert comm.send(message, 0) is None
        else:
            received = comm.recv(1)
            assert type(received) is type(message)
            assert np.asarray(received).dtype == np.asarray(message).dtype
            assert np.array_equal(received, message)


@pytest.mark.ranks(1, 2)
def test_any_layout_is_sent_and_filled(comm):
    right, left = neighbours(comm)
    inputs = every_rank(comm.size, (5, 7))
    for sent in LAYOUTS:
        for filled in WRITABLE_LAYOUTS:
            out = filled(np.zeros((5, 7), "float32"))
            assert comm.sendrecv(sent(inputs[comm.rank]), right, left, out=out) is out
            assert np.array_equal(out, inputs[left])


@pytest.mark.gpus_on("aba")
@pytest.mark.ranks(1, 3)
def test_out_may_be_or_overlap_what_is_sent(comm):
    right, left = neighbours(comm)
    inputs = every_rank(comm.size, LONG)
    for shift in (0, 1000):
        room = np.zeros(LONG + shift, "float32")
        room[:LONG] = inputs[comm.rank]
        time.sleep(0.01 * comm.rank)
        assert_result(comm.sendrecv(room[:LONG], right, left, out=room[shift:]), inputs[left])


@pytest.mark.ranks(3)
def test_a_peer_of_none_moves_nothing(comm):
    out = np.full(2, -1)
    assert comm.send(out, None) is comm.recv(None) is comm.sendrecv(None, None, None) is None
    assert comm.recv(None, out=out) is out
    dst, src = [1, 2, None][comm.rank], [None, 0, 1][comm.rank]
    assert comm.sendrecv(np.full(2, comm.rank), dst, src, out=out) is out
    assert out.tolist() == [comm.rank - 1] * 2


@pytest.mark.long_on_gpus
@pytest.mark.ranks(3)
def test_each_pair_and_tag_keeps_its_order(comm):
    rng = np.random.default_rng(5)
    tags = [[0, 1, 2**70][pick] for pick in rng.integers(0, 3, 200)]
    lengths = rng.choice([0, 1, 500, 9001, 70_001], 200)
    if comm.rank:
        for at, tag in enumerate(tags):
            comm.send(values(lengths[at], seed=(comm.rank, at)), 0, tag=tag)
    else:
        for at in sorted(range(len(tags)), key=lambda at: -tags[at]):
            for src in (2, 1):
                assert_result(comm.recv(src, tag=tags[at]), values(lengths[at], seed=(src, at)))


@pytest.mark.long_on_gpus
@pytest.mark.ranks(2)
def test_a_long_stream_of_short_messages_in_any_layout(comm):
    lengths = np.random.default_rng(3).integers(0, 3000, 600)
    layouts = np.random.default_rng(comm.rank).choice([contiguous, column, None], len(lengths))
    for at, (length, layout) in enumerate(zip(lengths, layouts, strict=True)):
        x = np.arange(length, dtype="int32") + at
        if comm.rank:
            comm.send(layout(x) if layout else x, 0)
        else:
            out = layout and layout(np.zeros_like(x))
            assert np.array_equal(comm.recv(1, out=out), x)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:close on rank")
def test_messages_stay_apart_from_collectives_and_other_communicators(comm):
    other = 1 - comm.rank
    with comm.group([0, 1]) as closed_unread:
        sent = closed_unread.submit(closed_unread.send, -1, other)
        comm.barrier()
    assert sent.result() is None
    with comm.group([0, 1]) as group:
        comm.submit(comm.send, 10 + comm.rank, other)
        assert_usable(comm)
        assert group.sendrecv(20 + comm.rank, other, other) == 20 + other
        assert comm.recv(other) == 10 + other


@pytest.mark.long_on_gpus
@pytest.mark.ranks(2)
def test_threads_transfer_at_once(comm):
    other = 1 - comm.rank

    def swap(tag):
        for step in range(30):
            inputs = every_rank(2, 5000 * step, seed=tag)
            assert_result(comm.sendrecv(inputs[comm.rank], other, other, tag=tag), inputs[other])

    with ThreadPoolExecutor(3) as pool:
        swaps = pool.map(swap, range(3))
        assert_usable(comm)
        list(swaps)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [4, LONG])
def test_a_bad_out_keeps_the_message_and_frees_the_sender(comm, site, length):
    first, second = every_rank(2, length)
    if comm.rank:
        comm.send(first, 0)
        comm.barrier()
        comm.send(second, 0)
        return
    unfit = [
        (np.zeros(length + 1, "float32"), ValueError),
        (np.zeros(length, "int32"), TypeError),
        ("text", TypeError),
    ]
    if not site.on_gpu:  # where every array is writable
        unfit.append((read_only(np.zeros(length, "float32")), ValueError))
    for out, error in unfit:
        with pytest.raises(error, match=r"^recv on rank 0: out .* kept for the next recv"):
            comm.recv(1, out=out)
    comm.barrier()
    assert_result(comm.recv(1), first)
    assert_result(comm.recv(1), second)


@pytest.mark.ranks(2)
def test_bad_arguments_move_nothing(comm):
    other = 1 - comm.rank
    for spoilt, error, words in (
        ({"dst": 2}, ValueError, "dst is 2"),
        ({"src": -1}, ValueError, "src is -1"),
        ({"src": True}, TypeError, "src is True"),
        ({"tag": -1}, ValueError, "tag is -1"),
        ({"tag": "halo"}, TypeError, "tag is 'halo'"),
        ({"x": [1, 2]}, TypeError, "x is of type list"),
        ({"x": np.array([None])}, TypeError, "x has dtype object"),
    ):
        with pytest.raises(error, match=f"^sendrecv on rank {comm.rank}: {words}"):
            comm.sendrecv(**{"x": np.array([-1]), "dst": other, "src": other} | spoilt)
    assert comm.sendrecv(comm.rank, other, other) == other
    comm.close()
    with pytest.raises(DistopsError, match="closed"):
        comm.recv(other)


@pytest.mark.ranks(3)
def test_a_peer_that_has_done_its_part_may_leave(comm):
    if comm.rank == 0:
        assert comm.sendrecv(values(LONG), 1, 2) == 22
        assert comm.recv(1) == 11
    elif comm.rank == 1:
        assert_result(comm.recv(0), values(LONG))
        comm.send(11, 0)
        comm.close()
    else:
        time.sleep(0.5)
        comm.send(22, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["send", "recv"])
def test_a_peer_that_leaves_is_named(comm, call):
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            with pytest.raises(PeerLostError, match=f"^{call} on rank 0: rank 1 ") as raised:
                group.send(values(LONG), 1) if call == "send" else group.recv(1)
            assert raised.value.ranks == [1]
            with pytest.raises(PeerLostError):
                group.send(0, 0)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_a_wrong_pairing_times_out_and_breaks_the_communicator(comm):
    with comm.group([0, 1]) as group:
        if comm.rank == 0:
            group.timeout = 0.2
        with pytest.raises(CollectiveTimeout) as raised:
            group.sendrecv(0, 1 - comm.rank, 1 - comm.rank, tag=comm.rank)
        assert raised.value.ranks == [1]
        with pytest.raises(CollectiveTimeout):
            group.barrier()


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_peer(comm):
    with comm.group([0, 1]) as group:
        comm.barrier()
        with pytest.raises(PeerLostError if comm.rank else KeyboardInterrupt):
            if comm.rank == 0:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            group.recv(1 - comm.rank)
        comm.barrier()


@pytest.mark.only_on("shm", "mpi", "fabric")
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(comm):
    # Marks a prime distance apart show a block in the wrong place, and leave most pages untouched.
    length, places = 2**31 + 8, slice(None, None, -1_000_003)
    marks = values(len(range(length)[places]), "uint8") | 1
    if comm.rank:
        x = np.zeros(length, np.uint8)
        x[places] = marks
        comm.send(x, 0)
    else:
        x = comm.recv(1)
        assert (x.shape, np.count_nonzero(x)) == ((length,), len(marks))
        assert np.array_equal(x[places], marks)


@pytest.mark.host_only("the messages are the host's")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("tags", [[], [7], [7, 8, 9]])
def test_close_warns_of_messages_that_were_never_received(comm, tags):
    group = comm.group([0, 1])
    for tag in [*tags[:2], 1, *tags[2:]] if comm.rank == 0 else ():
        group.send(tag, 1, tag=tag)
    comm.barrier()
    if comm.rank == 1:
        assert group.recv(0, tag=1) == 1  # which reads those before it, and not the one behind
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rank in (1, 0):
            group.close() if comm.rank == rank else None
            comm.barrier()
    listed = "; ".join(f"tag {tag} from rank 0" for tag in tags)
    text = f"close on rank 1: messages were never received: {listed}."
    seen = [(each.category, each.filename, str(each.message)[: len(text)]) for each in caught]
    assert seen == [(RuntimeWarning, __file__, text)] * bool(tags and comm.rank)


@pytest.mark.only_on("shm")
@pytest.mark.ranks(2)
def test_close_warns_of_a_message_to_a_rank_that_had_left(comm):
    group = comm.group([0, 1])
    group.close() if comm.rank else None
    comm.barrier()
    if comm.rank == 0:
        group.send(1, 1, tag=7)
        with pytest.warns(RuntimeWarning, match=f"tag 7 to rank 1, which has left, .*{__file__}"):
            group.close()
