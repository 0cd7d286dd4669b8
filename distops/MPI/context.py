"""What the handles of one communicator share."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

from distops.comm import extension, shutdown
from distops.comm.communicator import Communicator
from distops.errors import DistopsError
from distops.MPI import environment
from distops.MPI.attributes import Attributes
from distops.MPI.environment import SendBuffer
from distops.MPI.errors import ERR_COMM, ERRORS_RETURN, Errhandler, Exception, null_handle, retype
from distops.MPI.handles import Handle


def abort(code: int) -> NoReturn:
    shutdown.abort(code % 256 or int(code != 0), None)


class ErrorRule:
    """It is told of the errors of a communicator, which it must not keep alive."""

    def __init__(self, handler: Errhandler) -> None:
        self.handler = handler

    def __call__(self, error: BaseException) -> None:
        if type(error) is DistopsError and "is closed" in str(error):
            cause = "MPI.Finalize()" if environment.Is_finalized() else "its Free()"
            error.args = (f"{str(error).partition(':')[0]}: the communicator ended with {cause}.",)
        retype(error)
        if isinstance(error, Exception) and self.handler != ERRORS_RETURN:
            import traceback

            traceback.print_stack()
            traceback.print_exception(error, limit=0)
            abort(error.error_class)


class Context:
    name = ""
    native: Communicator | None = None
    pending: Callable[[str], Communicator] | None = None  # gives `native`, for a call of that name
    grid: tuple[list[int], list[bool]] | None = None  # a Cartesian one's dims and periods

    def __init__(self, ranks: Sequence[int], rank: int, rule: ErrorRule) -> None:
        self.ranks, self.rank, self.rule = ranks, rank, rule

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes()

    @cached_property
    def hints(self) -> dict[str, str]:
        return {}

    @cached_property
    def send_buffer(self) -> SendBuffer:
        return SendBuffer()

    def adopt(self, native: Communicator) -> Communicator:
        extension.serve(native, self.rule)
        self.native, self.pending = native, None
        return native


class CommBase:
    """The part of `Comm` that its calls need. The core reads `_mpi_native`."""

    __slots__ = ("_mpi_context", "_mpi_native")
    _mpi_context: Context | None
    _mpi_native: Communicator | None

    def _live(self, call: str) -> Context:
        if self._mpi_context is None:
            assert isinstance(self, Handle)
            raise null_handle(ERR_COMM, call, self)
        return self._mpi_context

    def _connect(self, call: str) -> Communicator:
        if self._mpi_native is None:
            context = self._live(call)
            if pending := context.pending:
                environment.check_running(call)
                context.adopt(pending(call))
            self._mpi_native = context.native
        assert self._mpi_native is not None
        return self._mpi_native

    def _compose(self, call: str, composite: Callable[..., Any], *arguments: Any) -> Any:
        return extension.run(self._mpi_native or self._connect(call), call, composite, *arguments)

    def _copy(self) -> "CommBase":
        """Return a handle that outlasts this one's `Free`."""
        copy = object.__new__(type(self))
        copy._mpi_context, copy._mpi_native = self._mpi_context, self._mpi_native
        return copy
