from queue import SimpleQueue
from threading import Event

from distops.comm.lane import Lane


def test_a_lane_says_it_is_idle_before_it_frees_its_last_job():
    """Freeing a tensor lets other threads run, and they would find no job but a reserved gate."""
    told, seen, added = [], SimpleQueue(), Event()

    class Job:
        def __call__(self):
            added.wait()

        def __del__(self):
            seen.put(told[-1])

    lane = Lane("test", told.append)
    lane.add(Job())
    added.set()
    assert seen.get(timeout=60) == 0
    lane.retire()
