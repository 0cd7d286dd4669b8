"""Taking turns. The rest of mpi4py's module needs windows."""

from typing import Self

from distops import MPI


class Sequential:
    """The ranks run the block one after another, in rank order."""

    def __init__(self, comm: MPI.Intracomm, tag: int = 0) -> None:
        self.comm, self.tag = comm, int(tag)

    def begin(self) -> None:
        if self.comm.rank > 0:
            self.comm.Recv(bytearray(), self.comm.rank - 1, self.tag)

    def end(self) -> None:
        if self.comm.rank < self.comm.size - 1:
            self.comm.Send(b"", self.comm.rank + 1, self.tag)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class _OverWindows:
    def __init__(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError(
            f"mpi4py.util.sync.{type(self).__name__} needs MPI.Win, which distops lacks: run it "
            "with `distops run --mpi`"
        )


class Counter(_OverWindows): ...


class Mutex(_OverWindows): ...


class Condition(_OverWindows): ...


class Semaphore(_OverWindows): ...
