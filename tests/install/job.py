"""A job for a fresh installation, which needs nothing else. Each rank prints what ran it."""

import os
import platform
from importlib import metadata

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import distops
from distops import _core

comm = distops.init()
for dtype in (np.int8, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
    for length in (3, 1001, 300_007):  # in a cache line, in a slot, and in several chunks
        # Whole numbers this small add up exactly in every dtype.
        whole = np.random.default_rng(length).integers(-9, 10, (comm.size, length))
        inputs = whole.astype(dtype)
        mine, total = inputs[comm.rank], whole.sum(axis=0).astype(dtype)
        assert_array_equal(comm.allreduce(mine), total, strict=True)
        assert_array_equal(comm.reduce_exact(mine[None], 0), total, strict=True)
        assert_array_equal(comm.allgather(mine), inputs.ravel(), strict=True)
        assert_array_equal(comm.broadcast(mine), inputs[0], strict=True)
        share = np.array_split(total, comm.size)[comm.rank]
        assert_array_equal(comm.reduce_scatter(mine), share, strict=True)
        assert_array_equal(distops.reduce(inputs, "sum", axis=0), total, strict=True)
        squares = (whole * whole).astype(dtype)
        assert_array_equal(distops.elementwise(inputs, inputs, "prod"), squares, strict=True)
        product = (whole[:, :3].T @ whole[:, :3]).astype(dtype)
        assert_array_equal(distops.matrix_multiply(inputs[:, :3].T, inputs[:, :3]), product)
        shared = comm.empty(length, dtype)
        shared[:] = mine
        assert_array_equal(comm.allreduce(shared, out=shared), total, strict=True)

if os.environ.get("DISTOPS_UNDER_MPI") == "0":  # the stand-in has files that are not modules
    from mpi4py import MPI, __version__

    assert MPI.COMM_WORLD.allreduce(comm.rank) == comm.allreduce(comm.rank)
    assert metadata.distribution("mpi4py").locate_file("").name == "alias"
    assert metadata.version("mpi4py") == __version__

print(platform.machine(), _core.instruction_set(), distops.__file__)
