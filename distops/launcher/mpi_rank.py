"""What mpiexec starts for `distops run`: it runs one rank on its share of the host.

Only here is it known which cores a host has and how many ranks share them. It also announces the
rank's end, since Hydra ignores a failure before MPI_Init, which leaves the others waiting there,
and may report success after killing them.
"""

import json
import os
import signal
import sys
from collections.abc import Sequence

from distops.cores import cpu_quota
from distops.launcher import placement
from distops.launcher.output import STDERR

END_NOTE = b"\x1edistops rank ended: "  # on standard error, before the status and a newline

# The rank and the size, in the job and then on the host.
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_HYDRA = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]


def command_for(program: Sequence[str]) -> list[str]:
    """Return the command that runs `program`, in one word since mpiexec cuts its own at `:`."""
    return [sys.executable, "-P", "-m", __name__, json.dumps(program)]


def main() -> None:
    env = os.environ
    rank, size, local_rank, local_size = (
        env[name] for name in (_OPEN_MPI if _OPEN_MPI[0] in env else _HYDRA)
    )
    shares = placement.shares(int(local_size), placement.usable_cores(), env, cpu_quota())
    share = shares[int(local_rank)]
    if share.cores:
        os.sched_setaffinity(0, share.cores)
    env.pop("DISTOPS_JOB", None)  # of a job that started the launcher
    env.update(share.variables, DISTOPS_RANK=rank, DISTOPS_SIZE=size)
    env.update(RANK=rank, LOCAL_RANK=local_rank, WORLD_SIZE=size)
    # mpiexec signals the whole process group. A handler, unlike SIG_IGN, ends at exec.
    received: set[int] = set()
    for sig in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(sig, lambda number, _: received.add(number))
    program = json.loads(sys.argv[1])
    _, outcome = os.waitpid(os.posix_spawn(program[0], program, env), 0)
    status = os.waitstatus_to_exitcode(outcome)
    if signal.SIGTERM not in received:  # or mpiexec is ending the job, and knows the cause
        os.write(STDERR, END_NOTE + b"%d\n" % status)
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
