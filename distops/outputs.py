"""The rule of every output option: it replaces only a file of its own kind.

A forgotten value (`--trace train.py config.yaml`) or a slip of completion must not cost a file.
Call `check_output` before the work, and write through `open_output` after it.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

_HEAD_BYTES = 4096

_Path = str | os.PathLike[str]


class OutputError(OSError):
    """An output cannot be written, or would destroy another file."""


class Kind(NamedTuple):
    name: str  # as in "it is not a trace"
    matches: Callable[[BinaryIO], bool]  # given a file that is not empty, and may be cut short


def _json_that_starts(keys: bytes) -> Callable[[BinaryIO], bool]:
    def matches(file: BinaryIO) -> bool:
        # The first keys, without spaces or values.
        head = re.sub(rb'(?<=:)\s*(?:"\w*"?|\d+)|\s', b"", file.read(_HEAD_BYTES))
        return head.startswith(keys) or (keys.startswith(head) and not file.read(1))

    return matches


def _is_npz(file: BinaryIO) -> bool:
    from zipfile import BadZipFile, ZipFile  # slow to import

    head = file.read(_HEAD_BYTES)
    if not b"PK".startswith(head[:2]):
        return False
    try:
        with ZipFile(file) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (BadZipFile, NotImplementedError, ValueError):
        # Without the list at its end, go by the first member, whose name follows 30 bytes.
        name_end = 30 + int.from_bytes(head[26:28], "little")
        is_zip = b"PK\3\4".startswith(head[:4])
        return is_zip and (len(head) < name_end or head[:name_end].endswith(b".npy"))


def _is_log(file: BinaryIO) -> bool:
    """Ranks may print anything, so a log is told by having no other name than a log's."""
    name = os.path.basename(os.path.realpath(file.name))
    return os.fstat(file.fileno()).st_nlink == 1 and bool(re.fullmatch(r"rank\d+\.(out|err)", name))


TRACE = Kind("a trace", _json_that_starts(b'{"traceEvents":['))
RESULTS = Kind(
    "a result of distops bench", _json_that_starts(b'{"collective":,"ranks":,"hardware"')
)
NPZ = Kind("an .npz file", _is_npz)
LOG = Kind("a log, but a link to another file", _is_log)


def check_output(path: _Path, kind: Kind, option: str, *, inputs: Iterable[_Path] = ()) -> None:
    """Raise OutputError unless `option` may write `path`. This creates and changes nothing.

    `inputs` are the command's other files, which are kept whatever they hold.
    """
    path = os.fspath(path)
    try:
        objection = _objection(path, kind, inputs)
    except OSError as error:
        objection = f"it cannot be written ({error.strerror}). Name another file."
    if objection:
        raise OutputError(f"{option} cannot use {path!r}: {objection}")


def open_output(path: _Path, kind: Kind, option: str) -> BinaryIO:
    """Open `path` to replace it. It is checked again, as it may have changed during the work."""
    check_output(path, kind, option)
    if (stream := _standard_stream(path)) is None:
        return open(path, "wb")
    # To open /dev/stdout anew would empty the file that it is redirected to.
    sys.stdout.flush()
    return open(os.dup(stream), "wb")


def _objection(path: str, kind: Kind, inputs: Iterable[_Path]) -> str | None:
    if not os.path.basename(path) or os.path.isdir(path):
        return "it needs the name of a file, not of a directory."
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = None
    if status and stat.S_ISBLK(status.st_mode):
        return "it is a disk. Name a file."
    if status and not stat.S_ISREG(status.st_mode):
        return None  # a device or a pipe, whose reader would take our opening it for the output
    if any(_is_same(path, other) for other in inputs):
        return "the command has another use for that file. Choose another name."
    if not status:
        return _objection_to_new(path)
    if kind is not LOG and _standard_stream(path) is not None:
        return None  # `open_output` adds to it
    with open(path, "r+b") as file:
        if status.st_size and not kind.matches(file):
            return f"it exists and is not {kind.name}. Choose another name, or remove it first."
    return None


def _is_same(path: _Path, other: _Path) -> bool:
    try:
        return os.path.samefile(path, other)
    except OSError:  # one of them is yet to be written
        return os.path.realpath(path) == os.path.realpath(other)


def _objection_to_new(path: str) -> str | None:
    from tempfile import TemporaryFile  # slow to import

    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        return f"there is no directory {folder!r}. Create it first."
    TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    return None


def _standard_stream(path: _Path) -> int | None:
    """Return 1 or 2 if `path` is where that descriptor leads."""
    for stream in (1, 2):
        try:
            if os.path.samestat(os.stat(path), os.fstat(stream)):
                return stream
        except OSError:  # the file is new, or the stream is closed
            continue
    return None
