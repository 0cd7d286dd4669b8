"""The seconds that a call waits for a peer."""

import os
from numbers import Real
from typing import Any

DEFAULT_TIMEOUT = 600.0


def as_timeout(seconds: Any, argument: str = "timeout") -> float:
    if not isinstance(seconds, Real) or isinstance(seconds, bool):
        raise TypeError(f"{argument} is {seconds!r}. Pass seconds, or math.inf for no limit.")
    if not float(seconds) > 0:
        raise ValueError(
            f"{argument} is {seconds!r}. Pass seconds above 0, or math.inf for no limit."
        )
    return float(seconds)


def default_timeout() -> float:
    text = os.environ.get("DISTOPS_TIMEOUT") or DEFAULT_TIMEOUT
    try:
        return as_timeout(float(text))
    except ValueError:
        raise ValueError(f"DISTOPS_TIMEOUT is {text!r}. Set it to seconds above 0.") from None
