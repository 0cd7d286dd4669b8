"""`python -m mpi4py.futures`: rank 0 runs the program, and the others serve its executors."""

import sys

from distops import MPI
from distops.mpi4py import _program
from distops.mpi4py.futures import _worker, pool
from distops.mpi4py.futures._manager import gather_workers

_USAGE = f"usage: python -m mpi4py.futures {_program.USAGE}"


def main() -> None:
    words = sys.argv[1:]
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    try:
        _program.check(words)
    except ValueError as error:
        sys.exit(f"{_USAGE}\npython -m mpi4py.futures: {error}")
    if words[0] not in ("-c", "-"):
        _worker.unloaded_program = words
    if (workers := gather_workers(MPI.COMM_WORLD, root=0)) is None:
        return
    pool.shared_workers = workers
    # After a failure the tasks are not waited for: the launcher ends the job.
    try:
        _program.run(words)
    except SystemExit as end:
        if end.code not in (None, 0):
            raise
    workers.dismiss()


if __name__ == "__main__":
    main()
