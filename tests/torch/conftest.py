import pytest


@pytest.fixture
def world(comm, tmp_path):
    """PyTorch's default group, beside the harness's own communicator."""
    import torch.distributed as dist

    import distops.torch  # noqa: F401

    address = f"file://{tmp_path / 'store'}"
    dist.init_process_group("distops", address, rank=comm.rank, world_size=comm.size)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def real_gloo(monkeypatch):
    """Gloo on the loopback, which a `replace_gloo()` takes away only until the test ends."""
    from distops.torch import backend

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(backend, "_names", set(backend._names))
