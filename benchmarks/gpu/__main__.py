"""Time the kernels beside CuPy and PyTorch, and allreduce beside bare NCCL, on this host's GPUs."""

import sys
from argparse import ArgumentParser

import distops
from benchmarks.gpu import allreduce, halves, kernels
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.harness.table import add_sizes
from benchmarks.kernels.cases import CASES, DTYPES
from distops import cuda
from distops.bench.devices import Gpu
from distops.bench.options import at_least

PARTS = ("kernels", "allreduce", "16bit")
SIZES = ("8", "1K", "64K", "1M", "16M")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    for flag, names in {"--parts": PARTS, "--dtypes": DTYPES, "--cases": CASES}.items():
        default = f"default: {' '.join(names)}"
        add(flag, nargs="+", choices=names, default=list(names), metavar="NAME", help=default)
    add(
        "--elements",
        type=at_least(kernels.FEWEST_ELEMENTS),
        default=2**27,
        metavar="N",
        help="in a kernel's operand, which should far exceed the GPU's cache (%(default)s)",
    )
    add("--ranks", type=at_least(2), metavar="N", help="of allreduce (one for each GPU, or 2)")
    add_sizes(parser, SIZES, "of allreduce; ")
    add("--calls", type=at_least(1), default=20, metavar="N", help="in a batch of allreduce (20)")
    return parser


def main() -> None:
    args = _parser().parse_args()
    try:
        cupy = cuda.load("the GPU benchmark")
        gpu = Gpu()
        print(f"{gpu.name}, CuPy {cupy.__version__}")
        if "kernels" in args.parts:
            kernels.compare(gpu, args.dtypes, args.cases, args.elements)
        ranks = args.ranks or max(2, cuda.device_count())
        if "allreduce" in args.parts:
            allreduce.compare(ranks, args.sizes, args.calls)
        if "16bit" in args.parts:
            halves.compare(ranks, args.sizes, args.calls)
    except (BenchmarkError, distops.DistopsError) as error:
        sys.exit(f"benchmark failed: {error}")


if __name__ == "__main__":
    main()
