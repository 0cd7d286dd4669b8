import numpy as np
import pytest

import distops
from distops.network.pages import HUGE_PAGE, empty_on_huge_pages

ROWS = HUGE_PAGE // 4096  # of 1024 float32 values


@pytest.mark.parametrize("rows", [ROWS, ROWS + 1, 2 * ROWS - 1])
def test_large_weights_start_on_a_huge_page(rows):
    array = empty_on_huge_pages((rows, 1024), np.dtype("float32"))
    assert array.ctypes.data % HUGE_PAGE == 0
    assert array.shape == (rows, 1024)
    assert array.flags.c_contiguous


@pytest.mark.parametrize("rows", [ROWS - 1, ROWS + 1])
def test_a_constant_of_either_kind_of_page_is_a_copy(rows):
    weights = np.arange(rows * 1024, dtype=">f4").reshape(1024, rows).T
    expected = weights.astype("float32")
    net = distops.Network()
    net.mark_output(net.add_constant(weights.shape, weights), "y")
    weights[...] = 0
    np.testing.assert_array_equal(net.build().run({})["y"], expected, strict=True)
