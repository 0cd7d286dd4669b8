"""Testing distributed code: a pytest plugin, an assertion across ranks, and planned faults."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["assert_same", "delay", "freeze", "kill"]

if TYPE_CHECKING:
    from distops.testing.faults import delay, freeze, kill
    from distops.testing.same import assert_same
else:
    # Loaded on first use: they need NumPy, and pytest imports this package in every suite.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'distops.testing' has no attribute {name!r}")
        home = "same" if name == "assert_same" else "faults"
        return getattr(import_module(f"distops.testing.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
