"""CUDA tensors. These need a GPU and a PyTorch that was built for it."""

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
