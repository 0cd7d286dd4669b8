"""What the four kernels share on a GPU: errors, devices and streams."""

import numpy as np
import pytest
from support import gpu

from distops import elementwise, matrix_multiply, reduce, reduce_extreme
from distops.kernels.cuda import compiler

SQUARE = np.arange(9, dtype=np.float32).reshape(3, 3)
CALLS = [
    lambda x: reduce(x, "sum", 0),
    lambda x: reduce(x[:0], "max", 0),
    lambda x: reduce_extreme(x, 1, "max")[0],
    lambda x: elementwise(x, 2, "div"),
    lambda x: matrix_multiply(x, x, "transpose"),
]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: reduce(x, "sum", 2),
        lambda x: reduce(x, "none"),
        lambda x: reduce(x, scale=0.5),
        lambda x: reduce(x, axis=0, out=x),
        lambda x: reduce_extreme(x[:0], 0, "max"),
        lambda x: elementwise(x, x[:2], "sum"),
        lambda x: elementwise(x, x, "and"),
        lambda x: elementwise(x, 1e300, "sum"),
        lambda x: elementwise(x, x, "less", out=x),
        lambda x: matrix_multiply(x, x[:2]),
    ],
)
def test_errors_are_the_hosts(cupy, call):
    with pytest.raises((TypeError, ValueError)) as on_host:
        call(SQUARE.copy())
    x = cupy.asarray(SQUARE)
    with pytest.raises(on_host.type) as on_gpu:
        call(x)
    assert str(on_gpu.value) == str(on_host.value)
    np.testing.assert_array_equal(x.get(), SQUARE)


def test_host_and_gpu_arrays_do_not_mix(cupy):
    x = cupy.asarray(SQUARE)
    with pytest.raises(TypeError, match=r"elementwise.*b is in host memory, but a is on a GPU"):
        elementwise(x, SQUARE, "sum")
    with pytest.raises(TypeError, match=r"matrix_multiply.*a is in host memory, but b is on a GPU"):
        matrix_multiply(SQUARE, x)
    with pytest.raises(TypeError, match="out is in host memory, but the result is on a GPU"):
        reduce(x, axis=0, out=SQUARE[0].copy())
    with pytest.raises(TypeError, match="out is on a GPU, but the result is in host memory"):
        elementwise(SQUARE, SQUARE, "sum", out=x)


@pytest.mark.parametrize("call", CALLS)
def test_work_goes_to_the_arrays_device_and_its_current_stream(cupy, call):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last), cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(SQUARE)
        with cupy.cuda.Device(0):
            result = call(x)
            assert cupy.cuda.runtime.getDevice() == 0
        assert result.device.id == last
        np.testing.assert_array_equal(result.get(stream), call(SQUARE))


@pytest.mark.double_only
def test_arrays_on_two_gpus_are_refused(cupy):
    with cupy.cuda.Device(1):
        other = cupy.asarray(SQUARE)
    with pytest.raises(ValueError, match="b is on GPU 1, but a is on GPU 0"):
        elementwise(cupy.asarray(SQUARE), other, "sum")
    with pytest.raises(ValueError, match="out is on GPU 1, but x is on GPU 0"):
        reduce(cupy.asarray(SQUARE), axis=0, out=other[0])


@pytest.mark.double_only
@pytest.mark.parametrize("call", CALLS)
def test_the_host_never_waits(cupy, call):
    from cupy import rig

    x = cupy.asarray(SQUARE)
    with rig.watch() as seen:
        result = call(x)
        assert not seen.syncs
        result.get()
        assert seen.syncs


@pytest.mark.double_only
def test_binaries_are_kept_for_each_architecture(cupy, monkeypatch, tmp_path):
    targets, translate = [], compiler.translate
    monkeypatch.setattr(compiler, "translate", lambda *a: targets.append(a[2]) or translate(*a))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "new"))
    for capability in ("80", "80", "90", "130"):
        monkeypatch.setattr(cupy.cuda.Device, "compute_capability", capability)
        compiler.function.cache_clear()  # as in a new process
        compiler._module.cache_clear()
        assert reduce(cupy.asarray(SQUARE)).get() == 36
    assert targets == ["sm_80", "sm_90", "compute_90"]


@pytest.mark.skipif(not gpu.IS_REAL, reason="CUDA tensors need a GPU")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("call", CALLS)
def test_tensors_stay_tensors_on_pytorchs_stream(cupy, call, dtype):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    on_host = torch.from_numpy(SQUARE).to(getattr(torch, dtype))
    x = torch.zeros_like(on_host, device="cuda")
    call(x)  # compiling would give the stream time to catch up
    ready = on_host.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # work on any other stream would read the zeros
        result = call(x.copy_(ready))
        assert result.is_cuda
        torch.testing.assert_close(result.cpu(), call(on_host), rtol=0, atol=0)
