"""How `import mpi4py` comes to give `distops.mpi4py` in ranks that are started without MPI.

The launcher puts a folder on PYTHONPATH, which a rank's children inherit. Its `mpi4py` calls
`install`, so a program that never imports that loads nothing.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from distops import origin
from distops.errors import DistopsError

VARIABLE = "DISTOPS_MPI4PY"
FOLDER = os.path.abspath(os.path.join(__file__, "..", "launcher", "alias"))  # as sys.path spells it

_NAME, _HOME = "mpi4py", "distops.mpi4py"
# Cython's words when it finds a class of ours where it wants mpi4py's C structure.
_CYTHON = r"mpi4py\.MPI\.\w+ (size changed|has the wrong size|is not a type object)"
_real: dict[str, ModuleType] = {}  # what distops' own transport has imported, while it is hidden


def is_wanted(environment: Mapping[str, str]) -> bool:
    """Tell whether ranks that start with `environment`, and without MPI, get the alias."""
    if (value := environment.get(VARIABLE) or "1") not in ("0", "1"):
        raise DistopsError(
            f"{VARIABLE} is {value!r}. Use 0 to leave the installed mpi4py alone, or else unset it."
        )
    return value == "1"


def import_path(path: Iterable[str], with_alias: bool) -> list[str]:
    return [FOLDER] * with_alias + [entry for entry in path if entry != FOLDER]


def environment_for(inherited: Mapping[str, str], with_alias: bool) -> dict[str, str]:
    """Return the variables of a new job, without what a job around it has added for the alias."""
    stale = origin.imitated(inherited)
    variables = {name: value for name, value in inherited.items() if name not in stale}
    theirs = variables.pop("PYTHONPATH", "")
    if path := import_path(theirs.split(os.pathsep) if theirs else [], with_alias):
        variables["PYTHONPATH"] = os.pathsep.join(path)
    return variables


def applies_here() -> bool:
    """An MPI job that a rank starts inherits the folder too, and must have the real one."""
    return origin.Origin().launcher is origin.DISTOPS and origin.is_without_mpi(os.environ)


def install() -> None:
    """Make `mpi4py` and its submodules other names of ours, from now on."""
    sys.meta_path.insert(0, _FINDER)
    sys.modules[_NAME] = import_module(_HOME)


def real_mpi() -> Any:
    """Return the real `mpi4py.MPI` if it has been imported, and else None."""
    return (_real if _FINDER in sys.meta_path or _real else sys.modules).get(f"{_NAME}.MPI")


@contextmanager
def set_aside() -> Iterator[None]:
    """Let the block import the real mpi4py. The program goes on seeing ours."""
    is_installed = _FINDER in sys.meta_path
    if not is_installed and (_NAME in sys.modules or FOLDER not in sys.path or not applies_here()):
        yield
        return
    ours, path, finders = _take_modules(), sys.path, sys.meta_path
    sys.path, sys.meta_path = import_path(path, False), [it for it in finders if it is not _FINDER]
    sys.modules.update(_real)
    try:
        yield
    finally:
        _real.update(_take_modules())
        sys.modules.update(ours)
        sys.path, sys.meta_path = path, finders


def explain_lone_worlds(size: int) -> str:
    return (
        f"this job of {size} ranks has imported the real mpi4py, and no mpiexec started it, so "
        "each rank's COMM_WORLD has size 1. For one that spans the job, run it over MPI (--mpi), "
        f"or let distops stand in for mpi4py: leave out --no-mpi4py and {VARIABLE}=0, and put no "
        "other mpi4py before it on the import path."
    )


def advice(traceback: str) -> str:
    """Return a line to follow a rank's `traceback`, if an extension in it needs a real MPI."""
    if _FINDER not in sys.meta_path or not re.search(_CYTHON, traceback):
        return ""
    return (
        "This extension needs a C MPI_Comm, and distops, which stands in for mpi4py here, has "
        "none. Run it with `distops run --mpi`, or, if each rank uses the extension alone, with "
        f"--no-mpi4py ({VARIABLE}=0 under spawn and pytest).\n"
    )


def _take_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == _NAME]
    return {name: sys.modules.pop(name) for name in names}


def _home_of(name: str) -> str:
    return _HOME + name.removeprefix(_NAME)


class _Finder:
    """Finds and loads `mpi4py.x` as the very module `distops.mpi4py.x`, never as a second copy."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _NAME:
            return None
        from importlib.util import find_spec

        loader: Any = self
        spec = ModuleSpec(name, loader)
        if (loaded := sys.modules.get(_home_of(name))) is not None:  # `rc` has no spec of its own
            spec.submodule_search_locations = getattr(loaded, "__path__", None)
        elif ours := find_spec(_home_of(name)):
            spec.origin = ours.origin
            spec.submodule_search_locations = ours.submodule_search_locations
        else:
            return None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own blank one serves until `exec_module` replaces it."""

    def exec_module(self, blank: ModuleType) -> None:
        sys.modules[blank.__name__] = import_module(_home_of(blank.__name__))

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        from importlib.util import find_spec

        ours: Any = find_spec(_home_of(name))
        code: CodeType = ours.loader.get_code(ours.name)
        return code


_FINDER = _Finder()
