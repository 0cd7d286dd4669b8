"""`ReduceDescriptor` and `reduce(x, descriptor)` behave as in Arm NN."""

import copy
import pickle

import numpy as np
import pytest
from support.oracle import assert_same_bits

import distops
from distops import ElementWiseOperation, ReduceDescriptor, ReduceOperation

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_defaults():
    descriptor = ReduceDescriptor()
    assert descriptor.op is ReduceOperation.SUM
    assert (tuple(descriptor.axes), descriptor.keep_dims) == ((), False)


def test_arm_nn_names_are_the_same_fields():
    descriptor = ReduceDescriptor()
    descriptor.m_ReduceOperation = ReduceOperation.MAX
    descriptor.m_vAxis = [0, 2]
    descriptor.m_KeepDims = True
    assert descriptor == ReduceDescriptor(ReduceOperation.MAX, (0, 2), True)
    assert_same_bits(distops.reduce(X, descriptor), X.max((0, 2), keepdims=True))

    descriptor.op, descriptor.axes, descriptor.keep_dims = ReduceOperation.MIN, (1,), False
    assert descriptor.m_ReduceOperation is ReduceOperation.MIN
    assert (tuple(descriptor.m_vAxis), descriptor.m_KeepDims) == ((1,), False)
    assert_same_bits(distops.reduce(X, descriptor), X.min(1))


def test_compared_by_value():
    descriptor = ReduceDescriptor(op="max", axes=[1], keep_dims=True)
    assert descriptor == ReduceDescriptor(ReduceOperation.MAX, (1,), True)
    assert descriptor == copy.copy(descriptor) == pickle.loads(pickle.dumps(descriptor))
    for other in [("min", [1], True), ("max", [0], True), ("max", [1], False)]:
        assert descriptor != ReduceDescriptor(*other)
    assert descriptor != "max"


def test_a_misspelt_field_is_refused():
    with pytest.raises(AttributeError, match="keepdims"):
        ReduceDescriptor().keepdims = True


@pytest.mark.parametrize(
    ("axes", "keep_dims", "shape"),
    [
        ((), False, (1,)),
        ((), True, (1, 1, 1)),
        ((0, 1, 2), False, (1,)),
        ((1,), False, (2, 4)),
        ((2, 0), False, (3,)),
        ((2, 0), True, (1, 3, 1)),
    ],
)
def test_shapes(axes, keep_dims, shape):
    descriptor, expected = ReduceDescriptor("mean", axes, keep_dims), X.mean(axes or None)
    assert_same_bits(distops.reduce(X, descriptor), np.reshape(expected, shape))
    out = np.empty(shape, np.float32)
    assert distops.reduce(X, descriptor, out=out) is out
    assert_same_bits(out, np.reshape(expected, shape))


@pytest.mark.parametrize("keep_dims", [False, True])
def test_an_input_without_dimensions_gives_one_element(keep_dims):
    result = distops.reduce(np.array(2.5), ReduceDescriptor(keep_dims=keep_dims))
    assert_same_bits(result, np.array([2.5]))


def test_empty_and_quantized_volumes():
    assert distops.reduce(X[:0], ReduceDescriptor("max")).tolist() == [-np.inf]
    assert distops.reduce(X.astype(np.int8), ReduceDescriptor(), scale=0.5).tolist() == [127]


@pytest.mark.parametrize("options", [{"axis": 0}, {"axis": ()}, {"keepdims": True}])
def test_a_descriptor_takes_no_axis_or_keepdims_beside_it(options):
    with pytest.raises((TypeError, ValueError), match=f"^reduce: .*{next(iter(options))}"):
        distops.reduce(X, ReduceDescriptor(), **options)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"axes": (3,)}, ValueError, "3.*3 dimensions"),
        ({"axes": (0.5,)}, TypeError, r"0\.5"),
        ({"op": ReduceOperation.NONE}, ValueError, "NONE"),
        ({"op": ElementWiseOperation.SUM}, TypeError, "ReduceOperation"),
    ],
)
def test_bad_fields(fields, error, message):
    with pytest.raises(error, match=message):
        distops.reduce(X, ReduceDescriptor(**fields))
