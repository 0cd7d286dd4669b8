"""Time and bandwidth against size. Only `--plot` imports this, for it needs matplotlib."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from distops.bench.sizes import format_size
from distops.bench.sweep import Row, Sweep


def formats() -> list[str]:
    return sorted(FigureCanvasBase.get_supported_filetypes())


def save(path: Path, sweep: Sweep, hardware: str, rows: list[Row]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"distops {sweep.collective.name}, {sweep.dtype.name}\n{hardware}")
    time, bandwidth = figure.subplots(1, 2)
    sizes = [row.size for row in rows]
    for label, results in (
        ("out-of-place", [row.out_of_place for row in rows]),
        ("in-place", [row.in_place for row in rows]),
    ):
        time.plot(sizes, [result.time_us for result in results], ".-", label=label)
        bandwidth.plot(sizes, [result.busbw for result in results], ".-", label=label)
    time.set(ylabel="time (µs)", yscale="log")
    bandwidth.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    for axes in (time, bandwidth):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: format_size(size) if size >= 1 else "")
        axes.tick_params("x", labelrotation=45)
        axes.set_xlabel("size")
        axes.grid(alpha=0.3)
    time.legend()
    figure.savefig(path, dpi=120)
