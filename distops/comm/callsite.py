import sys
from types import FrameType


def call_site() -> str:
    """Return "file:line" of the nearest frame outside distops."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "distops":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
