"""Which of a job's launchers this one is, by its options or as a task of srun."""

import os
from collections.abc import Mapping
from typing import Any

from distops import job, origin

_OPTIONS = ("node_rank", "master_addr", "master_port")


def complete(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to add to `fields`, or raise ValueError if they make no job."""
    if (count := fields.get("nnodes")) is None:
        if given := [name for name in _OPTIONS if name in fields]:
            raise ValueError(
                f"{_option(given[0])} is for a job of several launchers. Add --nnodes with their "
                "number, or leave it out."
            )
        return {}
    if count > 1 and (fields.get("mpi") or fields.get("hosts")):
        raise ValueError(
            f"--nnodes {count} has a launcher on each host, and with --mpi or --hosts one launcher "
            "starts all ranks. Choose one of the two ways."
        )
    added = _of_task(fields) if count > 1 and (task := _task()) and task.size == count else {}
    known = {**fields, **added}
    if known.get("node_rank", 0) >= count:
        raise ValueError(
            f"--node-rank is {known['node_rank']}, but --nnodes is {count}. Number the launchers "
            f"from 0 to {count - 1}."
        )
    if count > 1 and (missing := [_option(name) for name in _OPTIONS[:2] if name not in known]):
        raise ValueError(
            f"--nnodes {count} needs {' and '.join(missing)}: each launcher has a number of its "
            f"own, from 0, and all name the host of node 0. Under srun, start {count} tasks."
        )
    return added


def separate_jobs() -> str | None:
    """Return a notice for the first of several launchers that srun has started."""
    if not (task := _task()) or task.size == 1 or task.rank:
        return None
    return (
        f"each of srun's {task.size} tasks runs a separate job. For one job, add --nnodes "
        f"{task.size}, or let srun start the program itself. --nnodes 1 says that this is meant."
    )


def _task() -> job.Job | None:
    """Return this launcher's place in its step, if srun started it."""
    found = origin.Origin()
    is_task = found.launcher is origin.SLURM and found.rank_pid() == os.getpid()
    return job.current() if is_task else None


def _of_task(fields: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"node_rank": job.current().rank}
    if "master_addr" not in fields:
        defaults["master_addr"], defaults["master_port"] = job.meeting_of_step()
    return {name: value for name, value in defaults.items() if name not in fields}


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
