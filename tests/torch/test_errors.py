from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import distops

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("world")]

CALLS = {
    "all_reduce": lambda x, **how: dist.all_reduce(x, **how),
    "bitwise": lambda x, **how: dist.all_reduce(x, dist.ReduceOp.BOR, **how),
    "reduce": lambda x, **how: dist.reduce(x, 0, **how),
    "broadcast": lambda x, **how: dist.broadcast(x, 0, **how),
    "all_gather": lambda x, **how: dist.all_gather([x * 0] * 3, x, **how),
    "all_gather_single": lambda x, **how: dist.all_gather_single(x.repeat(3), x, **how),
    "reduce_scatter": lambda x, **how: dist.reduce_scatter(x, [x * 0] * 3, **how),
    "reduce_scatter_single": lambda x, **how: dist.reduce_scatter_single(x, x.repeat(3), **how),
    "all_to_all_single": lambda x, **how: dist.all_to_all_single(x, x * 0, **how),
    "gather": lambda x, **how: dist.gather(x, None if dist.get_rank() else [x] * 3, 0, **how),
    "scatter": lambda x, **how: dist.scatter(x, None if dist.get_rank() else [x] * 3, 0, **how),
}


def still_works():
    dist.all_reduce(x := torch.tensor([2 ** dist.get_rank()]))
    return x.item() == 7


@pytest.mark.parametrize("async_op", [False, True])
def test_mismatched_shapes_raise_on_every_rank_at_the_users_line(comm, async_op):
    for call in CALLS.values():
        x = torch.arange(6 if comm.rank == 1 else 3)
        with pytest.raises(distops.MismatchError) as caught:
            call(x, async_op=async_op).wait()
        assert isinstance(caught.value, RuntimeError)
        assert str(caught.value).count(f"{__file__}:{call.__code__.co_firstlineno}\n") == 3
        assert x.tolist() == list(range(len(x)))
        assert still_works()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_mismatch_in_a_later_part_leaves_the_earlier_ones_unwritten(comm):
    first, odd = torch.full((3,), comm.rank + 1), torch.arange(6 if comm.rank == 1 else 3)
    outs = [[first * 0, odd * 0] for _ in range(3)]
    splits = [2, 0, 1] if comm.rank == 1 else None  # which add up as they should

    def scatter_both():
        with dist._coalescing_manager():
            dist.reduce_scatter_single(first, first.repeat(3))
            dist.reduce_scatter_single(odd, odd.repeat(3))

    for call in (
        lambda: dist.all_reduce_coalesced([first, odd]),
        lambda: dist.all_gather_coalesced(outs, [first, odd]),
        lambda: dist.reduce_scatter(first, [first, first, odd]),
        lambda: dist.all_to_all_single(first, first * 0, splits),
        scatter_both,
    ):
        with pytest.raises(distops.MismatchError):
            call()
        assert first.tolist() == [comm.rank + 1] * 3
        assert not any(each[0].any() for each in outs)
        assert still_works()


def test_a_future_carries_the_error(comm):
    future = dist.all_reduce(torch.ones(1 + comm.rank), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="the calls differ"):
        future.wait()


def test_a_bad_argument_on_one_rank_is_quoted_by_the_others(comm):
    x = torch.ones(3)
    for call, kind, words in [
        (lambda: dist.broadcast(x.to_sparse(), 0), TypeError, "only all_reduce takes sparse"),
        (lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX), TypeError, "is MAX of"),
        (lambda: dist.all_reduce(x, dist.ReduceOp.BAND), TypeError, "float32, which has no BAND"),
        (lambda: dist.all_reduce(x.to("meta")), TypeError, "on the device meta"),
        (lambda: dist.all_gather([x], x), ValueError, "tensor_list has 1 items"),
        (lambda: dist.all_gather_single(x, x), ValueError, "Give it 9 elements"),
        (lambda: dist.all_to_all_single(x, x, None, [1, 1, 2]), ValueError, "does not split"),
    ]:
        with pytest.raises(kind if comm.rank == 1 else distops.MismatchError, match=words):
            call() if comm.rank == 1 else dist.all_reduce(x)
        assert still_works()


@pytest.mark.parametrize("how", ["set_timeout", "barrier"])
def test_a_timeout_names_the_late_rank_and_breaks_only_its_group(comm, how):
    group, short = dist.new_group([0, 1]), timedelta(milliseconds=50)
    if comm.rank == 0:
        if how == "set_timeout":
            group.set_timeout(short)
        with pytest.raises(
            distops.CollectiveTimeout, match=r"timeout of 0\.05 s|within 0\.05 s"
        ) as caught:
            dist.barrier(group, timeout=short if how == "barrier" else None)
        assert caught.value.ranks == [1]
    assert still_works()


def test_joining_gives_up_at_the_timeout(comm):
    if comm.rank == 0:
        row = r"^group on rank 0: .*\n  rank 0: group\(\[0, 2\]\) at \S+, waits for rank 2\n"
        with pytest.raises(distops.CollectiveTimeout, match=row) as caught:
            dist.new_group([0, 2], timedelta(milliseconds=50), use_local_synchronization=True)
        assert caught.value.ranks == [2]
    comm.barrier()
