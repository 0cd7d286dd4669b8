"""The `distops` command."""

import sys


def main() -> int:
    from distops.bench.cli import main as bench

    return bench(sys.argv[2:])
