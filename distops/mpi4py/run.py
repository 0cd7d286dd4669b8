"""`python -m mpi4py`, which ends the job when one rank fails. Here the launcher does so anyway."""

import atexit
import os
import signal
import sys
from collections.abc import Sequence

from distops import exit_status, mpi4py
from distops.mpi4py import _program

_USAGE = f"""\
usage: python -m mpi4py [-rc KEY=VALUE,...] {_program.USAGE}
       python -m mpi4py --version | --prefix | --mpi-std-version | --mpi-lib-version"""


def run_command_line(args: Sequence[str] | None = None) -> None:
    """Run a script, a module after -m, code after -c, or standard input for -."""
    _program.run(sys.argv[1:] if args is None else list(args))


def set_abort_status(status: object) -> None:
    """End the job with `status` when this rank exits, unless it stands for success."""
    if isinstance(status, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    elif isinstance(status, SystemExit):
        status = status.code
    if code := status if isinstance(status, int) else int(status is not None):
        exit_status.watch()
        atexit.unregister(_abort)
        atexit.register(_abort, code)


def _abort(code: int) -> None:
    # An exit with that code ends the job too, and the launcher's report of it says more.
    if exit_status.code() != code and (mpi := sys.modules.get("distops.MPI")):
        mpi.COMM_WORLD.Abort(code)


def _answer(question: str) -> str | None:
    if question in ("h", "help"):
        return _USAGE
    if question == "version":
        return f"mpi4py {mpi4py.__version__}"
    if question == "prefix":
        return os.path.dirname(mpi4py.__file__)
    if question == "mpi-library":
        raise ValueError("there is no MPI library here: run it with `distops run --mpi`")
    if question not in ("mpi-std-version", "mpi-lib-version"):
        return None
    from distops import MPI

    standard = "MPI {}.{}".format(*MPI.Get_version())
    return standard if question == "mpi-std-version" else MPI.Get_library_version()


def _take_rc(words: list[str]) -> None:
    """Apply the options of -rc, and remove them from the front of `words`."""
    while words and words[0].partition("=")[0] in ("-rc", "--rc"):
        settings = words.pop(0).partition("=")[2] or (words.pop(0) if words else "")
        for setting in settings.split(","):
            name, _, value = setting.partition("=")
            if not value:
                raise ValueError(f"-rc takes KEY=VALUE, not {setting!r}")
            setattr(mpi4py.rc, name, value)


def main() -> None:
    words = sys.argv[1:]
    try:
        _take_rc(words)
        if words and words[0].startswith("-") and (answer := _answer(words[0].lstrip("-"))):
            print(answer)
            return
        _program.check(words)
    except (TypeError, ValueError) as error:
        sys.exit(f"{_USAGE}\npython -m mpi4py: {error}")
    run_command_line(words)


if __name__ == "__main__":
    main()
