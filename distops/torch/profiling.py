"""Events for PyTorch's profiler, named as Gloo's are.

This is no observer of the communicator. The profiler records only in the thread that started it, so
an event must begin where a call is submitted, and observers hear of a collective where it runs.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

is_on = torch.autograd._profiler_enabled

_TITLES = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "all_gather_single": "all_gather",
    "alltoall": "all_to_all",
    "all_to_all_single": "all_to_all",
}


@contextmanager
def blocking(call: str, arguments: Any) -> Iterator[None]:
    event = begin(call, arguments)
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(event)


def begin(call: str, arguments: Any) -> Any:
    title = f"distops:{_TITLES.get(call, call)}"
    return torch.autograd._record_function_with_args_enter(title, *_tensors(arguments))


def end_with(event: Any, future: Future[Any]) -> Future[Any]:
    """Return a future like `future`, which is done only once `event` has ended."""
    done, recorded = torch.futures.Future(), Future[Any]()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, done)

    def end() -> None:
        done.set_result(None)
        if error := future.exception():
            recorded.set_exception(error)
        else:
            recorded.set_result(future.result())

    def end_elsewhere(_: object) -> None:
        # Calls in the background overlap, and the profiler nests events that end where they began.
        if threading.get_ident() == caller:
            thread = threading.Thread(target=end)
            thread.start()
            thread.join()
        else:
            end()

    caller = threading.get_ident()
    future.add_done_callback(end_elsewhere)
    return recorded


def _tensors(tree: Any) -> Iterator[Any]:
    for node in tree:
        if isinstance(node, torch.Tensor):
            yield node
        elif isinstance(node, list):
            yield from _tensors(node)
