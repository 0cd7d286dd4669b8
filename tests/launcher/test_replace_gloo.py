"""`distops run --replace-gloo`. Each import of torch takes seconds, so a job checks many things."""

import os
import subprocess
import sys
import venv

import pytest
from launcher.jobs import COMMAND, distops

from distops.launcher import replace_gloo

SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.tensor([10 ** dist.get_rank()]))
print(x.item(), type(dist.group.WORLD).__module__.partition(".")[0])
dist.destroy_process_group()
"""
IS_HOOKED = "import sys; print(any('sitecustomize' in repr(each) for each in sys.meta_path))"


def said(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_job_file_replaces_it_in_a_module_that_looks_for_torch_first(tmp_path):
    looks = "import importlib.util, sys\nassert importlib.util.find_spec('torch').origin\n"
    looks += "assert not {'torch', 'distops'} & sys.modules.keys()\n"
    (tmp_path / "train.py").write_text(looks + SUM)
    (tmp_path / "job.toml").write_text('command = "-m train"\nranks = 2\nreplace_gloo = true')
    assert said(distops("run", tmp_path / "job.toml")) == ["11 distops"] * 2


@pytest.mark.mpi
def test_on_hosts_in_a_wrappers_grandchild_that_imports_the_backend_first():
    child = [sys.executable, "-c", "import distops.torch" + SUM]
    parent = [sys.executable, "-c", f"import subprocess; subprocess.run({child}, check=True)"]
    flags = ["--hosts", "localhost:1", "--replace-gloo", "--no-python"]
    assert said(distops("run", *flags, "env", *parent)) == ["1 distops"]


def test_without_it_the_real_gloo_starts(run):
    done = run(2, SUM, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert said(done) == ["11 torch"] * 2


def test_the_users_sitecustomize_still_runs_and_the_path_is_as_without(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('own')")
    show = "import sys, sitecustomize; print(sitecustomize.__file__, sys.path[1:])"
    source = f"{show}; subprocess.run([sys.executable, '-c', {show!r}])"
    env = os.environ | {"PYTHONPATH": str(tmp_path / "own")}
    lines = said(run(1, source, flags=["--replace-gloo"], env=env))
    assert lines.count("own") == 3  # the launcher, the rank and its child
    assert lines == said(run(1, source, env=env))


def test_a_job_within_a_rank_keeps_it_unless_it_says_otherwise(run, tmp_path):
    (tmp_path / "inner.py").write_text(IS_HOOKED)
    source = f"""
        for flags in [], ["--no-replace-gloo"], ["--replace-gloo"]:
            subprocess.run([*{COMMAND}, "run", "-n", "1", *flags, "inner.py"], check=True)
        """
    assert said(run(1, source, flags=["--replace-gloo"])) == ["True", "False", "True"]


def test_a_python_without_distops_says_so_and_goes_on(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").write_text("print('imported')")
    command = [tmp_path / "other/bin/python", "-c", "import torch"]
    env = replace_gloo.variables({}, is_wanted=True)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert said(done) == ["imported"]
    assert "lacks distops, so Gloo is not replaced" in done.stderr
