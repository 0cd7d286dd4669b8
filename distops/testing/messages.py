"""What pytest's own process and its ranks say to each other, pickled."""

import signal
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from distops.testing.marks import Settings

STACK_SIGNAL = signal.SIGRTMAX  # makes a rank print its stack; tests are unlikely to use it
START_SECONDS = 120.0  # for a rank to start and import a test's file, apart from its timeout


class Invocation(NamedTuple):
    """The first message to a rank."""

    arguments: list[str]
    temporary: Path  # holds each rank's own base directory


class Position(NamedTuple):
    """Finds a test whose id differs by rank, as mpiexec would pair it: by its place in the file."""

    checksum: int  # of all ids in the file
    total: int
    number: int


class Address(NamedTuple):
    file: Path
    nodeid: str
    position: Position | None = None


ADDRESS = pytest.StashKey[Address]()  # of a test that only the ranks have collected


def address_of(item: pytest.Item) -> Address:
    if ADDRESS in item.stash:
        return item.stash[ADDRESS]
    file = next((it for it in item.iter_parents() if isinstance(it, pytest.File)), item)
    # Not the item's own id, to which xdist adds its group.
    return Address(file.path, f"{(item.parent or file).nodeid}::{item.name}")


class Task(NamedTuple):
    """Run a test. `None` in its place ends the rank."""

    test: Address
    following: Address | None  # tells which fixtures of wider scope to keep
    settings: Settings
    tmp_path: Path


class Listing(NamedTuple):
    """Import a file, and answer with `Listed`."""

    file: Path
    collector: str  # the name of its class, since a file may have doctests too


class Described(NamedTuple):
    address: Address
    names: list[str]  # of its classes, and its own
    place: tuple[str, int | None, str]  # as `reportinfo` gives it
    marks: list[tuple[str, tuple[object, ...], dict[str, object]]]
    keywords: set[str]
    settings: Settings | TypeError | ValueError


class Listed(NamedTuple):
    tests: list[Described]
    skip: tuple[str, int, str] | None  # where and why, if the whole file is skipped


class Started(NamedTuple):
    """The rank has joined the test's communicator."""


class Phase(NamedTuple):
    """The rank has finished setup, call or teardown."""

    report: dict[str, Any]
    is_secondary: bool  # as `errors.is_secondary` says of what it raised
    is_mismatch: bool


class Warned(NamedTuple):
    text: str
    category: type[Warning]
    filename: str
    lineno: int


class Struck(NamedTuple):
    """The test has killed or frozen the rank on purpose."""


class Finished(NamedTuple):
    """The rank has closed the test's communicator and waits for a task."""

    is_spent: bool  # MPI has been finalised, or a communicator that outlives the test is broken
