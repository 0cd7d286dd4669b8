"""Print, as JSON, the public names of the `cupy` that is importable and what each takes.

`list` finds the names. `describe LIBNCCL` looks up those on its standard input.
"""

import ctypes
import inspect
import json
import os
import pkgutil
import re
import sys
from contextlib import suppress

import cupy
import numpy

OWNERS = (
    "cupy",
    "cupyx",
    "cupyx.scipy.special",
    "cupy.cuda",
    "cupy.cuda.runtime",
    "cupy.cuda.nccl",
    "cupy.RawKernel",
)
# A ufunc takes any keyword and checks it later. These are the ones that CuPy documents.
UFUNC = "(*args, out=None, dtype=None, casting=None)"


def parameters_of(function):
    """As they are written in a definition. Cython gives them only in the documentation."""
    if type(function).__name__ in ("ufunc", "_GUFunc"):
        return UFUNC
    name = getattr(function, "__name__", "")
    if found := re.match(rf"\s*(?:\w+\.)?(?:{name}|__init__)(\(.*\))", function.__doc__ or ""):
        return found[1]
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))


def describe(value):
    if isinstance(value, int):
        return value
    if not callable(value) or value is getattr(numpy, getattr(value, "__name__", ""), None):
        return None
    entry = {"positional": [], "keyword": [], "required": 0}
    place = entry["positional"]
    for parameter in re.sub(r"\([^()]*\)", "", parameters_of(value)[1:-1]).split(","):
        words = parameter.partition("=")[0].partition(":")[0].split()
        if words and words[-1] not in ("self", "cls", "/") and "**" not in words[-1]:
            if words[-1].startswith("*"):
                place += ["*"] * (words[-1] != "*")
                place = entry["keyword"]
            else:
                place.append(words[-1])
                entry["required"] += "=" not in parameter
    return entry


def public(path):
    owner = pkgutil.resolve_name(path)
    extra = ["RawModule"] * (owner is cupy)  # loaded on first use
    for name in [*(name for name in dir(owner) if name[0] != "_"), *extra]:
        value = getattr(owner, name)
        is_ours = str(getattr(value, "__module__", "")).startswith("cupy")
        is_imported = inspect.ismodule(value) or (callable(value) and not is_ours)
        if is_imported and (inspect.ismodule(value) or owner is not cupy):
            continue
        yield f"{path}.{name}"
        if inspect.isclass(value) and is_ours:
            yield from public(f"{path}.{name}")


if __name__ == "__main__":
    if sys.argv[1] == "list":
        names = [name for owner in OWNERS for name in public(owner)]
    else:
        ctypes.CDLL(sys.argv[2])
        sys.setdlopenflags(os.RTLD_LAZY)
        names = json.load(sys.stdin)
    surface = {}
    for name in names:
        with suppress(AttributeError):
            surface[name] = describe(pkgutil.resolve_name(name))
    json.dump(surface, sys.stdout)
