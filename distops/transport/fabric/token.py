"""The secret that a job's ranks must all know."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from distops.errors import BackendUnavailable

VARIABLE = "DISTOPS_TOKEN"
CURE = f"Where the hosts share no home folder, set {VARIABLE} to the same secret on all."


def given() -> bytes | None:
    """Return the one that the user has set. A file's last newline often comes along with it."""
    return os.fsencode(os.environ.get(VARIABLE, "")).strip() or None


def find() -> bytes:
    return given() or from_home()


def new() -> str:
    return secrets.token_hex(32)


def from_home() -> bytes:
    path = Path("~/.distops/token")
    try:
        path = path.expanduser()
        if not path.exists():
            _create(path)
        status, token = path.stat(), path.read_bytes().strip()
    except (OSError, RuntimeError) as error:
        raise BackendUnavailable(
            f"the job's token cannot be kept in {path} ({error}). Set {VARIABLE} to the same "
            "secret on all hosts."
        ) from None
    if status.st_mode & 0o077 or not token:
        problem = "is open to other users" if token else "is empty"
        raise BackendUnavailable(
            f"the job's token, {path}, {problem}. Delete it, and the next job makes a new one."
        )
    return token


def _create(path: Path) -> None:
    """Ranks race for it, also over NFS. A link shows the file whole, and only the first counts."""
    path.parent.mkdir(0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        print(new(), file=file, flush=True)
        with suppress(FileExistsError):
            os.link(file.name, path)
