"""Communicators whose objects' large arrays travel from where they lie, as distops' own do."""

from typing import Any

from distops import MPI
from distops.comm import objects

__all__ = ["ANY_SOURCE", "ANY_TAG", "PROC_NULL", "Comm", "Intercomm", "Intracomm", "Message"]
__all__ += ["Pickle", "Request", "Status", "pickle"]

ANY_SOURCE, ANY_TAG, PROC_NULL = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
Message, Pickle, Request, Status = MPI.Message, MPI.Pickle, MPI.Request, MPI.Status

pickle = Pickle()


class Comm(MPI.Comm):
    __slots__ = ()

    @staticmethod
    def _dumps(obj: Any) -> Any:
        return objects.dumps(obj) if pickle._is_standard() else pickle.dumps(obj)

    @staticmethod
    def _loads(data: Any) -> Any:
        return objects.loads(data) if pickle._is_standard() else pickle.loads(data)

    def _own_copy(self, pickled: Any) -> Any:
        return objects.loads_parts(pickled) if isinstance(pickled, list) else self._loads(pickled)


class Intracomm(Comm, MPI.Intracomm):
    __slots__ = ()


class Intercomm(Comm, MPI.Intercomm):
    __slots__ = ()
