"""The kinds of operand that elementwise takes, and what it says of those that it does not."""

import array
import math

import ml_dtypes
import numpy as np
import pytest

from distops import ElementWiseOperation, ReduceOperation, elementwise
from distops.dtypes import ARITHMETIC

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([1, 2, 3], np.int8)


@pytest.mark.parametrize("op", [ElementWiseOperation.kSUB, "sub", "SUB", "kSub", 4])
def test_spellings_of_the_operation(op):
    assert elementwise(X, X[::-1], op).tolist() == [-2, 0, 2]


@pytest.mark.parametrize("dtype", ARITHMETIC)
def test_which_operations_a_dtype_takes(dtype):
    x = np.ones(3, dtype)
    logical = {"AND", "OR", "XOR"}
    taken = logical if dtype == "bool" else {op.name for op in ElementWiseOperation} - logical
    if dtype.startswith("complex"):
        taken -= {"MAX", "MIN", "FLOOR_DIV", "GREATER", "LESS"}
    for op in ElementWiseOperation:
        if op.name in taken:
            compares = op.name in ("EQUAL", "GREATER", "LESS")
            assert elementwise(x, x, op).dtype == ("bool" if compares else dtype)
            assert elementwise(True, x, op).dtype == ("bool" if compares else dtype)
        else:
            with pytest.raises(TypeError, match=f"^elementwise: .*{dtype}.*{op.name}"):
                elementwise(x, x, op)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("int8", -128),
        ("uint8", 255),
        (">i4", 70_000),
        ("uint64", 2**64 - 1),
        ("float16", 65504),
        ("float16", -math.inf),
        ("float32", 0.1),
        (ml_dtypes.bfloat16, 2**100),
        ("complex64", 1 - 2j),
    ],
)
def test_a_python_number_takes_the_arrays_dtype(dtype, number):
    x = np.array([0, 1, 64], dtype)
    same = np.full(3, float(number) if dtype is ml_dtypes.bfloat16 else number, dtype)
    np.testing.assert_array_equal(elementwise(x, number, "sub"), x - same, strict=True)
    np.testing.assert_array_equal(elementwise(number, x, "sub"), same - x, strict=True)


def test_a_python_nan_and_negative_zero_are_kept():
    x = np.ones(2, np.float16)
    assert np.isnan(elementwise(x, math.nan, "max")).all()
    assert elementwise(x, 0.0, "div").tolist() == [math.inf] * 2
    assert elementwise(x, -0.0, "div").tolist() == [-math.inf] * 2


@pytest.mark.parametrize(
    ("a", "b", "op", "expected"),
    [
        (7, 2, "div", 3),
        (7, 2.0, "div", 3.5),
        (1j, 2, "prod", 2j),
        (7, 2, "greater", True),
        (True, False, "xor", True),
        (np.float32(7), 2, "div", np.float32(3.5)),
        (np.int8(7), np.int8(2), "less", np.False_),
        (np.int8(7), np.array(2, np.int8), "sum", np.array(9, np.int8)),
        (array.array("h", [7]), 2, "sum", np.array([9], np.int16)),
    ],
)
def test_the_result_is_of_the_operands_kind(a, b, op, expected):
    result = elementwise(a, b, op)
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_torch_tensors(name):
    import torch

    a = torch.arange(6.0, dtype=getattr(torch, name), requires_grad=True).reshape(2, 3).T
    b = torch.tensor([0.5, 3], dtype=a.dtype)
    result = elementwise(a, b, "sub")
    assert not result.requires_grad
    torch.testing.assert_close(result, a - b, rtol=0, atol=0)
    assert torch.equal(elementwise(2, a, "less"), a > 2)
    assert torch.equal(elementwise(np.ones(2, name), b, "sum"), b + 1)
    assert elementwise(result, b, "sum", out=result) is result
    assert torch.equal(result, a)


@pytest.mark.parametrize(
    ("a", "b", "op", "error", "message"),
    [
        (X, X, "add", ValueError, "op is 'add', an unknown.*floor_div"),
        (X, X, ReduceOperation.SUM, TypeError, "not a member of ElementWiseOperation"),
        (X, X.astype("u1"), "sum", TypeError, "int8 and b has dtype uint8.*one dtype"),
        (X.astype("f4"), np.float64(1), "sum", TypeError, "float32 and b has dtype float64"),
        (X.astype("m8[s]"), 1, "sum", TypeError, "a has dtype timedelta64.*does not take"),
        (X, X.astype("S1"), "sum", TypeError, r"b has dtype \|S1.*does not take"),
        (X, [1, 2, 3], "sum", TypeError, "b is of type list"),
        (None, X, "sum", TypeError, "a is of type NoneType"),
        (X, X[:2], "sum", ValueError, r"\(3,\) and b has shape \(2,\), which do not broadcast"),
        (X, X[:0], "sum", ValueError, r"\(0,\), which do not broadcast"),
        (X, 2.0, "sum", TypeError, "b is the float 2.0, which does not fit int8"),
        (X, 300, "sum", ValueError, "b is 300, which does not fit int8.*-128 to 127"),
        (-1, X.astype("u8"), "sum", ValueError, "a is -1, which does not fit uint64"),
        (X.astype("f2"), 1e5, "sum", ValueError, "100000.0, which does not fit float16"),
        (X.astype("f8"), 10**400, "sum", ValueError, "does not fit float64"),
        (X.astype("c8"), 1e39j, "sum", ValueError, "does not fit complex64"),
        (X.astype("f4"), 1j, "sum", TypeError, "complex 1j, which does not fit float32"),
        (X > 1, 1, "and", TypeError, "b is the int 1, which does not fit bool"),
        (2**63, 1, "sum", ValueError, "does not fit int64"),
    ],
)
def test_bad_operands_are_named_and_out_is_untouched(a, b, op, error, message):
    out = np.full(3, 99, np.int8)
    with pytest.raises(error, match=f"^elementwise: .*{message}"):
        elementwise(a, b, op, out=out)
    assert out.tolist() == [99] * 3


@pytest.mark.parametrize(
    ("op", "out", "error", "message"),
    [
        ("sum", np.full(3, 99, np.int16), TypeError, "dtype int16, but the result has dtype int8"),
        ("less", np.full(3, 99, np.int8), TypeError, "dtype int8, but the result has dtype bool"),
        ("sum", np.full((2, 3), 99, np.int8), ValueError, r"shape \(2, 3\), but .* \(3,\)"),
        ("sum", np.frombuffer(bytes([99] * 3), np.int8), ValueError, "read-only"),
        ("sum", np.ndarray(3, np.int8, bytearray([99]), strides=0), ValueError, "broadcast view"),
        ("sum", 99, TypeError, "cannot be written"),
    ],
)
def test_a_bad_out_is_named_and_untouched(op, out, error, message):
    with pytest.raises(error, match=f"^elementwise: out .*{message}"):
        elementwise(X, X, op, out=out)
    assert np.all(out == 99)
