import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
JOB = LAUNCH / "survive_digits.py"

# Rank 0 never gets the result of the last allreduce before the loss, and the others do. Then rank 2
# dies too, in the middle of the recovery.
UNLUCKY = """
import itertools, os, sys
import distops, survive_digits

comm = distops.init()
allreduce, shrink, calls = comm.allreduce, comm.shrink, itertools.count(1)

def fall_behind(x):
    result = allreduce(x)
    if next(calls) == 16:
        comm.barrier()
    return result

def shrink_and_die():
    shrink().allgather(0)
    os._exit(1)

if comm.rank == 0:
    comm.allreduce = fall_behind
if comm.rank == 2:
    comm.shrink = shrink_and_die
sys.exit(survive_digits.main())
"""


def train(ranks, job, *arguments):
    command = [sys.executable, "-m", "distops", "run", "--keep-going", "-n", str(ranks), job]
    env = os.environ | {"PYTHONPATH": str(LAUNCH)}
    done = subprocess.run(
        [*command, *arguments], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All ranks hold the same bits." in done.stdout
    return done.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_it_loses_a_rank_and_finishes_at_full_accuracy():
    output = train(3, JOB)
    assert "Lost [1]; ranks [0, 2] go on from step 550" in output
    correct, total = re.search(r"Test accuracy: .* \((\d+) of (\d+)", output).groups()
    assert int(correct) / int(total) >= 0.95


def test_survivors_a_step_apart_learn_what_an_undisturbed_rank_does(tmp_path):
    (tmp_path / "unlucky.py").write_text(UNLUCKY)
    output = train(4, tmp_path / "unlucky.py", "--epochs", "3")
    assert "Lost [1, 2]; ranks [0, 3] go on from step 16" in output
    undisturbed = losses(train(1, JOB, "--epochs", "3"))
    assert len(undisturbed) == 3
    assert losses(output) == pytest.approx(undisturbed, abs=2e-3)
