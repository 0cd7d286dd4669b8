"""Collectives of real CUDA tensors, which need a GPU and a PyTorch that was built for it."""

import numpy as np
import pytest
from support.gpu import IS_REAL
from support.rank_values import values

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


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:distops. :RuntimeWarning")  # with one GPU, they are staged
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
