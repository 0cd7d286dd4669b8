"""One rank of a run of the fault campaign. It prints what it sees, and judges nothing."""

import json
import os
import signal
import sys
import time
import zlib
from typing import Any

import numpy as np

import distops
from benchmarks.faults import tripwire
from benchmarks.faults.plan import FREEZE_TIMEOUT, REDUCTIONS, ROOTED, Call, Plan, draw
from distops.arrays import Array

_UNWRITTEN = 85


class Rank:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.rank = plan, rank
        self.is_victim = rank == plan.victim

    def record(self, event: str, **facts: object) -> None:
        line = json.dumps({"rank": self.rank, "event": event, "time": time.monotonic(), **facts})
        os.write(1, f"{line}\n".encode())

    def record_error(self, error: Exception, **facts: object) -> None:
        ranks = getattr(error, "ranks", None)
        self.record("error", type=type(error).__name__, ranks=ranks, message=str(error), **facts)

    def strike(self) -> None:
        self.record("fault")
        if self.plan.fault != "exception":
            os.kill(os.getpid(), signal.SIGKILL if self.plan.fault == "kill" else signal.SIGSTOP)
        elif self.plan.moment == "mid-transfer":
            signal.signal(signal.SIGUSR1, _raise)
            tripwire.signal_after_trip(signal.SIGUSR1)
        else:
            _raise()

    def run(self) -> None:
        try:
            comm = self.join()
            self.make_calls(comm, faulty=True)
        except distops.DistopsError as error:
            self.record_error(error)
            if not self.plan.shrinks:
                raise
            self.make_calls(distops.init().shrink(), faulty=False)
        self.record("done")

    def join(self) -> distops.Communicator:
        timeout = FREEZE_TIMEOUT if self.plan.fault == "freeze" else None
        if self.is_victim and self.plan.moment == "start-up":
            with tripwire.after_events(self.plan.init_event, self.strike):
                return distops.init(timeout=timeout)
        return distops.init(timeout=timeout)

    def make_calls(self, comm: distops.Communicator, *, faulty: bool) -> None:
        plan = self.plan
        for index, call in enumerate(plan.calls):
            x, out = call.input(self.rank), None
            # Every other call leaves the result to distops.
            if index == plan.at or call.salt % 2:
                out = _output(call, comm)
            if faulty and index == plan.at:
                if plan.fault == "mismatch":
                    self.mismatch(comm, call)
                elif self.is_victim and plan.moment == "between calls":
                    self.strike()
                elif self.is_victim and plan.moment == "mid-transfer":
                    sends = call.name not in ("broadcast", "scatter")
                    if out is None or (sends and plan.on_input):
                        x = tripwire.wired(x, plan.depth, self.strike)
                    else:
                        out = tripwire.wired(out, plan.depth, self.strike)
            result = _make(comm, call, x, out)
            self.record("result", call=index, members=comm.world_ranks, digest=digest(result))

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
        try:
            _make(comm, call, call.input(self.rank), out)
        except (distops.MismatchError, ValueError) as error:
            self.record_error(error, wrote=out is not None and bool((out != _UNWRITTEN).any()))


def digest(result: Array | None) -> str | None:
    return None if result is None else f"{result.dtype}{result.shape} {zlib.crc32(result.data):08x}"


def _raise(*_: object) -> None:
    raise RuntimeError("the planned exception")


def _output(call: Call, comm: distops.Communicator) -> Array | None:
    length = call.result_length(comm.rank, comm.size)
    return None if length is None else np.full(length, _UNWRITTEN, call.dtype)


def _make(comm: distops.Communicator, call: Call, x: Array, out: Array | None) -> Any:
    if call.name == "barrier":
        return comm.barrier()
    options: dict[str, object] = {"out": out}
    if call.name in REDUCTIONS:
        options["op"] = call.op
    if call.name in ROOTED:
        options["root"] = call.root % comm.size
    return getattr(comm, call.name)(x, **options)


def _wait_for_all(gate: str, size: int) -> None:
    """Imports on a crowded host differ by seconds, which must not count against a time limit."""
    with open(gate, "ab") as file:
        file.write(b".")
    while os.path.getsize(gate) < size:
        time.sleep(0.01)


if __name__ == "__main__":
    plan = draw(int(sys.argv[1]))
    _wait_for_all(sys.argv[2], plan.size)
    Rank(plan, int(os.environ["DISTOPS_RANK"])).run()
