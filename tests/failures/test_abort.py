import pytest


@pytest.mark.parametrize(
    ("call", "code", "flags"),
    [("abort()", 1, ()), ("abort(0)", 0, ()), ("abort(code=7)", 7, ("--keep-going",))],
)
def test_it_ends_waiting_and_busy_ranks_with_its_code(job, call, code, flags):
    source = f"""
        comm = distops.init()
        comm.barrier()
        if RANK == 0:
            with telling():
                comm.allreduce(values(RANK))
            raise SystemExit(3)
        if RANK == 1:
            say("aborting")
            comm.{call}
        time.sleep(600)
    """
    ended = job(3, source, *flags)
    assert ended.code == code
    assert ended.seen[1] == ["aborting"]
    assert "rank 1" in ended.stderr.partition("distops run:")[2]


def test_on_a_group_it_ends_the_whole_job(job):
    source = """
        comm = distops.init()
        if RANK == 1:
            comm.group([1]).abort(5)
        comm.barrier()
    """
    assert job(2, source).code == 5


def test_it_works_on_a_broken_communicator(job):
    source = """
        comm = distops.init()
        if RANK == 1:
            comm.close()
            time.sleep(600)
        try:
            comm.barrier()
        except distops.PeerLostError:
            comm.abort(9)
    """
    assert job(2, source).code == 9


@pytest.mark.parametrize(("code", "error"), [(256, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_code_is_refused_and_ends_nothing(comm, code, error):
    with pytest.raises(error, match=f"abort on rank {comm.rank}: code"):
        comm.abort(code)
    assert comm.allreduce(comm.rank + 1) == 3
