"""Events for PyTorch's profiler, named as Gloo's are.

This is no observer of the communicator. The profiler records only in the thread that started it, so
an event must begin where a call is submitted, and observers hear of a collective where it runs.
"""

import threading
from concurrent.futures import Future
from typing import Any

import torch

from distops.torch.tensors import flattened

is_profiling = torch.autograd._profiler_enabled

_TITLES = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "all_gather_single": "all_gather",
    "alltoall": "all_to_all",
    "all_to_all_single": "all_to_all",
}


def begin(backend: str, call: str, arguments: Any) -> Any:
    title = f"{backend}:{_TITLES.get(call, call)}"
    return torch.autograd._record_function_with_args_enter(title, *flattened(arguments))


def end_with(event: Any, request: Future[Any]) -> Future[None]:
    """Return a future that is done once `request` is, and `event` has ended."""
    done, recorded = torch.futures.Future(), Future[None]()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, done)

    def end(_: object) -> None:
        # Calls in the background overlap, and the profiler nests events that end where they began.
        if threading.get_ident() == caller:
            thread = threading.Thread(target=done.set_result, args=(None,))
            thread.start()
            thread.join()
        else:
            done.set_result(None)
        recorded.set_result(None)

    caller = threading.get_ident()
    request.add_done_callback(end)
    return recorded
