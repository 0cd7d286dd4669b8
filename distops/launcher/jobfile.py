"""Job files. Users keep them for years, so a key is never removed and never changes meaning."""

import os
import re
import sys
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from distops.launcher import hostfile, textfile
from distops.launcher.settings import (
    check_grace,
    check_master_addr,
    check_nnodes,
    check_node_rank,
    check_restarts,
    check_timeout,
    check_total,
)
from distops.system.addresses import check_port

MAX_DEPTH = 16  # of brackets, and of the parts of a key. A job needs 2.
_MAX_TEXT_BYTES = 131_000  # Linux passes a program no argument or variable of over 128 KiB
_MAX_REASON = 300  # characters; it may quote a value of any length

# Each alternative matches even if it is left open, so that no text is searched twice.
_STRING_OR_COMMENT = (
    r'"""(?:\\[\s\S]|[^"]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:\\.|[^"\n])*+"?'
    r"|'[^'\n]*'?"
    r"|#.*"
)
_QUOTED = "'[^']*'|\"[^\"]*\""


def _text(value: object, wanted: str = "text in quotes") -> str:
    if not isinstance(value, str):
        raise TypeError(f"it must be {wanted}, not {value!r}")
    if "\0" in value:
        raise ValueError(f"{value!r} holds a NUL character")
    try:
        size = len(os.fsencode(value))
    except UnicodeEncodeError as error:
        raise ValueError(
            f"this locale's encoding, {error.encoding}, cannot pass on {value!a:.80}. Set "
            "PYTHONUTF8=1, or use a UTF-8 locale"
        ) from None
    if size > _MAX_TEXT_BYTES:
        raise ValueError(
            f"a text of {size} bytes is over the limit of {_MAX_TEXT_BYTES}. Put it in a file that "
            "the program reads"
        )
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


def _split(text: str) -> list[str]:
    """Split at spaces outside quotes. Unlike in a shell, a backslash is as any other character."""
    if re.search("['\"]", re.sub(_QUOTED, "", text)):
        raise ValueError(
            'a quote is never closed. Close it, or write a list such as ["train.py", "it\'s"]'
        )
    words = re.findall(rf"(?:{_QUOTED}|[^ \t\r\n])++", text)
    return [re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], word) for word in words]


def _command(value: object) -> list[str]:
    if isinstance(value, list):
        words = list(map(_word, value))
    else:
        words = _split(_text(value, 'a list such as ["train.py", "--epochs", "10"]'))
    if words in ([], ["-m"]):
        raise ValueError('it must name a script, or "-m" and a module')
    return words


def _hosts(value: object) -> str | dict[str, int]:
    """Leave one string, which may name a host file, until the job's directory is known."""
    wanted = 'text such as "a:4,b:4"'
    if isinstance(value, list):
        return hostfile.parse_list(",".join(_text(entry, wanted) for entry in value).split(","))
    return _text(value, wanted)


def _environment(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise TypeError(f'it must be a table such as {{ SEED = "1" }}, not {table!r}')
    variables = {}
    for name, value in table.items():
        if name in _NEVER_VARIABLES:
            raise ValueError(f"{name} is a key of the job. Move it above [environment]")
        if not name or "=" in _text(name):
            raise ValueError(f"{name!r} cannot name a variable")
        try:
            variables[name] = _word(value)
        except TypeError as error:
            raise TypeError(f"for {name}, {error}{_misplaced([name])}") from None
    return variables


_KEYS: dict[str, Callable[[Any], object]] = {
    "command": _command,
    "ranks": check_total,
    "timeout": check_timeout,
    "grace": check_grace,
    "collective_timeout": check_timeout,
    "restarts": check_restarts,
    "keep_going": _flag,
    "tag_output": _flag,
    "log_dir": _path,
    "trace": _path,
    "python": _flag,
    "mpi": _flag,
    "mpi4py": _flag,
    "replace_gloo": _flag,
    "hosts": _hosts,
    "nnodes": check_nnodes,
    "node_rank": check_node_rank,
    "master_addr": lambda value: check_master_addr(_text(value)),
    "master_port": check_port,
    "environment": _environment,
}
# Under [environment], these are keys that were added at the file's end, and would be dropped.
# The set never grows, since a file may already have a variable with the name of a later key.
_NEVER_VARIABLES = {
    *("command", "ranks", "timeout", "collective_timeout", "restarts"),
    *("keep_going", "tag_output", "log_dir", "trace"),
}
# As on the command line, each flag has an opposite.
_OPPOSITES = {f"no_{key}": key for key, check in _KEYS.items() if check is _flag}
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
    table = _parse(path)
    directory = os.path.dirname(os.path.abspath(path))
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if (field := _OPPOSITES.get(key, key)) not in _KEYS:
            raise ValueError(f"{path}: unknown key {key!r:.80}. {_advice(key)}")
        try:
            setting = _KEYS[field](value) if key == field else not _flag(value)
            if key == "hosts" and isinstance(setting, str):
                setting = hostfile.parse_hosts(setting, directory)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path}: bad value for {key!r}: {_shorten(str(error))}") from None
        if fields.setdefault(field, setting) != setting:
            raise ValueError(f"{path}: {field!r} and 'no_{field}' disagree. Keep one.")
    stray = [key for key, value in table.get("environment", {}).items() if _would_set(key, value)]
    misplaced = _misplaced([key for key in stray if key not in fields])
    if "command" not in fields:
        raise ValueError(
            f"{path} has no 'command'. Add one, such as: command = [\"train.py\"]{misplaced}"
        )
    if misplaced:
        print(f"distops run: {path} sets a variable{misplaced}", file=sys.stderr)
    fields["directory"] = directory
    for key in fields.keys() & {"log_dir", "trace"}:
        fields[key] = os.path.join(directory, fields[key])
    if seconds := fields.pop("collective_timeout", None):
        fields.setdefault("environment", {})["DISTOPS_TIMEOUT"] = str(seconds)
    return fields


def _parse(path: str) -> dict[str, Any]:
    text = textfile.read(path, "job file").replace("\r\n", "\n").replace("\r", "\n")
    if _is_too_deep(text):
        raise ValueError(
            f"{path} nests deeper than {MAX_DEPTH} levels, the limit for a job file. It needs only "
            "flat lists and [environment]."
        )
    try:
        return tomllib.loads(text)
    except ValueError as error:
        is_escape = re.search("[Ee]scaped|hex value", str(error))  # between double quotes
        cure = ". To keep backslashes, put the text in single quotes" if is_escape else ""
        raise ValueError(f"{path} is not valid TOML: {_shorten(str(error))}{cure}") from None


def _is_too_deep(text: str) -> bool:
    """Tell before tomllib recurses into brackets, or takes quadratic time over a dotted key."""
    depth = dots = 0
    for mark in re.findall(r"[][{}.=,\n]", re.sub(_STRING_OR_COMMENT, "", text)):
        depth = max(depth + (mark in "[{") - (mark in "]}"), 0)
        dots = dots + 1 if mark == "." else 0
        if max(depth, dots + 1) > MAX_DEPTH:
            return True
    return False


def _would_set(key: str, value: object) -> bool:
    try:
        _KEYS[key](value)
    except (KeyError, TypeError, ValueError, OverflowError):
        return False
    return True


def _misplaced(names: list[str]) -> str:
    """Point out the variables that may have been meant as keys."""
    return "".join(
        f". Did you mean the job's key {name!r}? Move it above [environment]"
        for name in names
        if _OPPOSITES.get(name, name) in _KEYS
    )


def _shorten(reason: str) -> str:
    half = _MAX_REASON // 2
    return reason if len(reason) <= _MAX_REASON else f"{reason[:half]} ... {reason[-half:]}"


def _advice(key: str) -> str:
    near = get_close_matches(key.lower(), [*_KEYS, *_OPPOSITES, *_OTHER_NAMES], n=1)
    guess = f"Did you mean {_OTHER_NAMES.get(near[0], near[0])!r}? " if near else ""
    return f"{guess}The keys are: {', '.join(_KEYS)}."
