"""What distops should reach across hosts, and whether the figures do."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.hosts.entries import MPI4PY, OVER_FABRIC, OVER_MPI, TUNED_GLOO, TUNED_MPI4PY
from distops.bench.sizes import format_size

Figures = Mapping[int, Mapping[str, float]]  # by bytes, then by contestant


class Target(NamedTuple):
    ours: str
    peer: str
    ratio: float  # the most that our figure may be, over the peer's
    smallest: int = 0
    largest: float = math.inf

    def judge(self, figures: Figures) -> str | None:
        """Return the verdict, unless no size that was measured has this target."""
        ratios = {
            size: row[self.ours] / row[self.peer]
            for size, row in figures.items()
            if self.smallest <= size <= self.largest
        }
        if not ratios:
            return None
        ends = " to ".join(dict.fromkeys(map(format_size, (min(ratios), max(ratios)))))
        missed = [format_size(size) for size, ratio in ratios.items() if ratio > self.ratio]
        verdict = f"MISSED at {', '.join(missed)}" if missed else "met"
        wanted = f"{self.ours} / {self.peer} at most {self.ratio:.3g}, {ends}"
        return f"{wanted}: {verdict} (at worst {max(ratios.values()):.3f})"


_PAIRS = [(ours, peer) for peer in (MPI4PY, TUNED_MPI4PY) for ours in (OVER_FABRIC, OVER_MPI)]

TIME = [
    *(Target(*pair, 1.3, 8, 8) for pair in _PAIRS),
    *(Target(*pair, 1.0, 128, 16 << 20) for pair in _PAIRS),
    Target(OVER_FABRIC, TUNED_GLOO, 1 / 3, largest=4096),
    Target(OVER_FABRIC, TUNED_GLOO, 1.0, smallest=4097),
]
TRAFFIC = [Target(*pair, 1.0) for pair in _PAIRS]


def verdicts(targets: list[Target], figures: Figures) -> Iterator[str]:
    return filter(None, (target.judge(figures) for target in targets))
