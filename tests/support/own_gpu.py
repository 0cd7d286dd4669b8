"""For tests of the NCCL transport: a GPU for each rank, and values to send."""

import numpy as np
import pytest

from support.gpu import nccl_settings


@pytest.fixture
def gpu(comm, cupy, monkeypatch):
    """CuPy, with this rank's device selected and NCCL able to serve however few GPUs there are."""
    if cupy.cuda.runtime.getDeviceCount() < comm.size:
        for name, value in nccl_settings(comm.rank).items():
            monkeypatch.setenv(name, value)
    with cupy.cuda.Device(comm.device_index):
        yield cupy


def values(rank, n=7, dtype="float32"):
    return (100 * (rank + 1) + np.arange(n) * (rank + 2)).astype(dtype)
