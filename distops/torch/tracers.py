"""Calls under a tracer or with fake tensors, which must pass through PyTorch's dispatcher.

Its kernels ask a group for a C++ backend, so these groups need kernels of their own. Those would
slow other backends' calls, and are added only once a program traces.
"""

from datetime import timedelta
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C import _TorchDispatchModeKey as ModeKey

from distops.torch.tensors import flattened

count_modes, is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing

_OPERATORS = {  # by method
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "barrier": "barrier",
    "broadcast": "broadcast_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "gather": "gather_",
    "scatter": "scatter_",
    "alltoall": "alltoall_",
    "all_to_all_single": "alltoall_base_",
    "send": "send",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
}
_DATA = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")  # beside the tensors
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_active() -> bool:
    """Other modes, such as selective checkpointing's, need not see the calls."""
    keys = ModeKey.PROXY, ModeKey.FAKE, ModeKey.FUNCTIONAL
    return bool(is_jit_tracing() or (count_modes() and any(map(torch._C._get_dispatch_mode, keys))))


def twin_of(group: Any) -> Any:
    """Return a group of PyTorch's own class, whose calls reach `group` through the dispatcher."""
    _add_kernels()
    if group not in _twins:
        _twins[group] = dist.ProcessGroup(group.rank(), group.size())
    return _twins[group]


@cache
def _add_kernels() -> Any:
    library = torch.library.Library("c10d", "IMPL")  # they last as long as this does
    for method, name in _OPERATORS.items():
        kernel = partial(_kernel, method, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel(method: str, operator: Any, keys: Any, *given: Any) -> Any:
    named = {each.name: each.default_value for each in operator._schema.arguments}
    named |= zip(named, given, strict=False)
    called = dist.ProcessGroup.unbox(named["process_group"])
    group = next((group for group, twin in _twins.items() if twin is called), None)
    if group is None or any(each.is_meta for each in flattened(given)):
        return operator.redispatch(keys & _LATER_KEYS, *given)
    tensors = [] if method == "barrier" else given[: list(named).index("process_group")]
    fields = {"root": named["root_rank"]} if "root_rank" in named else {}
    if "reduce_op" in named:
        fields["op"] = dist.ReduceOp.RedOpType(named["reduce_op"].op())
    if named.get("timeout", 0) > 0:
        fields["timeout"] = timedelta(milliseconds=named["timeout"])
    work = getattr(group, method)(*tensors, *(named[it] for it in _DATA if it in named), **fields)
    if not named.get("async_op", True):
        work.wait()  # a graph has no place for the caller's wait
    return (given[0], work.boxed()) if len(operator._schema.returns) == 2 else work.boxed()
