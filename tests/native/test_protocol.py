"""The shared-memory protocol, the matcher and the rings are clean under ThreadSanitizer."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "thread-sanitizer"


@pytest.fixture(scope="module")
def protocol():
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    configure = ["cmake", "-S", HERE, "-B", BUILD, "-G", "Ninja", "-DSANITIZE=thread"]
    subprocess.run(configure, env=tools, check=True)
    # One compiler at a time, since other tests run meanwhile.
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "1"], env=tools, check=True)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "-R", BUILD / "protocol"]
    return lambda *words: subprocess.run(
        [*command, *words], capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("subject", ["collectives", "failures", "groups", "messages", "pieces"])
def test_no_race_and_right_results(protocol, subject):
    done = protocol(subject)
    assert (done.returncode, done.stderr) == (0, "")
    assert "results were right" in done.stdout


def test_the_sanitizer_sees_a_race_between_ranks(protocol):
    assert "ThreadSanitizer: data race" in protocol("race").stderr
