"""A short fault campaign across hosts, and proof that the checks which it adds can fail."""

import itertools
import json

import pytest

from benchmarks.faults import __main__ as faults
from benchmarks.faults.plan import draw
from benchmarks.faults.verdict import problems

pytestmark = [pytest.mark.alone, pytest.mark.slow]


def first_plan(kind, fits=lambda plan: True):
    plans = (draw(seed, across_hosts=True) for seed in itertools.count())
    return next(plan for plan in plans if plan.kind == kind and plan.size == 3 and fits(plan))


def test_a_run_of_every_kind_passes(make_hosts, capsys):
    make_hosts(2)  # or skip
    kinds = {draw(seed, across_hosts=True).kind for seed in range(500)}
    assert len(kinds) == 23
    seeds = [first_plan(kind).seed for kind in sorted(kinds)]
    assert faults.campaign(seeds, jobs=4, across_hosts=True) == 0, capsys.readouterr().out
    assert "23 runs, 0 failed" in capsys.readouterr().out


def test_each_check_can_fail(make_hosts):
    make_hosts(2)  # or skip
    plan = first_plan("cut link and shrink, between calls", lambda plan: len(plan.struck) == 2)
    outcome = faults.run(plan)
    assert list(problems(plan, outcome)) == []
    (near, neighbour), (far,) = plan.struck, plan.survivors
    for event, rank, changes, problem in [
        ("error", near, {"ranks": [neighbour, far]}, "wrong culprit"),
        ("error", far, {"ranks": [far]}, "wrong culprit"),
        ("error", far, {"ranks": []}, "wrong culprit"),
        ("error", near, {"type": "CollectiveTimeout"}, "wrong error"),
        ("fault", plan.victim, {"time": -15}, "slow"),
        ("result", near, {"members": [0, 1, 2, 3]}, "no result"),
        ("result", near, {"digest": "other"}, "wrong result"),
        ("exit", far, {"code": 139}, "wrong exit code"),
    ]:
        records = [json.loads(line) for line in outcome.stdout.splitlines()]
        [it for it in records if (it["event"], it["rank"]) == (event, rank)][-1].update(changes)
        spoilt = outcome._replace(stdout="\n".join(map(json.dumps, records)))
        assert [each.partition(":")[0] for each in problems(plan, spoilt)] == [problem]
