"""Fast collectives for Python that give the same bits on every rank and never hang."""

from importlib import import_module
from typing import TYPE_CHECKING

from distops.enums import (
    ANY_SOURCE,
    ANY_TAG,
    ActivationType,
    CollectiveOperation,
    DataType,
    ElementWiseOperation,
    GatherMode,
    MatrixOperation,
    ReduceExtremeOperation,
    ReduceOperation,
    SampleMode,
    TopKOperation,
    UnaryOperation,
)
from distops.errors import (
    BackendUnavailable,
    CollectiveTimeout,
    DeadlockError,
    DistopsError,
    MismatchError,
    PeerLostError,
    RankError,
)
from distops.origin import Origin as _Origin

__version__ = "0.1.0"

_Origin().claim()  # now, so that a child that is started before init() is not taken for the rank

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "ActivationType",
    "BackendUnavailable",
    "CollectiveOperation",
    "CollectiveTimeout",
    "Communicator",
    "DataType",
    "DeadlockError",
    "DistopsError",
    "ElementWiseOperation",
    "GatherMode",
    "MatrixOperation",
    "MismatchError",
    "Network",
    "PeerLostError",
    "RankError",
    "ReduceDescriptor",
    "ReduceExtremeOperation",
    "ReduceOperation",
    "SampleMode",
    "TopKOperation",
    "UnaryOperation",
    "connect",
    "elementwise",
    "from_mpi",
    "init",
    "matrix_multiply",
    "reduce",
    "reduce_extreme",
    "spawn",
]

if TYPE_CHECKING:
    from distops.comm.communicator import Communicator
    from distops.comm.world import connect, from_mpi, init
    from distops.kernels.descriptor import ReduceDescriptor
    from distops.kernels.elementwise import elementwise
    from distops.kernels.extreme import reduce_extreme
    from distops.kernels.matmul import matrix_multiply
    from distops.kernels.reduce import reduce
    from distops.launcher.spawn import spawn
    from distops.network import Network
else:
    # Loaded on first use, so that the launcher and the pytest plugin do not pay for NumPy.
    _HOMES = {
        "Communicator": "distops.comm.communicator",
        "Network": "distops.network",
        "ReduceDescriptor": "distops.kernels.descriptor",
        "connect": "distops.comm.world",
        "elementwise": "distops.kernels.elementwise",
        "from_mpi": "distops.comm.world",
        "init": "distops.comm.world",
        "matrix_multiply": "distops.kernels.matmul",
        "reduce": "distops.kernels.reduce",
        "reduce_extreme": "distops.kernels.extreme",
        "spawn": "distops.launcher.spawn",
    }

    def __getattr__(name: str) -> object:
        if name == "MPI":  # not in __all__, since importing it joins the job
            return import_module("distops.MPI")
        if name not in _HOMES:
            raise AttributeError(f"module 'distops' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
