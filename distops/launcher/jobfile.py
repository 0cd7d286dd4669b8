"""Job files. Users keep them for years, so a key is never removed and never changes meaning."""

import os
import shlex
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from distops.launcher.settings import check_restarts, check_size, check_timeout, parse_hosts


def _text(value: object, wanted: str = "text in quotes") -> str:
    if not isinstance(value, str):
        raise TypeError(f"it must be {wanted}, not {value!r}")
    if "\0" in value:
        raise ValueError(f"{value!r} holds a NUL character")
    return value


def _path(value: object) -> str:
    if not (path := _text(value, "a path in quotes")):
        raise ValueError("the path is empty. Leave the key out instead")
    return os.path.expanduser(path)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"it must be true or false, without quotes, not {value!r}")
    return value


def _word(value: object) -> str:
    """Integers need no quotes. Floats do, since 3.10 would become 3.1."""
    return str(value) if type(value) is int else _text(value, "text in quotes or an integer")


def _command(value: object) -> list[str]:
    if isinstance(value, list):
        words = list(map(_word, value))
    else:
        words = shlex.split(_text(value, 'a list such as ["train.py", "--epochs", "10"]'))
    if words in ([], ["-m"]):
        raise ValueError('it must name a script, or "-m" and a module')
    return words


def _hosts(value: object) -> dict[str, int]:
    entries = value if isinstance(value, list) else [value]
    return parse_hosts(",".join(_text(entry, 'text such as "a:4,b:4"') for entry in entries))


def _environment(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise TypeError(f'it must be a table such as {{ SEED = "1" }}, not {table!r}')
    variables = {}
    for name, value in table.items():
        if name in _KEYS.keys() - _ALSO_VARIABLES:
            raise ValueError(f"{name} is a key of the job. Move it above [environment]")
        if not name or "=" in _text(name):
            raise ValueError(f"{name!r} cannot name a variable")
        try:
            variables[name] = _word(value)
        except TypeError as error:
            raise TypeError(f"for {name}, {error}") from None
    return variables


_KEYS: dict[str, Callable[[Any], object]] = {
    "command": _command,
    "ranks": check_size,
    "timeout": check_timeout,
    "collective_timeout": check_timeout,
    "restarts": check_restarts,
    "keep_going": _flag,
    "tag_output": _flag,
    "log_dir": _path,
    "trace": _path,
    "mpi": _flag,
    "hosts": _hosts,
    "environment": _environment,
}
# Files from before these keys may use their names for variables.
_ALSO_VARIABLES = {"mpi", "hosts"}
# What other launchers call our keys, which spelling alone would not lead to.
_OTHER_NAMES = {
    **dict.fromkeys(["n", "np", "size", "nproc_per_node", "world_size", "workers"], "ranks"),
    **dict.fromkeys(["script", "module", "args", "program", "cmd"], "command"),
    **dict.fromkeys(["env", "variables"], "environment"),
    **dict.fromkeys(["nodes", "hostfile", "machines"], "hosts"),
    "retries": "restarts",
}


def load(path: str) -> dict[str, Any]:
    """Return the fields of `Settings` that the file sets, or raise ValueError."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"{path}: unknown key {key!r}. {_advice(key)}")
        try:
            fields[key] = _KEYS[key](value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path}: bad value for {key!r}: {error}") from None
    if "command" not in fields:
        raise ValueError(f"{path} has no 'command'. Add one, such as: command = [\"train.py\"]")
    fields["directory"] = os.path.dirname(os.path.abspath(path))
    for key in fields.keys() & {"log_dir", "trace"}:
        fields[key] = os.path.join(fields["directory"], fields[key])
    if seconds := fields.pop("collective_timeout", None):
        fields.setdefault("environment", {})["DISTOPS_TIMEOUT"] = str(seconds)
    return fields


def _advice(key: str) -> str:
    near = get_close_matches(key.lower(), [*_KEYS, *_OTHER_NAMES], n=1)
    guess = f"Did you mean {_OTHER_NAMES.get(near[0], near[0])!r}? " if near else ""
    return f"{guess}The keys are: {', '.join(_KEYS)}."
