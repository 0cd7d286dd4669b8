"""Which backend names give a group of distops, and what that group says of itself."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import distops.torch
from distops.torch.group import ProcessGroup

pytestmark = pytest.mark.usefixtures("real_gloo")

UNCHANGED_BUT_FOR_THE_NAME = """
import sys, torch, torch.distributed as dist
assert dist.is_backend_available("distops") and "distops" not in sys.modules
place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
try:
    dist.init_process_group("cpu:distops,cuda:nccl", **place)
except ValueError:
    dist.init_process_group("distops", **place)
else:
    sys.exit("accepted")
left_at_exit = dist.irecv(torch.zeros(1), 0)
print(type(dist.group.WORLD).__module__, dist.Backend.DISTOPS)
"""


@pytest.fixture
def init():
    def init(*backend, **named):
        dist.init_process_group(*backend, store=dist.HashStore(), rank=0, world_size=1, **named)
        return dist.group.WORLD

    yield init
    if dist.is_initialized():
        dist.destroy_process_group()


def account(group):
    return dist.get_backend(group), dist.get_backend_config(group)


def test_the_name_needs_no_import_and_other_programs_load_nothing():
    command = [sys.executable, "-c", UNCHANGED_BUT_FOR_THE_NAME]
    assert subprocess.check_output(command, text=True) == "distops.torch.group distops\n"


@pytest.mark.parametrize("backend", ["gloo", "GLOO", None, "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_a_group_in_place_of_gloo_answers_as_gloo(init, backend):
    if backend is None and torch.accelerator.current_accelerator():
        pytest.skip("this PyTorch would choose NCCL")
    group = init(backend)
    assert not isinstance(group, ProcessGroup)
    expected = [account(group), account(dist.new_group())]
    dist.destroy_process_group()
    distops.torch.replace_gloo()
    groups = [init(backend), dist.new_group()]
    assert all(isinstance(group, ProcessGroup) and group.name() == "gloo" for group in groups)
    assert list(map(account, groups)) == expected


def test_a_group_that_is_shared_with_another_backend_is_refused_or_left_to_gloo(init):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    with pytest.raises(ValueError, match=r"cannot share a group.*new_group\(backend='nccl'\)"):
        init("cpu:distops,cuda:nccl")
    distops.torch.replace_gloo()
    with pytest.warns(RuntimeWarning, match="leaves the group 'cpu:gloo,meta:fake' to Gloo"):
        assert not isinstance(init("cpu:gloo,meta:fake"), ProcessGroup)


def test_it_claims_only_the_devices_that_it_has(init):
    expected = "cpu:distops" + ",cuda:distops" * torch.cuda.is_available()
    assert dist.get_backend_config(init("distops")) == expected


def test_groups_take_a_device_id(init, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    groups = [init("distops", device_id=0), dist.new_group([0], device_id=torch.device("cuda:0"))]
    assert all(isinstance(group, ProcessGroup) for group in groups)


def test_a_group_has_its_store_and_takes_pytorchs_change_of_timeout(init):
    group = init("distops")
    group.get_group_store().set("key", "value")
    assert group.get_group_store().get("key") == b"value"
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=7))
    assert group._comm.timeout == 7


def test_the_quick_reading_of_options_fits_this_pytorch(init, monkeypatch):
    monkeypatch.setattr(init("distops"), "_allreduce", None)
    dist.all_reduce(torch.ones(2))
    with pytest.raises(TypeError, match="not callable"):
        dist.all_reduce(torch.ones(2), async_op=True)


def test_a_monitored_barrier_beside_fake_tensors(init):
    group = init("distops")
    with torch._subclasses.FakeTensorMode():
        group.monitored_barrier()
    dist.all_reduce(x := torch.tensor([3.0]))
    assert x.item() == 3
