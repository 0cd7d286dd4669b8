import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"

# Importing PyTorch takes seconds, so one process does it and forks every job's ranks. As torchrun
# does, it keeps the store and tells the ranks where to find it.
JOBS = """
import contextlib, gc, json, multiprocessing, os, pathlib, socket, sys

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
import ddp_digits, torch._dynamo

def be_rank(rank, backend, output):
    os.environ["RANK"] = str(rank)
    sys.argv[1:] = "--backend", backend, "--epochs", "10"
    with output.open("a") as file, contextlib.redirect_stdout(file):
        sys.exit(ddp_digits.main())

def run(backend, size):
    output = pathlib.Path(sys.argv[1], f"{backend}-{size}")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ.update(
        MASTER_PORT=str(port), WORLD_SIZE=str(size), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=be_rank, args=(n, backend, output), daemon=True) for n in range(size)]
    for rank in ranks:
        rank.start()
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    for rank in ranks:
        rank.join(120)
        assert rank.exitcode == 0, (backend, size, rank.exitcode)
    return output.read_text()

gc.freeze()
print(json.dumps([run("gloo", 2), run("distops", 2), run("distops", 3)]))
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    command = [sys.executable, "-c", JOBS, tmp_path_factory.mktemp("ddp")]
    done = subprocess.run(command, cwd=LAUNCH, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def digests(output):
    return re.findall(r"sha256 ([0-9a-f]{64})", output)


def test_two_ranks_learn_the_same_bits_as_under_gloo(outputs):
    gloo, ours, _ = outputs
    assert "ranks: 2 (gloo)" in gloo
    assert "ranks: 2 (distops)" in ours
    assert digests(ours) == digests(gloo) == [digests(gloo)[0]] * 2
    assert float(re.search(r"Test accuracy: ([\d.]+)%", ours)[1]) > 90


def test_three_ranks_agree_and_learn_what_two_do(outputs):
    gloo, _, ours = outputs
    assert "ranks: 3 (distops)" in ours
    assert digests(ours) == [digests(ours)[0]] * 3
    two, three = (list(map(float, re.findall(r"loss (\S+)", each))) for each in (gloo, ours))
    assert len(three) == 10
    assert three[:3] == pytest.approx(two[:3], abs=2e-3)  # other roundings grow as it goes on
