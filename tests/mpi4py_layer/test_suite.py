"""The runner of mpi4py's tests counts only real passes, and outlives any test."""

import subprocess
import sys
from pathlib import Path

from mpi4py_layer.suite_rank import FILES

TESTS = """
import os, unittest
from mpi4py import MPI

world = MPI.COMM_WORLD

class T(unittest.TestCase):
    def test_a_fails_on_one_rank(self):
        self.assertEqual(world.rank, 0)
        world.recv()

    def test_b_forgives_on_one_rank(self):
        if world.rank == 1:
            self.assertRaises(Exception, exec, "raise NotImplementedError('no')")

    def test_c_skips_on_one_rank(self):
        if world.rank == 1:
            self.skipTest("why")

    def test_d_dies(self):
        os._exit(3)

    def test_e_passes(self):
        self.assertEqual(world.allgather(world.rank), [0, 1])
"""


def test_only_a_pass_on_all_ranks_counts(tmp_path):
    (tmp_path / "arrayimpl.py").write_text("ArrayBackends = []")
    for file in FILES:
        (tmp_path / f"test_{file}.py").write_text(TESTS if file == "op" else "")
    command = [sys.executable, Path(__file__).with_name("suite.py"), "--ranks", "2"]
    command += ["--tests", tmp_path, "--logs", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "failed test_op.T.test_a_fails_on_one_rank: test_op.py:9: AssertionError" in done.stdout
    assert "forgiven test_op.T.test_b_forgives_on_one_rank: NotImplementedError: no" in done.stdout
    assert "skipped test_op.T.test_c_skips_on_one_rank: why" in done.stdout
    assert "failed test_op.T.test_d_dies: a rank hung or crashed" in done.stdout
    assert "Of 5 tests on 2 ranks: 1 passed, 1 skipped, 1 forgiven, 2 failed." in done.stdout
    assert (done.returncode, done.stderr) == (1, "Fewer than 600 pass on 2 ranks.\n")
