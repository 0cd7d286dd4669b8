"""Every call of torch.distributed, against results that each rank works out for itself."""

import functools
import sys
import tracemalloc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.float_mode import odd_float_mode
from torch.distributed import ReduceOp

from distops.comm import tracing

pytestmark = [
    pytest.mark.ranks(3),
    pytest.mark.usefixtures("world"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
RANKS = range(3)
LARGE = (3, 4099)
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def of(rank, shape=(3, 4), dtype=torch.int32):
    return torch.randint(1, 80, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def rank(comm):
    return comm.rank


@pytest.fixture(params=["blocking", "async_op"])
def run(request):
    def run(call, *arguments, **named):
        if work := call(*arguments, **named, async_op=request.param == "async_op"):
            work.wait()

    return run


@pytest.fixture(params=[torch.clone, strided])
def lay(request):
    return request.param


def test_reductions(rank, run, lay):
    for op, fold in FOLDS.items():
        whole = functools.reduce(fold, map(of, RANKS))
        run(dist.all_reduce, x := lay(of(rank)), op)
        same(x, whole)
        run(dist.reduce, x := lay(of(rank)), 1, op)
        same(x, whole if rank == 1 else of(rank))
        run(dist.reduce_scatter_single, out := lay(of(9, (4,))), lay(of(rank)).flatten(), op)
        same(out, whole[rank])
        pieces = list(lay(of(rank)))
        run(dist.reduce_scatter, pieces[2], pieces, op)
        same(pieces[2], whole[rank])
        run(dist.all_reduce_coalesced, xs := [lay(of(rank)[0]), lay(of(rank))], op)
        same(xs, [whole[0], whole])


def test_reductions_that_gloo_lacks(rank, run):
    total = sum(of(each, dtype=torch.float32) for each in RANKS)
    for op, expected in [
        (ReduceOp.AVG, total / 3),
        (ReduceOp.PREMUL_SUM(0.5), total / 2),
        (ReduceOp.PREMUL_SUM(torch.tensor([2.0])), total * 2),
    ]:
        run(dist.all_reduce, x := of(rank, dtype=torch.float32), op)
        same(x, expected)


def test_premultiplying_ignores_the_threads_float_mode(rank):
    x = torch.tensor([4, 2 * rank], dtype=torch.int32).view(torch.float32)  # denormals
    with odd_float_mode():
        dist.all_reduce(x, ReduceOp.PREMUL_SUM(0.5))
    assert x.view(torch.int32).tolist() == [6, 3]


def test_dtypes_and_odd_shapes(rank):
    for dtype in (torch.bfloat16, torch.half, torch.double, torch.uint8, torch.bool, torch.cfloat):
        for shape in [(), (0, 2), (5,)]:
            inputs = [of(each, shape, dtype) for each in RANKS]
            dist.all_reduce(x := inputs[rank].clone())
            same(x, functools.reduce(torch.add, inputs))
            dist.all_gather(outs := [torch.empty_like(x) for _ in RANKS], inputs[rank])
            same(outs, inputs)
            dist.broadcast(x := inputs[rank].clone(), 2)
            same(x, inputs[2])


def test_moves(rank, run, lay):
    for shape in [(3, 4), LARGE]:
        inputs = [of(each, shape) for each in RANKS]
        mine, blank = lay(inputs[rank]), of(9, shape)
        run(dist.broadcast, x := lay(mine), 1)
        same(x, inputs[1])
        run(dist.all_gather, outs := [lay(blank) for _ in RANKS], mine)
        same(outs, inputs)
        for join in (torch.cat, torch.stack):
            run(dist.all_gather_single, out := lay(join([blank] * 3)), mine)
            same(out, join(inputs))
        run(
            dist.all_gather_coalesced,
            outs := [[lay(blank), lay(blank[0])] for _ in RANKS],
            [mine, mine[1]],
        )
        same(outs, [[each, each[1]] for each in inputs])
        outs = [lay(blank) for _ in RANKS] if rank == 2 else None
        run(dist.gather, mine, outs, 2)
        same(outs, inputs if rank == 2 else None)
        run(dist.scatter, out := lay(blank), list(map(lay, inputs)) if rank == 1 else None, 1)
        same(out, inputs[rank])
        run(dist.all_to_all_single, out := lay(blank), mine)
        same(out, torch.stack([each[rank] for each in inputs]))
        same(mine, inputs[rank])
        run(dist.all_to_all, list(mine), list(mine))
        same(mine, out)
        run(dist.barrier)


def test_uneven_pieces(rank, run):
    def piece(src, dst):
        return of(3 * src + dst, (src * dst, 2))

    sent, expected = [piece(rank, to) for to in RANKS], [piece(src, rank) for src in RANKS]
    run(dist.all_to_all, outs := [torch.zeros_like(each) for each in expected], sent)
    same(outs, expected)
    out, splits = torch.zeros_like(torch.cat(expected)), [rank * each for each in RANKS]
    run(dist.all_to_all_single, out, torch.cat(sent), splits, splits)
    same(out, torch.cat(expected))
    run(dist.all_gather, outs := [of(9, (each, 2)) for each in RANKS], piece(rank, 1))
    same(outs, [piece(each, 1) for each in RANKS])


def test_contiguous_tensors_are_not_copied_and_stay_resizable(rank):
    x, whole = torch.ones(2**18, requires_grad=True), torch.ones(3, 2**18)
    pieces, others = list(whole), list(whole.clone())
    tracemalloc.start()  # which sees NumPy's allocations
    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.all_gather(pieces, x)
    dist.all_gather_single(whole, x)
    dist.reduce_scatter(x, pieces)
    dist.reduce_scatter_single(x, whole)
    dist.all_to_all(pieces, others)
    dist.scatter(x, pieces if rank == 0 else None, 0)
    dist.gather(x, pieces if rank == 0 else None, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert whole.untyped_storage().resizable()


def test_coalescing_manager_and_shorthands(rank, world):
    total = sum(map(of, RANKS))
    outs = [of(9, (4,)), of(9, (1, 4))]
    with dist._coalescing_manager():
        for out in outs:
            dist.reduce_scatter_single(out, of(rank))
    same(outs, [total[rank], total[rank : rank + 1]])
    world.allreduce(x := of(rank)).wait()
    same(x, total)
    world.broadcast(x := of(rank), 1).wait()
    same(x, of(1))


def test_async_op_waits_for_no_peer(comm, rank):
    x = of(rank)
    if rank == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match="has not finished"):
            work.wait(timedelta(milliseconds=1))
        assert not work.is_completed()
    comm.barrier()
    if rank != 0:
        work = dist.all_reduce(x, async_op=True)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    same(work.get_future().then(again).wait(), [3 * sum(map(of, RANKS))])
    assert work.is_completed()


def test_objects(rank):
    dist.all_gather_object(gathered := [None] * 3, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}], 1)
    assert objects == [{"from": 1}]
    dist.gather_object([rank], gathered if rank == 0 else None, 0)
    assert rank or gathered == [[0], [1], [2]]
    dist.scatter_object_list(objects, list("abc"), 2)
    assert objects == ["abc"[rank]]
    if rank == 0:
        dist.send_object_list([{1, 2}], 2)
    elif rank == 2:
        assert dist.recv_object_list(objects, 0) == 0
        assert objects == [{1, 2}]


def test_transfers(rank, lay):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    sends = [dist.isend(lay(of(10 * tag + rank, LARGE)), after, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        out = lay(of(9, LARGE))
        assert dist.recv(out, before, tag=tag) == before
        same(out, of(10 * tag + before, LARGE))
    batch = [dist.P2POp(dist.irecv, out, after), dist.P2POp(dist.isend, of(rank, LARGE), before)]
    for work in sends + dist.batch_isend_irecv(batch):
        work.wait()
    same(out, of(after, LARGE))


@pytest.mark.parametrize("shape", [(2,), (2**19,)])
@pytest.mark.parametrize("first", ["receives", "sends"])
def test_recv_from_any_rank(comm, rank, shape, first):
    if rank:
        if first == "receives":
            comm.barrier()
        sends = [dist.isend(of(10 * turn + rank, shape), 0, tag=5) for turn in range(2)]
        dist.send(of(rank), 0, tag=6)
        assert all(work.wait() for work in sends)
        return
    if first == "sends":
        assert {dist.recv(of(9), tag=6) for _ in range(2)} == {1, 2}
    outs = [of(9, shape) for _ in range(4)]
    works = [dist.irecv(out, tag=5) for out in outs]
    if first == "receives":
        comm.barrier()
        assert {dist.recv(of(9), tag=6) for _ in range(2)} == {1, 2}
    sources = [work.wait() and work._source_rank() for work in works]
    for src in (1, 2):
        from_src = [out for out, its in zip(outs, sources, strict=True) if its == src]
        same(from_src, [of(src, shape), of(10 + src, shape)])


def test_groups(rank):
    ends, tail = dist.new_group([0, 2]), dist.new_group([1, 2])
    for group, members in [(ends, [0, 2]), (tail, [1, 2])]:
        if rank in members:
            dist.all_reduce(x := of(rank), group=group)
            same(x, sum(map(of, members)))
            dist.broadcast(x := of(rank), 2, group=group)
            same(x, of(2))
    dist.destroy_process_group(ends)
    dist.all_reduce(x := of(rank))
    same(x, sum(map(of, RANKS)))


def test_the_profiler_shows_calls(rank):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(of(rank))
        dist.broadcast(of(rank, (5,)), 0, async_op=True).wait()
    events = [each for each in profile.function_events if each.name.startswith("distops:")]
    assert [(each.name, each.input_shapes, each.is_async) for each in events] == [
        ("distops:all_reduce", [[3, 4]], True),
        ("distops:broadcast", [[5]], True),
    ]


def test_the_groups_methods_need_no_options(rank, world):
    inputs = list(map(of, RANKS))
    world._allgather_base(whole := of(9, (3, 3, 4)), of(rank)).wait()
    same(list(whole), inputs)
    world._reduce_scatter_base(out := of(9, (4,)), of(rank)).wait()
    same(out, sum(inputs)[rank])
    world.alltoall(list(out := of(9)), list(of(rank))).wait()
    same(list(out), [each[rank] for each in inputs])
    world.reduce([x := of(rank)]).wait()
    same(x, of(rank) if rank else sum(inputs))
    world.scatter([x], [] if rank else [inputs]).wait()
    world.gather([] if rank else [list(whole.zero_())], [x]).wait()
    same(list(whole), inputs)


def test_lists_and_options_may_be_reused_before_an_async_call_runs(comm, rank, world):
    if rank == 0:
        comm.barrier()  # which holds up the others' calls until they have made them all
    works = [dist.barrier(async_op=True)]
    opts, xs = dist.ReduceOptions(), [of(rank), of(rank)]
    for root, op in enumerate([ReduceOp.MIN, ReduceOp.MAX]):
        opts.rootRank, opts.reduceOp = root, op
        works.append(world.reduce([xs[root]], opts))
    pieces = list(of(rank))
    works.append(dist.reduce_scatter(out := of(9, (4,)), pieces, async_op=True))
    pieces.reverse()
    if rank != 0:
        comm.barrier()
    assert all(work.wait() for work in works)
    whole = torch.stack(list(map(of, RANKS)))
    same(xs, [whole.amin(0) if rank == 0 else of(rank), whole.amax(0) if rank == 1 else of(rank)])
    same(out, sum(whole)[rank])


def test_the_communicator_leaves_tensors_resizable_too(comm):
    comm.allreduce(x := torch.ones(3), out=x)
    assert x.resize_(100)[:3].tolist() == [3, 3, 3]


def test_each_call_is_traced_once_at_the_programs_line(rank, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTOPS_TRACE", str(tmp_path))
    group, x = dist.new_group(), of(rank)
    first = sys._getframe().f_lineno + 1
    dist.broadcast(x, 1, group)
    dist.broadcast(strided(x) if rank else x, 1, group)  # the ranks begin on different routes
    dist.all_to_all_single(of(9), x, group=group)
    dist.all_to_all_single(of(9), x, [1, 1, 1], [1, 1, 1], group, async_op=True).wait()
    dist.all_to_all(list(of(9)), list(x), group)
    dist.all_reduce(x, group=group)

    (log,) = (log for log in tracing.logs(tmp_path) if log.rank == rank)
    names = ["broadcast"] * 2 + ["alltoall"] * 3 + ["allreduce"]
    assert [(entry.name, entry.site) for entry in log.entries()[-6:]] == [
        (name, f"{__file__}:{line}") for line, name in enumerate(names, first)
    ]


def test_autograd_sees_no_write_as_with_gloo(rank):
    x, whole = of(rank), of(9, (3, 3, 4))
    versions = x._version, whole._version
    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.all_gather_single(whole, x)
    dist.reduce_scatter(x, list(whole))
    dist.all_to_all_single(x, of(rank))
    assert (x._version, whole._version) == versions


def test_only_some_ranks_may_give_split_sizes(rank):
    rows = [[1, 1, 1], [1, 2, 0], [1, 3, 1]]  # by sender
    inputs = [of(src, (sum(rows[src]), 2)) for src in RANKS]
    expected = torch.cat([inputs[src].split(rows[src])[rank] for src in RANKS])
    splits = ([row[rank] for row in rows], rows[rank]) if rank else ()
    dist.all_to_all_single(out := torch.zeros_like(expected), inputs[rank], *splits)
    same(out, expected)


def test_coalesced_gathers_into_outputs_of_any_layout(rank, world):
    inputs = [[of(each), of(each, (2,), torch.float64)] for each in RANKS]
    outs = [
        of(9, (18, 2)).T,
        of(9, (6,), torch.float64),
    ]  # no view of the first has the result's shape
    world.all_gather_single_coalesced(
        outs, inputs[rank], dist.distributed_c10d.AllgatherOptions()
    ).wait()
    for out, pieces in zip(outs, zip(*inputs, strict=True), strict=True):
        same(out, torch.stack(pieces).reshape(out.shape))


def test_an_inference_tensor_is_written_by_a_thread_outside_that_mode(rank):
    with torch.inference_mode():
        pieces = list(of(rank))
        work = dist.reduce_scatter(pieces[2], pieces, async_op=True)
    work.wait()
    same(pieces[2], sum(map(of, RANKS))[rank])
