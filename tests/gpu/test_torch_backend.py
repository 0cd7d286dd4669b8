"""The PyTorch backend on CUDA tensors, over NCCL and staged. Without GPUs the same bodies take CPU
tensors. The oracle is one process, which knows every rank's input.
"""

import copy
from contextlib import contextmanager

import pytest
from support.gpu import IS_REAL

from benchmarks.gpu.sharing import nccl_settings

torch = pytest.importorskip("torch")
dist = torch.distributed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ranks(2, timeout=120),
    # PyTorch 2.11 has only the older names.
    pytest.mark.filterwarnings("ignore:.*(all_gather_into|reduce_scatter)_tensor.* is deprecated"),
]

STAGING = "distops.*GPU arrays go through host memory"
ROUTES = [
    pytest.param("nccl", marks=pytest.mark.filterwarnings(f"error:{STAGING}")),
    pytest.param("staged", marks=pytest.mark.filterwarnings(f"ignore:{STAGING}")),
]
LAG_CYCLES = 50_000_000


@pytest.fixture(params=ROUTES if IS_REAL else ["cpu"])
def place(request, comm, monkeypatch):
    """This rank's device, selected. Ranks share one if they stage, or if there is no other."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    count = torch.cuda.device_count() if request.param == "nccl" else 1
    if request.param == "nccl" and count < comm.size:
        for name, value in nccl_settings(comm.rank).items():
            monkeypatch.setenv(name, value)
    with torch.cuda.device(comm.rank % count):
        yield torch.device("cuda", comm.rank % count)
        torch.cuda.synchronize()


@contextmanager
def joined(comm, folder, **options):
    import distops.torch  # noqa: F401

    address = f"file://{folder / 'store'}"
    dist.init_process_group("distops", address, rank=comm.rank, world_size=comm.size, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def rank(comm, place, tmp_path):
    """This rank's number, in a default group with distops behind it."""
    with joined(comm, tmp_path):
        yield comm.rank


@contextmanager
def own_stream(place):
    """A stream that is in order with the current one only where the block begins."""
    if place.type == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def lag(place):
    """Keep the current stream behind the host, so that work on any other reads stale data."""
    if place.type == "cuda":
        torch.cuda._sleep(LAG_CYCLES)


def inputs(place, dtype=torch.float32, length=6):
    """A row for each rank, of numbers that every dtype holds and adds exactly."""
    order = torch.randperm(2 * length, generator=torch.Generator().manual_seed(0))
    return (order % 13 + 1).reshape(2, length).to(place, dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_reductions(rank, place):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        a, b = rows = inputs(place, dtype)
        wanted = {"SUM": a + b, "PRODUCT": a * b, "MAX": a.maximum(b), "MIN": a.minimum(b)}
        wanted |= {"AVG": (a + b) / 2} if dtype.is_floating_point else {"BXOR": a ^ b}
        for name, total in wanted.items():
            op, x, share = getattr(dist.ReduceOp, name), rows[rank].clone(), a.new_zeros(3)
            dist.reduce_scatter_tensor(share, x, op)
            assert_same(share, total.chunk(2)[rank])
            dist.all_reduce(x, op)
            assert_same(x, total)
        x, share = rows[rank].clone(), a.new_zeros(3)
        dist.reduce_scatter(share, list(x.chunk(2)))
        assert_same(share, (a + b).chunk(2)[rank])
        dist.reduce(x, dst=1)
        if rank == 1:
            assert_same(x, a + b)


def test_moves(rank, place):
    for dtype in (torch.float32, torch.bfloat16, torch.uint8):
        rows = inputs(place, dtype)
        own, x = rows[rank], rows[rank].clone()
        dist.broadcast(x, src=1)
        assert_same(x, rows[1])
        dist.all_gather_into_tensor(whole := own.new_zeros(12), own)
        assert_same(whole, rows.flatten())
        dist.all_gather(parts := [own.new_zeros(6) for _ in range(2)], own)
        assert_same(parts, list(rows))
        dist.gather(own, parts := [own.new_zeros(6) for _ in range(2)] if rank else None, dst=1)
        assert_same(parts, list(rows) if rank else None)
        dist.scatter(x, None if rank else list(rows.flip(0)), src=0)
        assert_same(x, rows[1 - rank])
        dist.all_to_all(parts := [own.new_zeros(3) for _ in range(2)], list(own.chunk(2)))
        assert_same(parts, [row.chunk(2)[rank] for row in rows])
        sent = [[1, 5], [4, 2]]
        received = [counts[rank] for counts in sent]
        dist.all_to_all_single(x := own.new_zeros(sum(received)), own, received, sent[rank])
        assert_same(x, torch.cat([rows[peer].split(sent[peer])[rank] for peer in range(2)]))


def test_in_place_forms_and_views(rank, place):
    rows = inputs(place)
    whole = torch.zeros_like(rows)
    whole[rank] = rows[rank]
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    assert_same(whole, rows)
    x = rows[rank].clone()
    dist.reduce_scatter_tensor(x.chunk(2)[rank], x)
    assert_same(x.chunk(2)[rank], rows.sum(0).chunk(2)[rank])
    x, wanted = rows[rank].clone(), rows[rank].clone()
    dist.all_reduce(x[1::2])
    wanted[1::2] = rows.sum(0)[1::2]
    assert_same(x, wanted)


def test_transfers_and_objects(rank, place):
    rows, peer = inputs(place, length=100_003), 1 - rank
    x = rows[rank].clone()
    (dist.recv if rank else dist.send)(x, peer)
    assert_same(x, rows[0])
    pair = [dist.P2POp(dist.isend, rows[rank], peer), dist.P2POp(dist.irecv, x, peer)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert_same(x, rows[peer])
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]


def test_device_id(comm, place, tmp_path):
    # PyTorch takes only an accelerator here.
    with joined(comm, tmp_path, device_id=place if place.type == "cuda" else None):
        rows = inputs(place)
        for group in (None, dist.new_group([0, 1])):
            dist.barrier(group)
            dist.all_reduce(x := rows[comm.rank].clone(), group=group)
            assert_same(x, rows.sum(0))


@pytest.mark.parametrize("way", ["blocking", "wait", "future", "callback"])
def test_a_call_follows_its_stream_and_the_waiting_stream_follows_it(rank, place, way):
    rows = inputs(place, length=100_003)
    for turn in (1, 2):  # the first also loads kernels, which may wait for the whole GPU
        x = torch.zeros_like(rows[0])
        with own_stream(place):
            if rank == turn % 2:  # so the other's stream is idle, and only the call is late
                lag(place)
            x.copy_(rows[rank] * turn)
            work = dist.all_reduce(x, async_op=way != "blocking")
            if way == "blocking":
                assert_same(-x, -turn * rows.sum(0))
                continue
        with own_stream(place):
            if way == "wait":
                work.wait()
                negated = -x
            elif way == "future":
                negated = -work.get_future().wait()[0]
            else:
                negated = work.get_future().then(lambda done: -done.value()[0]).wait()
            assert_same(negated, -turn * rows.sum(0))


def test_background_calls_of_two_groups_keep_their_order_and_their_memory(rank, place):
    rows, groups = inputs(place, length=100_003), [dist.new_group(), dist.new_group()]
    with own_stream(place):
        results, works = [rows.new_zeros(rows.numel()) for _ in range(6)], []
        for at, result in enumerate(results):
            if rank == at // 2 % 2:
                lag(place)
            works.append(
                dist.all_gather_into_tensor(result, rows[rank] + at, groups[at % 2], async_op=True)
            )
            torch.full_like(rows[rank], -1)  # takes the input's memory, if that was let go
        for work in reversed(works):
            work.wait()
        assert_same(results, [rows.flatten() + at for at in range(6)])


def model(place, seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(8, 15), torch.nn.Tanh(), torch.nn.Linear(15, 4)
    return torch.nn.Sequential(*layers).to(place)


def train(network, place, rows=slice(None)):
    batches = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1)).to(place)
    for batch in batches:
        lag(place)
        network(batch[rows]).float().square().mean().backward()
        with torch.no_grad():
            for weight in network.parameters():
                weight -= 0.5 * weight.grad
                weight.grad = None
    return [weight.detach() for weight in network.parameters()]


@pytest.fixture(params=["default stream", "own stream"] if IS_REAL else ["no stream"])
def either_stream(request, place):
    if request.param == "own stream":
        with own_stream(place):
            yield
    else:
        yield


@pytest.mark.usefixtures("either_stream")
@pytest.mark.parametrize("hook", ["none", "unused", "fp16", "powerSGD"])
def test_ddp_trains_as_one_process_does(comm, rank, place, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    network = torch.nn.parallel.DistributedDataParallel(
        model(place, seed=rank),
        # PowerSGD's callbacks make calls, whose order between buckets PyTorch leaves open.
        bucket_cap_mb=25 if hook == "powerSGD" else 1e-4,
        find_unused_parameters=hook == "unused",
    )
    if hook == "fp16":
        network.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powerSGD":  # of full rank, so that it loses nothing
        state = powerSGD_hook.PowerSGDState(None, 8, 2, min_compression_rate=0.1)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    weights = train(network, place, slice(rank, None, 2))
    error = 1e-5 if hook in ("none", "unused") else 1e-3
    torch.testing.assert_close(weights, train(model(place), place), atol=error, rtol=0)
    on_host = [weight.cpu() for weight in weights]
    assert_same(on_host, comm.broadcast(on_host))


@pytest.mark.usefixtures("either_stream")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_fully_shard_trains_as_one_process_does(rank, place, dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    network, mesh = model(place), dist.init_device_mesh(place.type, (2,))
    wanted = train(copy.deepcopy(network), place)
    for module in (network[0], network[2], network):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    weights = [each.full_tensor() for each in train(network, place, slice(rank, None, 2))]
    error = 1e-5 if dtype == torch.float32 else 4e-3
    torch.testing.assert_close(weights, wanted, atol=error, rtol=0)
