import re
import subprocess
import sys
from pathlib import Path

import pytest

JOB = Path(__file__).parents[2] / "launch" / "train_digits.py"


def train(ranks, *arguments):
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), JOB, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_it_learns_the_digits_and_the_ranks_agree():
    output = train(2)
    correct, total = re.search(r"Test accuracy: .* \((\d+) of (\d+)", output).groups()
    assert int(correct) / int(total) >= 0.95
    assert 0 < float(re.search(r"([\d.]+)% of it communicating", output)[1]) < 100
    first, second = re.findall(r"sha256 ([0-9a-f]{64})", output)
    assert first == second
    assert output.endswith("All ranks hold the same bits.\n")


def test_three_ranks_learn_what_one_does():
    alone, together = (losses(train(ranks, "--epochs", "3")) for ranks in (1, 3))
    assert len(alone) == 3
    assert together == pytest.approx(alone, abs=2e-3)  # the sums are rounded in another order


def test_overlapping_the_exchange_changes_no_bit():
    plain, overlapped = (
        re.findall(r"sha256 (\S+)", train(3, "--epochs", "3", *flag))
        for flag in ([], ["--overlap"])
    )
    assert len(plain) == 3
    assert overlapped == plain
