"""For tests of a network's layers, on either device."""

import numpy as np
import pytest

from distops import Network

on_both_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def distinct(*shape, dtype="int32"):
    """Return 1, 2, 3 and so on, so that no element passes for another or for a zero."""
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def constant(net, values, dtype=None):
    array = np.array(values, dtype)
    return net.add_constant(array.shape, array).get_output(0)


def configured(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def run(engine, **inputs):
    """Return the outputs in the order of marking, on the host."""
    results = engine.run({name: np.asarray(value) for name, value in inputs.items()}).values()
    return [result if isinstance(result, np.ndarray) else result.get() for result in results]


def assert_layer(device, add, arrays, *wanted):
    """Check `add(net, *tensors)`: with fixed lengths, and with dynamic ones on strided arrays."""
    for is_dynamic in (False, True):
        net = Network()
        given = {f"x{at}": array for at, array in enumerate(arrays)}
        tensors = [
            net.add_input(name, x.dtype, (-1,) * x.ndim if is_dynamic else x.shape)
            for name, x in given.items()
        ]
        layer = add(net, *tensors)
        for at in range(layer.num_outputs):
            net.mark_output(layer.get_output(at))
        if is_dynamic:
            given = {name: np.stack([x, x], -1)[..., 1] for name, x in given.items()}
        engine = net.build(device=device)
        ports = engine.outputs.values()
        for result, expected, port in zip(run(engine, **given), wanted, ports, strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert result.tobytes() == expected.tobytes(), (layer, arrays, result, expected)
            assert all(n in (-1, m) for n, m in zip(port.shape, expected.shape, strict=True))
            assert is_dynamic or port.shape == expected.shape
