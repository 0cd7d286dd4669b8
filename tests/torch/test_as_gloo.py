"""Programs give the same bits as on Gloo."""

import os
from itertools import count

import pytest
import torch
import torch.distributed as dist
from support.torch_programs import COMPILED, EAGER

import distops.torch
from distops.torch.group import ProcessGroup

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore")]
COMPILER = os.environ.get("DISTOPS_TEST_COMPILER", "aot_eager")


@pytest.fixture
def compare(comm, tmp_path, real_gloo):
    stores = count()

    def on(backend, program, *arguments):
        address = f"file://{tmp_path / str(next(stores))}"
        dist.init_process_group(backend, address, rank=comm.rank, world_size=comm.size)
        try:
            results = program(*arguments)
            dist.barrier()
            return isinstance(dist.group.WORLD, ProcessGroup), results
        finally:
            dist.destroy_process_group()
            torch.compiler.reset()

    def compare(backends, *job):
        is_ours, expected = on("gloo", *job)
        assert not is_ours
        distops.torch.replace_gloo()
        for backend in backends:
            torch.testing.assert_close(on(backend, *job), (True, expected), rtol=0, atol=0)

    return compare


@pytest.mark.parametrize("program", EAGER)
def test_eager(compare, program):
    compare(["distops", "gloo"], program)


@pytest.mark.ranks(2, timeout=300)
@pytest.mark.parametrize("program", COMPILED)
def test_compiled(compare, program):
    compare(["gloo"] + ["distops"] * (COMPILER == "inductor"), program, COMPILER)
