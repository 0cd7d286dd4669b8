"""A run is one call in its communicator's order."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.float_mode import odd_float_mode

from distops import CollectiveOperation, DistopsError, Network, PeerLostError
from distops.network.ops import elementwise


def doubled_sums(*groups):
    """Return a network that doubles its input before each all-reduce, and after the last."""
    net = Network()
    tensor = net.add_input("x", "int64", (1,))
    for members in groups:
        tensor = net.add_elementwise(tensor, tensor, "sum")
        tensor = net.add_dist_collective(tensor, "all_reduce", "sum", -1, members)
    net.mark_output(net.add_elementwise(tensor, tensor, "sum"), name="y")
    return net


def given(value):
    return {"x": np.array([value])}


@pytest.fixture
def in_layer(monkeypatch):
    """A function that has a hook called in the layer that follows that many of the all-reduces."""
    hooks, kernel = [], elementwise.elementwise

    def hooked(*arguments, **named):
        if hooks and (hook := hooks.pop(0)):
            hook()
        return kernel(*arguments, **named)

    monkeypatch.setattr(elementwise, "elementwise", hooked)
    return lambda after, hook: hooks.extend([None] * after + [hook])


@pytest.mark.parametrize("where", ["communicator", "its own group", "a group"])
def test_submitted_and_blocking_calls_keep_their_order(comm, where):
    comm.timeout = 20
    home = comm.group([1, 0]) if where == "a group" else comm
    engine = doubled_sums(*[[1, 0] if where == "its own group" else None] * 2).build(home)
    kinds = np.random.default_rng(0).integers(0, 3, 150)
    ways = np.random.default_rng(1 + comm.rank).integers(0, 3, 150)  # which may differ by rank
    results, expected = [], []
    for step, (kind, way) in enumerate(zip(kinds, ways, strict=True)):
        value = step * 10**comm.rank
        owner = [home, comm, home][kind]
        method, x = (owner.allreduce, np.array([value])) if kind else (engine.run, given(value))
        submitter = owner if kind else [None, comm, home][way]
        results.append(submitter.submit(method, x) if way else method(x))
        expected.append(11 * step * (1 if kind else 16))
    results = [each.result(30) if way else each for each, way in zip(results, ways, strict=True)]
    assert [(each["y"] if isinstance(each, dict) else each)[0] for each in results] == expected


@pytest.mark.ranks(1, 2)
def test_a_run_sees_what_a_submitted_collective_wrote(comm):
    engine, x = doubled_sums().build(comm), np.array([comm.rank + 1])
    late = threading.Event()
    comm.submit(late.wait, 0.05)
    comm.submit(comm.allreduce, np.array([5]), out=x)
    assert engine.run({"x": x})["y"].tolist() == [10 * comm.size]


def test_a_submitted_run_with_bad_arguments_gives_up_its_place(comm):
    group = comm.group([0, 1])
    engine = doubled_sums(None).build(group)
    with pytest.raises(TypeError, match="inputs"):
        comm.submit(engine.run).result(30)
    assert group.allreduce(comm.rank + 1) == 3


@pytest.mark.parametrize("members", [None, [1, 0]], ids=str)
def test_other_threads_are_refused_between_the_collectives_of_a_run(comm, in_layer, members):
    engine, other = (doubled_sums(members, members).build(comm) for _ in range(2))
    errors, later = [], []

    def intrude():
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(engine.run, given(7)).exception(30))
            errors.append(pool.submit(other.run, given(7)).exception(30))
            errors.append(pool.submit(comm.allreduce, np.array([7])).exception(30))
            # A wait would run the call in this thread, in the middle of the first run.
            errors.append(pool.submit(comm.submit, engine.run, given(7)).result().exception(30))
            later.append(pool.submit(comm.submit, engine.run, given(2)).result())

    if comm.rank == 0:
        in_layer(1, intrude)
    assert engine.run(given(10**comm.rank))["y"].tolist() == [176]
    assert (later[0].result(30) if later else engine.run(given(20)))["y"].tolist() == [352]
    assert other.run(given(10**comm.rank))["y"].tolist() == [176]
    assert len(errors) == 4 * (comm.rank == 0)
    for error, words in zip(errors, ["another thread"] * 3 + ["a run of one of"], strict=False):
        assert type(error) is DistopsError
        assert words in str(error)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("with_comm", [False, True])
def test_a_local_engine_serves_several_threads(comm, with_comm):
    engine = doubled_sums(None, None).build(comm if with_comm else None)

    def serve(value):
        result = comm.submit(engine.run, given(value)).result(30) if value % 3 else None
        return (result or engine.run(given(value)))["y"][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(300))) == [8 * value for value in range(300)]


@pytest.mark.ranks(1)
def test_an_engine_of_one_rank_holds_no_thread_or_segment(comm):
    def held():
        segments = Path("/proc/self/maps").read_text().count("memfd:distops")
        return set(os.listdir("/proc/self/task")), segments

    net = Network()
    x = net.add_input("x", "float32", (2,))
    for operation in CollectiveOperation:
        op = "avg" if "REDUCE" in operation.name else "none"
        net.mark_output(net.add_dist_collective(x, operation, op, 0), name=operation.name)
    threads, segments = held()
    engines = [net.build(), net.build(comm)]
    for engine in engines:
        outputs = engine.run({"x": np.array([1.5, -2], "float32")})
        assert [each.tolist() for each in outputs.values()] == [[1.5, -2]] * 8
    assert held()[0] <= threads
    assert held()[1] <= segments


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("members", [None, [1, 0]], ids=str)
def test_ctrl_c_between_collectives_releases_the_peers(comm, in_layer, members, after):
    comm.timeout = 20
    engine = doubled_sums(members, members).build(comm)
    comm.barrier()
    if comm.rank == 0:
        in_layer(after, interrupt)
    with pytest.raises([KeyboardInterrupt, PeerLostError][comm.rank]) as caught:
        engine.run(given(1))
    assert comm.rank == 0 or "was interrupted" in str(caught.value)
    assert comm.shrink().allreduce(comm.rank + 1) == 3


def test_ctrl_c_after_the_last_collective_breaks_nothing(comm, in_layer):
    net = Network()
    total = net.add_dist_collective(net.add_input("x", "int64", (1,)), "all_gather", "none")
    net.mark_output(net.add_elementwise(total, total, "sum"), name="y")
    engine = net.build(comm)
    in_layer(0, interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.run(given(1))
    assert engine.run(given(comm.rank + 1))["y"].tolist() == [2, 4]


def test_closing_a_communicator_releases_the_peers_in_its_engines_groups(comm):
    comm.timeout = 20
    engine = doubled_sums([1, 0]).build(comm)
    if comm.rank == 0:
        comm.close()
    with pytest.raises(DistopsError, match=["is closed", "closed the communicator"][comm.rank]):
        engine.run(given(1))


def test_layers_ignore_the_threads_float_mode():
    net = Network()
    net.mark_output(net.add_cast(net.add_input("x", "float64", (2,)), "float32"), name="y")
    engine, x = net.build(), np.array([2.0**-149, 1 + 2.0**-40])
    with odd_float_mode():
        y = engine.run({"x": x})["y"]
    assert y.tolist() == [2.0**-149, 1]


def test_folded_constants_ignore_the_threads_float_mode():
    net = Network()
    constant = net.add_constant((2,), np.array([2.0**-149, 1 + 2.0**-40]))
    with odd_float_mode():
        net.mark_output(net.add_cast(constant, "float32"), name="y")
        engine = net.build()
    assert engine.run({})["y"].tolist() == [2.0**-149, 1]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3)], ids=str)
def test_the_collectives_of_one_rank_are_copies(shape):
    net, cutting = Network(), ("REDUCE_SCATTER", "ALL_TO_ALL", "SCATTER")
    x = net.add_input("x", "int16", shape)
    for operation in CollectiveOperation:
        if shape or operation.name not in cutting:
            op = "avg" if "REDUCE" in operation.name else "none"
            net.mark_output(net.add_dist_collective(x, operation, op, 0), name=operation.name)
    engine, x = net.build(), np.arange(7, 7 + np.prod(shape), dtype="int16").reshape(shape)
    for name, y in engine.run({"x": x}).items():
        expected = np.atleast_1d(x) if "GATHER" in name else x
        np.testing.assert_array_equal(y, expected, strict=True)
        assert not np.shares_memory(x, y)
