"""The cases, their groups and the groups' targets."""

from typing import NamedTuple

from benchmarks.everyday.forms import FORMS
from benchmarks.everyday.trial import FormTask
from benchmarks.harness.plain import DTYPE, PlainTask
from benchmarks.harness.table import SIZES
from benchmarks.harness.task import Task
from distops.bench.collectives import COLLECTIVES
from distops.bench.sizes import format_size, parse_size

RANKS = 2


class Case(NamedTuple):
    name: str  # of a form or of a plain collective
    nbytes: int  # 0 if it has no size

    def __str__(self) -> str:
        return f"{self.name} {format_size(self.nbytes)}" if self.nbytes else self.name

    @property
    def needs_torch(self) -> bool:
        return self.name in FORMS and FORMS[self.name].needs_torch

    def task(self) -> Task:
        if self.name in FORMS:
            return FormTask(self.name, max(1, self.nbytes // DTYPE.itemsize))
        collective = COLLECTIVES[self.name]
        return PlainTask(collective, collective.count(self.nbytes, DTYPE.itemsize, RANKS))


class Group(NamedTuple):
    cases: list[Case]
    # The targets: two of the speed over the fastest MPI's, and one of any case's time.
    least_mean: float | None = None
    least: float | None = None
    most_microseconds: float | None = None


def _cases(names: str, *sizes: str) -> list[Case]:
    return [Case(name, size) for name in names.split() for size in [*map(parse_size, sizes)] or [0]]


_SMALL_AND_MIDDLE = "256", "256K"

GROUPS = {
    "forms": Group(
        [
            *_cases("background-allreduce background-buckets", *_SMALL_AND_MIDDLE),
            *_cases("strided-allreduce strided-broadcast", *_SMALL_AND_MIDDLE),
            *_cases("uneven-allgather uneven-alltoall", *_SMALL_AND_MIDDLE),
            *_cases("axis-allgather axis-reduce-scatter", *_SMALL_AND_MIDDLE),
            *_cases("nested-dict nested-ordered nested-state-dict", "3840", "480K"),
            *_cases("nested-metrics", "16"),
            *_cases("scalar-python scalar-numpy"),
            *_cases("tensor-allreduce exscan-array", *_SMALL_AND_MIDDLE),
            *_cases("exscan-int"),
            *_cases("object-broadcast", *_SMALL_AND_MIDDLE),
            *_cases("object-allgather", "32", "4K"),
        ],
        least_mean=2.0,
        least=1.0,
    ),
    "transfers": Group(
        _cases("ping-pong sendrecv background-exchange strided-halo", "24", "6K", "96K", "1.5M"),
        least_mean=1.5,
        least=0.9,
    ),
    "moves": Group(
        _cases("allgather broadcast alltoall", "70K", "256K", "1M", "4M", "12M"),
        least_mean=1.2,
        least=0.95,
    ),
    "allreduce": Group(_cases("allreduce", *SIZES), least_mean=2.3, least=1.0),
    "split": Group(_cases("split-close"), most_microseconds=50),
}
# The MPIs' own source, run on distops, has one pair of targets for all cases.
GROUPS_AS_MPI4PY = {name: Group(group.cases) for name, group in GROUPS.items()} | {
    "all": Group(
        [case for group in GROUPS.values() for case in group.cases], least_mean=1.3, least=0.8
    )
}
