"""The rank with a bad argument raises its own error, and the others quote it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.collectives import assert_usable, collectives
from support.inputs import layouts, read_only

from distops import ElementWiseOperation, MismatchError, ReduceOperation

pytestmark = pytest.mark.any_order

X = np.arange(12, dtype=np.float32).reshape(6, 2)
REDUCING = "allreduce reduce reduce_scatter scan"
ROOTED = "reduce gather broadcast scatter"
READING = f"{REDUCING} allgather gather alltoall"  # every rank's x counts

# The calls, the arguments that spoil them, the error, and a word of its message.
BAD = [
    (REDUCING, {"op": "total"}, ValueError, "total"),
    (REDUCING, {"op": 17}, ValueError, "17"),
    (REDUCING, {"op": "none"}, ValueError, "NONE"),
    (REDUCING, {"op": ReduceOperation.NONE}, ValueError, "NONE"),
    (REDUCING, {"op": 5}, ValueError, "NONE"),
    (REDUCING, {"op": ElementWiseOperation.SUM}, TypeError, "ReduceOperation"),
    (REDUCING, {"op": None}, TypeError, "None"),
    (REDUCING, {"op": False}, TypeError, "False"),
    (REDUCING, {"op": ["sum"]}, TypeError, "sum"),
    (REDUCING, {"x": X.astype("complex64"), "op": "max"}, TypeError, "complex64"),
    (REDUCING, {"x": X.astype("complex128"), "op": "min"}, TypeError, "complex128"),
    (REDUCING, {"x": X.astype("U3")}, TypeError, "U3"),
    (REDUCING, {"x": np.zeros((6, 2), "M8[s]")}, TypeError, "datetime64"),
    ("allreduce reduce reduce_scatter", {"x": X > 0, "op": "avg"}, TypeError, "bool"),
    ("scan", {"op": "avg"}, ValueError, "AVG"),
    (READING, {"x": None}, TypeError, "None"),
    (READING, {"x": "text"}, TypeError, "str"),
    (READING, {"x": X.astype(object)}, TypeError, "object"),
    (READING, {"x": np.ma.masked_less(X, 3)}, TypeError, "masked"),
    ("allreduce scan allgather", {"x": 2**63}, ValueError, str(2**63)),
    ("allreduce reduce", {"x": {"a": [X, "text"]}}, TypeError, "str"),
    ("reduce_scatter alltoall", {"x": {"a": X}}, TypeError, "dict"),
    (ROOTED, {"root": 4}, ValueError, "root"),
    (ROOTED, {"root": -1}, ValueError, "root"),
    (ROOTED, {"root": 2**32}, ValueError, "root"),
    (ROOTED, {"root": 2**70}, ValueError, "root"),
    (ROOTED, {"root": 0.0}, TypeError, "root"),
    (ROOTED, {"root": None}, TypeError, "root"),
    ("allgather gather reduce_scatter", {"axis": 2}, ValueError, "axis"),
    ("allgather gather reduce_scatter", {"axis": -3}, ValueError, "axis"),
    ("allgather gather reduce_scatter", {"axis": 0.0}, TypeError, "axis"),
    ("allgather gather", {"axis": 3, "stack": True}, ValueError, "axis"),
    ("reduce_scatter alltoall", {"x": np.zeros(())}, ValueError, "dimension"),
    ("reduce_scatter alltoall", {"counts": [3, 3, 3]}, ValueError, "counts"),
    ("reduce_scatter alltoall", {"counts": [3, 3]}, ValueError, "counts"),
    ("reduce_scatter alltoall", {"counts": [7, -1, 0]}, ValueError, "counts"),
    ("reduce_scatter alltoall", {"counts": [2.5, 1.5, 2]}, TypeError, "counts"),
    ("reduce_scatter alltoall", {"counts": 2}, TypeError, "counts"),
    ("alltoall", {"x": [X, X]}, ValueError, "2"),
]


def assert_refused(comm, culprit, name, arguments, error, word):
    """Make the call, which is bad on `culprit` alone."""
    with pytest.raises(error if comm.rank == culprit else MismatchError) as caught:
        getattr(comm, name)(**arguments)
        pytest.fail(f"{name} took {arguments}")
    message = str(caught.value)
    original = comm.broadcast_object(message, root=culprit)
    prefix = f"{name} on rank {culprit}: "
    assert original.startswith(prefix)
    assert word in original.removeprefix(prefix)
    assert original.removeprefix(prefix) in message
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_one_ranks_bad_argument(comm):
    for names, spoilt, error, word in BAD:
        for name in names.split():
            for culprit in (0, 2):
                arguments = {"x": X} | (spoilt if comm.rank == culprit else {})
                assert_refused(comm, culprit, name, arguments, error, word)


@pytest.mark.ranks(1, 3)
@pytest.mark.only_these_sizes  # some would suit two ranks
def test_the_same_bad_argument_on_every_rank(comm):
    for names, spoilt, error, word in BAD:
        for name in names.split():
            with pytest.raises(error, match=f"^{name} on rank {comm.rank}: .*{word}"):
                getattr(comm, name)(**{"x": X} | spoilt)
                pytest.fail(f"{name} took {spoilt}")
    assert_usable(comm)


@pytest.mark.ranks(1, 3)
def test_the_roots_bad_x(comm):
    for name, spoilt, error, word in [
        ("broadcast", {"x": None}, TypeError, "None"),
        ("broadcast", {"x": [X, object()]}, TypeError, "object"),
        ("scatter", {"x": None}, TypeError, "None"),
        ("scatter", {"x": 5}, ValueError, "dimension"),
        ("scatter", {"x": X, "axis": 2}, ValueError, "axis"),
        ("scatter", {"x": X, "counts": [1] * comm.size}, ValueError, "counts"),
    ]:
        assert_refused(comm, 0, name, {"x": None} if comm.rank else spoilt, error, word)


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 3)
def test_one_ranks_bad_out_leaves_every_out_untouched(comm, site):
    spoilers = [
        (lambda out: out.astype("int32"), TypeError, "dtype"),
        (lambda out: out.astype("float64"), TypeError, "dtype"),
        (lambda out: out[1:], ValueError, "shape"),
        (lambda out: out.reshape(-1), ValueError, "shape"),
        (lambda out: np.concatenate([out, out]), ValueError, "shape"),
        (lambda out: np.float32(7), TypeError, "out"),
    ]
    if not site.on_gpu:  # where every array is writable
        spoilers.append((read_only, ValueError, "read-only"))
    for call in collectives(comm):
        expected = call.expect([X] * comm.size)
        only_root = call.name in ("reduce", "gather")
        for culprit in [call.options["root"]] if only_root else range(comm.size):
            for spoil, error, word in spoilers:
                for how, layout in layouts(comm):
                    out = np.full_like(X if expected is None else expected, 7)
                    out = spoil(out) if comm.rank == culprit else out
                    arguments = {"x": layout(X), "out": out, **call.options}
                    assert_refused(comm, culprit, call.name, arguments, error, word)
                    assert np.all(out == 7), f"{call} {word} {how}"


@pytest.mark.ranks(2)
def test_a_nested_out_must_mirror_x(comm):
    x = {"a": X, "b": X}
    for name in ("allreduce", "broadcast"):
        for b in ({}, {"c": X.copy()}, {"b": X[1:].copy()}, {"b": X.copy(), "c": X.copy()}):
            out = {"a": np.full_like(X, 7)} | (b if comm.rank else {"b": X.copy()})
            assert_refused(comm, 1, name, {"x": x, "out": out}, ValueError, "out")
            assert (out["a"] == 7).all()


@pytest.mark.ranks(3)
def test_two_ranks_with_different_bad_arguments(comm):
    op, error, pattern = [
        ("sum", MismatchError, "(?s)total.*None"),
        ("total", ValueError, "total"),
        (None, TypeError, "None"),
    ][comm.rank]
    with pytest.raises(error, match=pattern):
        comm.allreduce(X, op)
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_a_very_long_error_still_reaches_the_others(comm):
    with pytest.raises(ValueError if comm.rank else MismatchError, match="ééé"):
        comm.allreduce(X, "é" * 100_000 if comm.rank else "sum")
    assert_usable(comm)


@pytest.mark.host_only("no array moves")
@pytest.mark.ranks(2)
def test_arguments_that_python_itself_would_refuse(comm):
    calls = dict.fromkeys(f"{READING} broadcast scatter".split(), (X,))
    calls |= {
        f"{name}_object": ([1, 2],) for name in ("broadcast", "allgather", "gather", "scatter")
    }
    calls |= {"barrier": (), "split": (0,), "empty": (3, "f4"), "reduce_extreme": (X, 0, "max")}
    calls |= {"reduce_exact": (X,)}
    for name, arguments in calls.items():
        method = getattr(comm, name)
        mistakes = [(arguments, {"opp": "sum"}), (arguments + (1,) * 4, {})]
        for given, keywords in mistakes + [((), {})] * bool(arguments):
            given, keywords = (given, keywords) if comm.rank else (arguments, {})
            with pytest.raises(TypeError if comm.rank else MismatchError, match="argument"):
                method(*given, **keywords)
            with pytest.raises(TypeError if comm.rank else MismatchError, match="argument"):
                comm.submit(method, *given, **keywords).result()
    assert_usable(comm)


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class WithoutUfuncs(np.ndarray):
    __array_ufunc__ = None


@pytest.mark.only_on("shm")
@pytest.mark.parametrize("kind", [WithUnits, WithoutUfuncs])
def test_arrays_with_arithmetic_of_their_own_are_moved_but_not_reduced(comm, kind):
    odd = X.view(kind) if comm.rank else X
    for name in REDUCING.split():
        for op in ("sum", "max", np.add):
            assert_refused(comm, 1, name, {"x": odd, "op": op}, TypeError, "units")
    assert_refused(comm, 1, "allreduce", {"x": {"a": [odd]}}, TypeError, "x['a'][0]")
    assert_refused(comm, 1, "allreduce", {"x": X, "out": odd.copy()}, TypeError, "units")
    assert_refused(comm, 1, "reduce_extreme", {"x": odd, "dim": 0, "op": "max"}, TypeError, "units")
    assert_refused(comm, 1, "reduce_exact", {"x": odd}, TypeError, "units")
    assert comm.allgather(odd).tolist() == X.tolist() * 2


@pytest.mark.only_on("shm")
def test_a_jax_tracer_is_told_what_to_do(comm, monkeypatch):
    class Tracer:
        def __dlpack__(self, **options):
            raise RuntimeError("a tracer has no values")

        __dlpack_device__ = __array__ = __dlpack__

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(core=SimpleNamespace(Tracer=Tracer)))
    x = Tracer() if comm.rank else X
    for name in READING.split():
        assert_refused(comm, 1, name, {"x": x}, TypeError, "outside jit")
    assert_refused(comm, 1, "allreduce", {"x": {"w": x}}, TypeError, "x['w'] is a JAX tracer")
