"""The commands of the container templates, each on a host of its own but in no container."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from distops.launcher import rendezvous

ROOT = Path(__file__).parents[2]


def of_compose():
    text = (ROOT / "docker/compose.yaml").read_text()
    assert re.search(r"^services:\n  first:", text, re.M)
    lines = re.findall("command: (.*)", text)
    return [shlex.split(line.replace("addr first", "addr 127.0.0.1")) for line in lines], {}, 4


def of_kubernetes():
    text = (ROOT / "launch/kubernetes.yaml").read_text()
    arguments = " ".join(re.findall(r"^ {12}- (\S+)$", text, re.M))
    line = f"distops run {arguments}".replace("distops-digits-0.distops-digits", "127.0.0.1")
    pods = range(int(re.search(r"completions: (\d+)", text)[1]))
    commands = [line.replace("$(JOB_COMPLETION_INDEX)", str(pod)).split() for pod in pods]
    return commands, {"DISTOPS_TOKEN": "a token for the tests"}, 8


@pytest.mark.slow
@pytest.mark.parametrize("template", [of_compose, of_kubernetes])
def test_the_launchers_train_together(template, tmp_path):
    commands, variables, size = template()
    env = os.environ | variables | {"HOME": str(tmp_path), "DISTOPS_TIMEOUT": "60"}
    with rendezvous.free_port() as port:
        launchers = [
            subprocess.Popen(
                [sys.executable, "-m", *words[:2], f"--master-port={port}", *words[2:]],
                cwd=ROOT,
                env=env | {"DISTOPS_HOST_ID": str(host)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for host, words in enumerate(commands)
        ]
        output = "".join(each.communicate(timeout=200)[0] for each in launchers)
    assert [each.returncode for each in launchers] == [0, 0]
    assert f"ranks: {size} (shm+fabric)" in output
    assert "All ranks hold the same bits" in output
