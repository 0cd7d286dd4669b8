"""What PyTorch gets back from a call."""

import sys
from concurrent.futures import Future
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from distops.comm.communicator import Communicator
from distops.torch.errors import CollectiveTimeout, for_torch
from distops.torch.futures import Completion
from distops.torch.tensors import flattened

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


class Work(dist.Work):  # type: ignore[misc]
    written: Any  # the call's argument that holds its outputs, in lists of any depth

    @property
    def outputs(self) -> list[Tensor]:
        return flattened([self.written])

    def is_success(self) -> bool:
        return bool(self.is_completed()) and self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        if not all(tensor.is_cpu for tensor in self.outputs):
            self.wait()

    block_current_stream = synchronize

    def for_cpp(self) -> dist.Work:
        """Return a Work that C++ can keep and read, since it has no Python half to lose."""
        return c10d._create_work_from_future(self.get_future())  # type: ignore[attr-defined]

    def boxed(self) -> Any:
        return self.for_cpp().boxed()

    def _new_future(self) -> Any:
        """On a GPU, its readers and callbacks are ordered after the stream that completes it."""
        return torch.futures.Future(devices=[*{it.device for it in self.outputs if it.is_cuda}])


class Finished(Work):
    """A call that was made in the caller's thread, and succeeded."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def get_future(self) -> Any:
        future = self._new_future()
        future.set_result(self.outputs)
        return future


class Submitted(Work):
    """A call in the background. `turn` is the communicator in whose order it runs, if any."""

    def __init__(self, request: Future[Any], written: Any, turn: Communicator | None) -> None:
        super().__init__()
        self._request, self.written, self._turn = request, written, turn
        self.recorded = request  # is done once the profiler has the call's end too
        self._is_registered = False
        self._future: Any = None
        self._completion: Completion | None = None

    def register(self) -> None:
        """Let a compiled graph wait for the outputs, as for a functional collective's."""
        self._is_registered = True
        for tensor in self.outputs:
            c10d._register_work(tensor, self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # zero is PyTorch's "no limit"
        try:
            error = self._request.exception(seconds) if seconds else self._request.exception()
        except TimeoutError:
            raise CollectiveTimeout(
                f"wait: the call has not finished within {seconds:g} s. It goes on until the "
                "group's timeout, so leave its tensors alone, or wait again."
            ) from None
        if self._completion:
            self._completion.finish()
        if self.recorded is not self._request:
            self.recorded.result()
        if self._is_registered:
            self._is_registered = False
            for tensor in self.outputs:
                torch.ops._c10d_functional.wait_tensor(tensor)  # which unregisters it
        if error:
            raise for_torch(error)
        return True

    def is_completed(self) -> bool:
        if (is_done := self._request.done()) and self._completion:
            self._completion.finish()
        return is_done

    def exception(self) -> BaseException | None:
        error = self._request.exception() if self._request.done() else None
        return error and for_torch(error)

    def _source_rank(self) -> int | None:
        return self._request.src  # type: ignore[attr-defined, no-any-return]

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None:
            # C++ takes what set_exception stores for a result. It sees only a callback's error.
            ended = self._new_future()
            self._future = ended.then(lambda _: self._outcome())
            self._completion = Completion(self._request, self._turn, ended)
            if _is_reducer(sys._getframe().f_back):
                # It waits for this at the end of the pass, deaf to Ctrl-C and to deadlocks.
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(self._completion.finish)
        return self._future

    def _outcome(self) -> list[Tensor]:
        if error := self._request.exception():
            raise for_torch(error)
        return self.outputs


def _is_reducer(caller: FrameType | None) -> bool:
    """Whether the caller is DistributedDataParallel's C++, in a backward pass inside no other."""
    if caller is None or caller.f_code is not _RUN_BACKWARD:
        return False
    while caller := caller.f_back:
        if caller.f_code is _RUN_BACKWARD:
            return False
    return True
