"""The places where PyTorch treats a backend that is written in Python otherwise than Gloo.

It offers no way in at any of them, so each is wrapped, and left as it is for other backends'
groups. The tests in tests/torch fail if PyTorch changes one.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from distops.torch import backend, futures, stores
from distops.torch.group import NAME, ProcessGroup
from distops.torch.work import Finished, Submitted, Work

_kernels = torch.library.Library("_c10d_functional", "IMPL")  # they last as long as this does


def apply() -> None:
    _wrap(distributed_c10d, "_new_process_group_helper", _make_group)
    _wrap(distributed_c10d, "_set_pg_timeout", _set_timeout)
    _wrap(dist.Reducer, "_set_forward_pass_work_handle", _keep_work)
    _wrap(DistributedDataParallel, "_register_builtin_comm_hook", _register_hook)
    _wrap(torch._C.Future, "wait", _wait)
    _add_kernel("all_gather_into_tensor_out", _gather_into, group_at=2)
    _add_kernel("batch_p2p_ops", _batch_transfers, group_at=4)
    _hide_from_dynamo(_wait)
    for kind in ProcessGroup, Work, Finished, Submitted:
        for method in filter(inspect.isfunction, vars(kind).values()):
            _hide_from_dynamo(method)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **named: wrapper(original, *args, **named)))


def _make_group(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """A backend is not told what the program asked for, and the name "gloo" cannot be taken."""
    call = inspect.signature(original).bind(*args, **named)
    asked = call.arguments["backend"]
    if asked != NAME and isinstance(store := call.arguments["store"], dist.PrefixStore):
        stores.serve(store)
    if not backend.is_ours(asked):
        backend.check_whole(asked)
        return original(*args, **named)
    call.arguments["backend"] = NAME
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, ProcessGroup):
        names, world = backend.by_device(asked), distributed_c10d._world
        world.pg_map[group] = asked, store
        world.pg_backend_config[group] = ",".join(map(":".join, names.items()))
        group._backend_name = next(iter(names.values()))
    return group, store


def _set_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    """It knows only Gloo and NCCL."""
    ours = group or dist.group.WORLD
    ours.set_timeout(timeout) if isinstance(ours, ProcessGroup) else original(timeout, group)


def _keep_work(original: Callable[..., None], reducer: Any, work: Any, is_unread: bool) -> None:
    """For `join`, C++ keeps a Work without its Python half, and then waits for it and reads it."""
    if isinstance(work, Work):
        if not is_unread:
            work.wait()  # here, where Ctrl-C and the search for deadlocks reach it
        work = work.for_cpp()
    original(reducer, work, is_unread)


def _register_hook(original: Callable[..., None], model: Any, kind: Any) -> None:
    """This C++ hook wants a typed future, which Python cannot make. Its twin has the same bits."""
    group = model.process_group
    if kind != dist.BuiltinCommHookType.FP16_COMPRESS or not isinstance(group, ProcessGroup):
        original(model, kind)
        return
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.logger._set_comm_hook_name(str(kind))
    dist._register_comm_hook(model.reducer, group, fp16_compress_hook)


def _wait(original: Callable[..., Any], future: Any) -> Any:
    """A future cannot be told how to make progress."""
    futures.approach(future)
    return original(future)


def _add_kernel(name: str, kernel: Callable[..., Any], group_at: int) -> None:
    """Compiled programs call these, which ask a group for its C++ backend."""
    if not hasattr(torch.ops._c10d_functional, name):  # as before PyTorch 2.13
        return
    operator = getattr(torch.ops._c10d_functional, name).default
    original = partial(operator._op_dk, torch.DispatchKey.CompositeExplicitAutograd)

    def choose(*args: Any, **named: Any) -> Any:
        group = args[group_at]
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        if isinstance(group, ProcessGroup):
            return kernel(group, *args[:group_at], **named)
        return original(*args, **named)

    _hide_from_dynamo(choose)
    for device in dist.Backend.backend_capability[NAME]:
        _kernels.impl(name, choose, device.upper())


def _gather_into(group: ProcessGroup, x: Tensor, size: int, *, out: Tensor) -> Tensor:
    c10d._register_work(out, group.all_gather_single(out, x))
    return out


def _batch_transfers(
    group: ProcessGroup, calls: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    operators = torch.ops._c10d_functional
    return [
        getattr(operators, call)(tensor, peer, tag, group.group_name)
        for call, peer, tag, tensor in zip(calls, peers, tags, tensors, strict=True)
    ]


def _hide_from_dynamo(function: Any) -> None:
    """torch.compile would trace it. `torch.compiler.disable` would double a small call's time."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
