import array

import numpy as np
import pytest
from support.inputs import LAYOUTS, read_only, values
from support.oracle import assert_same_bits

from distops import arguments, arrays


def test_arrays_and_buffers_come_in_as_views():
    for holder in (np.arange(6)[::2], bytearray(4), array.array("d", [1, 2])):
        view, kind = arrays.as_array(holder)
        view[1] = 9
        assert (holder[1], kind) == (9, "numpy")


def test_numbers_go_back_as_they_came():
    for number in (True, -(2**63), 0.5, 1j, np.float64(2), np.int8(3), np.True_):
        back = arrays.as_kind(*arrays.as_array(number))
        assert (type(back), back) == (type(number), number)


def test_plain_copies_only_what_is_not_plain():
    x = values((4, 3))
    assert arrays.plain(x) is x
    for layout in LAYOUTS:
        result = arrays.plain(layout(x))
        assert result.flags.c_contiguous and result.flags.aligned
        assert_same_bits(result, x, layout.__name__)


class OnRocm:
    __dlpack__ = None

    def __dlpack_device__(self):
        return 10, 0


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        ("text", TypeError, "str"),
        (np.array([None]), TypeError, "Python objects"),
        (np.zeros(2, "i4,O"), TypeError, "Python objects"),
        (np.ma.array([1]), TypeError, "masked"),
        (2**63, ValueError, "int64"),
        (OnRocm(), TypeError, "DLPack type 10.*CUDA GPU"),
    ],
)
def test_refused_inputs(value, error, words):
    with pytest.raises(error, match=f"^weights .*{words}"):
        arrays.as_array(value, "weights")


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (1.0, TypeError, "number"),
        (np.zeros(3, "int64"), TypeError, "int64.*float64"),
        (np.zeros((3, 1)), ValueError, r"\(3, 1\).*\(3,\)"),
        (read_only(np.zeros(3)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), ValueError, "share"),
    ],
)
def test_refused_outs(out, error, words):
    with pytest.raises(error, match=f"^out .*{words}"):
        arrays.as_out(out, (3,), np.dtype("float64"))


def test_axes_count_from_either_end():
    assert [arguments.as_axis(axis, 2) for axis in (-2, -1, 0, np.int8(1))] == [0, 1, 0, 1]
    for axis, error in ((2, ValueError), (-3, ValueError), (True, TypeError), (1.0, TypeError)):
        with pytest.raises(error, match=f"axis is {axis}"):
            arguments.as_axis(axis, 2)
