"""`distops run --replace-gloo`, which is a folder on PYTHONPATH. See `gloo/sitecustomize.py`."""

import os
from collections.abc import Mapping

_FOLDER = os.path.abspath(os.path.join(__file__, "..", "gloo"))  # as sys.path will spell it


def is_inherited(environment: Mapping[str, str]) -> bool:
    return _FOLDER in environment.get("PYTHONPATH", "").split(os.pathsep)


def variables(environment: Mapping[str, str], is_wanted: bool) -> dict[str, str]:
    """Return what to add to `environment`, which may have the folder from a job around this one."""
    given = environment.get("PYTHONPATH", "")
    theirs = [entry for entry in given.split(os.pathsep) if entry != _FOLDER] if given else []
    path = os.pathsep.join([_FOLDER] * is_wanted + theirs)
    return {} if path == given else {"PYTHONPATH": path}
