import enum
from collections.abc import Sequence
from typing import Any

from distops.arrays import Array

STREAM_BYTES: int

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def threads() -> int: ...
def set_threads(count: int, /) -> None: ...
def thresholds(size: int, /) -> list[int]: ...
def digest(text: bytes, /) -> int: ...
def segment_bytes(size: int, /) -> int: ...

class Fault(enum.Enum):
    LOST = 1
    TIMEOUT = 2
    ABANDONED = 3
    ABORTED = 4

class Presence(enum.Enum):
    EXPECTED = 0
    ATTACHED = 1
    CLOSED = 2
    DEAD = 3

class Failure:
    fault: Fault
    witness: int
    waited: float
    culprits: list[int]

class Activity:
    call: str
    seconds_ago: float

class Channel:
    timeout: float
    crowded: bool
    def __init__(self, fd: int, rank: int, size: int, /) -> None: ...
    def fail(self, fault: Fault, culprits: Sequence[int], /) -> None: ...
    def failure(self) -> Failure | None: ...
    def presence(self, rank: int, /) -> Presence: ...
    def inherited_by_fork(self) -> bool: ...
    def enter(self, call: str, /) -> None: ...
    def activity(self, rank: int, /) -> Activity: ...
    def answer_roll_call(self, number: int, /) -> None: ...
    def roll_call(self, rank: int, /) -> int: ...
    def close(self) -> None: ...
    def agree(self, signature: bytes, note: bytes, notes: list[bytes], /) -> bool | None: ...
    def allreduce(
        self, signature: bytes, src: Array, dst: Array, dtype: int, op: int, /
    ) -> bool | None: ...
    def scan(
        self, signature: bytes, src: Array, dst: Array, dtype: int, op: int, ranks: int, /
    ) -> bool | None: ...
    def reduce_scatter(
        self,
        signature: bytes,
        src: Array,
        dst: Array,
        dtype: int,
        op: int,
        counts: Sequence[int],
        /,
    ) -> bool | None: ...
    def allgather(
        self, signature: bytes, src: Array | None, dst: Array | None, counts: Sequence[int], /
    ) -> bool | None: ...
    def alltoall(
        self,
        signature: bytes,
        src: Array | None,
        sent: Sequence[int],
        dst: Array,
        received: Sequence[int],
        /,
    ) -> bool | None: ...

class Gate:
    def enter(self) -> bool: ...
    def leave(self) -> None: ...

class Express:
    def __init__(self, channel: Channel, gate: Gate, ops: dict[object, int], /) -> None: ...
    def __getattr__(self, collective: str) -> Any: ...

# Each kernel's entries are bound in csrc/python, and called only by its module in kernels/.
Reductions: Any
Elementwise: Any
Matmul: Any
