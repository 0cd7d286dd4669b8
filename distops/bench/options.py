"""Types for command-line arguments."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise ArgumentTypeError(f"{text!r} is not a whole number of {lowest} or more.")
        return int(text)

    return parse


def output_file(text: str) -> Path:
    """Refuse a path that has no chance, before the time to fill it has been spent."""
    path = Path(text)
    if path.is_dir():
        raise ArgumentTypeError(f"{text!r} is a directory. Name a file in it.")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no directory {str(path.parent)!r}. Create it first.")
    return path
