"""Real CUDA tensors, which need a GPU and a PyTorch that was built for it."""

import numpy as np
import pytest
from support.gpu import IS_REAL
from support.rank_values import values

import distops

pytestmark = pytest.mark.skipif(not IS_REAL, reason="PyTorch has no double")

DEVICE = "cuda"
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
def test_kernels_take_and_give_tensors(torch, dtype):
    host = torch.arange(12).reshape(3, 4) % 5
    x = host.to(DEVICE, getattr(torch, dtype)).T
    assert_same(distops.reduce(x, "sum"), host.sum().to(x))
    assert_same(distops.reduce_extreme(x, 1, "max")[0], host.amax(0).to(x))
    assert_same(distops.matrix_multiply(x, x, "transpose"), (host @ host.T).to(x))
    assert distops.elementwise(x, 2, "prod", out=x) is x
    assert_same(x, (2 * host.T).to(x))


def test_a_kernel_waits_its_turn_on_torchs_stream(torch):
    x = torch.zeros(2**24, dtype=torch.int32, device=DEVICE)
    distops.reduce(x, "min")  # compiled now, lest that give the additions time to finish
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(200):
            x += 1
        assert distops.reduce(x, "min").item() == 200


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:distops. :RuntimeWarning")  # with one GPU, they are staged
@pytest.mark.parametrize("dtype", DTYPES)
def test_collectives_take_and_give_tensors(comm, torch, dtype):
    with torch.cuda.device(comm.device_index), torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.from_numpy(np.stack([values(rank) for rank in range(2)]) % 50)
        rows = rows.to(DEVICE, getattr(torch, dtype))
        x, peer = rows[comm.rank].clone(), 1 - comm.rank
        assert_same(comm.allreduce(x), rows[0] + rows[1])
        assert_same(comm.allgather(x), rows.flatten())
        assert_same(comm.broadcast(None if comm.rank else x), rows[0])
        assert_same(comm.sendrecv(x, peer, peer), rows[peer])
        assert comm.allreduce(x, out=x) is x
        assert_same(x, rows[0] + rows[1])
