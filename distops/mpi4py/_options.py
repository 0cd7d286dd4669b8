"""`mpi4py.rc`: what a program chooses before it imports `MPI`."""

import os
import warnings
from typing import Any

_DEFAULTS: dict[str, Any] = {
    "initialize": True,
    "threads": True,
    "thread_level": "multiple",
    "finalize": None,
    "errors": "exception",
    # These choose among mpi4py's algorithms, and change no result here.
    "fast_reduce": True,
    "recv_mprobe": True,
    "irecv_bufsz": 32768,
}
_LEVELS = ("single", "funneled", "serialized", "multiple")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "0"), False),
}


def _understood(name: str, value: object) -> object:
    text = str(value).lower()
    if name == "errors" and text in ("default", "abort", "fatal"):
        raise NotImplementedError(
            f"mpi4py.rc.errors is {value!r}, but distops always raises its errors, and one that is "
            "not caught ends the job. Leave the option out, or run it with `distops run --mpi`."
        )
    if name == "irecv_bufsz":
        if text.isdecimal():
            return int(text)
    elif name == "thread_level":
        if text in _LEVELS:
            return text
    elif name != "errors" and text in _FLAGS:
        return _FLAGS[text]
    if text != str(default := _DEFAULTS[name]).lower():
        message = f"mpi4py.rc.{name} cannot be {value!r}, and is taken to be {default!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return default


class Options:
    """Set them as attributes, or in a call. A variable such as MPI4PY_RC_THREADS overrides one."""

    def __init__(self) -> None:
        vars(self)["_chosen"] = dict(_DEFAULTS)
        self(errors=self.errors)  # refuses its variable now, since nothing else will read it

    def __call__(self, **options: object) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _DEFAULTS:
            raise TypeError(f"mpi4py.rc has no option {name!r}. It has: {', '.join(_DEFAULTS)}.")
        self._chosen[name] = _understood(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"mpi4py.rc has no option {name!r}")
        if name == "thread_level" and not self.threads:
            return "single"
        if (text := os.environ.get(f"MPI4PY_RC_{name.upper()}")) is not None:
            return _understood(name, text)
        return self._chosen[name]

    def __dir__(self) -> list[str]:
        return list(_DEFAULTS)

    def __repr__(self) -> str:
        return "<mpi4py.rc>"
