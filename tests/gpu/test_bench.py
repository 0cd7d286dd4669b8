import numpy as np
import pytest

from distops import ReduceOperation
from distops.bench import cli, sweep
from distops.bench.collectives import COLLECTIVES


def wrong(comm, name):
    plan = sweep.Sweep(
        COLLECTIVES[name], comm.size, [67], np.dtype("f4"), ReduceOperation.SUM, 1, 1, 0, 1, "cuda"
    )
    (row,) = sweep.measure(comm, plan)
    return row.out_of_place.wrong, row.in_place.wrong


@pytest.mark.ranks(2)
def test_every_collective_is_right(comm, cupy):
    assert {name: wrong(comm, name) for name in COLLECTIVES} == dict.fromkeys(COLLECTIVES, (0, 0))


@pytest.mark.ranks(2)
def test_elements_that_a_call_leaves_alone_are_counted(comm, cupy):
    class Faulty:
        def __getattr__(self, name):
            return getattr(comm, name)

        def allreduce(self, x, op, *, out):
            assert isinstance(x, cupy.ndarray)
            out[3:] = comm.allreduce(x, op)[3:]

    assert wrong(Faulty(), "allreduce") == (6, 6)


@pytest.mark.ranks(2)
def test_a_timed_call_begins_and_ends_with_a_drained_stream(comm, cupy, monkeypatch):
    drained = []

    def time_batch(call, rewrite, line_up, calls):
        for step in (rewrite, call):
            step()
            drained.append(cupy.cuda.get_current_stream().done)
        return 1.0

    monkeypatch.setattr(sweep, "time_batch", time_batch)
    wrong(comm, "allreduce")
    assert set(drained) == {True}


def test_sizes_beyond_the_gpu_are_refused(cupy, monkeypatch, capsys):
    monkeypatch.setattr(cli.hardware, "memory_bytes", lambda: 2**60)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["allreduce", "--device", "cuda", "-e", "1000G"])
    assert "but a GPU has" in capsys.readouterr().err
