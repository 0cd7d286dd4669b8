"""The value of `--hosts`: a list such as a:4,b:4, or the host file of any MPI."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from distops import job
from distops.launcher import textfile
from distops.launcher.settings import MAX_TOTAL_RANKS, check_size

_HOST = r"(\w[\w.@-]{0,319})"  # a user's name may come first
# No host is called so, and mpiexec would take its time to find that out.
_FILE_NAME = r"(?i)(host|machine|node)s?[_-]?file|.*\.txt"
_COUNTS = ("slots", "cpu", "count")  # Open MPI's names for one thing
_USERS = ("user", "username", "user_name")


def parse_hosts(text: str, directory: str = "") -> dict[str, int]:
    """Return each host's number of ranks. A file's name is relative to `directory`."""
    path = os.path.join(directory, os.path.expanduser(text))
    is_present = text != "localhost" and os.path.exists(path) and not os.path.isdir(path)
    if is_present or "/" in text or re.fullmatch(_FILE_NAME, text):
        return _read(path)
    return parse_list(text.split(","))


def parse_list(entries: Iterable[str]) -> dict[str, int]:
    """Read ["a:4", "b:4"]. A name alone stands for one rank."""
    hosts = {}
    for entry in map(str.strip, entries):
        if not (match := re.fullmatch(rf"{_HOST}(?::(\d+))?", entry, re.ASCII)):
            raise ValueError(
                f"{entry!r:.80} is not a host and its number of ranks. Write a:4,b:4, or name a "
                "host file"
            )
        if match[1] in hosts:
            raise ValueError(f"{match[1]} is named twice. Name it once, with all of its ranks")
        hosts[match[1]] = _count(match[2] or "1")
    return _checked_total(hosts)


def _read(path: str) -> dict[str, int]:
    hosts: Counter[str] = Counter()
    for number, line in enumerate(textfile.read(path, "host file").splitlines(), 1):
        line = line.partition("#")[0]
        try:
            for entry in filter(str.strip, [line] if "=" in line else line.split(",")):
                name, count = _entry(entry)
                hosts[name] += count  # PBS names a host once for each of its ranks
                if hosts[name] > job.MAX_RANKS:
                    raise ValueError(
                        f"{name} has {hosts[name]} ranks by now, and one host takes at most "
                        f"{job.MAX_RANKS}"
                    )
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise ValueError(f"{path} names no host. Write one on each line, as in a:4 or a slots=4")
    return _checked_total(dict(hosts))


def _entry(text: str) -> tuple[str, int]:
    """Read "a", "a:4", "a 4" or "a slots=4 max_slots=8"."""
    text = " ".join(text.split())
    pattern = rf"{_HOST}(?:(?: ?: ?| )(\d+))?((?: [\w-]+=\S+)*+)"
    if not (match := re.fullmatch(pattern, re.sub(" ?= ?", "=", text), re.ASCII)):
        raise ValueError(
            f"{text!r:.80} is not a host and its number of ranks. Write one on each line, as in "
            "a:4 or a slots=4"
        )
    name, counts, most = match[1], {_count(match[2])} if match[2] else set(), None
    for option in match[3].split():
        key, _, value = option.partition("=")
        key = key.lower().replace("-", "_")
        if key in _USERS and re.fullmatch(_HOST, login := f"{value}@{name}", re.ASCII):
            name = login
        elif key == "max_slots":
            most = _count(value)
        elif key in _COUNTS:
            counts.add(_count(value))
        else:
            raise ValueError(
                f"{option!r:.80} cannot be passed on to mpiexec. Remove it, or start the job with "
                "your own mpirun"
            )
    if len(counts) > 1:
        raise ValueError(f"{text!r:.80} gives more than one number of ranks. Keep one")
    return name, counts.pop() if counts else most or 1


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20):
        raise ValueError(f"{text!r:.80} is not a number of ranks")
    return check_size(int(text))


def _checked_total(hosts: dict[str, int]) -> dict[str, int]:
    if (total := sum(hosts.values())) > MAX_TOTAL_RANKS:
        raise ValueError(f"the hosts have {total} ranks, and a job takes at most {MAX_TOTAL_RANKS}")
    return hosts
