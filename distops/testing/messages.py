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


class Address(NamedTuple):
    file: Path
    nodeid: str


def address_of(item: pytest.Item) -> Address:
    file = item.getparent(pytest.Module) or item
    # Not the item's own id, to which xdist adds its group.
    return Address(file.path, f"{(item.parent or file).nodeid}::{item.name}")


class Task(NamedTuple):
    """Run a test. `None` in its place ends the rank."""

    test: Address
    following: Address | None  # tells which fixtures of wider scope to keep
    settings: Settings
    tmp_path: Path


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
