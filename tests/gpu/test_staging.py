"""GPU arrays where NCCL cannot serve."""

import warnings

import numpy as np
import pytest
from support.rank_values import values

from benchmarks.gpu.sharing import nccl_settings
from distops import cuda

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def _no_sharing(monkeypatch):
    for name in ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"):
        monkeypatch.delenv(name, raising=False)


def warnings_of_all(comm, cupy, *, collectives=True):
    """Make some calls, check their results, and return what the ranks were warned of."""
    x, peer = cupy.asarray(values(comm.rank)), 1 - comm.rank
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2 * collectives):
            np.testing.assert_array_equal(comm.allreduce(x).get(), values(0) + values(1))
            np.testing.assert_array_equal(comm.broadcast(x, root=1).get(), values(1))
        if comm.rank:
            np.testing.assert_array_equal(comm.recv(0).get(), values(0))
        else:
            comm.send(x, 1)
        np.testing.assert_array_equal(comm.sendrecv(x, peer, peer, out=x).get(), values(peer))
    own = [str(each.message) for each in caught]
    return [text for texts in comm.allgather_object(own) for text in texts]


@pytest.mark.parametrize("collectives", [True, False])
def test_two_ranks_on_one_gpu_are_staged_with_one_warning(comm, cupy, collectives):
    [warning] = warnings_of_all(comm, cupy, collectives=collectives)
    assert f"ranks 0 and 1 share GPU 0 (PCI {cupy.cuda.Device(0).pci_bus_id})" in warning


def test_all_ranks_stage_if_one_has_no_nccl(comm, cupy, monkeypatch):
    if comm.rank:
        monkeypatch.setattr(cuda, "load_nccl", lambda: None)
    with cupy.cuda.Device(comm.device_index):
        [warning] = warnings_of_all(comm, cupy)
    assert "NCCL is missing on rank 1" in warning


def test_nccl_serves_one_gpu_when_its_settings_allow(comm, cupy, monkeypatch):
    for name, value in nccl_settings(comm.rank).items():
        monkeypatch.setenv(name, value)
    assert warnings_of_all(comm, cupy) == []
