"""The rule of output options, on its own and in `distops run`."""

import io
import json
import os
import subprocess
import zipfile

import numpy as np
import pytest
from launcher.jobs import COMMAND, distops

from distops import outputs
from distops.launcher import cli

WORK = "print('a week of work')\n"
TRACE = '{"traceEvents": [\n{"ph": "M", "pid": 1}\n]}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    files = {"train.py": WORK, "empty.py": "", "old.json": TRACE, "logs/rank0.out": "earlier\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(words, folder, capsys):
    """Return why `distops run` refuses `words`, and check that no file has changed."""
    before = contents(folder)
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    assert contents(folder) == before
    return capsys.readouterr().err


def npz():
    file = io.BytesIO()
    np.savez(file, x=np.arange(3), y=np.eye(2))
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "whole"), [(outputs.TRACE, TRACE.encode()), (outputs.NPZ, npz())], ids=["trace", "npz"]
)
def test_an_earlier_output_is_replaced_wherever_it_was_cut(kind, whole, folder):
    for length in range(len(whole) + 1):
        (folder / "out").write_bytes(whole[:length])
        with outputs.open_output("out", kind, "-o") as file:
            file.write(b"new")
        assert (folder / "out").read_bytes() == b"new"


@pytest.mark.parametrize("kind", [outputs.TRACE, outputs.RESULTS, outputs.NPZ])
def test_other_files_are_kept_whatever_their_name(kind, folder):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("x.npy", "")
        members.writestr("notes.txt", "")
    for content in [b"{}", b'{"lr": 3}', b" " * 5000 + b"x", b"PKG-INFO", archive.getvalue()]:
        for name in ("out.json", "out.npz"):
            (folder / name).write_bytes(content)
            with pytest.raises(outputs.OutputError, match=f"-o cannot use '{name}': it exists"):
                outputs.open_output(name, kind, "-o")
            assert (folder / name).read_bytes() == content


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trace train.py empty.py", "'train.py': it exists and is not a trace"),
        ("--trace ./empty.py empty.py", "another use for that file"),
        ("--trace train.py/t.json empty.py", "cannot make the directory 'train.py'"),
        ("--log-dir train.py empty.py", "cannot make the directory 'train.py'"),
        ("--log-dir logs logs/rank0.out", "another use for that file"),
        ("--log-dir logs --trace logs/rank1.err empty.py", "another use for that file"),
        ("--log-dir logs --trace train.py empty.py", "is not a trace"),
        ("--log-dir logs --trace old.json absent.py", "there is no file"),
        ("--log-dir logs --trace new.json --no-python train.py", "is not executable"),
        ("--log-dir logs --trace old.json --mpi empty.py", "cannot work under mpiexec"),
    ],
)
def test_a_refused_job_changes_no_file(words, message, folder, capsys):
    assert message in refusal(f"-n 2 {words}", folder, capsys)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_log_that_is_a_link_to_another_file_is_refused(link, folder, capsys):
    link(folder / "train.py", "logs/rank1.err")
    assert "'logs/rank1.err'" in refusal("-n 2 --log-dir logs empty.py", folder, capsys)


@pytest.mark.parametrize("victim", ["train.py", "job.toml"])
def test_a_job_file_keeps_the_rule(victim, folder, capsys):
    (folder / "job.toml").write_text(f"command = 'empty.py'\nranks = 1\ntrace = '{victim}'")
    assert f"--trace cannot use '{folder / victim}'" in refusal("job.toml", folder, capsys)


def test_earlier_logs_and_trace_are_replaced(folder):
    (folder / "logs/rank0.err").symlink_to(os.devnull)
    done = distops("run", "-n", "1", "--log-dir", "logs", "--trace", "old.json", "train.py")
    assert done.returncode == 0, done.stderr
    assert (folder / "logs/rank0.out").read_text() == "a week of work\n"
    assert json.loads((folder / "old.json").read_text()) == {"traceEvents": []}


def test_a_file_that_the_job_wrote_is_kept_from_its_trace(folder):
    (folder / "save.py").write_text("open('result', 'w').write('42')")
    done = distops("run", "-n", "1", "--trace", "result", "save.py")
    assert "'result': it exists and is not a trace" in done.stderr
    assert (folder / "result").read_text() == "42"


def test_a_trace_on_standard_output_adds_to_the_file_behind_it(folder):
    command = [*COMMAND, "run", "-n", "1", "--trace", "/dev/stdout", "train.py"]
    with open("logs/rank0.out", "a") as log:
        subprocess.run(command, stdout=log, check=True, timeout=60)
    expected = 'earlier\na week of work\n{"traceEvents": [\n]}\n'
    assert (folder / "logs/rank0.out").read_text() == expected


def test_the_reader_of_a_named_pipe_gets_the_trace():
    os.mkfifo("pipe")
    with subprocess.Popen(["timeout", "60", "cat", "pipe"], stdout=subprocess.PIPE) as reader:
        assert distops("run", "-n", "1", "--trace", "pipe", "empty.py").returncode == 0
        assert json.load(reader.stdout) == {"traceEvents": []}
