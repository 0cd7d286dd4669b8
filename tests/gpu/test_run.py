"""run.py, on the double and without a build."""

import importlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# A plugin that changes what the part's tests do.
FAIL = "def pytest_runtest_call(item):\n    raise RuntimeError"
SKIP = "import pytest\ndef pytest_runtest_setup(item):\n    pytest.skip()"
ONE_FILE = ["nccl", "--", "-k", "test_it_says_why"]


def run(*words, code, **variables):
    command = [sys.executable, HERE / "run.py", *words]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout.rpartition("====")[2] + done.stderr


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    return importlib.import_module("run")


def test_every_file_is_in_exactly_one_part(script):
    taken = []
    for part in script.TESTS.values():
        assert all(list(ROOT.glob(pattern)) for pattern in part.patterns.split()), part
        words = part.arguments(on_double=False)
        for path in part.paths():
            files = (ROOT / path).rglob("test_*.py") if (ROOT / path).is_dir() else [ROOT / path]
            taken += [file for file in files if f"--ignore={file.relative_to(ROOT)}" not in words]
    folders = [ROOT / "tests" / name for name in ("gpu", "network", "conformance")]
    wanted = {file for folder in folders for file in folder.rglob("test_*.py")}
    assert wanted - set(taken) == {ROOT / "tests/conformance/test_torch.py"}
    assert len(taken) == len(set(taken))


def test_a_change_to_any_package_of_the_wheel_rebuilds_it(script):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    assert set(settings["wheel"]["packages"]) <= set(script.BUILT_FROM)


def test_named_parts_run_and_are_summed_up():
    summary = run("--installed", "--double", "bench-allreduce", *ONE_FILE, code=0).splitlines()
    assert [line.split()[:2] for line in summary[1:]] == [
        ["bench-allreduce", "passed"],
        ["nccl", "passed"],
    ]
    assert summary[-1].endswith("1 passed")


@pytest.mark.parametrize(
    ("plugin", "words"),
    [(FAIL, "failed: tests/gpu/test_doctor.py::test_it_says_why"), (SKIP, "It ran nothing.")],
    ids=["failure", "only skips"],
)
def test_a_part_fails(tmp_path, plugin, words):
    (tmp_path / "meddle.py").write_text(plugin)
    options = [*ONE_FILE, "-p", "meddle"]
    summary = run("--installed", "--double", *options, code=1, PYTHONPATH=str(tmp_path))
    assert "nccl            FAILED" in summary
    assert words in summary


def test_a_part_that_ignores_ctrl_c_is_killed_at_the_limit(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "GRACE_SECONDS", 0.1)
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(1000)"
    assert script.Site(tmp_path, on_double=False, limit=0.3).run(["-c", deaf]) is None


def test_what_was_cut_is_named(script):
    states = {"a.py::x": "passed", "a.py::y": "unfinished", "b.py::x": "not run"}
    verdict, details = script.judge(None, states)
    assert verdict == "CUT"
    assert details.split("\n    ")[1:] == ["unfinished: a.py::y", "not run: 1 of b.py"]


def test_a_part_that_lacks_a_package_is_left_out_unless_it_was_named(script, monkeypatch):
    site = script.Site(ROOT, on_double=True, limit=1)
    for needs, reason in (("absent-package", "is not installed"), ("pytest<1", "and this is")):
        monkeypatch.setitem(script.PARTS, "onnx", script.PARTS["onnx"]._replace(needs=needs))
        verdict, details = script.run_part(site, "onnx", [], is_named=False)
        assert (verdict, reason in details) == ("left out", True)
        assert script.run_part(site, "onnx", [], is_named=True).verdict == "FAILED"


def test_without_a_gpu_it_fails_and_offers_the_double():
    assert "--double" in run("--installed", "nccl", code=1, CUDA_VISIBLE_DEVICES="")


def test_a_folder_of_other_files_is_not_overwritten(tmp_path):
    (tmp_path / "tests").mkdir()
    assert "holds other files" in run("build", "--folder", tmp_path, code=2)
