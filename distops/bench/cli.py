"""The command line of `distops bench`."""

from __future__ import annotations

import math
import platform
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from importlib.util import find_spec

import distops
from distops import cuda, dtypes, job, outputs
from distops.bench import devices, hardware, report
from distops.bench.collectives import COLLECTIVES
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size
from distops.bench.sweep import Row, Sweep, measure
from distops.enums import ReduceOperation, as_reduction

_MAX_ROWS = 10_000
_BUFFERS_PER_RANK = 6  # the input, its source, the output, and the oracle's working copies

_DTYPES = {name: name for name in dtypes.ARITHMETIC if "int" in name or "float" in name} | {
    theirs: ours for ours, theirs in report.TYPE_NAMES.items()
}


def main(argv: list[str]) -> int:
    """Return 0, or 1 if a result was wrong or a rank failed. Bad arguments exit with 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        place = job.joinable()
    except (distops.BackendUnavailable, ValueError) as error:
        print(f"distops bench: {error}", file=sys.stderr)
        return 1
    try:
        if place.size > 1:
            if args.ranks not in (None, place.size):
                parser.error(
                    f"--ranks is {args.ranks}, but this job has {place.size}. Leave --ranks out."
                )
            with distops.init() as comm:
                sweep = _checked_plan(parser, args, comm.size, comm.local_size)
                machine, rows = _run(comm, sweep)
        else:
            sweep = _checked_plan(parser, args, args.ranks or 2, args.ranks or 2)
            machine, rows = distops.spawn(_run, sweep.ranks, args=(sweep,))[0]
        if place.rank == 0:
            _save(args, sweep, machine, rows)
    except (distops.DistopsError, OSError) as error:
        print(f"distops bench: {error}", file=sys.stderr)
        return 1
    return 1 if report.total_wrong(rows) else 0


def _run(comm: distops.Communicator, sweep: Sweep) -> tuple[str, list[Row]]:
    def show(text: str) -> None:
        if comm.rank == 0:
            print(text, flush=True)

    own_cores = {(platform.node(), core) for core in hardware.usable_cores()}
    machine = hardware.describe(comm.size, len(set().union(*comm.allgather_object(own_cores))))
    if comm.transport != "shm":
        machine += f", transport: {comm.transport}"
    if sweep.device == "cuda":
        machine += f", {devices.describe_gpus(comm)}"
    show(report.header(sweep, machine))
    rows = []
    for row in measure(comm, sweep):
        show(report.line(sweep, row))
        rows.append(row)
    show(report.footer(sweep, rows))
    return machine, rows


def _save(args: Namespace, sweep: Sweep, machine: str, rows: list[Row]) -> None:
    if args.json is not None:
        with outputs.open_output(args.json, outputs.RESULTS, "-J") as file:
            file.write(report.as_json(sweep, machine, rows).encode())
    if args.plot is not None:
        from distops.bench import plot

        # First, so that a drawing that fails leaves the earlier one.
        image = plot.draw(plot.format_of(args.plot), sweep, machine, rows)
        with outputs.open_output(args.plot, plot.KIND, "--plot") as file:
            file.write(image)


def _check_outputs(args: Namespace) -> None:
    """Refuse a path before the time to fill it has been spent."""
    if args.json is not None:
        outputs.check_output(args.json, outputs.RESULTS, "-J")
    if args.plot is not None:
        from distops.bench import plot

        others = [] if args.json is None else [args.json]
        outputs.check_output(args.plot, plot.KIND, "--plot", inputs=others)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="distops bench",
        description="Time a collective over a range of sizes, and check its results.",
        epilog="A SIZE is in bytes, or ends in K, M or G, which are powers of 1024.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("collective", choices=COLLECTIVES, metavar="COLLECTIVE", help="one of: %(choices)s")
    add("--ranks", type=at_least(1), metavar="N", help="ranks to start (default: 2)")
    add("--device", choices=devices.NAMES, default="cpu", help="where the arrays are (cpu)")
    add("-b", "--minbytes", type=parse_size, default="8", metavar="SIZE", help="first size (8)")
    add("-e", "--maxbytes", type=parse_size, default="64M", metavar="SIZE", help="last size (64M)")
    step = parser.add_mutually_exclusive_group().add_argument
    step("-f", "--stepfactor", type=at_least(2), metavar="N", help="multiply sizes by this (2)")
    step("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="add this to sizes instead")
    add("-n", "--iters", type=at_least(1), default=20, metavar="N", help="calls in a batch (20)")
    add("-w", "--warmup_iters", type=at_least(0), default=5, metavar="N", help="untimed calls (5)")
    add("-c", "--check", type=at_least(0), default=1, metavar="N", help="checked calls (1)")
    add("-o", "--op", default="sum", help="sum, prod, max, min or avg (sum)")
    add("-d", "--datatype", choices=_DTYPES, default="float", metavar="TYPE", help="(float)")
    add("-r", "--root", type=at_least(0), default=0, metavar="RANK", help="the root (0)")
    add("-J", dest="json", metavar="FILE", help="write the results as JSON")
    add("--plot", type=_plot_file, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    return parser


def _plot_file(text: str) -> str:
    if find_spec("matplotlib") is None:
        raise ArgumentTypeError("it needs matplotlib. Run: pip install 'distops[plot]'")
    from distops.bench import plot

    if plot.format_of(text) not in plot.formats():
        raise ArgumentTypeError(
            f"{text!r} names no image format. End it with one of: {', '.join(plot.formats())}."
        )
    return text


def _checked_plan(parser: ArgumentParser, args: Namespace, ranks: int, local_ranks: int) -> Sweep:
    try:
        _check_outputs(args)
        return _plan(args, ranks, local_ranks)
    except (ValueError, outputs.OutputError) as error:
        parser.error(str(error))


def _plan(args: Namespace, ranks: int, local_ranks: int) -> Sweep:
    if local_ranks > job.MAX_RANKS:
        raise ValueError(f"--ranks is {ranks}, but one host takes at most {job.MAX_RANKS}.")
    if args.root >= ranks:
        raise ValueError(f"-r is {args.root}, but there are {ranks} ranks. Use 0 to {ranks - 1}.")
    if args.minbytes > args.maxbytes:
        raise ValueError(
            f"-b is {format_size(args.minbytes)}, above -e, which is "
            f"{format_size(args.maxbytes)}. Lower -b or raise -e."
        )
    _check_room(args.maxbytes, local_ranks, "this host", hardware.memory_bytes())
    if args.device == "cuda":
        memory = devices.Gpu().memory_bytes
        _check_room(args.maxbytes, math.ceil(local_ranks / cuda.device_count()), "a GPU", memory)
    if args.stepbytes and (args.maxbytes - args.minbytes) // args.stepbytes >= _MAX_ROWS:
        raise ValueError(
            f"-i is {format_size(args.stepbytes)}, which gives more than {_MAX_ROWS} sizes. "
            "Raise it, or use -f."
        )
    collective = COLLECTIVES[args.collective]
    dtype = dtypes.as_dtype(_DTYPES[args.datatype])
    op = as_reduction(args.op, "-o") if collective.reduces else ReduceOperation.NONE
    return Sweep(
        collective=collective,
        ranks=ranks,
        counts=sorted({collective.count(size, dtype.itemsize, ranks) for size in _sizes(args)}),
        dtype=dtype,
        op=op,
        root=args.root if collective.rooted else -1,
        iterations=args.iters,
        warmups=args.warmup_iters,
        checks=args.check,
        device=args.device,
    )


def _check_room(maxbytes: int, ranks: int, place: str, memory_bytes: int) -> None:
    if (needed := maxbytes * _BUFFERS_PER_RANK * ranks) > memory_bytes:
        raise ValueError(
            f"-e is {format_size(maxbytes)}, which takes about {format_size(needed)} on "
            f"{ranks} rank{'s' * (ranks > 1)}, but {place} has {format_size(memory_bytes)}. "
            "Lower -e."
        )


def _sizes(args: Namespace) -> Iterator[int]:
    size = args.minbytes
    while size <= args.maxbytes:
        yield size
        size = size + args.stepbytes if args.stepbytes else size * (args.stepfactor or 2)
