"""Random sequences of calls, since each collective inherits staging from whichever came before."""

import random
import time
from typing import NamedTuple

import numpy as np
import pytest
from support.collectives import Collective, assert_result, collectives
from support.inputs import every_rank
from support.thresholds import thresholds

import distops
from distops import _core

LONGEST = 150_000
UNTOUCHED = 7.0
INPUTS = ("plain", "shared", "shared", "shared", "also shared", "strided")
OUTS = ("none", "plain", "shared", "shared", "own piece", "over x")


class Turn(NamedTuple):
    call: Collective
    start: int
    length: int
    input_kind: str
    out_kind: str
    odd_call: Collective | None  # what `odd_rank` calls instead
    odd_rank: int
    pause: float


def draw_turn(comm, rng, edges):
    """All ranks draw the same numbers, and each keeps its own part."""

    def one_of(kinds):
        usual = rng.choice(kinds)
        return [usual if rng.random() < 0.8 else rng.choice(kinds) for _ in range(comm.size)]

    call, other = rng.sample(collectives(comm), 2)
    length = max(rng.choice(edges) + rng.choice([-1, 0, 1, 37]), 1)
    if rng.random() < 0.7:
        length *= comm.size  # only even pieces take one exchange
    return Turn(
        call,
        rng.randrange(1000),
        min(length, LONGEST),
        one_of(INPUTS)[comm.rank],
        one_of(OUTS)[comm.rank],
        other if rng.random() < 0.1 else None,
        rng.randrange(comm.size),
        one_of([0, 0, 0, 0, 0, 0, 1e-4, 2e-3])[comm.rank],
    )


def choose_out(comm, kind, rooms, room, at, length, result_length):
    if kind == "own piece":  # the shorter of x and out is this rank's piece of the longer
        at += comm.rank * min(length, result_length) * np.sign(length - result_length)
    out = room[at:] if kind in ("own piece", "over x") else rooms.get(kind)
    return None if out is None else out[:result_length]


@pytest.mark.ranks(2, 3)
def test_any_call_may_follow_any_other(comm):
    rng, room_length = random.Random(comm.size), 2 * comm.size * LONGEST
    edges = [nbytes // 4 for nbytes in (4, 256, _core.DIRECT_LEAST_BYTES, *thresholds(comm))]
    pool = every_rank(comm.size, LONGEST + 1000)
    shared, also_shared, shared_out = (comm.empty(room_length, "f4") for _ in range(3))
    plain, plain_out = np.empty((2, room_length), "f4")
    inputs = {"plain": plain, "shared": shared, "also shared": also_shared}
    inputs["strided"] = np.empty(2 * room_length, "f4")[::2]
    outs = {"plain": plain_out, "shared": shared_out}

    def take(turn, values, expected):
        room, at = inputs[turn.input_kind], (comm.size - 1) * LONGEST
        x, out = room[at : at + turn.length], None
        odd = turn.odd_call and comm.rank == turn.odd_rank
        if expected is not None and not odd:
            out = choose_out(comm, turn.out_kind, outs, room, at, turn.length, len(expected))
        if out is not None:
            out[:] = UNTOUCHED
        x[:] = values
        if turn.pause:
            time.sleep(turn.pause)
        if turn.odd_call:
            before = None if out is None else np.array(out)
            with pytest.raises(distops.MismatchError):
                (turn.odd_call if odd else turn.call)(comm, x, out=out)
            return None if out is None else np.array(out), before
        result = turn.call(comm, x, out=out)
        result = None if result is None else np.array(result)
        x[::-1] = -1  # spoils the result of a peer that is still reading
        return result, expected

    for _ in range(10):
        # Checks come after a burst of calls, so that they do not give a slow rank time.
        turns = [draw_turn(comm, rng, edges) for _ in range(20)]
        cases = []
        for turn in turns:
            values = [x[turn.start : turn.start + turn.length] for x in pool]
            cases.append((turn, values[comm.rank], turn.call.expect(values)))
        for turn, (actual, expected) in zip(turns, [take(*case) for case in cases], strict=True):
            assert_result(actual, expected, turn)
