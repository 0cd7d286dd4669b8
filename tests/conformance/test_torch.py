"""A tensor gives a tensor."""

import numpy as np
import pytest
import torch
from support.collectives import assert_result, collectives
from support.inputs import every_rank

pytestmark = [
    pytest.mark.ranks(2, timeout=120),
    pytest.mark.host_only("its tensors are on the CPU"),
]


def assert_tensor(actual, expected):
    assert type(actual) is torch.Tensor
    assert not actual.requires_grad
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_every_collective_with_and_without_out(comm):
    for dtype in ("bool", "uint8", "int64", "float16", "float32", "complex64"):
        inputs = every_rank(comm.size, (5, 3), dtype)
        plain = torch.tensor(inputs[comm.rank])
        for call in collectives(comm):
            expected = call.expect(inputs)
            for x in (plain, plain.T.contiguous().T):
                if expected is None:
                    assert call(comm, x) is None
                    assert call(comm, x, out=x) is None
                    continue
                wanted = torch.tensor(expected)
                assert_tensor(call(comm, x), wanted)
                out = torch.zeros_like(wanted.T.contiguous()).T
                assert call(comm, x, out=out) is out
                assert_tensor(out, wanted)
        assert_result(plain.numpy(), inputs[comm.rank])


def test_bfloat16_0d_and_conjugate_tensors(comm):
    x = torch.tensor([1.5, 256.0 * comm.rank], dtype=torch.bfloat16)
    assert_tensor(comm.allreduce(x), torch.tensor([3.0, 256.0], dtype=torch.bfloat16))
    assert_tensor(comm.allgather(x), torch.tensor([1.5, 0, 1.5, 256], dtype=torch.bfloat16))
    assert_tensor(comm.allreduce(torch.tensor(comm.rank + 1)), torch.tensor(3))
    assert_tensor(comm.allreduce(torch.tensor([1 + 2j]).conj()), torch.tensor([2 - 4j]))


def test_results_are_detached_and_parameters_can_be_out(comm):
    weight = torch.nn.Parameter(torch.arange(3.0) + comm.rank)
    assert_tensor(comm.allreduce(weight * 2), torch.tensor([2.0, 6, 10]))
    assert comm.broadcast(weight, root=1, out=weight) is weight
    assert weight.tolist() == [1, 2, 3]


def test_each_rank_gets_its_own_kind_from_a_reduction(comm):
    x = np.arange(3) + comm.rank
    if comm.rank:
        assert_tensor(comm.allreduce(torch.tensor(x)), torch.tensor([1, 3, 5]))
    else:
        assert_result(comm.allreduce(x), np.array([1, 3, 5]))


def test_broadcast_and_scatter_give_the_roots_kind(comm):
    source = torch.arange(4.0)
    for other in (None, np.zeros(4, np.float32)):
        assert_tensor(comm.broadcast(other if comm.rank else source), source)
        assert_tensor(comm.scatter(other if comm.rank else source), source.chunk(2)[comm.rank])
    assert_result(comm.broadcast(source if comm.rank else source.numpy()), source.numpy())


def test_tensors_in_structures(comm):
    result = comm.allreduce({"t": torch.arange(3) + comm.rank, "n": np.arange(2)})
    assert_tensor(result["t"], torch.tensor([1, 3, 5]))
    assert_result(result["n"], np.array([0, 2]))
    assert_tensor(comm.broadcast(None if comm.rank else [torch.arange(3)])[0], torch.arange(3))
    received = comm.alltoall([torch.tensor([10 * comm.rank + dst]) for dst in range(2)])
    for src, piece in enumerate(received):
        assert_tensor(piece, torch.tensor([10 * src + comm.rank]))


def test_exact_sums_of_tensors(comm):
    mine = torch.tensor([[2.0**100, 1], [1, 2], [-(2.0**100), 3]]).bfloat16()[
        comm.rank :: comm.size
    ]
    assert_tensor(comm.reduce_exact(mine, 0), torch.tensor([1, 6]).bfloat16())
    assert_tensor(comm.reduce_exact(mine.T), torch.tensor(7).bfloat16())


def test_extremes_of_a_sharded_tensor(comm):
    pieces = [torch.tensor(x).bfloat16() for x in every_rank(comm.size, (4, 5))]
    best, indices = comm.reduce_extreme(pieces[comm.rank], 1, "min")
    wanted = torch.cat(pieces, 1).min(1)
    assert_tensor(best, wanted.values)
    assert_tensor(indices, wanted.indices)
