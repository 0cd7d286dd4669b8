"""For tests of the NCCL transport: a GPU for each rank."""

import importlib

import pytest

from benchmarks.gpu.sharing import nccl_settings


@pytest.fixture
def gpu(comm, cupy, monkeypatch):
    """CuPy, with this rank's device selected and NCCL able to serve however few GPUs there are."""
    if cupy.cuda.runtime.getDeviceCount() < comm.size:
        for name, value in nccl_settings(comm.rank).items():
            monkeypatch.setenv(name, value)
    with cupy.cuda.Device(comm.device_index):
        yield cupy


@pytest.fixture
def rig(cupy):
    """The controls of the double."""
    return importlib.import_module("cupy.rig")


@pytest.fixture
def recovering(monkeypatch):
    """GPU work that cannot finish is aborted, here and in new jobs, and the process goes on."""
    monkeypatch.setenv("DISTOPS_RECOVER_GPUS", "1")
