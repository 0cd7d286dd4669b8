"""Debian's libfabric, the oldest that distops takes. `make test-libfabric` runs this."""

import subprocess
from pathlib import Path

import pytest
from fabric.jobs import job

ROOT = Path(__file__).parents[2]
UNPACKED = ROOT / "build" / "libfabric"


def test_our_declarations_are_those_of_its_headers():
    folders = f"-I{ROOT / 'distops/csrc'}", f"-I{UNPACKED / 'usr/include'}"
    source = Path(__file__).with_name("abi.cpp")
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *folders, source], check=True)


@pytest.mark.parametrize("hosts", ["ab", "aabb", "abcd"])
def test_a_job_runs_and_outlives_a_rank_on_the_systems_library(hosts):
    folders = ":".join({str(path.parent) for path in UNPACKED.rglob("*.so.*")})
    source = """
        import signal
        from distops.transport.fabric import library
        library._WHEELS = ()
        comm = join()
        assert "/build/libfabric/" in open("/proc/self/maps").read()
        caught = int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16)
        assert not caught >> signal.SIGTERM - 1 & 1
        for length in (1, 5000, 1_000_003):
            rows = np.arange(size * length).reshape(size, length)
            assert (comm.allreduce(rows[rank]) == rows.sum(0)).all()
            got = comm.sendrecv(rows[rank], (rank + 1) % size, (rank - 1) % size)
            assert (got == rows[rank - 1]).all()
        comm.barrier()
        if rank == 0:
            time.sleep(0.1)
            os.kill(os.getpid(), 9)
        try:
            comm.barrier()
        except distops.PeerLostError as error:
            say(error.ranks, comm.shrink().allreduce(rank))
        """
    said = job(hosts, source, LD_LIBRARY_PATH=folders, codes=[-9] + [0] * (len(hosts) - 1))
    assert said[1:] == [f"[0] {sum(range(len(hosts)))}"] * (len(hosts) - 1)
