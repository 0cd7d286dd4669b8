"""Pickling functions for processes that share nothing with this one but its import path."""

import io
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

Hook = Callable[[Any], Any] | None

_registry_lock = threading.Lock()  # cloudpickle keeps one list of by-value modules per process


def _can_be_imported(module: ModuleType) -> bool:
    """Tell whether a new process could import `module` by name, as it cannot most test files."""
    if getattr(module.__spec__, "_initializing", False):
        return False  # the import is what called `spawn`, and would call it again
    package = module.__name__.partition(".")[0]
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == getattr(
        getattr(sys.modules.get(package), "__spec__", None), "origin", spec.origin
    )


def _code_in_file(file: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=file)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffer_callback: Hook, reducer: Hook) -> None:
        super().__init__(file, buffer_callback=buffer_callback)
        self.reducer = reducer
        self.seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self.by_value: list[ModuleType] = []

    def reducer_override(self, value: object) -> Any:
        if self.reducer and (reduced := self.reducer(value)) is not NotImplemented:
            return reduced
        if isinstance(value, CodeType):  # cloudpickle 3.1.3 drops the file that tracebacks name
            return _code_in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if isinstance(value, FunctionType | type) and value.__module__ not in self.seen:
            self.seen.add(value.__module__)
            module = sys.modules.get(value.__module__)
            if module and hasattr(module, "__file__") and not _can_be_imported(module):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        return super().reducer_override(value)


def dumps(value: object, buffer_callback: Hook = None, reducer: Hook = None) -> bytes:
    """Pickle `value`, with the code of whatever the ranks could not import.

    `reducer` is as a pickler's `reducer_override`.
    """
    file = io.BytesIO()
    with _registry_lock:
        pickler = _Pickler(file, buffer_callback, reducer)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
