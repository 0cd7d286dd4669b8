"""Bitwise reductions, and those by a function of the user's."""

import functools
import operator

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, assert_usable
from support.inputs import NUMPY_DTYPES, column, every_rank, layouts

from distops import MismatchError, ReduceOperation

pytestmark = pytest.mark.any_order
host_only = pytest.mark.host_only("the test's functions and numbers are for the host")

BITWISE = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
REDUCING = ("allreduce", "reduce", "reduce_scatter", "scan")


def expectations(comm, inputs, function, empty=None):
    """Yield each reducing call with its options and this rank's result."""
    rank, root, total = comm.rank, comm.size - 1, functools.reduce(function, inputs)
    yield comm.allreduce, {}, total
    yield comm.reduce, {"root": root}, total if rank == root else None
    yield comm.reduce_scatter, {}, oracle.cut(total, comm.size)[rank]
    yield comm.scan, {}, functools.reduce(function, inputs[: rank + 1])
    yield (
        comm.scan,
        {"exclusive": True},
        functools.reduce(function, inputs[:rank]) if rank else empty,
    )


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 2, 3)
def test_bitwise_operations_on_every_integer_and_bool(comm):
    cases = [(dtype, 131) for dtype in NUMPY_DTYPES if np.dtype(dtype).kind in "biu"]
    for dtype, length in [*cases, ("int16", 3), ("uint32", 70_001)]:
        inputs = every_rank(comm.size, length, dtype)
        zeros = np.zeros(length, dtype)
        for op, function in BITWISE.items():
            empty = ~zeros if op == "band" else zeros
            for call, options, expected in expectations(comm, inputs, function, empty):
                result = call(inputs[comm.rank], op, **options)
                assert_result(result, expected, f"{op} {dtype} x{length} {options}")


@pytest.mark.ranks(3)
def test_bitwise_operations_read_any_byte_but_0_as_true(comm):
    bits = np.array([[1, 2, 4, 0, 255], [2, 2, 0, 0, 254], [4, 3, 8, 0, 0]], "uint8").repeat(40, 1)
    for op, function in BITWISE.items():
        result = comm.allreduce(bits[comm.rank].view(bool), op)
        assert_result(result, functools.reduce(function, bits != 0), op)


@host_only
@pytest.mark.ranks(3)
def test_bitwise_operations_on_numbers_and_trees(comm):
    def tree(rank):
        return {"int": [-6, 2**40 + 7, 14][rank], "bool": rank > 0, "byte": np.uint8(3 << rank)}

    for op, function in BITWISE.items():
        folds = {
            key: functools.reduce(function, (tree(r)[key] for r in range(3))) for key in tree(0)
        }
        assert repr(comm.allreduce(tree(comm.rank), op)) == repr(folds)
        assert repr(comm.allreduce(tree(comm.rank)["int"], op.upper())) == repr(folds["int"])


@host_only
@pytest.mark.ranks(2)
def test_bitwise_operations_are_only_names_and_refuse_floats(comm):
    assert [op.name for op in ReduceOperation] == ["SUM", "PROD", "MAX", "MIN", "AVG", "NONE"]
    for bad in (np.ones(2), np.ones(2, "complex64"), 1.0):
        with pytest.raises(TypeError if comm.rank else MismatchError, match=r"float64|complex64"):
            comm.allreduce(bad if comm.rank else 1, "bor")
    for number in range(6, 10):
        with pytest.raises(ValueError, match=f"op is {number}"):
            comm.allreduce(1, number)
    with pytest.raises(MismatchError, match=r"(?is)bor.*bxor"):
        comm.allreduce(1, ["bor", "bxor"][comm.rank])
    assert_usable(comm)


def lopsided(a, b):
    """Neither commutative, associative nor elementwise."""
    return 2 * a[::-1] - b


@host_only
@pytest.mark.ranks(1, 2, 3, 4)
def test_a_function_folds_whole_arrays_in_rank_order(comm):
    for function, shape in ((lopsided, (7, 3)), (np.subtract, 70_001), (np.matmul, (5, 5))):
        inputs = every_rank(comm.size, shape, "int32")
        for call, options, expected in expectations(comm, inputs, function):
            for how, layout in layouts(comm):
                x, case = layout(inputs[comm.rank]), f"{call.__name__} {function} {how}"
                assert_result(call(x, function, **options), expected, case)
                out = None if expected is None else layout(np.zeros_like(expected))
                assert call(x, function, out=out, **options) is out
                assert_result(out, expected, case)
                assert_result(x, inputs[comm.rank], case)


@host_only
@pytest.mark.ranks(3)
def test_a_function_may_change_its_arguments_its_dtype_and_the_input(comm):
    inputs = every_rank(comm.size, (6, 4), "int16")
    x = column(inputs[comm.rank])
    assert_result(comm.allreduce(x, operator.isub), inputs[0] - inputs[1] - inputs[2])
    assert_result(x, inputs[comm.rank])
    assert_result(comm.allreduce(x, np.hypot), functools.reduce(np.hypot, inputs))
    total = functools.reduce(lopsided, inputs)
    piece = comm.reduce_scatter(x, lopsided, axis=1, counts=[0, 3, 1])
    assert_result(piece, oracle.cut(total, 3, 1, [0, 3, 1])[comm.rank])
    assert_result(comm.submit(comm.allreduce, x, lopsided).result(), total)
    assert comm.scan(x, lopsided, out=x) is x
    assert_result(x, functools.reduce(lopsided, inputs[: comm.rank + 1]))


@host_only
@pytest.mark.ranks(3)
def test_a_function_folds_trees_leaf_by_leaf(comm):
    def tree(value):
        return {"a": [np.array([value, -value]), None], "n": value, "s": (np.float32(value),)}

    x, folds = tree([100, 20, 3][comm.rank]), [100, 80, 77]
    assert repr(comm.allreduce(x, operator.sub)) == repr(tree(77))
    assert repr(comm.scan(x, operator.sub)) == repr(tree(folds[comm.rank]))
    assert repr(comm.reduce(x, operator.sub, root=1)) == repr(tree(77) if comm.rank == 1 else None)
    for call, fold in ((comm.allreduce, 77), (comm.scan, folds[comm.rank])):
        out = {"a": [np.zeros(2, int), None], "n": 0}
        assert call({"n": x["n"], "a": x["a"]}, operator.sub, out=out) is out
        assert repr(out) == repr({"a": tree(fold)["a"], "n": fold})


@host_only
@pytest.mark.ranks(3)
def test_all_ranks_get_the_same_from_a_function_that_differs_by_rank(comm):
    result = comm.allreduce(np.zeros(2), lambda a, b: a + b + comm.rank)
    assert len({tuple(each) for each in comm.allgather_object(result)}) == 1


@host_only
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", REDUCING)
def test_if_a_function_raises_every_rank_does(comm, name):
    def fussy(a, b):
        if b[0] == 2:
            raise ZeroDivisionError("no twos")
        return a + b

    x, out = np.full(3, comm.rank), np.full(1 if name == "reduce_scatter" else 3, 7)
    with pytest.raises((ZeroDivisionError, MismatchError), match="no twos"):
        getattr(comm, name)(x, fussy, out=out)
    assert (out == 7).all()
    assert_usable(comm)


@host_only
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", REDUCING)
def test_calls_with_functions_are_checked_like_any(comm, name):
    call, x, odd = getattr(comm, name), np.arange(4), comm.rank == 0
    for arguments in ((x, np.add if odd else "sum"), (x, np.add if odd else np.subtract)):
        with pytest.raises(MismatchError, match="add"):
            call(*arguments)
    with pytest.raises(MismatchError, match=r"(?s)\(3,\).*\(4,\)"):
        call(x[odd:], np.add)
    out = np.full(5 if odd else 2 if name == "reduce_scatter" else 4, 7)
    with pytest.raises(ValueError if odd else MismatchError, match="out has shape"):
        call(x, np.add, out=out)
    assert (out == 7).all()
    assert_usable(comm)


@host_only
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", REDUCING)
def test_a_function_that_returns_nothing_is_an_error_on_every_rank(comm, name):
    def forgetful(a, b):
        a += b

    with pytest.raises((TypeError, MismatchError), match="None"):
        getattr(comm, name)(np.arange(4), forgetful)
    assert_usable(comm)


@host_only
@pytest.mark.ranks(2)
def test_a_function_may_return_ints_of_any_length(comm):
    x = {"long": -(2**62) - comm.rank, "short": 3 + comm.rank}
    assert comm.allreduce(x, operator.mul) == {"long": 2**62 * (2**62 + 1), "short": 12}
