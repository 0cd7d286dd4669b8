"""A short fault campaign, and proof that each of its checks can fail."""

import itertools
import json
import sys
from pathlib import Path

import pytest

from benchmarks.faults import __main__ as faults
from benchmarks.faults import job
from benchmarks.faults.plan import draw
from benchmarks.faults.verdict import problems

KINDS = {draw(seed).kind for seed in range(500)}


def first_plan(kind, fits=lambda plan: True):
    plans = map(draw, itertools.count())
    return next(plan for plan in plans if plan.kind == kind and plan.size == 3 and fits(plan))


@pytest.mark.alone
@pytest.mark.slow
def test_a_run_of_every_kind_passes(capsys):
    assert len(KINDS) == 13
    failed = faults.campaign([first_plan(kind).seed for kind in sorted(KINDS)], jobs=2)
    assert failed == 0, capsys.readouterr().out
    assert "13 runs, 0 failed" in capsys.readouterr().out


def test_a_failed_run_says_how_to_replay_it(monkeypatch, capsys):
    monkeypatch.setattr(faults, "HANG_SECONDS", 0.01)
    monkeypatch.setattr(sys, "argv", ["faults", "--runs", "1", "--seed", "41"])
    assert faults.main() == 1
    printed = capsys.readouterr().out
    assert "hang: " in printed
    assert "python -m benchmarks.faults --runs 1 --seed 41" in printed


@pytest.fixture(scope="module")
def real_runs():
    plans = {
        "kill": first_plan("kill, between calls", lambda plan: plan.at > 0),
        "mismatch": first_plan("mismatch, between calls", lambda plan: plan.mismatch == "shape"),
        "deadlock": first_plan("deadlock, between calls"),
    }
    return {name: (plan, faults.run(plan)) for name, plan in plans.items()}


def with_record(kind, **changes):
    """Return a function that changes the first record of that kind in an outcome."""

    def change(outcome):
        records = [json.loads(line) for line in outcome.stdout.splitlines()]
        next(each for each in records if each["event"] == kind).update(changes)
        return outcome._replace(stdout="\n".join(map(json.dumps, records)))

    return change


@pytest.mark.alone
@pytest.mark.parametrize(
    ("run", "spoil", "problem"),
    [
        ("kill", lambda outcome: outcome._replace(code=None), "hang"),
        ("kill", lambda outcome: outcome._replace(code=1), "wrong exit code"),
        ("kill", lambda outcome: outcome._replace(orphans=[1]), "orphan"),
        ("kill", lambda outcome: outcome._replace(files=["left"]), "file left"),
        ("kill", lambda outcome: outcome._replace(stderr=""), "wrong report"),
        ("kill", with_record("fault", event="nothing"), "no fault"),
        ("kill", with_record("fault", time=0), "slow"),
        ("kill", with_record("result", digest="other"), "wrong result"),
        ("kill", with_record("error", type="CollectiveTimeout"), "wrong error"),
        ("kill", with_record("error", event="nothing"), "wrong error"),
        ("kill", with_record("error", ranks=[0, 1, 2]), "wrong culprit"),
        ("mismatch", with_record("error", message="the calls differ"), "wrong culprit"),
        ("mismatch", with_record("error", wrote=True), "wrong result"),
        ("mismatch", with_record("result", event="nothing"), "no result"),
        ("deadlock", with_record("error", type="CollectiveTimeout"), "wrong error"),
        ("deadlock", with_record("error", message="they wait for each other"), "wrong culprit"),
        ("deadlock", with_record("fault", time=0), "slow"),
    ],
)
def test_each_check_can_fail(real_runs, run, spoil, problem):
    plan, outcome = real_runs[run]
    assert list(problems(plan, outcome)) == []
    assert [each.partition(":")[0] for each in problems(plan, spoil(outcome))] == [problem]


def test_orphans_and_files_are_found(monkeypatch, tmp_path):
    monkeypatch.setattr(job, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(job, "_OTHERS_FILES_SECONDS", 0)
    script = 'sleep 60 & echo $!; touch "$TMPDIR/temporary" "$0/segment"'
    outcome = job.execute(["sh", "-c", script, str(tmp_path)], limit=30)
    assert outcome.orphans == [int(outcome.stdout)]
    assert {Path(file).name for file in outcome.files} == {"temporary", "segment"}
