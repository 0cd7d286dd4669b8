"""Sum an array over several GPUs, one for each rank, and check and time the result.

Start it with: distops run -n 8 launch/allreduce_gpus.py
"""

import argparse
import platform
import sys
from time import perf_counter

import numpy as np
from devices import use_gpu

import distops

CALLS = 20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=2**24, help="of float32 (%(default)s)")
    elements = parser.parse_args().elements
    if elements < 1:
        parser.error(f"--elements is {elements}, but it must be 1 or more.")

    with distops.init() as comm:
        cupy = use_gpu(comm)
        # Small whole numbers, so that the sum is exact in whichever order NCCL adds.
        pattern = (np.arange(elements) % 251).astype(np.float32)
        expected = comm.size * pattern + sum(range(comm.size))

        with cupy.cuda.Stream() as stream:
            x = cupy.asarray(pattern + comm.rank)
            total = comm.allreduce(x)  # the first call on a GPU starts NCCL
            stream.synchronize()
            comm.barrier()
            start = perf_counter()
            for _ in range(CALLS):
                comm.allreduce(x, out=total)  # returns as soon as the work is on the stream
            stream.synchronize()
            seconds = comm.allreduce(perf_counter() - start, "max") / CALLS
            wrong = comm.allreduce(int(np.count_nonzero(total.get() != expected)))

        places = comm.allgather_object(f"GPU {comm.device_index} of {platform.node()}")
        if comm.rank == 0:
            for rank, place in enumerate(places):
                print(f"rank {rank}: {place}")
            rate = x.nbytes / seconds / 1e9
            print(f"allreduce of {x.nbytes:,} bytes: {seconds * 1e6:.1f} us, {rate:.2f} GB/s")
            print(f"{wrong} elements are WRONG." if wrong else "Every rank holds the right sum.")
        return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
