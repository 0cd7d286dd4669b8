"""Another name of `distops.MPI`."""

import sys
from typing import TYPE_CHECKING

from distops import MPI as _MPI

if TYPE_CHECKING:
    from distops.MPI import *  # noqa: F403

sys.modules[__name__] = _MPI
# `from mpi4py import MPI` asks by the package's own name, and libraries look for the other.
if sys.modules.get("mpi4py") is sys.modules["distops.mpi4py"]:
    sys.modules["mpi4py.MPI"] = _MPI
