"""Every Python example in the README and the docs runs, on two ranks that have GPUs."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpu

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]
FIRST_SCREEN = 45  # lines


def examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


PROGRAMS = examples(README.read_text())[:3]  # those of its first screen
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=[pytest.mark.gpu] * ("cupy" in code))
    for page in [README, *MANUAL]
    for number, code in enumerate(examples(page.read_text()))
    if code not in PROGRAMS
]


def run_example(code, folder, *options):
    """Its first line may give a command, whose options are kept apart from the number of ranks."""
    script = folder / "example.py"
    script.write_text(code)
    if shown := re.match(r"# distops run -n \d+ (.*?)\S+\.py\n", code):
        options += tuple(shown[1].split())
    runner = ["pytest", "-q"] if "def test_" in code else ["distops", "run", "-n", "2", *options]
    command = [sys.executable, "-m", *runner, script]
    env = os.environ | gpu.environment()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    run_example(code, tmp_path)


@pytest.mark.parametrize("code", PROGRAMS, ids=["native", "mpi4py", "torch"])
def test_the_readmes_programs_reduce_through_distops(code, tmp_path):
    """Two of them would also exit with 0 on the real mpi4py or Gloo, so the trace must tell."""
    assert code in "".join(README.read_text().splitlines(keepends=True)[:FIRST_SCREEN])
    run_example(code, tmp_path, "--trace", "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if "allreduce" in event["name"].lower()}) == 2


def test_the_quick_starts_test_passes(tmp_path):
    """Its block is marked `py`, because it cannot run without the other."""
    blocks = re.findall(r"^```py\w*\n(.*?)^```", read("quickstart.md"), re.M | re.S)
    for name, code in zip(["fit.py", "test_fit.py"], blocks, strict=True):
        (tmp_path / name).write_text(code)
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("module", ["distops", "distops.network", "distops.testing"])
def test_the_reference_lists_exactly_the_public_names(module):
    section = read("reference.md").split(f"\n## `{module}`\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.M))
    listed = re.findall(r"`(\w+)", first_cells)
    assert sorted(listed) == sorted(importlib.import_module(module).__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_every_page():
    assert not [page.name for page in MANUAL if f"](docs/{page.name})" not in README.read_text()]


def read(name):
    return (ROOT / "docs" / name).read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
