"""One rank of a run of the fault campaign. It prints what it sees, and judges nothing."""

import json
import math
import os
import signal
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import distops
from benchmarks.faults import switch, tripwire
from benchmarks.faults.plan import (
    CUT,
    FREEZE_TIMEOUT,
    HOST_KILL,
    REDUCTIONS,
    ROOTED,
    SIGNALS,
    TRANSFERS,
    Call,
    Plan,
    draw,
)
from distops.arrays import Array

GATE, SWITCH = "gate", "switch"  # in the folder that the ranks are given

_JOINING = str(Path(distops.__file__).with_name("transport"))
_UNWRITTEN = 85
_TAGS = 3  # so few that messages under way often share one, and must keep their order

# It is given a function that returns a call's result, or raises its error.
Seer = Callable[[Callable[[], Any]], None]


class Rank:
    def __init__(self, plan: Plan, rank: int, folder: Path) -> None:
        self.plan, self.rank, self.folder = plan, rank, folder
        self.is_victim = rank == plan.victim
        self.index = 0  # of the call being made
        # For each background call, the call after which it is read, and how.
        self.unread: list[tuple[int, Callable[[], None]]] = []

    def record(self, event: str, **facts: object) -> None:
        os.write(1, line_of(self.rank, event, **facts).encode())

    def record_error(self, error: Exception, **facts: object) -> None:
        ranks = getattr(error, "ranks", None)
        self.record("error", type=type(error).__name__, ranks=ranks, message=str(error), **facts)

    def strike(self) -> None:
        if self.plan.fault in (CUT, HOST_KILL):
            switch.pull(self.folder / SWITCH)
            return
        self.record("fault")
        if self.plan.fault != "exception":
            os.kill(os.getpid(), SIGNALS[self.plan.fault])
        elif self.plan.moment == "mid-transfer":
            tripwire.signal_after_trip(SIGNALS["exception"])
        else:
            _raise()

    def wired(self, array: Array) -> Array:
        if self.plan.hosts:
            return switch.wired(self.folder / SWITCH, array, self.plan.depth)
        return tripwire.wired(array, self.plan.depth, self.strike)

    def run(self) -> None:
        signal.signal(SIGNALS["exception"], _raise)  # here, since a helper may trip the wire
        try:
            comm = self.join()
            self.make_calls(comm, faulty=True)
        except distops.DistopsError as error:
            self.record_error(error)
            if self.plan.reads_on:
                self.read_on()
            if not self.plan.shrinks:
                raise
            self.make_calls(distops.init().shrink(), faulty=False)
        self.record("done")

    def join(self) -> distops.Communicator:
        plan = self.plan
        init = partial(distops.init, timeout=plan.join_timeout, exact_order=plan.exact_order)
        if self.is_victim and plan.moment == "start-up":
            with tripwire.after_events(plan.init_event, self.strike, _JOINING * bool(plan.hosts)):
                return init()
        comm = init()
        if plan.fault == "freeze" and plan.moment != "start-up":
            comm.timeout = FREEZE_TIMEOUT
        return comm

    def make_calls(self, comm: distops.Communicator, *, faulty: bool) -> None:
        plan = self.plan
        self.unread = []
        for index, call in enumerate(plan.calls):
            self.index = index
            # Were a call still under way, a fault in it could come after the last one.
            self.read(before=math.inf if index >= plan.closing else index)
            x, out = call.input(self.rank), None
            # Every other call leaves the result to distops.
            if index == plan.at or call.salt % 2:
                out = _output(call, comm)
            if faulty and index == plan.at:
                if plan.fault == "mismatch":
                    self.mismatch(comm, call)
                elif self.is_victim and plan.fault == "deadlock":
                    self.wait_in_vain(comm)
                elif self.is_victim and plan.moment == "between calls":
                    self.strike()
                elif self.is_victim and plan.moment == "mid-transfer":
                    if out is None or (plan.on_input and call.reads_input(comm.rank, comm.size)):
                        x = self.wired(x)
                    else:
                        out = self.wired(out)
            self.make(comm, call, x, out, partial(self.record_result, index, comm.world_ranks))
        self.read(before=math.inf)

    def make(
        self, comm: distops.Communicator, call: Call, x: Array, out: Array | None, see: Seer
    ) -> None:
        """Make the call, and give `see` its outcome: now, or when a submitted one is read."""
        method, args, options = _spell(comm, call, x, out)
        if call.is_submitted_by(self.rank):
            future = comm.submit(method, *args, **options)
            self.unread.append((self.index + call.lag, partial(see, future.result)))
        else:
            see(partial(method, *args, **options))

    def read(self, before: float) -> None:
        for entry in [entry for entry in self.unread if entry[0] < before]:
            self.unread.remove(entry)
            entry[1]()

    def read_on(self) -> None:
        """Each call that was under way must end too, with the right result or the right error."""
        for _, read in self.unread:
            try:
                read()
            except distops.DistopsError as error:
                self.record_error(error)

    def record_result(self, index: int, members: object, outcome: Callable[[], Any]) -> None:
        self.record("result", call=index, members=members, digest=digest(outcome()))

    def wait_in_vain(self, comm: distops.Communicator) -> None:
        self.record("fault")
        peer = (self.rank + 1) % comm.size
        if self.plan.trap == "group":
            comm.group([self.rank, peer])
        else:
            comm.recv(peer if self.plan.trap == "recv" else distops.ANY_SOURCE, tag=_TAGS)

    def mismatch(self, comm: distops.Communicator, call: Call) -> None:
        if self.is_victim:
            self.record("fault")
            call = {
                "collective": call._replace(name="barrier"),
                "operation": call._replace(op="prod"),
                "dtype": call._replace(dtype="int16"),
                "shape": call._replace(length=call.length + 1),
                "argument": call._replace(op="no such operation"),
            }[self.plan.mismatch]
        out = _output(call, comm)

        def see(outcome: Callable[[], Any]) -> None:
            try:
                outcome()
            except (distops.MismatchError, ValueError) as error:
                self.record_error(error, wrote=out is not None and bool((out != _UNWRITTEN).any()))

        self.make(comm, call, call.input(self.rank), out, see)


def line_of(rank: int, event: str, **facts: object) -> str:
    return json.dumps({"rank": rank, "event": event, "time": time.monotonic(), **facts}) + "\n"


def digest(result: Array | None) -> str | None:
    return None if result is None else f"{result.dtype}{result.shape} {zlib.crc32(result.data):08x}"


def _raise(*_: object) -> None:
    raise RuntimeError("the planned exception")


def _output(call: Call, comm: distops.Communicator) -> Array | None:
    length = call.result_length(comm.rank, comm.size)
    return None if length is None else np.full(length, _UNWRITTEN, call.dtype)


def _spell(
    comm: distops.Communicator, call: Call, x: Array, out: Array | None
) -> tuple[Callable[..., Any], tuple[object, ...], dict[str, object]]:
    """Return the method and its arguments."""
    if call.name == "barrier":
        return comm.barrier, (), {}
    options: dict[str, object] = {"out": out}
    if call.name in TRANSFERS:
        dst, src = call.peers(comm.rank, comm.size)
        options["tag"] = tag = call.salt % _TAGS
        if call.name == "sendrecv":
            return comm.sendrecv, (x, dst, src), options
        return (comm.send, (x, dst), {"tag": tag}) if src is None else (comm.recv, (src,), options)
    if call.name in REDUCTIONS:
        options["op"] = call.op
    if call.name in ROOTED:
        options["root"] = call.root % comm.size
    return getattr(comm, call.name), (x,), options


def _wait_for_all(gate: Path, size: int) -> None:
    """Imports on a crowded host differ by seconds, which must not count against a time limit."""
    with open(gate, "ab") as file:
        file.write(b".")
    while os.path.getsize(gate) < size:
        time.sleep(0.01)


if __name__ == "__main__":
    seed, across_hosts, folder = int(sys.argv[1]), sys.argv[2] == "True", Path(sys.argv[3])
    plan = draw(seed, across_hosts)
    for name in ("comm.world", "transport.fabric.store", "transport.hosts.joining") * across_hosts:
        import_module(f"distops.{name}")
    _wait_for_all(folder / GATE, plan.size)
    Rank(plan, int(os.environ["RANK"]), folder).run()
