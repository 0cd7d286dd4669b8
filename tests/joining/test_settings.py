"""No argument of init() is dropped without a word."""

import contextlib

import pytest

import distops
from distops.testing import kill


def test_a_later_init_cannot_change_the_settings(comm):
    before = comm.timeout
    with pytest.raises(ValueError, match=rf"init on rank {comm.rank}: .*exact_order=True.*close"):
        distops.init(exact_order=True, timeout=1)
    with pytest.raises(ValueError, match=r"transport='mpi'.*transport 'shm'"):
        distops.init("mpi", timeout=1)
    assert comm.timeout == before
    assert distops.init("shm", timeout=before + 1) is comm
    assert comm.timeout == before + 1
    distops.init().close()  # the way out that the message gives
    assert distops.init(exact_order=True).allreduce(10**comm.rank) == 11


def test_a_bare_init_asks_for_nothing(monkeypatch):
    monkeypatch.setenv("DISTOPS_TRANSPORT", "mpi")
    with distops.init("shm", timeout=7, exact_order=True) as alone:
        monkeypatch.setenv("WORLD_SIZE", "4")
        assert distops.init() is distops.init(exact_order=True) is alone
        assert alone.timeout == 7


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exact_order", [False, True])
def test_the_survivors_keep_the_settings(comm, exact_order):
    comm.close()
    comm = distops.init(exact_order=exact_order)
    kill(comm, 1)
    with pytest.raises(distops.PeerLostError):
        comm.barrier()
    survivors = comm.shrink()
    with contextlib.nullcontext() if exact_order else pytest.raises(ValueError, match="earlier"):
        assert distops.init(exact_order=True) is survivors
    assert distops.init() is survivors


@pytest.mark.parametrize(
    "launcher", ["ours", pytest.param("mpiexec", marks=pytest.mark.mpi), "agent"]
)
def test_ranks_that_differ_are_all_told_and_can_try_again(start, launcher):
    program = """
        import distops, distops.job
        rank = distops.job.current().rank
        for odd in ({"exact_order": True}, {"transport": "shm"}, {"transport": "mpi"}):
            try:
                distops.init(**odd if rank == 2 else {})
            except distops.MismatchError as error:
                say(rank, *odd.values(), f"but rank {0 if rank == 2 else 2} has" in str(error))
        say(rank, distops.init().allreduce(10**rank))
    """
    outcomes = ("111", "True True", "mpi True", "shm True")
    said = start.said(getattr(start, launcher)(3), start.python(program))
    assert said == [f"{rank} {outcome}" for rank in range(3) for outcome in outcomes]
