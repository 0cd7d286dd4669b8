"""CUDA tensors, and the backend on them. These need a GPU and a PyTorch that was built for it."""

import numpy as np
import pytest
from support.gpu import IS_REAL
from support.rank_values import values

import distops

pytestmark = pytest.mark.skipif(not IS_REAL, reason="PyTorch has no double")

DTYPES = ["int32", "bfloat16", "float16", "float32"]


@pytest.fixture
def torch(cupy):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def assert_same(actual, expected):
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_local_kernels_take_views_of_tensors_and_fill_out(torch, dtype):
    whole = torch.randint(-3, 4, (300, 65), generator=torch.Generator().manual_seed(0))
    on_host = whole.to(getattr(torch, dtype))
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, 1:], lambda x: x[:1].expand(9, 65)):
        x, same = view(on_host.cuda()), view(on_host)
        for call in (
            lambda x, **out: distops.reduce(x, "sum", 0, **out),
            lambda x, **out: distops.elementwise(x, x[0], "sub", **out),
            lambda x, **out: distops.matrix_multiply(x, x, "transpose", **out),
        ):
            expected = call(same).cuda()
            assert_same(call(x), expected)
            out = torch.full_like(expected, 99)
            assert call(x, out=out) is out
            assert_same(out, expected)
        assert_same(distops.reduce_extreme(x, 1, "argmax"), same.argmax(1).int().cuda())


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", DTYPES)
def test_collectives_take_and_give_tensors(comm, torch, dtype):
    with torch.cuda.device(comm.device_index), torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.from_numpy(np.stack([values(rank) for rank in range(2)]) % 50)
        rows = rows.to("cuda", getattr(torch, dtype))
        x, peer = rows[comm.rank].clone(), 1 - comm.rank
        assert_same(comm.allreduce(x), rows[0] + rows[1])
        assert_same(comm.allgather(x), rows.flatten())
        assert_same(comm.broadcast(None if comm.rank else x), rows[0])
        assert_same(comm.sendrecv(x, peer, peer), rows[peer])
        assert comm.allreduce(x, out=x) is x
        assert_same(x, rows[0] + rows[1])


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_pytorch_allocates_fresh_results_and_frees_them(comm, torch, dtype):
    with torch.cuda.device(comm.device_index):
        rows = torch.arange(2048.0, device="cuda").reshape(2, -1) % 13
        x, before = rows[comm.rank].to(getattr(torch, dtype)), torch.cuda.memory_allocated()
        result = comm.allgather(x)
        assert torch.cuda.memory_allocated() == before + result.nbytes
        assert_same(result.float(), rows.flatten())
        del result
        assert torch.cuda.memory_allocated() == before


@pytest.fixture
def dist(comm, gpu, torch, tmp_path):
    """torch.distributed, with distops behind its default group."""
    import distops.torch  # noqa: F401

    address = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("distops", address, rank=comm.rank, world_size=comm.size)
    yield torch.distributed
    torch.distributed.destroy_process_group()


def model(torch, seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)
    return torch.nn.Sequential(*layers).cuda()


def train(torch, network, rows=slice(None)):
    """On a stream that lags behind the host, so that work on any other reads stale data."""
    batches = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1)).cuda()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for batch in batches:
        torch.cuda._sleep(50_000_000)
        network(batch[rows]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(network.parameters())


@pytest.fixture(params=["default stream", "own stream"])
def either_stream(request, gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "own stream" else None):
        yield


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("either_stream")
@pytest.mark.parametrize("hook", ["none", "fp16"])
def test_ddp_trains_as_one_process_does(comm, torch, dist, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    network = torch.nn.parallel.DistributedDataParallel(model(torch, comm.rank), bucket_cap_mb=1e-4)
    if hook == "fp16":
        network.register_comm_hook(None, default_hooks.fp16_compress_hook)
    weights = train(torch, network, slice(comm.rank, None, 2))
    error = 1e-6 if hook == "none" else 2e-4
    torch.testing.assert_close(weights, train(torch, model(torch)), atol=error, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("either_stream")
def test_fully_shard_trains_as_one_process_does(comm, torch, dist):
    from torch.distributed.fsdp import fully_shard

    network, mesh = model(torch), dist.init_device_mesh("cuda", (2,))
    for module in (network[0], network[2], network):
        fully_shard(module, mesh=mesh)
    shards = [each.to_local() for each in train(torch, network, slice(comm.rank, None, 2))]
    expected = [each.chunk(2)[comm.rank] for each in train(torch, model(torch))]
    torch.testing.assert_close(shards, expected)
