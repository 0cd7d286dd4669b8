"""Programs of Transformers, Accelerate and Lightning give Gloo's bits under --replace-gloo.

The file's name lacks the usual prefix, since it needs what `make test-torch-libraries` installs.
"""

import json
import os
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from distops.launcher.rendezvous import LOOPBACK, free_port

PROGRAMS = Path(__file__).parent / "libraries"
HOME = Path(__file__).parents[2] / "build" / "torch-libraries"
OURS = ["distops", "run", "-n", "2", "--trace", "trace.json"]
NO_INTERFACE = "no-such-link"  # with this, making a group of the real Gloo raises
STEPS = 4  # no program makes fewer


def run(folder, launcher, program, interface):
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # the launchers' own numbers may give other bits
    env |= {"GLOO_SOCKET_IFNAME": interface, "HF_HUB_OFFLINE": "1"}
    env["TORCHINDUCTOR_CACHE_DIR"] = str(HOME / "inductor")
    script, *arguments = program.split()
    python = ["timeout", "900", HOME / "bin" / "python"]  # after SIGKILL, torchrun's ranks stay
    command = [*python, "-m", *launcher, PROGRAMS / script, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def results(folder, done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    files = [(folder / f"rank{rank}.txt").read_text() for rank in range(2)]
    return [dict(line.split() for line in text.splitlines()) for text in files]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    @cache
    def on_gloo(program):
        folder = tmp_path_factory.mktemp("gloo")
        with free_port() as port:
            torchrun = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
            torchrun += [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}"]
            return results(folder, run(folder, torchrun, program, "lo"))

    return on_gloo


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        ("with_trainer.py", ""),
        ("with_trainer.py --compile", ""),
        ("with_tensor_parallel.py", ""),
        ("with_accelerate.py", ""),
        ("with_lightning.py", ""),
        ("with_lightning.py", "--no-mpi4py"),  # it then goes by the launcher's variables
    ],
)
def test_distops_carries_the_traffic_and_gives_gloos_bits(program, flags, on_gloo, tmp_path):
    done = run(tmp_path, [*OURS, "--replace-gloo", *flags.split()], program, NO_INTERFACE)
    ours = results(tmp_path, done)
    assert all(ours)
    assert ours == on_gloo(program)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    sums = Counter(event["pid"] for event in events if event["name"] == "allreduce")
    assert len(sums) == 2
    assert min(sums.values()) >= STEPS


def test_the_real_gloo_could_not_have_served(tmp_path):
    done = run(tmp_path, OURS, "with_accelerate.py", NO_INTERFACE)
    assert done.returncode == 1
    assert f"Unable to find address for: {NO_INTERFACE}" in done.stderr


def test_the_programs_never_mention_distops():
    texts = [path.read_text() for path in PROGRAMS.glob("*.py")]
    assert texts
    assert not any("distops" in text for text in texts)
