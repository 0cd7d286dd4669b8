"""Python stacks: reading faulthandler's, and writing them as tracebacks read."""

import re
import traceback
from collections.abc import Sequence

from distops.waits.facts import Frame

Stacks = Sequence[
    Sequence[Frame]
]  # by thread, the main one last; each with its innermost call last

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"^(?:Current thread|Thread) (0x\w+).*\n", re.MULTILINE)
# The files of our own threads, which are always there and say nothing of the program.
_SERVERS = ("distops/waits/monitor.py", "distops/transport/fabric/control.py")


def parse(dump: str) -> Stacks:
    """Of a thread that two onlookers have had written, the later stack counts."""
    _, *parts = _THREAD.split(dump)
    latest: dict[str, str] = {}
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        latest.pop(name, None)
        latest[name] = text
    threads = (
        [
            (_unescape(file), int(line), _unescape(function))
            for file, line, function in reversed(_FRAME.findall(thread))
        ]
        for thread in latest.values()
    )
    return [frames for frames in threads if frames and not _is_a_server(frames)]


def _is_a_server(frames: Sequence[Frame]) -> bool:
    files = (file for file, _, _ in frames if not file.endswith("/threading.py"))
    return next(files, "").endswith(_SERVERS)


def with_source(stacks: Stacks) -> str:
    threads = [
        "".join(traceback.format_list([traceback.FrameSummary(*frame) for frame in frames]))
        for frames in stacks
    ]
    if len(threads) > 1:
        *others, main = threads
        threads = [
            *(f" In a thread:\n{other}" for other in others),
            f" In the main thread:\n{main}",
        ]
    return "".join(threads).rstrip()


def _unescape(name: str) -> str:
    """faulthandler writes ASCII alone."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))"
    return re.sub(escape, lambda match: chr(int("".join(match.groups("")), 16)), name)
