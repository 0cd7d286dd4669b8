"""The local reductions give a tensor for a tensor."""

import numpy as np
import pytest
import torch

import distops


def assert_tensor(actual, expected):
    assert type(actual) is torch.Tensor
    assert not actual.requires_grad
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tensor(dtype):
    return torch.tensor(np.random.default_rng(0).permutation(15).reshape(3, 5), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.bfloat16, torch.float32])
def test_tensors_give_detached_tensors(dtype):
    plain = tensor(dtype)
    x = plain.T.contiguous().requires_grad_(dtype.is_floating_point).T
    assert_tensor(distops.reduce(x, axis=0), plain.sum(0, dtype=dtype))
    assert_tensor(distops.reduce(x, "max"), plain.max())
    assert_tensor(distops.reduce(x, distops.ReduceDescriptor("min")), plain.min().reshape(1))
    values, indices = distops.reduce_extreme(x, 1, "max")
    assert_tensor(values, plain.amax(1))
    assert_tensor(indices, plain.argmax(1).int())
    assert_tensor(distops.reduce_extreme(x[0], 0, "argmin"), plain[0].argmin().int())


def test_a_lazily_conjugated_tensor():
    x = tensor(torch.complex64) * (1 + 2j)
    assert_tensor(distops.reduce(x.conj(), axis=1), x.conj().sum(1))


def test_out_may_be_a_tensor():
    x, out = tensor(torch.bfloat16), torch.zeros(5, 2, dtype=torch.bfloat16)[:, 1]
    assert distops.reduce(x, axis=0, out=out) is out
    assert_tensor(out, x.sum(0))


def test_denormals_are_kept_though_the_caller_flushes_them(every_engine):
    x = np.ones((3, 200_000), np.uint32).view(np.float32)
    x.view(np.uint32)[1] = 2
    assert torch.set_flush_denormal(True)
    try:
        total, columns = distops.reduce(x, keepdims=True), distops.reduce(x, axis=0)
        indices = distops.reduce_extreme(x, 0, "argmax")
        callers_sum = x[0, :1] + x[1, :1]
    finally:
        torch.set_flush_denormal(False)
    assert total.view(np.uint32).item() == 800_000
    assert (set(columns.view(np.uint32).tolist()), set(indices.tolist())) == ({4}, {1})
    assert callers_sum.view(np.uint32).item() == 0
