"""Deadlocks are named in seconds, and nothing else is taken for one. stuck.py has the programs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.deadlocks import __main__ as campaign
from benchmarks.deadlocks.model import endings
from benchmarks.deadlocks.program import ANY, LAST, WORLD, Program, Step
from benchmarks.faults.job import DISTOPS_RUN, execute

STUCK = Path(__file__).with_name("stuck.py")

# Each rank's `.ranks`, or None for one that is not held up, and words of the report.
DEADLOCKS = {
    "wrong_tag": ([[1], [0]], "Give a send and its receive the same tag"),
    "both_send_first": ([[1], [0]], "rank 1: send(dst=0, tag=0) at", "use sendrecv"),
    "wrong_communicator": ([[1], [0]], "rank 0 sent tag 5 on another communicator at"),
    "wrong_source": ([[1], [2], [1]], "ranks 1 and 2 wait for each other", "sent tag 5 to rank 1"),
    "crossed_communicators": (
        [[0], [0]],
        "barrier on communicator A (ranks 1 and 0)",
        "same order",
    ),
    "groups_in_other_orders": ([[1], [0]], "rank 0: group([0, 1]) at", "rank 1: group([1, 0]) at"),
    "second_init": ([[1], [0]], "rank 0: init at", "rank 1: barrier"),
    "close_with_one_receive_for_a_slow_rank": ([[1], [0], None], "cancel()"),
    "results": ([[1], [0]], "rank 0: barrier at", ", awaited at"),
    "futures_wait": ([[1], [0]], "rank 0: barrier at", "rank 1: recv(src=0, tag=0) at"),
    "any_source_with_one_rank_gone": ([[1], [0], None], "recv(src=ANY_SOURCE, tag=0)"),
    "beside_a_stream_of_other_messages": ([[1], [0], None], "rank 0: recv(src=1, tag=0)"),
    "wait_for_all_with_one_that_is_slow": ([[1], [0], None], "rank 0: recv(src=1, tag=0)"),
    "own_message": ([[0]], "rank 0 waits for itself"),
    "cycle_with_a_tail_and_a_bystander": ([[1], [2], [0], [1], None], "cycle: 0 -> 1 -> 2 -> 0"),
    "two_deadlocks": ([[1], [0], [1], [0]], "in the group of ranks"),
    "two_threads_that_both_wait": ([[1], [0]], "recv(src=1, tag=1)", "recv(src=1, tag=0)"),
    "beside_a_progress_bar": ([[1], [0]], "rank 0: recv(src=1, tag=0)"),
    "engine": ([[0], [0]], "rank 0: allreduce on communicator A (ranks 1 and 0) at"),
    "pytorch": ([[1], [0]], f"rank 0: allreduce at {STUCK}:", f"(src=0, tag=0) at {STUCK}:"),
    "grid_with_no_communicator_of_all": ([[1], [1], [0], [0]], "cycle: 0 -> 1 -> 3 -> 2 -> 0"),
}
# The sizes of those that raise no DeadlockError, the longest first.
OTHERS = {
    "rescued_by_a_thread": 2,
    "rescued_by_callbacks": 3,
    "waits_with_timeouts": 2,
    "not_rescued_by_a_thread": 2,
    "timeout_that_is_near_when_the_cycle_closes": 2,
    "short_timeout": 2,
    "slow_rank": 3,
    "rescued_by_a_future_that_another_thread_looked_at": 3,
    "rescued_by_a_timer_thread": 2,
    "rescued_by_a_timer": 2,
    "rescued_inside_the_wait": 3,
}
ACROSS_HOSTS = {
    "wrong_tag": 2,
    "second_init": 2,
    "cycle_with_a_tail_and_a_bystander": 2,
    "grid_with_no_communicator_of_all": 4,
    "slow_rank": 3,
}
SIZES = OTHERS | {name: len(ranks) for name, (ranks, *_) in DEADLOCKS.items()}
RUNS = [(name, 1) for name in SIZES if not name.startswith("grid")] + list(ACROSS_HOSTS.items())


def cases(names):
    return [
        pytest.param(name, hosts, marks=[pytest.mark.mpi] * (hosts > 1))
        for name, hosts in RUNS
        if name in names
    ]


@pytest.fixture(scope="module")
def ended():
    """Give each rank's outcome and the job's stderr. The jobs mostly sleep, so they overlap."""

    def run(name, hosts):
        flags = ["-n", str(SIZES[name]), *["--mpi"] * (hosts > 1)]
        outcome = execute([*DISTOPS_RUN, *flags, str(STUCK), name, str(hosts)], 60)
        seen = dict(map(json.loads, outcome.stdout.splitlines()))
        assert sorted(seen) == list(range(SIZES[name])), outcome.stderr
        return [seen[rank] for rank in sorted(seen)], outcome.stderr

    with ThreadPoolExecutor(6) as pool:
        jobs = {each: pool.submit(run, *each) for each in RUNS}
        yield lambda name, hosts=1: jobs[name, hosts].result()


def line(name):
    lines = STUCK.read_text().splitlines()
    return f"{STUCK}:{next(n for n, it in enumerate(lines, 1) if it.endswith(f'line: {name}'))}"


@pytest.mark.parametrize(("name", "hosts"), cases(DEADLOCKS))
def test_a_deadlock_is_named_on_every_rank_that_it_holds_up(ended, name, hosts):
    (ranks, *words), (seen, _) = DEADLOCKS[name], ended(name, hosts)
    assert [each.get("ranks") for each in seen] == ranks, seen
    for each in filter(lambda each: each["type"], seen):
        assert each["type"] == "DeadlockError"
        assert [it for it in words if it not in each["message"]] == [], each["message"]
        assert each["seconds"] < 10  # the campaign holds it to 3, on a machine that is not busy


@pytest.mark.parametrize(("name", "hosts"), cases(["wrong_tag"]))
def test_the_report_has_each_call_and_line_and_the_message_that_nearly_matches(ended, name, hosts):
    assert ended(name, hosts)[0][1]["message"].splitlines()[:4] == [
        "recv on rank 1: ranks 0 and 1 wait for each other.",
        f"  rank 0: barrier at {line('barrier')}, waits for rank 1",
        f"  rank 1: recv(src=0, tag=8) at {line('recv')}, waits for rank 0",
        f"  rank 0 sent tag 7 at {line('sent')}, which nobody has received",
    ]


def test_a_submitted_call_is_shown_with_both_its_lines(ended):
    message = ended("close_with_one_receive_for_a_slow_rank")[0][0]["message"]
    assert f"recv(src=1, tag=0) at {line('submit')}, awaited at {line('close')}" in message


@pytest.mark.parametrize("name", [name for name in DEADLOCKS if re.search("slow|stream", name)])
def test_it_is_named_before_a_rank_that_has_no_part_in_it_has_finished(ended, name):
    seen, _ = ended(name)
    assert seen[1]["seconds"] < seen[2]["seconds"] - 0.2


def test_deadlocks_that_are_apart_have_a_report_each(ended):
    heads = [
        re.search(r": (.*) wait for", each["message"])[1] for each in ended("two_deadlocks")[0]
    ]
    assert heads == ["ranks 0 and 1"] * 2 + ["ranks 2 and 3"] * 2


@pytest.mark.parametrize(
    ("name", "hosts"),
    cases(["slow_rank", "waits_with_timeouts", *(n for n in OTHERS if n.startswith("rescued"))]),
)
def test_a_program_that_can_go_on_is_left_to(ended, name, hosts):
    seen, stderr = ended(name, hosts)
    assert [each["type"] for each in seen] == [None] * len(seen), seen
    assert stderr == "" or name == "rescued_by_a_thread"


def test_what_a_thread_could_still_end_is_printed_once(ended):
    _, stderr = ended("rescued_by_a_thread")
    assert stderr.count("ranks 0 and 1 wait for each other.") == 1
    assert "rank 1: recv(src=0, tag=0) at " in stderr
    assert f"ranks 0 and 1: the main thread is at {STUCK}:" in stderr
    assert "On ranks 0 and 1, another thread could still make the missing call." in stderr


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("short_timeout", 3),
        ("timeout_that_is_near_when_the_cycle_closes", 4),
        ("not_rescued_by_a_thread", 4),
    ],
)
def test_these_are_left_to_the_timeout_which_calls_no_waiting_rank_absent(ended, name, seconds):
    seen, stderr = ended(name)
    assert [each["type"] for each in seen] == ["CollectiveTimeout"] * 2
    assert max(each["seconds"] for each in seen) > seconds - 0.1
    for each in seen:
        assert f"wait for each other, and the timeout of {seconds} s has passed" in each["message"]
        assert "did not arrive" not in each["message"]
    assert stderr == ""


def test_a_deadlock_at_the_programs_end_fails_the_job_and_is_reported(job):
    ended = job(2, "comm = distops.init()\ncomm.submit(comm.recv, 1 - RANK)\n")
    assert ended.code == 1
    assert "DeadlockError" in ended.stderr
    assert "awaited at the program's end, waits for rank 1" in ended.stderr


def test_the_launcher_shows_the_report_once_and_calls_no_rank_absent(job):
    ended = job(3, "comm = distops.init()\ncomm.recv(1) if RANK == 0 else comm.barrier()\n")
    assert ended.code == 1
    assert ended.stderr.count("wait for each other") == 1
    assert "did not arrive" not in ended.stderr


@pytest.mark.alone
@pytest.mark.slow
def test_random_programs_end_as_the_model_says(capsys):
    failed = campaign.campaign(range(36), jobs=9)
    printed = capsys.readouterr().out
    assert failed == 0, printed
    assert 10 <= int(re.search(r"(\d+) deadlocks were named", printed)[1]) <= 26


def program(*steps):
    whole = tuple(range(len(steps)))
    return Program(0, [whole] * 2, [[*own, Step("collective", LAST)] for own in steps])


def send(dst, **options):
    return Step("transfer", WORLD, dst=dst, **options)


def recv(src, **options):
    return Step("transfer", WORLD, src=src, **options)


def test_the_model_knows_these_by_hand():
    assert endings(program([send(1), recv(1)], [send(0), recv(0)])) == {()}
    long = {"is_long": True}
    both = program([send(1, **long), recv(1)], [send(0, **long), recv(0)])
    assert endings(both) == {((0, (1,)), (0, (0,)))}
    race = program([recv(ANY), recv(1)], [send(0)], [send(0)])
    assert endings(race) == {(), ((1, (1,)), (1, (0,)), (1, (0,)))}


def test_each_check_of_the_campaign_can_fail():
    stuck, fine = program([recv(1)], [recv(0)]), program([send(1)], [recv(0)])
    named = {"error": "DeadlockError", "step": 0, "began": 0, "ended": 1}
    right = {0: named | {"ranks": [1]}, 1: named | {"ranks": [0]}}
    for it, seen, problem in [
        (stuck, right, None),
        (stuck, {0: right[0]}, "hang"),
        (stuck, {rank: {"error": None} for rank in right}, "missed"),
        (stuck, right | {1: right[1] | {"error": "CollectiveTimeout"}}, "missed"),
        (stuck, right | {1: right[0]}, "wrong place"),
        (stuck, right | {1: right[1] | {"ended": 3.5}}, "slow"),
        (fine, right, "false alarm"),
    ]:
        found = campaign.problem(it, endings(it), seen)
        assert (found and found.partition(":")[0]) == problem
