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
