"""The package around `distops.MPI`, which ranks without MPI get from `import mpi4py`."""

import sys
from typing import NoReturn

from distops.mpi4py._options import Options

__version__ = "4.1.2"  # of the interface; launcher/alias has it for importlib.metadata

__all__ = ["MPI"]

rc = Options()
sys.modules[f"{__name__}.rc"] = rc  # type: ignore[assignment]  # programs `import mpi4py.rc`


def get_config() -> dict[str, str]:
    """Return how the MPI library was built: nothing, as mpi4py's wheels do."""
    return {}


def get_include() -> NoReturn:
    raise NotImplementedError(
        "mpi4py.get_include: distops stands in for mpi4py here, and has no C interface. Build the "
        "extension outside the job, and run it with `distops run --mpi`."
    )


def profile(name: str, *, path: object = None) -> NoReturn:
    raise NotImplementedError(
        f"mpi4py.profile: there is no MPI library for {name!r} to wrap, since distops stands in "
        "for mpi4py here. Use `distops run --trace FILE`, or run it with `distops run --mpi`."
    )
