"""Measure what `engine.run` costs, and what fusing layers and merging collectives gain."""

import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from statistics import median
from timeit import Timer
from typing import Any

import numpy as np

import distops
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels.race import race
from distops import Communicator, Network, _core
from distops.bench import hardware
from distops.comm.world import solo
from distops.network.device import Device
from distops.network.engine import Engine
from distops.network.passes.buffers import reuse_buffers
from distops.network.plan import make_plan

WIDTH = 1024
LAYERS = 200
TURNS = 15
Call = Callable[[], Any]


def stepwise(net: Network, comm: Communicator) -> Engine:
    """Return an engine with a step for each layer, whose only pass shares buffers."""
    return Engine(reuse_buffers(make_plan(net._graph, comm.rank, comm.size)), comm, Device())


def values(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain(layers: int, width: int) -> Network:
    """Return elementwise layers in a row, each with a constant vector."""
    net = Network()
    x: Any = net.add_input("x", "float32", (-1, width))
    for at, op in zip(range(layers), cycle(["sum", "prod", "sub", "max"])):
        x = net.add_elementwise(x, net.add_constant((width,), values(width, seed=at)), op)
    net.mark_output(x, "y")
    return net


def bias_and_residual() -> Network:
    net = Network()
    x, residual = (net.add_input(name, "float32", (-1, WIDTH)) for name in "xr")
    total = net.add_dist_collective(x, "all_reduce", "sum")
    biased = net.add_elementwise(total, net.add_constant((WIDTH,), values(WIDTH)), "sum")
    net.mark_output(net.add_elementwise(biased, residual, "sum"), "y")
    return net


def small_sums(count: int, length: int) -> Network:
    """Return independent all-reduces, whose results are joined."""
    net = Network()
    x = net.add_input("x", "float32", (length,))
    sums = [net.add_dist_collective(x, "all_reduce", "sum") for _ in range(count)]
    net.mark_output(net.add_concatenation(sums), "y")
    return net


def microseconds(**calls: Call) -> dict[str, float]:
    seconds = race({name: [Timer(call)] for name, call in calls.items()})
    return {name: each * 1e6 for name, each in seconds.items()}


def print_cost(label: str, us: float) -> None:
    print(f"  {label:44}{us:10.2f}")


def print_costs() -> None:
    inputs, out = {"x": values(1, 8)}, np.empty((1, 8), np.float32)
    shapes = cycle([inputs, {"x": values(2, 8)}])
    short, long = (stepwise(chain(layers, 8), solo()) for layers in (1, 1 + LAYERS))
    changing = stepwise(chain(1 + LAYERS, 8), solo())
    us = microseconds(
        kernel=partial(distops.elementwise, inputs["x"], values(8), "sum", out=out),
        short=partial(short.run, inputs),
        long=partial(long.run, inputs),
        changing=lambda: changing.run(next(shapes)),
    )
    layer = (us["long"] - us["short"]) / LAYERS
    print("\nCosts, on float32 (1, 8) and with a step for each layer, in microseconds")
    print_cost("a layer", layer)
    print_cost("its kernel, called directly", us["kernel"])
    print_cost("a run, beyond its layers", us["short"] - layer)
    print_cost("a layer more, when its shape changes", (us["changing"] - us["long"]) / LAYERS)
    for layers in (1_000, 10_000):
        net, start = chain(layers, 128), time.perf_counter()
        net.build()
        each = (time.perf_counter() - start) / layers * 1e6
        print_cost(f"building a layer, of {layers:,}", each)


def rivals(net: Network, comm: Communicator, inputs: Mapping[str, Any]) -> dict[str, Call]:
    """Return the runs without and with the passes, once they have given the same bits."""
    plain, built = stepwise(net, comm), net.build(comm)
    out = plain.run(inputs)
    if built.run(inputs)["y"].tobytes() != out["y"].tobytes():
        raise BenchmarkError("The passes changed a result.")
    return {
        "plain": partial(plain.run, inputs, out=out),
        "built": partial(built.run, inputs, out=out),
    }


def print_gain(label: str, us: Mapping[str, float]) -> None:
    plain, built = us["plain"], us["built"]
    print(f"  {label:44}{plain:10.1f}{built:10.1f}{plain / built:10.2f}")


def print_heading(title: str) -> None:
    print(f"\n{title + ', in microseconds':46}{'stepwise':>10}{'built':>10}{'gain':>10}")


def print_fusion() -> None:
    print_heading("8 elementwise layers")
    for threads in sorted({1, _core.threads()}):
        _core.set_threads(threads)
        for rows in (1, 256, 2048, 16384):
            us = microseconds(**rivals(chain(8, WIDTH), solo(), {"x": values(rows, WIDTH)}))
            print_gain(f"float32 ({rows}, {WIDTH}), threads: {threads}", us)


def time_together(comm: Communicator, calls: Mapping[str, Call], repeats: int) -> dict[str, float]:
    """Return each call's median microseconds, on the slowest rank of each turn."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            call()
            seconds[name].append(comm.allreduce(Timer(call).timeit(repeats) / repeats, "max"))
    return {name: median(turns) * 1e6 for name, turns in seconds.items()}


def time_collectives(comm: Communicator) -> dict[str, dict[str, float]]:
    results = {}
    for rows in (1, 256, 2048, 8192):
        inputs = {"x": values(rows, WIDTH, seed=comm.rank), "r": values(rows, WIDTH, seed=9)}
        calls = rivals(bias_and_residual(), comm, inputs)
        label = f"all-reduce, bias, residual ({rows}, {WIDTH})"
        results[label] = time_together(comm, calls, max(2, 200 // rows))
    for count, length, declared in [(2, 16, 16), (16, 16, 16), (16, 16, -1), (16, 1024, 1024)]:
        calls = rivals(small_sums(count, declared), comm, {"x": values(length, seed=comm.rank)})
        label = f"{count} all-reduces of {length} floats" + ", dynamic" * (declared == -1)
        results[label] = time_together(comm, calls, 100)
    return results


def main() -> None:
    ArgumentParser(prog="python -m benchmarks.engine", description=__doc__).parse_args()
    print(hardware.describe(2, len(hardware.usable_cores())))
    try:
        print_costs()
        print_fusion()
    except BenchmarkError as error:
        sys.exit(str(error))
    print_heading("Collectives on 2 ranks")
    for label, us in distops.spawn(time_collectives, 2)[0].items():
        print_gain(label, us)


if __name__ == "__main__":
    main()
