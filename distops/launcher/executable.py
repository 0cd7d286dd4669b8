"""Finding the program of `distops run --no-python`, and seeing that the system can start it."""

import os
import shutil
from collections.abc import Mapping

_FIRST_LINE_BYTES = 256  # as much as Linux reads


def find(name: str, directory: str, environment: Mapping[str, str]) -> str:
    """Return the absolute path of `name` for ranks that run in `directory`, or raise ValueError.

    As in a shell, a name without a slash is on PATH. Failing that, it is in `directory`.
    """
    # Not resolved or normalised: a virtual environment's python is a link, and goes by its path.
    directory = os.path.join(os.getcwd(), directory)
    folders = [] if os.sep in name else os.get_exec_path({**os.environ, **environment})
    places = [os.path.join(directory, folder, name) for folder in [*folders, ""]]
    if path := next(filter(shutil.which, places), None):
        _check_interpreter(path, directory)
        return path
    if path := next(filter(os.path.isfile, places), None):
        raise ValueError(
            f"{path} is not executable. Run chmod +x on it, or leave --no-python out if it is a "
            "Python script."
        )
    where = f"on PATH or in {directory}" if folders else f"at {places[0]}"
    raise ValueError(
        f"there is no program {name!r} {where}. With --no-python the command's first word names "
        "an executable file."
    )


def _check_interpreter(path: str, directory: str) -> None:
    """execve's own errors mislead: a missing interpreter reads as if the script were missing."""
    if not os.access(path, os.R_OK):
        return  # a binary need not be readable
    with open(path, "rb") as file:
        head = file.read(_FIRST_LINE_BYTES)
    if b"\0" in head and not head.startswith(b"#!"):
        return
    line = head.partition(b"\n")[0]
    if not line.startswith(b"#!") or not (words := line[2:].split()):
        raise ValueError(
            f"{path} does not start with its interpreter. Add a line such as #!/bin/sh"
        )
    if line.endswith(b"\r"):
        raise ValueError(f"{path} has Windows line ends, which break its #! line. Save it with LF.")
    interpreter = os.fsdecode(words[0])
    if not shutil.which(os.path.join(directory, interpreter)):
        raise ValueError(f"{path} needs {interpreter!r}, which is no program. Mend its #! line.")
