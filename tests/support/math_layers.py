"""Running one layer, and judging the floats that it gives."""

import ml_dtypes
import numpy as np

from distops import Network

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def engine_for(add_layer, dtype, shape, *constants, device="cpu"):
    net = Network()
    others = [net.add_constant(each.shape, each) for each in constants]
    net.mark_output(add_layer(net, net.add_input("x", dtype, shape), *others), name="y")
    return net.build(device=device)


def run(add_layer, x, *constants, device="cpu"):
    y = engine_for(add_layer, x.dtype, x.shape, *constants, device=device).run({"x": x})["y"]
    return y if device == "cpu" else y.get()


@np.errstate(all="ignore")
def assert_near(got, wanted, dtype, epsilons, label, size=None):
    """Allow so many epsilons of the working dtype, relative to `size`, and a half's one rounding.

    Results of about the smallest normal size may be 0.
    """
    assert (got.dtype, got.shape) == (dtype, wanted.shape), label
    working = np.finfo("float64" if dtype == "float64" else "float32")
    bound = epsilons * float(working.eps) * abs(wanted if size is None else size)
    bound += 40 * float(working.tiny)
    if dtype.itemsize == 2:
        stored = ml_dtypes.finfo(dtype)
        bound += float(stored.eps) / 2 * np.fmax(abs(wanted), float(stored.tiny))
    wide, rounded = got.astype(float), wanted.astype(dtype).astype(float)
    is_near = np.isfinite(wanted) & (abs(wide - wanted) <= bound)
    is_right = is_near | (wide == rounded) | (np.isnan(wide) & np.isnan(wanted))
    assert is_right.all(), (label, wide[~is_right][:5], wanted[~is_right][:5])


def assert_same_bits(got, wanted, label):
    """Apart from those inside a NaN."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
    numbers = ~np.isnan(wanted)
    assert (np.isnan(got) != numbers).all(), label
    assert got[numbers].tobytes() == wanted[numbers].tobytes(), label
