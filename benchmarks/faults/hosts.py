"""Running a plan on test hosts of its own, whose ranks join by the four usual variables.

No launcher ends the job, so each rank has to find out for itself, and has its own exit code.
"""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from benchmarks.faults import switch
from benchmarks.faults.job import Outcome, execute
from benchmarks.faults.plan import CUT, HOST_KILL, SIGNALS, Plan
from benchmarks.faults.rank import SWITCH, line_of
from benchmarks.hosts.cluster import cluster, together

# It stays outside the host, so that it outlives it.
_RECORD_EXIT = """"$@"; printf '{"rank": %d, "event": "exit", "code": %d}\\n' "$0" $?"""
_KILL_AFTER_THE_REST = '{frozen} "$@" & {rest} "$@"; kill -KILL $!; wait'


def run_on_hosts(plan: Plan, program: Sequence[str], folder: Path, limit: float) -> Outcome:
    """Run `program` as each rank, and strike when the victim pulls the switch in `folder`."""
    records = []

    def strike(pid: int) -> None:
        records.append(line_of(plan.victim, "fault"))
        if plan.fault in (CUT, HOST_KILL):
            (hosts.cut_link if plan.fault == CUT else hosts.kill)(plan.hosts[plan.victim])
        else:
            os.kill(pid, SIGNALS[plan.fault])

    with (
        cluster(max(plan.hosts) + 1, bridged=True) as hosts,
        switch.serving(folder / SWITCH, strike),
    ):
        outcome = execute([*_words(plan, hosts.placed(plan.hosts)), *program], limit)
    return outcome._replace(stdout="".join([*records, outcome.stdout]))


def _words(plan: Plan, starts: list[list[str]]) -> list[str]:
    recorded = [["sh", "-c", _RECORD_EXIT, str(rank), *words] for rank, words in enumerate(starts)]
    if plan.fault != "freeze":
        return together(recorded)
    frozen, rest = starts[plan.victim], together(recorded[rank] for rank in plan.survivors)
    script = _KILL_AFTER_THE_REST.format(frozen=shlex.join(frozen), rest=shlex.join(rest))
    return ["sh", "-c", script, "sh"]
