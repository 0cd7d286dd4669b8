"""The reports and interfaces of one host, under `distops run --nnodes`."""

import json
import re

from hosts.jobs import Job

MISTAKES = """\
import numpy as np
import distops

comm = distops.init()
try:
    if comm.rank == 2:
        comm.allreduce(np.ones(999, "float32"))
    else:
        comm.allreduce(np.ones(1000, "float32"))
except distops.MismatchError as error:
    print(error)
try:
    if comm.rank == 0:
        comm.send(1.0, 2, tag=7)
    if comm.rank == 2:
        comm.recv(0, tag=8)
    comm.barrier()
except distops.DeadlockError as error:
    print(error)
"""


def test_mismatches_and_deadlocks_are_named_by_line_on_every_rank(make_hosts, tmp_path):
    (tmp_path / "job.py").write_text(MISTAKES)
    outputs = Job(tmp_path, make_hosts(2).nodes((2, 1)), "job.py").finish()
    for output, ranks in zip(outputs, (2, 1), strict=True):
        for line in (
            r"rank 0: allreduce\(x=float32 \(1000,\), op=SUM\) at \S*job.py:9",
            r"rank 1: allreduce\(x=float32 \(1000,\), op=SUM\) at \S*job.py:9",
            r"rank 2: allreduce\(x=float32 \(999,\), op=SUM\) at \S*job.py:7",
            r"barrier at \S*job.py:17, waits for rank 2",
            r"rank 2: recv\(src=0, tag=8\) at \S*job.py:16, waits for rank 0",
            r"rank 0 sent tag 7 at \S*job.py:14, which nobody has received",
        ):
            assert len(re.findall(line, output)) == ranks, (line, output)


MPI4PY = """
import socket
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
values = np.random.default_rng(0).permutation(size << 17).reshape(size, -1)
total = np.empty_like(values[0])
comm.Allreduce(values[rank], total)
assert np.array_equal(total, values.sum(axis=0))
comm.Sendrecv(values[rank], (rank + 1) % size, recvbuf=total, source=MPI.ANY_SOURCE)
assert np.array_equal(total, values[rank - 1])
counts, joined = [1, 20_000, 300], np.empty(20_301, values.dtype)
comm.Iallgatherv(values[rank, : counts[rank]], (joined, counts)).Wait()
assert np.array_equal(joined, np.concatenate([x[:n] for x, n in zip(values, counts)]))
host = comm.Split_type(MPI.COMM_TYPE_SHARED).allgather(rank)
across = comm.Split(rank % 2, -rank).allgather(rank)
places = comm.gather((socket.gethostname(), host, across))
if rank == 0:
    print(MPI.get_vendor()[0], places)
"""


def test_an_mpi4py_program_spans_the_hosts(make_hosts, tmp_path):
    (tmp_path / "job.py").write_text(MPI4PY)
    hosts = make_hosts(2)
    here, there = hosts.addresses
    places = [(here, [0, 1], [2, 0]), (here, [0, 1], [1]), (there, [2], [2, 0])]
    assert Job(tmp_path, hosts.nodes((2, 1)), "job.py").finish() == [f"distops {places}\n", ""]
    assert min(hosts.bytes_sent()) > 2 * (8 << 17)


LATE = """\
import time
import distops

comm = distops.init()
comm.barrier()
time.sleep(0.5 * (comm.rank == 2))
comm.allreduce(comm.rank)
"""


def test_one_trace_has_the_ranks_of_all_hosts(make_hosts, tmp_path):
    (tmp_path / "job.py").write_text(LATE)
    job = Job(tmp_path, make_hosts(2).nodes((2, 1)), "--trace", "trace.json", "job.py")
    summary = job.finish()[0]
    assert re.search(r"Rank 2 kept the others waiting longest: .* at \S*job.py:7", summary), summary
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    traced = [names[event["pid"]] for event in events if event["name"] == "allreduce"]
    assert sorted(traced) == ["rank 0", "rank 1", "rank 2"]
