"""What PyTorch gets back from a call."""

from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distops.torch.errors import CollectiveTimeout, for_torch


class Finished(dist.Work):  # type: ignore[misc]
    """A call that was made in the caller's thread, and succeeded."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class Submitted(dist.Work):  # type: ignore[misc]
    """A call in the background. Its outputs are the future's, unless they are given."""

    def __init__(self, future: Future[Any], outputs: list[Tensor] | None, request: Any) -> None:
        super().__init__()
        self._future, self._outputs, self._request = future, outputs, request

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # zero is PyTorch's "no limit"
        try:
            error = self._future.exception(seconds)
        except TimeoutError:
            raise CollectiveTimeout(
                f"wait: the call has not finished within {seconds:g} s. It goes on until the "
                "group's timeout, so leave its tensors alone, or wait again."
            ) from None
        if error:
            raise for_torch(error)
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        error = self._future.exception() if self._future.done() else None
        return error and for_torch(error)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._future.result() if self._outputs is None else self._outputs

    def _source_rank(self) -> int | None:
        return self._request.src  # type: ignore[no-any-return]

    source_rank = _source_rank

    def get_future(self) -> Any:
        # C++ takes what Future.set_exception stores for a result. It sees only a callback's error.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._future.add_done_callback(lambda _: ended.set_result(None))
        return future
