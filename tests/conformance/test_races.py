import random
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest
from support.collectives import assert_usable
from support.inputs import column, every_rank

from distops import DistopsError

pytestmark = pytest.mark.any_order


@pytest.mark.host_only("aims at shared memory's slots")
@pytest.mark.ranks(2, 3, timeout=180)
def test_a_fast_rank_never_overwrites_unread_data(comm, site):
    inputs = np.stack(every_rank(comm.size, 400_000, "int32"))
    total = inputs.sum(axis=0, dtype="int32")
    shared, own = random.Random(0), random.Random(comm.rank + 1)
    for step in range(10_000 if site.kind == "shm" else 1000):
        length = int(2 ** shared.uniform(0, 18 if step % 20 == 0 else 12))
        start, root = shared.randrange(100_000), shared.randrange(comm.size)
        window = inputs[:, start : start + length]
        x = column(window[comm.rank]) if own.random() < 0.1 else window[comm.rank]
        if own.random() < 0.02:
            time.sleep(own.uniform(0, 0.001))
        if step % 3 == 0:
            result, expected = comm.allgather(x), window
        elif step % 3 == 1:
            result, expected = comm.allreduce(x), total[start : start + length]
        else:
            result, expected = comm.broadcast(x, root=root), window[root]
        assert result.tobytes() == expected.tobytes(), f"step {step}, length {length}"


@pytest.mark.host_only("aims at shared memory's slots")
@pytest.mark.ranks(3)
def test_ranks_that_receive_nothing_cannot_run_ahead_of_a_slow_root(comm):
    inputs = np.stack(every_rank(comm.size, 300_000, "int32"))
    for step in range(200):
        window = inputs[:, step : step + (3, 500, 20_000, 299_000)[step // 2 % 4]]
        if comm.rank == 0 and step % 7 == 0:
            time.sleep(0.001)
        result = (comm.gather if step % 2 else comm.reduce)(window[comm.rank])
        if comm.rank == 0:
            expected = window if step % 2 else window.sum(axis=0, dtype="int32")
            assert result.tobytes() == expected.tobytes(), f"step {step}"


@pytest.mark.ranks(2)
def test_the_second_thread_inside_a_communicator_is_refused(comm):
    with comm.group([0, 1]) as side:
        if comm.rank == 0:
            with ThreadPoolExecutor(2) as pool:
                calls = [pool.submit(comm.allreduce, np.arange(3) + 10 * at) for at in range(2)]
                # Rank 1 holds back, so the first thread in cannot finish.
                (refused,), (pending,) = wait(calls, 20, FIRST_COMPLETED)
                side.barrier()
                with pytest.raises(DistopsError, match="thread"):
                    refused.result()
                assert np.array_equal(
                    pending.result(), np.arange(3) + 10 * calls.index(pending) + 100
                )
        else:
            side.barrier()
            comm.allreduce(np.full(3, 100))
    assert_usable(comm)


@pytest.mark.long_on_gpus
@pytest.mark.ranks(2)
def test_threads_may_use_different_communicators_at_once(comm):
    def count(group, scale):
        return [group.allreduce(np.array([step * scale])).item() for step in range(300)]

    with comm.group([1, 0]) as other, ThreadPoolExecutor(2) as pool:
        ones, tens = pool.map(count, (comm, other), (1, 10))
    assert (ones, tens) == (list(range(0, 600, 2)), list(range(0, 6000, 20)))
