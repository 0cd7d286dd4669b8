"""The table of cases, and each group's result beside its targets."""

from statistics import geometric_mean, median

from benchmarks.everyday.cases import Case, Group

Runs = list[dict[str, float]]  # each library's seconds, in each run


def seconds(runs: Runs, library: str) -> float:
    return median(run[library] for run in runs)


def speed_ups(runs: Runs, ours: str, peers: list[str]) -> list[float]:
    """Compare within each run, since the machine's speed drifts between them."""
    return [min(run[peer] for peer in peers) / run[ours] for run in runs]


def print_cases(results: dict[Case, Runs], ours: list[str], peers: list[str]) -> None:
    headings = [f"speed-up {name.removeprefix('distops').strip('. ')}".strip() for name in ours]
    _print_row(
        "microseconds",
        *ours,
        *peers,
        *(cell for each in headings for cell in (each, "in the runs")),
    )
    for case, runs in results.items():
        ratios = [speed_ups(runs, name, peers) for name in ours]
        _print_row(
            str(case),
            *(f"{seconds(runs, name) * 1e6:.2f}" for name in (*ours, *peers)),
            *(cell for each in ratios for cell in _median_and_range(each)),
        )


def print_groups(
    results: dict[Case, Runs], groups: dict[str, Group], ours: str, peers: list[str]
) -> None:
    print(f"\nSpeed-up of {ours} over the fastest MPI")
    for name, group in groups.items():
        timed = {case: results[case] for case in group.cases if case in results}
        if not timed:
            continue
        ratios = {case: median(speed_ups(runs, ours, peers)) for case, runs in timed.items()}
        mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        parts = [
            f"geometric mean {_beside(mean, group.least_mean)}",
            f"worst {_beside(ratios[worst], group.least)} for {worst}",
        ]
        if limit := group.most_microseconds:
            slowest = max(seconds(runs, ours) for runs in timed.values()) * 1e6
            parts.append(f"{slowest:.1f} us {_verdict(limit, slowest <= limit)}")
        if len(timed) < len(group.cases):
            parts.append(f"only {len(timed)} of {len(group.cases)} cases")
        print(f"{name:<10}", "; ".join(parts))


def _median_and_range(ratios: list[float]) -> tuple[str, str]:
    return f"{median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}"


def _beside(ratio: float, least: float | None) -> str:
    return f"{ratio:.2f}" if least is None else f"{ratio:.2f} {_verdict(least, ratio >= least)}"


def _verdict(target: float, met: bool) -> str:
    return f"(target {target}: {'met' if met else 'MISSED'})"


def _print_row(label: str, *cells: str) -> None:
    print(f"{label:<29}", *(f"{cell:>12}" for cell in cells))
