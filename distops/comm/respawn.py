"""Ending a rank whose Pool would replace a refused worker for ever, and never tell its owner."""

import os
import signal
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from distops import ancestors, job
from distops.origin import Origin

_PAUSE_SECONDS = 0.05


def watch(refusal: Exception) -> None:
    """End the rank if this is its Pool's worker, and fails to start after `refusal`."""
    if sys.gettrace() is _ignore or (frame := _starting_frame()) is None:
        return
    if (rank_pid := Origin().rank_pid()) == os.getpid():
        return
    tracers = sys.gettrace(), frame.f_trace

    # The program may catch the refusal. The frame's next event tells, as it would a debugger: no
    # exit handler runs in all of multiprocessing's kinds of worker.
    def resume(frame: FrameType, event: str, detail: Any) -> None:
        sys.settrace(tracers[0])
        frame.f_trace = tracers[1]
        if event == "exception":
            _end_rank(rank_pid, refusal, detail[1])

    frame.f_trace = resume
    sys.settrace(_ignore)


def _ignore(*event: object) -> None:
    """Traces no new frame. Without some such function, no frame's own is called."""


def _starting_frame() -> FrameType | None:
    """Return the frame of a Pool's worker that is importing the script or in its initializer."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or "PoolWorker" not in multiprocessing.current_process().name:
        return None
    import traceback

    frames = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") in ("multiprocessing.pool", "multiprocessing.spawn")
    ]
    # Pool offers no way to ask, but it counts its `completed` tasks once it has begun.
    if not frames or any("completed" in frame.f_locals for frame in frames):
        return None
    return frames[0]


def _end_rank(pid: int, refusal: Exception, error: BaseException) -> None:
    import traceback

    def is_running() -> bool:
        return any(process.pid == pid for process in ancestors.lineage()[1:])

    cause = "" if error is refusal else f"distops: {refusal}\n"
    print(
        f"{''.join(traceback.format_exception(error))}{cause}"
        "distops: ending the rank, whose Pool would start this worker again for ever.",
        file=sys.stderr,
        flush=True,
    )
    with suppress(ProcessLookupError):
        for sig in (signal.SIGTERM, signal.SIGKILL):
            if is_running():
                os.kill(pid, sig)
            deadline = time.monotonic() + job.GRACE_SECONDS
            while is_running() and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
