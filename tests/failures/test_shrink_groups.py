"""shrink() brings the survivors who wait in the communicator's groups, and spares other groups."""

# Every survivor but the first waits for rank 0 in a way of its own, and rank 0 alone sees the loss.
WAITING = """
    comm = distops.init(timeout=20)

    def pair(rank):
        return comm.group([0, rank]) if RANK in (0, rank) else None

    def of_a_closed_group():
        with comm.split(0 if RANK in (0, 2) else 1) as half:
            return half.group([1, 0]) if RANK in (0, 2) else None

    def engine_of(rank):
        net = distops.Network()
        x = net.add_input("x", "int64", ())
        net.mark_output(net.add_dist_collective(x, "all_reduce", "sum", -1, [0, rank]), name="y")
        return net.build(comm)

    groups = {1: pair(1), 2: of_a_closed_group(), 3: pair(3), 4: pair(4), 5: pair(5)}
    engine = engine_of(6)
    waits = {
        0: lambda: comm.recv(7),
        1: lambda: groups[1].allreduce(1),
        2: lambda: groups[2].submit(groups[2].barrier).result(),
        3: lambda: groups[3].recv(0),
        4: lambda: groups[4].group([0, 1]),
        5: lambda: groups[5].group([1, 0]),
        6: lambda: engine.run({"x": 1}),
        7: die,
    }
    comm.barrier()
    mark("ready")
    wait_for("ready", range(SIZE))
    with telling():
        waits[RANK]()
    comm = comm.shrink()
    assert sums_rightly(comm)
    say(comm.world_ranks)
"""


def test_those_who_wait_in_any_way_are_not_left_out(job):
    ended = job(8, WAITING, "--keep-going")
    assert ended.code == 0
    assert sorted(ended.seen) == list(range(7))
    for rank, (error, members) in ended.seen.items():
        assert (error["type"], members) == ("PeerLostError", list(range(7)))
        assert rank == 0 or "call shrink() on that communicator" in error["message"]


def test_a_group_in_which_nobody_waits_goes_on_and_a_later_shrink_reaches_it(job):
    source = """
        comm = distops.init(timeout=20)
        row = comm.group([0, 1]) if RANK < 2 else None
        if RANK == 3:
            wait_for("grouped", range(3))
            die()
        mark("grouped")
        with telling():
            comm.barrier()
        comm = comm.shrink()
        if RANK == 2:
            wait_for("used", range(2))
            die()
        assert sums_rightly(row)
        assert row.sendrecv(RANK, 1 - RANK, 1 - RANK) == 1 - RANK
        mark("used")
        with telling():
            (row if RANK else comm).barrier()
        say(comm.shrink().world_ranks)
    """
    ended = job(4, source, "--keep-going")
    assert ended.code == 0
    assert [ended.seen[rank][-1] for rank in range(2)] == [[0, 1]] * 2
    assert ended.errors()[1] == [("PeerLostError", [3]), ("PeerLostError", [0])]


def test_a_rank_releases_others_while_it_waits_for_its_own_submitted_calls(job):
    source = """
        comm = distops.init(timeout=20)
        if RANK == 2:
            wait_for("grouped", range(2))
            die()
        first, second = comm.group([0, 1]), comm.group([0, 1])
        net = distops.Network()
        x = net.add_input("x", "int64", ())
        net.mark_output(net.add_dist_collective(x, "all_reduce", "sum"), name="y")
        engine = net.build(first)
        mark("grouped")
        run = None if RANK else comm.submit(engine.run, {"x": 1})
        with telling():
            second.barrier() if RANK else comm.recv(2)
        say(comm.shrink().world_ranks)
        if run:
            with telling():
                run.result()
    """
    ended = job(3, source, "--keep-going")
    assert ended.code == 0
    assert [ended.seen[rank][1] for rank in range(2)] == [[0, 1]] * 2
    assert ended.errors()[0] == [("PeerLostError", [2]), ("PeerLostError", [1])]
