"""`MPI.pickle`, by which a program chooses how its objects travel."""

import os
import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from distops.MPI.buffers import buffer

__all__ = ["Pickle", "pickle"]

_PROTOCOL = int(os.environ.get("MPI4PY_PICKLE_PROTOCOL") or standard.HIGHEST_PROTOCOL)
_THRESHOLD = int(os.environ.get("MPI4PY_PICKLE_THRESHOLD") or 256 << 10)


class Pickle:
    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Callable[..., bytes] = dumps or standard.dumps
        self._loads: Callable[..., Any] = loads or standard.loads
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_default = protocol is None and self._dumps is standard.dumps
        self._protocol = _PROTOCOL if is_default else protocol

    @property
    def THRESHOLD(self) -> int:
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD if threshold is None else threshold

    def _is_standard(self) -> bool:
        return self._dumps is standard.dumps and self._loads is standard.loads

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        if not len(data):  # an empty buffer message
            return None
        return self._loads(data if self._loads is standard.loads else bytes(data))

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        apart: list[buffer] = []

        def stays_inside(part: standard.PickleBuffer) -> bool:
            if is_apart := part.raw().nbytes >= self._threshold:
                apart.append(buffer.frombuffer(part.raw()))
            return not is_apart

        return self._dumps(obj, max(self._protocol or 5, 5), buffer_callback=stays_inside), apart

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


pickle = Pickle()
