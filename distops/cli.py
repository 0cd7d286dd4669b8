"""The `distops` command."""

import argparse
import os
import signal
import sys

from distops import __version__
from distops.launcher.cli import main as _run
from distops.launcher.events import exit_code


def _bench(argv: list[str]) -> int:
    from distops.bench.cli import main  # imports NumPy, which `run` does without

    return main(argv)


def _doctor(argv: list[str]) -> int:
    from distops.doctor import main

    return main(argv)


def _status(argv: list[str]) -> int:
    from distops.launcher.status import main

    return main(argv)


_COMMANDS = {
    "run": (_run, "run a Python program on several ranks"),
    "status": (_status, "show where each rank of a running job is"),
    "bench": (_bench, "measure a collective"),
    "doctor": (_doctor, "show what is installed, and try a job of two ranks"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="distops",
        description="Fast collectives for Python. `distops COMMAND --help` explains a command.",
        epilog="To begin: `distops doctor`, then `distops run -n 2 script.py`.",
    )
    parser.add_argument("--version", action="version", version=f"distops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, _ = _COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    try:
        return command(sys.argv[2:])
    except KeyboardInterrupt:
        return exit_code(-signal.SIGINT)
    except BrokenPipeError:  # as in `distops run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return exit_code(-signal.SIGPIPE)
