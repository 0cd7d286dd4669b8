"""Time and bandwidth against size. Only `--plot` imports this, for it needs matplotlib."""

import gzip
import io
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from matplotlib import rc_context
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from PIL import Image

from distops import outputs
from distops.bench.sizes import format_size
from distops.bench.sweep import Row, Sweep

_INCHES = (10, 4)
_DPI = 120
_HEAD_BYTES = 4096
_PIXELS = tuple(side * _DPI for side in _INCHES)
_POINTS = tuple(side * 72 for side in _INCHES)
# How Matplotlib starts a figure of that size, with its signature. A PDF is signed at its end, but
# the bytes of its second line are each writer's own choice.
_SIGNED = (
    rb"\x89PNG.{8}IHDR%b.{,200}Software\0Matplotlib" % re.escape(struct.pack(">II", *_PIXELS)),
    rb'<\?xml.{,1000} viewBox="0 0 %d %d".{,1000}<dc:title>Matplotlib v' % _POINTS,
    rb"%%PDF-[\d.]+\n%%\xac\xdc \xab\xba.{,1000}/MediaBox \[ 0 0 %d %d \]" % _POINTS,
    rb"%%!PS.{,1000}Creator: Matplotlib.{,1000}BoundingBox: (0 0 %d %d|-54 252 666 540)\n"
    % _POINTS,  # the second is centred on a letter page
    rb"%%%% Creator: Matplotlib.*\\pgfqpoint\{%d\.0+in\}\{%d\.0+in\}" % _INCHES,
)
_CUT_BEFORE_SIGNED = (
    rb"\x89PNG(?!.*IEND).{,200}\Z",
    rb"<\?xml[^>]*>\s*<!DOCTYPE svg(?!.*</svg>).{,1000}\Z",
)


def _is_plot(file: BinaryIO) -> bool:
    """A paper, a photograph or the user's own figure is none, though it has the same format."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if head.startswith(b"\x1f\x8b"):  # .svgz
        try:
            head = gzip.GzipFile(fileobj=file, mode="rb").read1(_HEAD_BYTES)
        except (OSError, EOFError, zlib.error):
            return False
    if any(re.match(pattern, head, re.DOTALL) for pattern in _SIGNED + _CUT_BEFORE_SIGNED):
        return True
    # Other formats are not signed, so go by the number of pixels.
    width, height = _PIXELS
    try:
        image = Image.open(file)
    except (OSError, ValueError, Image.DecompressionBombError):
        # Bare RGBA has no header, and starts with the figure's white margin.
        return head == b"\xff" * _HEAD_BYTES and file.seek(0, io.SEEK_END) <= 4 * width * height
    return image.format != "PNG" and image.size == (width, height)


KIND = outputs.Kind("a plot", _is_plot)


def formats() -> list[str]:
    return sorted(FigureCanvasBase.get_supported_filetypes())


def format_of(name: str) -> str:
    """Go by the suffix. A device or a pipe has none, and gets PNG."""
    path = Path(name)
    is_stream = path.is_relative_to("/dev") or path.is_fifo()
    return path.suffix[1:].lower() or ("png" if is_stream else "")


def draw(format_: str, sweep: Sweep, hardware: str, rows: list[Row]) -> bytes:
    figure = Figure(figsize=_INCHES, layout="constrained")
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
    image = io.BytesIO()
    # A plot is known again by its size, which the user's matplotlibrc must not change.
    with rc_context({"savefig.bbox": "standard", "ps.papersize": "letter"}):
        figure.savefig(image, format=format_, dpi=_DPI)
    return image.getvalue()
