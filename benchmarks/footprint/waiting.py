"""What a waiting rank costs. Each rank of a job runs this, with the transport as its argument."""

import sys
import time
from collections.abc import Callable

import numpy as np

import distops
from benchmarks.footprint.memory import DTYPE
from benchmarks.footprint.progress import WAIT_SECONDS


def waiting_share(comm: distops.Communicator, call: Callable[[], object]) -> float:
    """Return the greatest share of a core that all of a rank's threads use while rank 0 is late."""
    call()  # the first may import something
    comm.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    if comm.rank == 0:
        time.sleep(WAIT_SECONDS)
    call()
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return float(max(comm.allgather_object(share)[1:]))


def main() -> None:
    with distops.init(transport=sys.argv[1]) as comm:
        x = np.zeros(1, DTYPE)

        def transfer() -> None:
            for rank in range(1, comm.size) if comm.rank == 0 else ():
                comm.send(x, rank)
            if comm.rank:
                comm.recv(0, out=x)

        calls: dict[str, Callable[[], object]] = {
            "allreduce": lambda: comm.allreduce(x, out=x),
            "recv": transfer,
            "a future": lambda: comm.submit(comm.allreduce, x, out=x).result(),
        }
        shares = [f"{waiting_share(comm, call):.1%} in {name}" for name, call in calls.items()]
        if comm.rank == 0:
            print(
                f"Over {comm.transport}, a rank that waits {WAIT_SECONDS} s for a peer uses this "
                f"much of a core: {', '.join(shares)}."
            )


if __name__ == "__main__":
    main()
