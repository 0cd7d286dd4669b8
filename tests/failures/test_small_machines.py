"""Few cores, little shared memory, and the restrictions of containers."""

import os
import signal
import subprocess

import pytest

# A mount namespace of its own, so nothing outside the job sees the mount.
SMALL_SHM = (
    "unshare", "--map-root-user", "--mount", "sh", "-c",
    'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh",
)  # fmt: skip
AS_ROOT = ("unshare", "--map-root-user")
WITHOUT_CAPABILITIES = ("unshare", "--map-user=1000", "--map-group=1000")


def permitted(prefix):
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"this host does not permit the namespace: {trial.stderr.strip()}")
    return prefix


@pytest.mark.alone
def test_waiting_ranks_give_up_the_core(job):
    source = """
        comm = distops.init()
        start = time.process_time()
        for step in range(1000):
            total = comm.allreduce(values(RANK, 4) + step)
            assert total.tolist() == [44 * at + 28 + 8 * step for at in range(4)]
        say(time.process_time() - start)
    """
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    ended = job(8, source, under=("taskset", "--cpu-list", two_cores))
    assert (ended.code, len(ended.seen)) == (0, 8)
    # CPU time, which a busy host does not stretch. Polling would burn a time slice in most calls.
    assert max(seconds for (seconds,) in ended.seen.values()) < 0.4


def test_an_array_larger_than_the_shared_memory(job):
    source = """
        room = os.statvfs("/dev/shm")
        say(room.f_blocks * room.f_frsize >> 20)
        comm = distops.init()
        rows = np.empty((200, 1 << 17), np.int64)
        for at, row in enumerate(rows):
            row[:] = values(RANK, row.size) + at
        comm.allreduce(rows, out=rows)
        first = values(0, 1 << 17) + values(1, 1 << 17)
        assert all(np.array_equal(row, first + 2 * at) for at, row in enumerate(rows))
        say(rows.nbytes >> 20)
    """
    ended = job(2, source, under=permitted(SMALL_SHM))
    assert (ended.code, ended.seen) == (0, {0: [64, 200], 1: [64, 200]})


def test_reading_another_ranks_memory_is_forbidden(job):
    source = """
        import ctypes

        PR_SET_DUMPABLE = 4
        assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0)) == 0
        mark("private")
        (peer,) = wait_for("private", [1 - RANK])
        try:
            open(f"/proc/{peer}/mem", "rb")
        except PermissionError:
            say(sums_rightly(distops.init()))
    """
    ended = job(2, source, under=permitted(WITHOUT_CAPABILITIES))
    assert (ended.code, ended.seen, ended.stderr) == (0, {0: [True], 1: [True]}, "")


def test_root_needs_no_flag_and_gets_no_warning(job):
    source = "say([os.geteuid(), sums_rightly(distops.init())])"
    ended = job(2, source, under=permitted(AS_ROOT) if os.geteuid() else ())
    assert (ended.code, ended.seen, ended.stderr) == (0, {0: [[0, True]], 1: [[0, True]]}, "")


def test_killing_every_rank_leaves_no_file(job):
    source = """
        def kill_all():
            for pid in reversed(PIDS):
                os.kill(pid, signal.SIGKILL)

        group = distops.init().group(range(SIZE))
        fail_at("mid-transfer", 0, kill_all)
    """
    # The fixture looks for files, here as after every job.
    assert job(3, source).code == 128 + signal.SIGKILL
