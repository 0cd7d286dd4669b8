"""Inputs that look ordinary and could silently give something else."""

import numpy as np
import pytest

import distops

pytestmark = [
    pytest.mark.any_order,
    pytest.mark.host_only("keys, numbers, records and CPU tensors"),
]


class Lookalike:
    def __repr__(self):
        return "Layer()"


def test_keys_that_print_alike_are_refused(comm):
    with pytest.raises(TypeError, match=r"both print as \[Layer\(\)\]"):
        comm.allreduce({Lookalike(): 1.0, Lookalike(): 100.0})


def test_numpy_keys_match_python_keys(comm):
    keys = np.arange(2) if comm.rank == 0 else [1, 0]
    tree = {key: 10 * int(key) + comm.rank for key in keys}
    assert comm.allreduce(tree) == {0: 1, 1: 21}
    assert comm.broadcast(tree) == {0: 0, 1: 10}


def test_numbers_in_a_nested_out_are_replaced(comm):
    tree = {"w": np.array([1.0, 2.0]) + comm.rank, "losses": [0.5 + comm.rank]}
    assert comm.allreduce(tree, out=tree) is tree
    assert (tree["w"].tolist(), tree["losses"]) == ([3, 5], [2.0])
    with pytest.raises(TypeError, match="inside a tuple"):
        comm.allreduce((1, 2), out=(1, 2))


def test_fields_outside_a_view_are_left_alone(comm):
    records = (np.arange(6.0) + 10 * comm.rank).view("f8,f8,f8")
    view = records[["f0", "f2"]]
    comm.broadcast(view, out=view)
    assert records.tolist() == [(0, 1 + 10 * comm.rank, 2), (3, 4 + 10 * comm.rank, 5)]


def test_a_list_for_alltoall_keeps_its_dtype(comm):
    padded = np.dtype("u1,f8", align=True)
    pieces = comm.alltoall([np.array([(comm.rank, peer)], padded) for peer in range(2)])
    assert [(piece.dtype, piece.item()) for piece in pieces] == [
        (padded, (peer, comm.rank)) for peer in range(2)
    ]
    with pytest.raises(TypeError, match="mixes ints and floats"):
        comm.alltoall([np.int64(2**60 + 1), np.float64(1)])


def test_scatter_refuses_counts_that_contradict_the_root(comm):
    with pytest.raises((ValueError, distops.MismatchError), match=r"cuts axis 0 into \[2, 2\]"):
        comm.scatter(np.arange(4), counts=[3, 1] if comm.rank else None)


def test_autograd_sees_that_out_was_written(comm):
    import torch

    weight = torch.ones(1, requires_grad=True)
    loss = (weight * weight).sum()
    comm.allreduce(weight, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
