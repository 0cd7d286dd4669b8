"""How a timed call gets its input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Call = Callable[[], Any]


@dataclass(slots=True)
class Slot:
    x: Any  # the next call's input, which is replaced only if the form is `renewed`
    most: int  # the elements that a rank's input can hold
