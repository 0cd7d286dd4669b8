"""The warning of messages that nobody will receive."""

import warnings

from distops import _core
from distops.errors import DistopsError
from distops.waits.facts import tag_text

_MOST_SHOWN = 5


def find(comm: _core.Communicator) -> str | None:
    """Describe them, for a communicator that is about to close."""
    try:
        if (messages := _core.unreceived(comm)) is None:
            return None
    except DistopsError:  # it is broken, which explains them
        return None
    here, there = messages
    lines = [f"tag {tag_text(tag)} from rank {src}" for src, _, tag, _ in here if tag >= 0]
    lines += (
        f"tag {tag_text(tag)} to rank {dst}, which has left, sent at {site}"
        for dst, _, tag, site in there
        if tag >= 0
    )
    shown = "; ".join(lines[:_MOST_SHOWN]) + "; and more" * (len(lines) > _MOST_SHOWN)
    return f"messages were never received: {shown}." if lines else None


def warn(rank: int, found: str) -> None:
    file, _, line = _core.call_site().partition(" (from ")[0].rpartition(":")
    text = f"close on rank {rank}: {found} Give every send a receive with its tag."
    warnings.warn_explicit(text, RuntimeWarning, file, int(line) if line.isdigit() else 0)
