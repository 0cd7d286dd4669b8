"""One rank of `benchmarks.torch_backend`. It holds a group of each backend, used in turns."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, Protocol

import digits
import torch
import torch.distributed as dist
from ddp_digits import Learner

import distops
from benchmarks.harness.contestant import BenchmarkError
from benchmarks.harness.plain import DTYPE
from benchmarks.harness.race import BATCH_SECONDS, BATCHES, FEWEST_CALLS, MOST_CALLS
from benchmarks.harness.starting_line import StartingLine
from benchmarks.torch_backend import transformer
from distops.bench import oracle
from distops.bench.sizes import format_size
from distops.bench.timing import time_batch, typical_seconds

# In a batch. They are the same for all, so that their weights can be compared.
DIGITS_STEPS, TRANSFORMER_STEPS = 20, 2


class Setting(NamedTuple):
    name: str
    group: dist.ProcessGroup
    cores: set[int]
    policy: int

    def apply(self) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, self.cores)
                os.sched_setscheduler(thread, self.policy, os.sched_param(0))


class Trial(Protocol):
    def rewrite(self) -> None: ...
    def call(self) -> None: ...


class Training(Trial, Protocol):
    def weights(self) -> list[torch.Tensor]: ...


class Idle(dist.ProcessGroup):  # type: ignore[misc]
    """A backend that does nothing, whose time is that of `dist.all_reduce` itself."""

    def allreduce(self, tensors: object, opts: object) -> None:
        pass


class Sum:
    """An all_reduce. Every call has new values, so a stale result cannot pass."""

    def __init__(self, group: dist.ProcessGroup, inputs: list[torch.Tensor]) -> None:
        self._group, self._inputs, self._own = group, inputs, inputs[dist.get_rank()]
        self._x = torch.empty_like(self._own)
        self._rewrites = 0

    def rewrite(self) -> None:
        self._rewrites += 1
        torch.add(self._own, self._rewrites, out=self._x)

    def call(self) -> None:
        dist.all_reduce(self._x, group=self._group)

    def is_right(self) -> bool:
        return bool(torch.equal(self._x, sum(x + self._rewrites for x in self._inputs)))


class Step:
    """Forward, backward with DDP's exchange, and the update."""

    def __init__(self, group: dist.ProcessGroup, batches: list[digits.Examples]) -> None:
        self._learner, self._batches = Learner(group), cycle(batches)

    def rewrite(self) -> None:
        self._batch = next(self._batches)

    def call(self) -> None:
        self._learner.step(self._batch)

    def weights(self) -> list[torch.Tensor]:
        return list(self._learner.network.parameters())


class Race:
    def __init__(self, comm: distops.Communicator, folder: Path, all_cores: set[int]) -> None:
        self._comm, self._idle = comm, Idle(comm.rank, comm.size)
        self._line = StartingLine(folder / "line", comm.rank, comm.size, crowded=True)
        own_cores = os.sched_getaffinity(0)
        gloo = dist.new_group(backend="gloo")
        # A call of Gloo's passes through three threads. Under SCHED_BATCH, one that wakes does not
        # take the core from the one whose lock it needs.
        self.settings = [
            Setting("distops", dist.group.WORLD, own_cores, os.SCHED_OTHER),
            Setting("Gloo", gloo, all_cores, os.SCHED_OTHER),
            Setting("pinned", gloo, own_cores, os.SCHED_OTHER),
            Setting("SCHED_BATCH", gloo, all_cores, os.SCHED_BATCH),
            Setting("both", gloo, own_cores, os.SCHED_BATCH),
        ]

    def sums(self, nbytes: int) -> None:
        count, ranks = max(1, nbytes // DTYPE.itemsize), range(self._comm.size)
        inputs = [torch.from_numpy(oracle.make_input(rank, count, DTYPE)) for rank in ranks]
        settings = [*self.settings, self.settings[0]._replace(group=self._idle)]
        trials = [Sum(setting.group, inputs) for setting in settings]
        calls = [
            min(max(FEWEST_CALLS, int(BATCH_SECONDS / max(self._time(*pair, 3)))), MOST_CALLS)
            for pair in zip(settings, trials, strict=True)
        ]
        calls[-1] = calls[0]  # or it would spend its batch on rewriting large inputs
        *seconds, idle = self._take_turns(settings, trials, calls)
        for setting, trial in zip(self.settings, trials[:-1], strict=True):
            if not trial.is_right():
                raise BenchmarkError(f"{setting.name} got a wrong sum of {count} elements.")
        self._show_times(format_size(count * DTYPE.itemsize), seconds, f"{idle * 1e6:.2f}")

    def steps(self, label: str, make: Callable[[dist.ProcessGroup], Training], calls: int) -> None:
        trials = [make(setting.group) for setting in self.settings]
        seconds = self._take_turns(self.settings, trials, [calls] * len(trials))
        for trial in trials:
            if not all(map(torch.equal, trial.weights(), trials[0].weights())):
                raise BenchmarkError(f"In {label}, the backends trained different weights.")
        self._show_times(label, seconds)

    def show_row(self, *cells: str) -> None:
        if self._comm.rank == 0:
            print("".join(cell.rjust(12) for cell in cells), flush=True)

    def _show_times(self, label: str, seconds: list[float], *more: str) -> None:
        ours, *theirs = seconds
        times = (f"{time * 1e6:.{2 if time < 1e-4 else 0}f}" for time in seconds)
        self.show_row(label, *times, f"{theirs[0] / ours:.2f}", f"{min(theirs) / ours:.2f}", *more)

    def _take_turns(
        self, settings: list[Setting], trials: Sequence[Trial], calls: list[int]
    ) -> list[float]:
        batches: list[list[list[float]]] = [[] for _ in trials]
        for turn in range(BATCHES):
            for place in range(len(trials)):
                who = (turn + place) % len(trials)
                batches[who].append(self._time(settings[who], trials[who], calls[who]))
        return list(map(typical_seconds, batches))

    def _time(self, setting: Setting, trial: Trial, calls: int) -> list[float]:
        """Return each rank's mean time, after a warm-up."""
        setting.apply()
        time_batch(trial.call, trial.rewrite, self._line.wait, 1 + calls // 10)
        seconds = time_batch(trial.call, trial.rewrite, self._line.wait, calls)
        self._line.wait()
        return self._comm.allgather_object(seconds)


def run(comm: distops.Communicator, folder: Path, sizes: list[int], all_cores: set[int]) -> None:
    store = dist.FileStore(str(folder / "store"), comm.size)
    dist.init_process_group("distops", store=store, rank=comm.rank, world_size=comm.size)
    race = Race(comm, folder, all_cores)
    names = (setting.name for setting in race.settings)
    race.show_row("", *names, "over Gloo", "over best", "idle")
    for nbytes in sizes:
        race.sums(nbytes)
    batches = list(digits.batches(digits.load()[0], epoch=1))
    race.steps("DDP digits", lambda group: Step(group, batches), DIGITS_STEPS)
    for label, wrap in ("DDP model", transformer.with_ddp), ("FSDP2 model", transformer.with_fsdp):
        race.steps(label, partial(transformer.TransformerStep, wrap), TRANSFORMER_STEPS)
    dist.destroy_process_group()
