"""`net.build(comm, device="cuda")`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.layers import assert_layer

import distops
from distops import cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*stag")  # as ranks that share a GPU do

FLOATS = ["bfloat16", "float32", "float64", "complex64", "complex128"]


def shard(rank):
    return np.random.default_rng(rank).integers(-9, 9, (5, 4)).astype(np.float32)


def sharded_product(rank):
    net = distops.Network()
    x = net.add_input("x", "float32", (-1, 5))
    part = net.add_matrix_multiply(x, "none", net.add_constant((5, 4), shard(rank)), "none")
    total = net.add_dist_collective(part, "all_reduce", "sum")
    squares = net.add_elementwise(total, total, "prod")
    net.mark_output(net.add_reduce(squares, "max", 0b10, False), "peak")
    net.mark_output(net.add_dist_collective(part, "gather", "none", 1), "parts")
    return net


@pytest.mark.ranks(2)
def test_a_network_runs_on_each_ranks_gpu(comm, cupy):
    engine = sharded_product(comm.rank).build(comm, device=f"cuda:{comm.device_index}")
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    with cupy.cuda.Device(comm.device_index):
        on_device, peak = cupy.asarray(x), cupy.empty(3, np.float32)
    for given, out in ((x, None), (on_device, {"peak": peak})):
        results = engine.run({"x": given}, out=out)
        assert {result.device.id for result in results.values()} == {comm.device_index}
        assert results["peak"].get().tolist() == ((x @ (shard(0) + shard(1))) ** 2).max(1).tolist()
        parts = np.concatenate([x @ shard(0), x @ shard(1)]) * (comm.rank == 1)
        assert results["parts"].get().tolist() == parts.tolist()
    assert results["peak"] is peak


@pytest.mark.ranks(2)
def test_ranks_that_build_for_different_devices_mismatch(comm, cupy):
    with pytest.raises(distops.MismatchError, match="on a GPU"):
        sharded_product(comm.rank).build(comm, device=("cpu", "cuda")[comm.rank])


@pytest.mark.parametrize("source", FLOATS)
def test_casts_keep_denormals(cupy, source):
    x = np.array([3, -5]) * 2.0**-133 * (1 + 2j if "complex" in source else 1)
    for target in FLOATS[3:] if "complex" in source else FLOATS:
        arrays = [x.astype(source)]
        assert_layer(
            "cuda", lambda net, x, to=target: net.add_cast(x, to), arrays, x.astype(target)
        )


def test_reading_a_strided_array_keeps_the_stream_that_was_chosen(cupy):
    net = distops.Network()
    shuffle = net.add_shuffle(net.add_input("x", "int32", (6,)))
    shuffle.set_input(1, net.add_input("shape", "int32", (2,)))
    net.mark_output(shuffle, "y")
    engine, x = net.build(device="cuda"), np.arange(6, dtype=np.int32)
    stream = cupy.cuda.Stream(non_blocking=True)
    with cuda.on_stream(stream):
        shape = cupy.asarray(np.array([3, 0, 2], np.int32))[::2]
        net.add_constant((2,), shape)
        assert cupy.cuda.get_current_stream() == stream
        y = engine.run({"x": x, "shape": shape})["y"]
        assert cupy.cuda.get_current_stream() == stream
        assert y.tolist() == x.reshape(3, 2).tolist()


def test_arrays_in_the_wrong_place_are_refused(cupy):
    net = distops.Network()
    net.mark_output(net.add_input("x", "int32", (2,)), "y")
    x = np.arange(2, dtype=np.int32)
    with pytest.raises(TypeError, match=r"inputs\['x'\] is on a GPU.*device='cuda'"):
        net.build().run({"x": cupy.asarray(x)})
    with pytest.raises(TypeError, match=r"out\['y'\] is in host memory"):
        net.build(device="cuda").run({"x": x}, out={"y": x})
    with pytest.raises(ValueError, match=r"'cuda:99'.*device_index"):
        net.build(device="cuda:99")


def test_without_a_gpu_the_error_gives_the_cure():
    program = "import distops; distops.Network().build(device='cuda')"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=hidden, capture_output=True, text=True
    )
    assert "BackendUnavailable: build on rank 0: device='cuda' needs a GPU" in done.stderr
    assert "nvidia-smi" in done.stderr
