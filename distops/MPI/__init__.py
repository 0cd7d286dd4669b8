"""mpi4py's `MPI` module over distops' communicator."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from distops.MPI import environment as _environment
from distops.MPI.buffers import *
from distops.MPI.comm import *
from distops.MPI.constants import *
from distops.MPI.datatypes import *
from distops.MPI.dims import *
from distops.MPI.environment import *
from distops.MPI.errors import *
from distops.MPI.groups import *
from distops.MPI.handles import *
from distops.MPI.info import *
from distops.MPI.messages import *
from distops.MPI.ops import *
from distops.MPI.pickling import *
from distops.MPI.refused import *
from distops.MPI.requests import *
from distops.MPI.status import *
from distops.MPI.topologies import *

# Or `from mpi4py.MPI import *` would replace a program's `comm`, `status` and `info` by modules.
if not TYPE_CHECKING:
    __all__ = [
        name
        for name, value in list(vars().items())
        if not name.startswith(("_", "TYPE_CHECKING")) and not isinstance(value, type(_environment))
    ]

    def __getattr__(name: str) -> object:
        if name == "__pyx_capi__":
            raise AttributeError(
                "an extension asks for mpi4py's C interface, __pyx_capi__, which distops.MPI does "
                "not have. Run the job with `distops run --mpi`, or with `--no-mpi4py` if the "
                "extension is only used serially."
            )
        raise AttributeError(f"module 'distops.MPI' has no attribute {name!r}")


_environment.begin()
