"""The table, in the columns of nccl-tests, and the same as JSON."""

import json
from dataclasses import asdict
from statistics import fmean

from distops.bench.sweep import BATCHES, Result, Row, Sweep

# nccl-tests' names, where they differ. Its "float" is not NumPy's.
TYPE_NAMES = {"float16": "half", "float32": "float", "float64": "double"}

_CASE = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_RESULT = "  {:>10}  {:>7}  {:>7}  {:>6}"
_ROW = _CASE + 2 * _RESULT


def header(sweep: Sweep, hardware: str) -> str:
    case_width, result_width = len(_CASE.format(*[""] * 5)), len(_RESULT.format(*[""] * 4))
    lines = [
        f"distops bench {sweep.collective.name}",
        hardware,
        f"warm-up calls: {sweep.warmups}, timed calls: {BATCHES} batches of {sweep.iterations}, "
        f"checked calls: {sweep.checks}",
        "",
        " " * case_width + "out-of-place".center(result_width) + "in-place".center(result_width),
        _ROW.format(
            "size", "count", "type", "redop", "root", *2 * ["time", "algbw", "busbw", "#wrong"]
        ),
        _ROW.format("(B)", "(elements)", "", "", "", *2 * ["(us)", "(GB/s)", "(GB/s)", ""]),
    ]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def line(sweep: Sweep, row: Row) -> str:
    cells = (*_case(sweep).values(), *_cells(row.out_of_place), *_cells(row.in_place))
    return "  " + _ROW.format(row.size, row.count, *cells)


def footer(sweep: Sweep, rows: list[Row]) -> str:
    wrong = total_wrong(rows)
    verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if sweep.checks else "N/A"
    return (
        f"# Out of bounds values : {verdict}\n"
        f"# Avg bus bandwidth    : {fmean(result.busbw for result in _results(rows)):.2f}"
    )


def as_json(sweep: Sweep, hardware: str, rows: list[Row]) -> str:
    run = {"collective": sweep.collective.name, "ranks": sweep.ranks, "hardware": hardware}
    return json.dumps({**run, **_case(sweep), "rows": list(map(asdict, rows))}, indent=2) + "\n"


def total_wrong(rows: list[Row]) -> int:
    return sum(result.wrong or 0 for result in _results(rows))


def _results(rows: list[Row]) -> list[Result]:
    return [result for row in rows for result in (row.out_of_place, row.in_place)]


def _case(sweep: Sweep) -> dict[str, str | int]:
    name = sweep.dtype.name
    return {"type": TYPE_NAMES.get(name, name), "redop": sweep.op.name.lower(), "root": sweep.root}


def _cells(result: Result) -> tuple[str, ...]:
    figures = (f"{figure:.2f}" for figure in (result.time_us, result.algbw, result.busbw))
    return *figures, "N/A" if result.wrong is None else str(result.wrong)
