"""The command line of `distops run`."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from distops import outputs
from distops.errors import DistopsError
from distops.job import GRACE_SECONDS
from distops.launcher import executable, node_settings
from distops.launcher.hostfile import parse_hosts
from distops.launcher.run import Launch
from distops.launcher.settings import (
    MASTER_PORT,
    Settings,
    check_grace,
    check_master_addr,
    check_nnodes,
    check_node_rank,
    check_restarts,
    check_size,
    check_timeout,
    check_total,
)
from distops.system.addresses import check_port

_USAGE = """%(prog)s -n N [OPTIONS] (script.py | -m module) [ARGS ...]
       %(prog)s -n N [OPTIONS] --no-python program [ARGS ...]
       %(prog)s job.toml [OPTIONS] [-- ARGS ...]"""

_DESCRIPTION = """\
Run a Python program on N processes, its ranks. In each,
distops.init() returns the job's communicator:

    comm = distops.init()
    print(comm.rank, comm.allreduce(comm.rank))

If a rank fails, the others are stopped and the cause is reported last."""

_EPILOG = """\
examples:
  distops run -n 4 train.py --epochs 10     options go before the script
  distops run -n 4 --timeout 60 train.py    find where a job is stuck
  distops run -n 4 --trace t.json train.py  find the rank that is slow
  distops run --hosts a:4,b:4 train.py      two hosts, through mpiexec
  distops run -n 4 --nnodes 2 --node-rank 0 --master-addr a train.py
                                            the same without MPI: once on each
  distops run -n 4 --no-python ./rank.sh    a wrapper, or any executable
  distops run job.toml -n 8                 options override the file

a job file, whose paths are relative to it:
  command = ["train.py", "--epochs", "10"]
  ranks = 4
  restarts = 2              # any option, with _ in place of -
  collective_timeout = 60   # seconds that a call waits for a peer
  [environment]
  SEED = "1"

Ranks find RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, GROUP_RANK, MASTER_ADDR
and MASTER_PORT set, and rank 0 gets standard input.
The exit code is that of the first rank to fail (128 + N for signal N), or that
given to comm.abort(), or 124 after --timeout."""


def _checked(kind: type, check: Callable[[Any], object], wanted: str) -> Callable[[str], object]:
    def parse(text: str) -> object:
        try:
            value = kind(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
        try:
            return check(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distops run",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that only what was typed overrides a job file
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "-n",
        "-np",
        dest="ranks",
        type=_checked(int, check_total, "a whole number of ranks"),
        metavar="N",
        help="the number of ranks, which may exceed that of the cores; with --nnodes, this host's",
    )
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add(
        "--python",
        action=argparse.BooleanOptionalAction,
        help="with --no-python, the command is an executable, on PATH or in the job's directory",
    )
    add(
        "--timeout",
        type=_checked(float, check_timeout, "a number of seconds"),
        metavar="S",
        help="stop the job after S seconds, and show each rank's Python stack",
    )
    add(
        "--grace",
        type=_checked(float, check_grace, "a number of seconds"),
        metavar="S",
        help="the seconds that ranks get to end after SIGINT, SIGTERM or SIGHUP "
        f"(default: {GRACE_SECONDS:g})",
    )
    add(
        "--restarts",
        type=_checked(int, check_restarts, "a whole number of restarts"),
        metavar="N",
        help="start a failed job again up to N times; DISTOPS_RESTART counts from 0",
    )
    add(
        "--keep-going",
        action=argparse.BooleanOptionalAction,
        help="when a rank fails, let the others call comm.shrink() and finish",
    )
    add(
        "--tag-output",
        action=argparse.BooleanOptionalAction,
        help="start each line of output with [RANK]",
    )
    add("--log-dir", metavar="DIR", help="also write output to DIR/rank0.out, rank0.err, ...")
    add(
        "--trace",
        metavar="FILE",
        help="write a timeline for ui.perfetto.dev, and print who kept the others waiting",
    )
    add(
        "--mpi",
        action=argparse.BooleanOptionalAction,
        help="start the ranks with mpiexec: the one beside this Python, or else on PATH",
    )
    add(
        "--mpi4py",
        action=argparse.BooleanOptionalAction,
        help="without --mpi, `import mpi4py` gives distops' own, which spans the job; "
        "--no-mpi4py leaves the installed one alone",
    )
    add(
        "--replace-gloo",
        action=argparse.BooleanOptionalAction,
        help='PyTorch\'s backend "gloo" means distops, as after distops.torch.replace_gloo()',
    )
    add(
        "--hosts",
        type=_checked(str, parse_hosts, "a list of hosts"),
        metavar="A:N,B:N|FILE",
        help="run N ranks on each of these hosts, or as an MPI host file says; implies --mpi, "
        "and needs no -n",
    )
    add(
        "--nnodes",
        type=_checked(int, check_nnodes, "a whole number of launchers"),
        metavar="N",
        help="be one of N launchers, one on each host, whose ranks make one job",
    )
    add(
        "--node-rank",
        "--node_rank",
        type=_checked(int, check_node_rank, "a whole number"),
        metavar="I",
        help="this launcher's number, from 0; under srun, by default its task's",
    )
    add(
        "--master-addr",
        "--master_addr",
        type=_checked(str, check_master_addr, "a host"),
        metavar="A",
        help="the name or address of node 0; under srun, by default the step's first node",
    )
    add(
        "--master-port",
        "--master_port",
        type=_checked(int, check_port, "a port"),
        metavar="P",
        help=f"the port of node 0 at which the launchers meet (default: {MASTER_PORT})",
    )
    add("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that were given, and the words after them."""
    options = vars(parser.parse_args(argv))
    words = options.pop("command")
    words = words[1:] if words[:1] == ["--"] else words
    return options, ["-m", *words] if options.pop("module", False) else words


def _settings(parser: argparse.ArgumentParser, argv: list[str]) -> Settings:
    fields, command = _parse(parser, argv)
    if command in ([], ["-m"]):
        raise ValueError("name a script, a module with -m, or a job file")
    inputs = []
    if command[0].lower().endswith(".toml"):
        from distops.launcher import jobfile  # slow to import

        later, arguments = _parse(parser, command[1:])
        if arguments and "--" not in command:
            raise ValueError(f"put -- before {arguments[0]!r} to pass it to the job's program")
        inputs.append(command[0])
        fields = _override(jobfile.load(command[0]), fields | later)
        command = fields["command"] + arguments
    fields |= node_settings.complete(fields)
    if hosts := fields.get("hosts"):
        total = sum(hosts.values())
        if fields.setdefault("ranks", total) != total:
            raise ValueError(
                f"the job has {fields['ranks']} ranks, but those of its hosts add up to {total}. "
                "Give each host its number, as in a:4,b:4 or a host file's `a slots=4`, and leave "
                "-n and `ranks` out."
            )
        if not fields.setdefault("mpi", True):
            raise ValueError("hosts need MPI. Leave out the hosts, or --no-mpi and `mpi = false`.")
    elif "ranks" in fields:
        check_size(fields["ranks"])
    else:
        raise ValueError("the number of ranks is required: -n N, or `ranks = N` in a job file")
    fields["command"] = command
    settings = Settings(**fields)
    _check_mpi(settings)
    inputs.append(program := _find_program(settings))
    _check_outputs(settings, inputs)
    return settings if settings.python else settings._replace(command=[program, *command[1:]])


def _override(from_file: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    if "hosts" in typed:
        from_file.pop("ranks", None)
        from_file.pop("mpi", None)
    elif typed.get("mpi") is False and (hosts := from_file.pop("hosts", None)):
        from_file.setdefault("ranks", sum(hosts.values()))
    return from_file | typed


def _check_mpi(settings: Settings) -> None:
    cure = "Leave it out, or run on one host without --mpi and --hosts."
    if settings.mpi and settings.keep_going:
        raise ValueError(f"--keep-going cannot work under mpiexec, which ends a failed job. {cure}")
    if settings.mpi and settings.trace is not None:
        raise ValueError(f"--trace cannot work under mpiexec: its logs stay on each host. {cure}")


def _find_program(settings: Settings) -> str:
    """Return the path of the script or the executable, or "" for a module."""
    name, directory = settings.command[0], settings.directory or ""
    if name == "-m":
        if not settings.python:
            raise ValueError("-m runs a module of Python. Leave out either it or --no-python.")
        return ""
    if not settings.python:
        return executable.find(name, directory, settings.environment)
    if not os.path.exists(script := os.path.join(directory, name)):
        raise ValueError(
            f"there is no file {script!r}. Name a Python script, without `python` before it, a "
            "module with -m, or an executable with --no-python."
        )
    return script


def _check_outputs(settings: Settings, inputs: list[str]) -> None:
    """Refuse now, and not after hours of work. This comes last, as it makes directories."""
    logs = []
    if settings.log_dir is not None:
        _make_directory(settings.log_dir, "--log-dir")
        names = [f"rank{rank}.{end}" for rank in range(settings.ranks) for end in ("out", "err")]
        if settings.has_other_nodes:  # it is not known yet which ranks this one has
            names += filter(
                re.compile(r"rank\d+\.(out|err)").fullmatch, os.listdir(settings.log_dir)
            )
        logs = [os.path.join(settings.log_dir, name) for name in names]
        for log in (logs[0], *filter(os.path.lexists, logs[1:])):  # new ones are all alike
            outputs.check_output(log, outputs.LOG, "--log-dir", inputs=inputs)
    if settings.trace is not None:
        _make_directory(os.path.dirname(settings.trace) or ".", "--trace")
        outputs.check_output(settings.trace, outputs.TRACE, "--trace", inputs=inputs + logs)


def _make_directory(path: str, option: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"{option} cannot make the directory {path!r}: {error.strerror}. Name another."
        ) from None


def _open_closed_streams() -> None:
    """Put /dev/null in place of closed standard streams, or a socket would take their numbers."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def main(argv: list[str]) -> int:
    _open_closed_streams()
    parser = _parser()
    try:
        try:
            settings = _settings(parser, argv)
        except ValueError as error:
            parser.error(str(error))
        if settings.has_other_nodes:
            from distops.launcher.node_run import NodeLaunch  # other jobs start sooner without

            return NodeLaunch(settings).run()
        if settings.nnodes is None and (notice := node_settings.separate_jobs()):
            print(f"{parser.prog}: {notice}", file=sys.stderr)
        return Launch(settings).run()
    except BrokenPipeError:
        raise
    except (DistopsError, OSError) as error:  # as for a log that cannot be written
        parser.exit(2, f"{parser.prog}: error: {error}\n")
