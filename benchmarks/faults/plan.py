"""What one run of the fault campaign does, drawn from its seed alone."""

import random
import signal
from typing import NamedTuple

import numpy as np

from distops.arrays import Array

REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
MOVES = ("allgather", "gather", "broadcast", "scatter", "alltoall")
TRANSFERS = ("sendrecv", "send and recv")  # in a ring, and in pairs
ROOTED = ("reduce", "gather", "broadcast", "scatter")
DTYPES = ("int8", "int32", "int64", "float32", "float64")
MISMATCHES = ("collective", "operation", "dtype", "shape", "argument")
TRAPS = ("recv", "recv from any", "group")  # calls of the victim's that no rank will answer
FAULTS = ("kill", "kill", "freeze", "exception", "mismatch", "deadlock")
CUT, HOST_KILL = "cut link", "host kill"  # of the victim's whole host
FAULTS_ACROSS_HOSTS = (*FAULTS, "freeze", CUT, CUT, HOST_KILL)
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "exception": signal.SIGUSR1}

JOIN_TIMEOUT = 3.0  # without a launcher, nothing else tells of a rank that never connects
FREEZE_TIMEOUT = 1.0  # long enough that a healthy rank on a crowded host is not late
_MOST_BYTES = 2 << 20  # a transfer of several steps
_LONG_MESSAGE_BYTES = 2 << 20, 6 << 20  # many times what a ring holds
_INIT_EVENTS = 400  # about as many calls and returns as `init` makes
_INIT_EVENTS_ACROSS_HOSTS = 480  # of which only the first at each place count


class Call(NamedTuple):
    name: str
    length: int
    dtype: str
    op: str
    root: int  # modulo the size, which shrinks
    salt: int
    submitters: int  # a bit for each world rank that makes the call in the background
    lag: int  # the calls that those make before they read it

    def is_submitted_by(self, world_rank: int) -> bool:
        return bool(self.submitters >> world_rank & 1)

    def peers(self, rank: int, size: int) -> tuple[int | None, int | None]:
        """Return whom a transfer sends to, and whom it receives from."""
        if self.name == "sendrecv":
            step = 1 + self.root % max(1, size - 1)
            return (rank + step) % size, (rank - step) % size
        # The pairs begin at the root. Of an odd number of ranks, the last has no partner.
        place = (rank - self.root) % size
        if place % 2:
            return None, (rank - 1) % size
        return (rank + 1) % size if place + 1 < size else None, None

    def reads_input(self, rank: int, size: int) -> bool:
        """Return whether the call is sure to read all of this rank's input."""
        if self.name in TRANSFERS:
            return self.peers(rank, size)[0] is not None
        return self.name not in ("broadcast", "scatter")

    def input(self, world_rank: int) -> Array:
        """Return values that vary with call, rank and position, and whose float sums round."""
        period = (np.arange(8191) * (world_rank + 3) + self.salt) % 8191 - 4095
        values = period if self.dtype.startswith("int") else period / 7
        return np.resize(values.astype(self.dtype), self.length)

    def result_length(self, rank: int, size: int) -> int | None:
        if self.name == "barrier" or (
            self.name in ("reduce", "gather") and rank != self.root % size
        ):
            return None
        if self.name in TRANSFERS and self.peers(rank, size)[1] is None:
            return None
        piece = self.length // size + (rank < self.length % size)
        if self.name in ("reduce_scatter", "scatter"):
            return piece
        if self.name == "alltoall":
            return piece * size
        return self.length * size if self.name in ("allgather", "gather") else self.length


class Plan(NamedTuple):
    seed: int
    size: int
    calls: list[Call]
    fault: str  # one of FAULTS_ACROSS_HOSTS
    victim: int
    moment: str  # start-up, between calls or mid-transfer
    at: int  # the call that the fault comes before or in
    init_event: int  # at start-up, the calls and returns inside `init` that come first
    depth: float  # in mid-transfer, the part of the array that is moved first
    on_input: bool  # and whether that array is the input, where the victim has both
    mismatch: str
    shrinks: bool
    reads_on: bool  # after an error, the ranks read their other background calls
    trap: str
    hosts: tuple[int, ...]  # each rank's, or none in a job of one host
    exact_order: bool

    @property
    def kind(self) -> str:
        fault = f"{self.fault} and shrink" if self.shrinks else self.fault
        return f"{fault}, {self.moment}"

    @property
    def closing(self) -> int:
        """The first of the calls at the end, in which every rank learns of the fault."""
        return len(self.calls) - 1 - (self.fault == CUT)

    @property
    def struck(self) -> list[int]:
        if self.fault not in (CUT, HOST_KILL):
            return [self.victim]
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.victim]]

    @property
    def survivors(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.struck]

    @property
    def sides(self) -> list[list[int]]:
        """The sets of ranks that are left with each other."""
        return [self.survivors, self.struck] if self.fault == CUT else [self.survivors]

    @property
    def join_timeout(self) -> float | None:
        if self.moment != "start-up":
            return None
        if self.hosts:
            return JOIN_TIMEOUT
        return FREEZE_TIMEOUT if self.fault == "freeze" else None

    def __str__(self) -> str:
        call = self.calls[self.at]
        where = f"call {self.at}, {call.name} of {call.length} {call.dtype}"
        if call.is_submitted_by(self.victim):
            where += " in the background"
        if self.moment == "start-up":
            where = f"event {self.init_event} of init"
        if self.hosts:
            where += f", on hosts {self.hosts}{', in exact order' * self.exact_order}"
        return f"{self.kind}: rank {self.victim} of {self.size} at {where}"


def draw(seed: int, across_hosts: bool = False) -> Plan:
    rng = random.Random(seed)
    size = rng.choice((2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8))  # a run costs an import a rank
    fault = rng.choice(FAULTS_ACROSS_HOSTS if across_hosts else FAULTS)
    moment = rng.choice(("start-up", "between calls", "mid-transfer"))
    mismatch = rng.choice(MISMATCHES)
    victim = rng.randrange(size)
    # A third of the programs have only collectives, where all ranks wait for the victim alone.
    names = REDUCTIONS + MOVES + TRANSFERS * rng.choice((0, 2, 4))
    calls = [_call(rng, (*names, "barrier")) for _ in range(rng.randint(1, 6))]
    at = rng.randrange(len(calls))
    if fault == "mismatch":
        moment = "between calls"
        calls[at] = _call(rng, REDUCTIONS + MOVES if mismatch == "collective" else REDUCTIONS)
    elif fault == "deadlock":
        moment = "between calls"
    elif moment == "mid-transfer":
        calls[at] = _call(rng, names, least_bytes=_MOST_BYTES // 4)
        if calls[at].name == "send and recv":  # the victim must have a partner
            calls[at] = calls[at]._replace(root=victim - rng.randrange(2))
    # Peers may complete the call that the victim fails in, or have no part in it. They
    # learn of the failure in this one at the latest.
    calls.append(_call(rng, ("allreduce",))._replace(lag=0))
    if fault == CUT:  # the other side's part of that one may have come before the cut
        calls.append(calls[-1])
    events = _INIT_EVENTS_ACROSS_HOSTS if across_hosts else _INIT_EVENTS
    return Plan(
        seed,
        size,
        calls,
        fault,
        victim=victim,
        moment=moment,
        at=at,
        init_event=rng.choice((0, *(rng.randrange(events) for _ in range(3)))),
        depth=rng.random(),
        on_input=rng.random() < 0.5,
        mismatch=mismatch,
        shrinks=fault in ("kill", CUT, HOST_KILL) and moment != "start-up" and rng.random() < 0.5,
        reads_on=rng.random() < 0.5,
        trap=rng.choice(TRAPS),
        hosts=_placement(rng, size) if across_hosts else (),
        exact_order=across_hosts and rng.random() < 0.2,
    )


def _placement(rng: random.Random, size: int) -> tuple[int, ...]:
    """Return each rank's host: in blocks, as launchers place them, or mixed. Rank 0's is 0."""
    count = min(size, rng.choice((2, 2, 3, 4)))
    hosts = sorted([*range(count), *rng.choices(range(count), k=size - count)])
    if rng.random() < 0.25:
        hosts[1:] = rng.sample(hosts[1:], size - 1)
    return tuple(hosts)


def _call(rng: random.Random, names: tuple[str, ...], least_bytes: int = 1) -> Call:
    name, dtype = rng.choice(names), rng.choice(DTYPES)
    nbytes = int(least_bytes * (_MOST_BYTES / least_bytes) ** rng.random())
    if name in TRANSFERS and rng.random() < 1 / 3:
        nbytes = rng.randint(*_LONG_MESSAGE_BYTES)
    length = nbytes // np.dtype(dtype).itemsize
    op = rng.choice(("sum", "sum", "max", "min"))
    root, salt = rng.randrange(840), rng.randrange(8191)
    submitters = rng.choice((0, 0, 0, 0xFF, 0xFF, rng.randrange(0x100)))
    return Call(name, length, dtype, op, root, salt, submitters, lag=rng.randrange(4))
