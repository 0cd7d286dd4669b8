"""The `distops` command."""

import argparse
import os
import signal
import sys

from distops import __version__
from distops.errors import DistopsError
from distops.launcher.ranks import check_size
from distops.launcher.run import run, signal_exit_code


def _size(text: str) -> int:
    try:
        size = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of ranks") from None
    try:
        return check_size(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="distops run",
        usage="%(prog)s -n N (script.py | -m module) [ARGS ...]",
        description="Run a Python program on N ranks of this host. In each, distops.init() "
        "returns the job's communicator. If a rank fails, the others are stopped and its exit "
        "code becomes the job's.",
        epilog="example: distops run -n 4 train.py --epochs 10",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=_size, required=True, metavar="N", help="the number of ranks")
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script.py ARGS",
        help="the script or module; everything after it is passed to it",
    )
    options = parser.parse_args(argv)
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script, or a module with -m")
    if not options.module and not os.path.exists(program[0]):
        parser.error(
            f"there is no file {program[0]!r}. Name a Python script, without `python` before "
            "it, or a module with -m."
        )
    try:
        return run(["-m" if options.module else "--", *program], options.n)
    except DistopsError as error:
        parser.error(str(error))


def _bench(argv: list[str]) -> int:
    from distops.bench.cli import main  # imports NumPy, which `run` does without

    return main(argv)


_COMMANDS = {
    "run": (_run, "run a Python program on several ranks"),
    "bench": (_bench, "measure a collective"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="distops",
        description="Fast collectives for Python. `distops COMMAND --help` explains a command.",
    )
    parser.add_argument("--version", action="version", version=f"distops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, _ = _COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    try:
        return command(sys.argv[2:])
    except KeyboardInterrupt:
        return signal_exit_code(signal.SIGINT)
    except BrokenPipeError:  # as in `distops run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return signal_exit_code(signal.SIGPIPE)
