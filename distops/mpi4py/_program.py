"""Running the program that follows `python -m mpi4py` or `python -m mpi4py.futures`."""

import io
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

USAGE = "(script.py | -m module | -c code | -) [ARGS ...]"


def check(words: Sequence[str]) -> None:
    if not words or (words[0] in ("-m", "-c") and len(words) < 2):
        raise ValueError("name a script, a module after -m, or code after -c")
    if words[0] not in ("-m", "-c", "-") and not os.path.exists(words[0]):
        raise ValueError(f"there is no {'option' if words[0][:1] == '-' else 'file'} {words[0]!r}")


def run(words: Sequence[str], name: str = "__main__", given: Mapping[str, Any] = {}) -> None:
    """Run it as the module `name`, which is also `__main__`, with the globals `given`.

    Unlike with runpy the module stays, so that its functions can be pickled after its last line.
    """
    main = ModuleType(name)
    first, *rest = words
    code: str | CodeType
    if first in ("-c", "-"):
        code = rest.pop(0) if first == "-c" else sys.stdin.read()
    elif first == "-m":
        code = _load(main, _spec_of(rest.pop(0)))
        first = main.__file__ or first
    elif folder := pkgutil.get_importer(first):  # a directory or a zip file
        sys.path.insert(0, first)
        code = _load(main, folder.find_spec("__main__") or _missing(f"__main__ in {first}"))
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(first))
        main.__file__ = os.path.abspath(first)
        with io.open_code(first) as file:
            code = compile(file.read(), main.__file__, "exec")
    sys.argv[:] = first, *rest
    sys.modules["__main__"] = sys.modules[name] = main
    vars(main).update(given)
    exec(code, vars(main))


def _spec_of(name: str) -> Any:
    spec = find_spec(name) or _missing(name)
    return spec if spec.submodule_search_locations is None else _spec_of(f"{name}.__main__")


def _missing(name: str) -> Any:
    raise ModuleNotFoundError(f"there is no module {name} to run")


def _load(main: ModuleType, spec: Any) -> CodeType:
    vars(main).update(
        __spec__=spec, __loader__=spec.loader, __package__=spec.parent, __file__=spec.origin
    )
    code: CodeType = spec.loader.get_code(spec.name)
    return code
