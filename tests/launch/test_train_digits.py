import re
import subprocess
import sys
from pathlib import Path

import digits
import numpy as np
import pytest

JOB = Path(__file__).parents[2] / "launch" / "train_digits.py"


def train(ranks, *arguments):
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), JOB, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_data_is_what_scikit_learn_loads():
    from sklearn.datasets import load_digits  # slow, and every worker would import it above

    for ours, theirs in zip(digits.read(), load_digits(return_X_y=True), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_it_learns_the_digits_and_the_ranks_agree():
    output = train(2)
    correct, total = re.search(r"Test accuracy: .* \((\d+) of (\d+)", output).groups()
    assert int(correct) / int(total) >= 0.95
    assert 0 < float(re.search(r"([\d.]+)% of it communicating", output)[1]) < 100
    first, second = re.findall(r"sha256 ([0-9a-f]{64})", output)
    assert first == second
    assert output.endswith("All ranks hold the same bits.\n")


@pytest.fixture(scope="module")
def on_three_ranks():
    return train(3, "--epochs", "3")


def test_three_ranks_learn_what_one_does(on_three_ranks):
    alone, together = losses(train(1, "--epochs", "3")), losses(on_three_ranks)
    assert len(alone) == 3
    assert together == pytest.approx(alone, abs=2e-3)  # the sums are rounded in another order


def test_overlapping_the_exchange_changes_no_bit(on_three_ranks):
    plain, overlapped = (
        re.findall(r"sha256 (\S+)", output)
        for output in (on_three_ranks, train(3, "--epochs", "3", "--overlap"))
    )
    assert len(plain) == 3
    assert overlapped == plain


def test_exact_gives_the_same_weights_on_any_number_of_ranks(on_three_ranks):
    runs = [(1,), (2,), (3,), (4,), (3, "--overlap"), (13,)]  # one of 13 has no micro-batch
    outputs = [train(*run, "--epochs", "3", "--exact") for run in runs]
    assert len({digest for each in outputs for digest in re.findall(r"sha256 (\S+)", each)}) == 1
    assert losses(outputs[0]) == pytest.approx(losses(on_three_ranks), abs=2e-3)
