"""Tables with a row for each size."""

from argparse import ArgumentParser

from distops.bench.sizes import parse_size

SIZES = ("8", "1K", "16K", "256K", "1M", "4M", "16M", "64M")


def print_row(*cells: str) -> None:
    print("".join(cell.rjust(12) for cell in cells), flush=True)


def add_sizes(parser: ArgumentParser, default: tuple[str, ...], of: str = "") -> None:
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=list(map(parse_size, default)),
        metavar="SIZE",
        help=f"{of}default: {' '.join(default)}",
    )
