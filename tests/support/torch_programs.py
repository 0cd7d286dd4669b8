"""Programs for 2 ranks that use PyTorch's default group, and return what they computed."""

import copy
import threading
import time
from datetime import timedelta

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

EAGER, COMPILED = [], []


def eager(program):
    EAGER.append(program)
    return program


def compiled(program):
    """It also takes the backend of torch.compile."""
    COMPILED.append(program)
    return program


def values(*shape, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randn(*shape, generator=generator)


def network():
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))


def train(model, steps=3, batch=lambda step: values(6, 8, seed=step)):
    for step in range(steps):
        model(batch(step)).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
                weight.grad = None
    return list(model.state_dict().values())


@eager
def reductions():
    results = []
    for dtype in torch.half, torch.bfloat16, torch.float, torch.double, torch.int8, torch.int64:
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        for op in ops + ([ReduceOp.AVG] if dtype.is_floating_point else [ReduceOp.BXOR]):
            x = (30 * values(2, 501)).to(dtype)
            dist.reduce_scatter_single(piece := torch.empty_like(x[0]), x.flatten(), op)
            dist.all_reduce(x, op)
            results += [x, piece]
    return results


@eager
def sparse_sums():
    rank, results = dist.get_rank(), []
    indices = torch.tensor([[3, 0, 3, rank], [1, 1, 1, 2]])
    for x in (
        torch.sparse_coo_tensor(indices, values(4), (5, 3), check_invariants=True),
        torch.sparse_coo_tensor(indices[:1], values(4, 2), (5, 2), check_invariants=True),
        (rank * values(2, 2)).double().to_sparse(),  # of which rank 0 has no entry
        torch.zeros(3).to_sparse(),
    ):
        (total,) = dist.all_reduce(x, async_op=True).get_future().wait()
        results += [x.indices(), x.values(), total.to_dense()]
    return results


@eager
def short_forms():
    group, rank, second = dist.group.WORLD, dist.get_rank(), timedelta(seconds=20)
    x, y, z, outs = values(4), values(4), values(4), [torch.zeros(4), torch.zeros(4)]
    works = [
        group.allreduce(x, ReduceOp.MAX),
        group.allreduce([values(3)], op=ReduceOp.PRODUCT, timeout=second),
        group.broadcast(tensor=values(3), root=1),
        group.allgather([torch.zeros(3), torch.zeros(3)], values(3)),
        group.scatter(z, [] if rank else [values(4, seed=1), values(4, seed=2)], 0),
    ]
    results = [work.wait() and work.get_future().wait() for work in works]
    results.append(works[0].result())
    group.reduce(y, 1, ReduceOp.MIN).wait()
    group.gather(outs if rank else [], input_tensor=values(4), root=1).wait()
    group.reduce_scatter(x, [values(4), values(4, seed=1)]).wait()
    group.alltoall_base(
        input=values(4), output=z, input_split_sizes=[], output_split_sizes=[]
    ).wait()
    group.barrier().wait()
    group.barrier(timeout=second).wait()
    group.monitored_barrier()
    return [*results, x, y * rank, z, outs, [work.is_completed() for work in works]]


@eager
def odd_outputs():
    results = []
    for length in 3, 5000:
        dist.all_gather(outs := [torch.zeros(length)] * 2, values(length))
        results.append(outs[0].clone())
        dist.gather(-values(length), outs if dist.get_rank() else None, 1)
        results.append(outs[0])
    dist.all_to_all_single(grid := torch.zeros(4, 2), values(8))
    with torch.inference_mode():
        x, pieces = values(3), list(values(2, 3))
        dist.all_reduce(x, async_op=True).wait()
        dist.reduce_scatter(own := pieces[dist.get_rank()], pieces, async_op=True).wait()
    return [*results, grid, x, own]


@eager
def blocking_calls_from_two_threads():
    x, y, store = values(3), values(4), dist.group.WORLD.get_group_store()
    thread = threading.Timer(0.1, lambda: (store.set("second", ""), dist.all_reduce(y)))
    if dist.get_rank() == 0:
        thread.start()
        dist.all_reduce(x)
        thread.join()
    else:
        store.wait(["second"])
        threading.Event().wait(0.05)
        dist.all_reduce(x), dist.all_reduce(y)
    return [x, y]


@eager
def works_that_cpp_keeps():
    boxed = dist.all_reduce(x := values(3), async_op=True).boxed()
    dist.Work.unbox(boxed).wait()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(y := values(4), async_op=True)
        dist.all_reduce(z := values(5), async_op=True).wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        y = functional.wait_tensor(y).clone()
    return [x, y, z]


@eager
def callbacks_have_run_when_a_wait_returns():
    results = []
    for step in range(20):
        work = dist.all_reduce(x := values(3, seed=step), async_op=True)
        future = work.get_future().then(lambda done: (time.sleep(0.002), done.value()[0].div_(2)))
        time.sleep(0.001 * (step % 2))  # so that another thread takes the call
        work.wait()
        results += [x.clone(), future.done()]
    return results


@eager
def a_callback_that_waits_for_later_calls():
    store = dist.group.WORLD.get_group_store()
    if dist.get_rank():
        store.wait(["added"])
    first, *later = (dist.all_reduce(values(n), async_op=True).get_future() for n in (2, 3, 4))
    halved = later[0].then(lambda done: done.value()[0] / 2)
    all_three = first.then(
        lambda done: [done.value(), halved.wait(), torch.futures.wait_all(later)]
    )
    store.set("added", "")
    return all_three.wait()


@eager
def traced_and_fake_calls():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def calls(x):
        dist.all_reduce(x := x * 2, ReduceOp.MAX)
        dist.broadcast(y := x + dist.get_rank(), 1)
        dist.all_gather_single(joined := x.new_empty(8), y)
        dist.all_to_all_single(swapped := x.new_empty(8), joined * dist.get_rank())
        dist.recv(x, 0) if dist.get_rank() else dist.send(-x, 1)
        dist.barrier()
        return x, swapped

    seen = []
    graph = make_fx(lambda x: seen.append(calls(x)))(values(4)).graph
    operators = [str(node.target) for node in graph.nodes if "c10d" in str(node.target)]
    assert len(operators) == 6
    with FakeTensorMode(), enable_python_dispatcher():  # as Dynamo has it
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    return seen


@eager
def operators_of_compiled_graphs():
    operators, name, peer = (
        torch.ops._c10d_functional,
        dist.group.WORLD.group_name,
        1 - dist.get_rank(),
    )
    moved = operators.batch_p2p_ops(
        ["isend", "irecv"], [peer] * 2, [0, 0], [values(3), torch.zeros(3)], name
    )
    results = [
        *moved,
        operators.all_gather_into_tensor_out(values(3), 2, name, out=torch.zeros(6)),
        operators.all_gather_into_tensor_out(values(3), 2, dist.group.WORLD, out=torch.zeros(6)),
        operators.reduce_scatter_tensor_out(values(6), "sum", 2, name, out=torch.zeros(3)),
        operators.all_reduce_(values(3), "avg", name),
        operators.broadcast(values(3), 1, name),
        operators.all_to_all_single(values(4), [2, 2], [2, 2], name),
        *operators.all_reduce_coalesced([values(3), values(2)], "max", name),
        *operators.all_gather_into_tensor_coalesced([values(3), values(2)], 2, name),
    ]
    return list(map(operators.wait_tensor, results))


@eager
def ddp_with_builtin_hooks():
    results = []
    for hook in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
        model._register_builtin_comm_hook(hook)
        results += train(model)
    return results


@eager
def ddp_in_its_modes():
    results = []
    for mode in "static_graph", "find_unused_parameters", "gradient_as_bucket_view":
        results += train(DistributedDataParallel(network(), **{mode: True}))
    return results + train(copy.deepcopy(DistributedDataParallel(network())))


@eager
def ddp_with_uneven_inputs():
    results = []
    for divides in True, False:
        model = DistributedDataParallel(network())
        with model.join(divide_by_initial_world_size=divides):
            train(model, steps=2 + 2 * dist.get_rank())
        results += model.parameters()
    return results


@eager
def ddp_with_sparse_gradients():
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 2)))
    return train(model, batch=lambda step: values(5, seed=step).abs().mul(2).long())


@eager
def ddp_with_recomputed_layers():
    from torch.utils.checkpoint import checkpoint

    class Recomputed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
            return x

    return train(DistributedDataParallel(Recomputed(*network()), bucket_cap_mb=1e-4))


@eager
def a_pipeline_whose_hooks_start_calls():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, started = dist.get_rank(), []
    torch.manual_seed(rank)
    layer = nn.Linear(3, 3)
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for step in range(2):
        if step:
            layer.weight.register_hook(
                lambda grad: started.append(dist.all_reduce(+grad, async_op=True).get_future())
            )
        schedule.step(target=values(4, 3)) if rank else schedule.step(values(4, 3))
    assert len(started) == 2
    return torch.futures.wait_all(started)


@eager
def a_sharded_tensor():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    sharded, whole = sharded_tensor.zeros(spec, 4, 2), torch.zeros(4, 2)
    sharded.local_tensor().copy_(values(2, 2))
    sharded.gather(0, None if dist.get_rank() else whole)
    return [whole]


@compiled
def compiled_ddp(backend):
    return train(torch.compile(DistributedDataParallel(network()), backend=backend))


@compiled
def compiled_calls_in_one_graph(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def calls(x):
        dist.all_reduce(total := x * 2)
        dist.all_gather_single(joined := x.new_empty(8), total + x)
        dist.reduce_scatter_single(piece := x.new_empty(2), x * 4)
        dist.all_to_all_single(swapped := x.new_empty(4), x + 1)
        dist.all_gather(pieces := [x.new_empty(4), x.new_empty(4)], x)
        return [total, joined, piece, swapped, *pieces]

    return [calls(values(4, seed=step)) for step in range(2)]


@compiled
def compiled_calls_that_break_the_graph(backend):
    rank = dist.get_rank()

    @torch.compile(backend=backend)
    def calls(x):
        dist.broadcast(x := x * 2, 1)
        dist.reduce(y := x + rank, 0)
        dist.gather(x * rank, pieces := None if rank else [x * 0, x * 0], 0)
        dist.scatter(z := x * 0, pieces, 0)
        work = dist.all_reduce(z, async_op=True)
        work.wait()
        doubled = work.get_future().then(lambda done: done.value()[0] * 2).wait()
        dist.barrier()
        return [x, y * (1 - rank), z + 1, doubled]

    return [calls(values(4, seed=step)) for step in range(2)]
