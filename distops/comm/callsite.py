import sys
from contextvars import ContextVar
from types import FrameType

# Set in the thread that runs a submitted call, whose own frames say nothing of the user's code.
submitted_at: ContextVar[str] = ContextVar("submitted_at", default="")

# PyTorch stands between its users and the backend, with the decorators that it wraps calls in.
_LIBRARIES = frozenset({"distops", "torch", "contextlib", "typing_extensions", "warnings"})


def call_site() -> str:
    """Return "file:line" of the nearest frame of the user's, or of the `submit` being run."""
    if site := submitted_at.get():
        return site
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
