"""One rank of the deadlock campaign. It prints how each program ends, and judges nothing."""

import json
import os
import random
import sys
import time
import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np

import distops
from benchmarks.deadlocks.program import ANY, LAST, WORLD, Program, Step, draw

TIMEOUT = 20  # seconds, which only a deadlock that is missed waits for

_LONG = np.zeros(3 << 20, np.uint8)
_SLOW_SECONDS = 1.6  # well past the time that a verdict takes


def run(program: Program, rank: int, has_a_slow_rank: bool) -> dict[str, Any]:
    rng = random.Random(program.seed)
    slow = rng.randrange(program.size) if has_a_slow_rank else None
    steps, rng = program.steps[rank], random.Random(f"{program.seed} {rank}")
    slow_step = rng.randrange(len(steps)) if rank == slow else None
    futures: dict[int | None, Any] = {}
    at, began = -1, time.monotonic()
    try:
        with ExitStack() as stack:
            comms = {WORLD: stack.enter_context(distops.init(timeout=TIMEOUT))}
            comms[LAST] = stack.enter_context(comms[WORLD].group(program.comms[LAST]))
            for at, step in enumerate(steps):
                time.sleep(
                    _SLOW_SECONDS if at == slow_step else rng.choice((0, 0, rng.random() / 30))
                )
                began = time.monotonic()
                if step.call == "group":
                    comms[step.comm] = stack.enter_context(
                        comms[WORLD].group(program.comms[step.comm])
                    )
                elif step.call == "result":
                    futures[step.future].result()
                else:
                    method, arguments, options = _spell(comms[step.comm], step)
                    if step.future is None:
                        method(*arguments, **options)
                    else:
                        futures[step.future] = comms[step.comm].submit(
                            method, *arguments, **options
                        )
    except distops.DistopsError as error:
        ended = time.monotonic()
        for future in futures.values():
            future.exception()  # or the process's end would raise it
        members = program.comms[WORLD if steps[at].call == "group" else steps[at].comm]
        ranks = sorted(members[each] for each in getattr(error, "ranks", ()))
        facts = {"step": at, "ranks": ranks, "began": began, "ended": ended}
        return {"error": type(error).__name__, "message": str(error), **facts}
    return {"error": None}


def _spell(comm: distops.Communicator, step: Step) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if step.call == "collective":
        return (comm.barrier, (), {}) if step.comm % 2 else (comm.allreduce, (1,), {})
    ranks: dict[int | None, Any] = {rank: at for at, rank in enumerate(comm.world_ranks)}
    ranks[ANY] = distops.ANY_SOURCE
    x, options = (
        _LONG if step.is_long else 1,
        {"tag": distops.ANY_TAG if step.tag == ANY else step.tag},
    )
    if step.src is None:
        return comm.send, (x, ranks[step.dst]), options
    if step.dst is None:
        return comm.recv, (ranks[step.src],), options
    return comm.sendrecv, (x, ranks[step.dst], ranks[step.src]), options


def main() -> None:
    warnings.filterwarnings("ignore", "close on rank")
    rank, runs = int(os.environ["DISTOPS_RANK"]), json.loads(sys.argv[1])
    os.environ["DISTOPS_HOST_ID"] = str(rank % int(sys.argv[2]))
    for seed, has_a_slow_rank in runs:
        print(json.dumps([seed, rank, run(draw(seed), rank, has_a_slow_rank)]), flush=True)


if __name__ == "__main__":
    main()
