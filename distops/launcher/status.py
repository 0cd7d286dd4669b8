"""`distops status`: where each rank of a running job is, and whom it waits for."""

import argparse
import os
import sys
from collections.abc import Iterator
from textwrap import shorten

from distops import ancestors
from distops.launcher import node_link, survey
from distops.waits.messenger import Name


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="distops status",
        description="Show where each rank of a running job is, and whom it waits for.",
        epilog="A job shows once one of its ranks on this host has called distops.init().",
    )
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="the job's launcher or one of its ranks; default: all your jobs on this host",
    )
    pid = parser.parse_args(argv).pid
    pids = {at: own for at, own in survey.processes().items() if not node_link.is_launcher(own)}
    chosen = [address for address in pids if pids[address] == pid] or [
        address
        for address in pids
        if pid is None or any(above.pid == pid for above in ancestors.lineage(pids[address]))
    ]
    if not chosen and pid is not None:
        is_there = os.path.exists(f"/proc/{pid}")
        cause = (
            "is no rank or launcher of a job of yours that has joined"
            if is_there
            else "is not running"
        )
        cure = "Leave PID out to see all your jobs on this host."
        print(f"distops status: process {pid} {cause}. {cure}", file=sys.stderr)
        return 1
    print("\n\n".join(_tables(chosen, pids)) or "You have no job on this host that has joined.")
    return 0


def _tables(chosen: list[str], pids: dict[str, int]) -> Iterator[str]:
    shown: set[str] = set()
    for address in sorted(chosen, key=lambda each: (Name.of(each).rank, pids[each])):
        if address in shown:
            continue
        name, pid = Name.of(address), pids[address]
        job = survey.Survey([each for each in pids if Name.of(each).job == name.job], pids)
        shown |= job.addresses
        command = " ".join(each.command.replace("\0", " ") for each in ancestors.lineage(pid)[:1])
        yield (
            f"A job of {job.size} rank{'s' * (job.size > 1)}, whose rank {name.rank} is process "
            f"{pid}: {shorten(command, 200, placeholder=' ...')}\n{job.table(with_stacks=True)}"
        )
