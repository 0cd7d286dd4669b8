"""What a test sees from inside its ranks."""

import os

import pytest

import distops


@pytest.fixture(scope="module")
def earlier():
    """The communicators of the tests that this rank has run."""
    return []


@pytest.fixture
def total(comm):
    yield comm.allreduce(comm.rank + 1)
    comm.barrier()


def test_comm_alone_means_two_ranks(comm):
    assert comm.allgather_object(os.environ["DISTOPS_RANK"]) == ["0", "1"]
    assert comm is distops.init()


@pytest.mark.ranks(1, 3)
def test_fixtures_run_in_every_rank(comm, total, request):
    assert request.node.name.endswith(f"[{comm.size}ranks]")
    assert total == {1: 1, 3: 6}[comm.size]


@pytest.mark.ranks(3)
class TestMarkOnAClass:
    def test_without_the_fixture(self):
        assert distops.init().size == 3

    @pytest.mark.ranks(1)
    def test_closest_mark_wins(self, comm):
        assert comm.size == 1


@pytest.mark.parametrize("ending", ["leave open", "close", "join again", "leave open at last"])
def test_comm_is_fresh_whatever_the_last_test_did(comm, earlier, ending):
    assert not any(comm is old for old in earlier)
    assert comm.allreduce(comm.rank + 1) == 3
    earlier.append(comm)
    if ending in ("close", "join again"):
        comm.close()
    if ending == "join again":
        earlier.append(distops.init())


@pytest.mark.parametrize("repeat", range(2))
def test_tmp_path_is_shared_and_new(comm, tmp_path, repeat):
    (tmp_path / f"{repeat}-{comm.rank}").touch()
    comm.barrier()
    assert sorted(os.listdir(tmp_path)) == [f"{repeat}-0", f"{repeat}-1"]


def test_raises_and_capsys(comm, capsys):
    with pytest.raises(distops.MismatchError):
        comm.allreduce(1, ["sum", "max"][comm.rank])
    print(comm.rank)
    assert capsys.readouterr().out == f"{comm.rank}\n"


class TestOwnCommBuiltOnOurs:
    @pytest.fixture
    def comm(self, comm):
        with comm.group([1, 0]) as backwards:
            yield backwards

    def test_runs_on_ranks(self, comm):
        assert comm.allgather_object(distops.init().rank) == [1, 0]
