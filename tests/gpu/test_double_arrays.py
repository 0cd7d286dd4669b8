"""The double's arrays and streams behave as CuPy's, so most of this also holds on a GPU."""

import threading

import numpy as np
import pytest

HOST = np.arange(24, dtype=np.float32).reshape(4, 6) - 7

EXPRESSIONS = {
    "operators": lambda xp, x: (2 - x) * x / 4 + (x > 0),
    "views": lambda xp, x: x.T[::-2, 1:].reshape(-1)[None],
    "element": lambda xp, x: x[1, 2],
    "reductions": lambda xp, x: x.sum(axis=0, keepdims=True) + xp.max(x) + x.argmax(1)[0],
    "where": lambda xp, x: xp.where(x > 3, x, 0),
    "take": lambda xp, x: xp.take(x, xp.argsort(-x[0]), axis=1),
    "concatenate": lambda xp, x: xp.concatenate(xp.split(x, 2)[::-1], axis=1),
    "matmul": lambda xp, x: xp.matmul(x, x.T) + x @ x.T,
    "mask": lambda xp, x: x[x > 5],
    "bytes": lambda xp, x: x.view(np.uint8)[1],
    "creation": lambda xp, x: xp.arange(2, 8, dtype="i4") + xp.zeros_like(x) + xp.full(6, 2.0),
    "dispatch": lambda xp, x: np.maximum(x, np.sum(x, axis=0)),
    "empty": lambda xp, x: xp.ascontiguousarray(x[:0].T).astype(np.int8).ravel(),
}
REFUSALS = {
    "conversion": (TypeError, lambda cupy, x: np.asarray(x)),
    "operator": (TypeError, lambda cupy, x: x + HOST),
    "reflected": (TypeError, lambda cupy, x: HOST + x),
    "ufunc": (TypeError, lambda cupy, x: cupy.exp(HOST)),
    "concatenate": (TypeError, lambda cupy, x: cupy.concatenate([x, HOST])),
    "assignment": (ValueError, lambda cupy, x: x.__setitem__(..., HOST)),
    "objects": (ValueError, lambda cupy, x: cupy.asarray(np.array([None]))),
    "ctypes": (AttributeError, lambda cupy, x: x.ctypes),
    "aligned": (AttributeError, lambda cupy, x: x.flags.aligned),
    "writeable": (AttributeError, lambda cupy, x: x.flags.writeable),
    "initial": (TypeError, lambda cupy, x: cupy.max(x, initial=0)),
    "set": (TypeError, lambda cupy, x: x.set(HOST.astype(np.float64))),
    "set strided": (RuntimeError, lambda cupy, x: x[:, ::2].set(HOST[:, ::2])),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_gives_numpys_values_in_a_device_array(cupy, name):
    result = EXPRESSIONS[name](cupy, cupy.asarray(HOST))
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(result.get(), EXPRESSIONS[name](np, HOST), strict=True)


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cupy_refuses_is_refused(cupy, name):
    error, attempt = REFUSALS[name]
    with pytest.raises(error):
        attempt(cupy, cupy.asarray(HOST))


def test_float32_arithmetic_flushes_denormals_and_moves_do_not(cupy):
    host = np.array([1e-40, -3e-39], np.float32)
    x = cupy.asarray(host)
    small = cupy.asarray(np.array([1e-20, 1e-40]))
    square = small.astype(np.float32)
    square *= square
    for result in (x * 2, cupy.log1p(x), cupy.cumsum(x * 1), x.astype(float), square, x != 0):
        assert result.tolist() == [0, 0]
    for result in (x[::-1].copy()[::-1], cupy.where(x == x, x, x), x[cupy.arange(2)]):
        assert result.tolist() == host.tolist()
    assert (small * 2.0**-900).tolist() == [1e-20 * 2.0**-900, 1e-40 * 2.0**-900]


def test_an_arrays_index_wraps_around(cupy):
    x, at = cupy.asarray(HOST), cupy.asarray([7, -8])
    assert x[..., None, at].tolist() == HOST[..., None, [1, 4]].tolist()
    x[at, at] = 99
    assert np.argwhere(x.get() == 99).tolist() == [[0, 4], [3, 1]]


def test_only_getting_a_strided_array_forgets_the_stream_chosen_with_use(cupy):
    x, stream = cupy.asarray(HOST), cupy.cuda.Stream()
    stream.use()
    x.get(), x.set(HOST)
    assert cupy.cuda.get_current_stream() == stream
    assert x[:, ::2].get().tolist() == HOST[:, ::2].tolist()
    assert cupy.cuda.get_current_stream() != stream


def test_views_share_memory_and_know_their_address(cupy):
    x = cupy.asarray(HOST)
    view = x.reshape(2, 12)[1, 2:]
    assert view.data.ptr == x.data.ptr + 14 * 4
    assert cupy.add(view, 100, out=view) is view
    assert x.get().ravel().tolist() == [*range(-7, 7), *range(107, 117)]


@pytest.mark.parametrize("protocol", ["dlpack", "cuda_array_interface"])
def test_another_librarys_array_is_viewed(cupy, protocol):
    x = cupy.asarray(HOST)[1:, ::2]
    names = [name for name in dir(x) if name.startswith(f"__{protocol}")]
    foreign = type("Foreign", (), {name: getattr(x, name) for name in names})()
    view = cupy.from_dlpack(foreign) if protocol == "dlpack" else cupy.asarray(foreign)
    assert (view.data.ptr, view.strides, view.tolist()) == (x.data.ptr, x.strides, x.tolist())


@pytest.mark.double_only
def test_what_has_no_defined_result_is_refused(cupy):
    x = cupy.arange(8)
    for dtype in (">f4", "U3", "i4,i4"):
        with pytest.raises(ValueError, match="Unsupported dtype"):
            cupy.empty(3, dtype)
    with pytest.raises(ValueError, match="overlapping"):
        x[1:] = x[:-1]
    with pytest.raises(RuntimeError, match="misaligned"):
        x.view(np.uint8)[1:5].view(np.int32) + 1
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + 1


@pytest.mark.double_only
def test_only_real_waits_are_recorded(cupy):
    from cupy import rig

    x = cupy.asarray(HOST)
    with rig.watch() as watch:
        total = (x * 2).T.copy().sum()
        assert watch.syncs == []
        total.item(), bool(total), x.get(), cupy.cuda.get_current_stream().synchronize()
    assert watch.syncs == ["ndarray.item", "bool", "ndarray.get", "Stream.synchronize"]


@pytest.mark.double_only
def test_work_is_ordered_within_a_stream_and_by_events(cupy):
    from cupy import rig

    x, gate = cupy.zeros(3), threading.Event()
    slow, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    rig.later(lambda: (gate.wait(), x.fill(5)), slow)
    event = slow.record()
    with other:
        assert (x.tolist(), event.done, other.done) == ([0, 0, 0], False, True)
        other.wait_event(event)
        assert not other.done
        gate.set()
        assert (x + 1).tolist() == [6, 6, 6]
