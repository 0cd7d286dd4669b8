"""PyTorch's own layers above a group, whose C++ reaches it by other ways than Python does."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("world")]


def model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))


def train(network, rows):
    batches = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1))
    for batch in batches:
        network(batch[rows]).square().mean().backward()
        with torch.no_grad():
            for weight in network.parameters():
                weight -= 0.1 * weight.grad
                weight.grad = None
    return list(network.parameters())


@pytest.mark.parametrize("hook", ["none", "unused", "fp16", "powerSGD"])
def test_ddp_trains_as_one_process_does(comm, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    network = DistributedDataParallel(
        model(comm.rank), bucket_cap_mb=1e-4, find_unused_parameters=hook == "unused"
    )
    if hook == "fp16":
        network.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powerSGD":  # of full rank, so that it loses nothing
        state = powerSGD_hook.PowerSGDState(None, 8, 2, min_compression_rate=0.1)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    weights = train(network, slice(comm.rank, None, 3))
    error = 1e-6 if hook in ("none", "unused") else 2e-4
    torch.testing.assert_close(weights, train(model(), slice(None)), atol=error, rtol=0)
    torch.testing.assert_close(weights, comm.broadcast(weights), atol=0, rtol=0)


def test_a_mismatch_inside_ddp_names_the_users_line(comm):
    network = DistributedDataParallel(torch.nn.Linear(2, 2 + comm.rank), init_sync=False)
    with pytest.raises(RuntimeError, match="the calls differ") as caught:
        network(torch.ones(2)).sum().backward()
    assert str(caught.value).count(f"at {__file__}:{caught.tb.tb_lineno}\n") == 3


def test_functional_collectives_and_dtensor(comm):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.tensor import Partial, Shard, distribute_tensor, init_device_mesh

    whole = torch.arange(18.0).reshape(6, 3)
    total = functional.all_reduce(whole + comm.rank, "sum", dist.group.WORLD)
    dist.all_reduce(total)
    assert total.tolist() == (9 * whole + 9).tolist()
    mesh = init_device_mesh("cpu", (1, 3), mesh_dim_names=("copies", "shards"))["shards"]
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    product = rows.T @ rows
    assert product.placements == (Partial(),)
    assert (
        product.redistribute(mesh, [Shard(0)]).full_tensor().tolist() == (whole.T @ whole).tolist()
    )


def test_fully_shard_trains_as_one_process_does(comm):
    from torch.distributed.fsdp import fully_shard

    network = fully_shard(model(), mesh=dist.init_device_mesh("cpu", (3,)))
    weights = [each.full_tensor() for each in train(network, slice(comm.rank, None, 3))]
    torch.testing.assert_close(weights, train(model(), slice(None)))


def test_a_checkpoint_is_saved_in_the_background(comm, tmp_path):
    from torch.distributed import checkpoint

    saved, loaded = model(1).state_dict(), model(2).state_dict()
    checkpoint.async_save(saved, checkpoint_id=tmp_path, process_group=dist.new_group()).result()
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
