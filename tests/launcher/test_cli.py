"""What the words of `distops run` mean: executables, grace, hosts and the number of ranks."""

import os
import re
import sys
from pathlib import Path

import pytest
from launcher.jobs import distops

from distops.launcher import cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    return tmp_path


def settings(words):
    return cli._settings(cli._parser(), words.split())


def write(name, text, mode=0o644):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path


def test_np_is_n_and_stays_the_scripts_own_after_it():
    chosen = settings("-np 3 a.py -np 5")
    assert (chosen.ranks, chosen.command) == (3, ["a.py", "-np", "5"])
    assert settings("-n3 a.py").ranks == 3


def test_grace():
    write("job.toml", "command = 'a.py'\nranks = 1\ngrace = 2.5")
    lines = ["-n 1 a.py", "-n 1 --grace 0 a.py", "job.toml", "job.toml --grace 0"]
    assert [settings(line).grace for line in lines] == [30, 0, 2.5, 0]


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "30s"])
def test_a_bad_grace_is_refused(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        settings(f"-n 1 --grace {seconds} a.py")
    assert re.search(f"argument --grace: .*{seconds}", capsys.readouterr().err)


@pytest.mark.parametrize("flags", [[], ["--mpi"]], ids=["alone", "mpiexec"])
def test_ranks_behind_a_wrapper_form_one_job(flags):
    write("job/wrap.sh", '#!/bin/sh\nexport WEIGHT=$((RANK + 5))\n"$@"\n', 0o755)
    write("job/job.toml", "command = ['./wrap.sh']\nranks = 2\nno_python = true")
    source = "import os, distops; print(distops.init().allreduce(int(os.environ['WEIGHT'])))"
    done = distops("run", *flags, "job/job.toml", "--", sys.executable, "-c", source)
    assert (done.returncode, done.stdout) == (0, "11\n11\n"), done.stderr


def test_an_executable_is_on_the_ranks_path_or_else_in_their_directory():
    on_path = write("job/bin/tool", "#!/bin/sh\n", 0o755)
    beside = write("job/tool", "#!/bin/sh\n", 0o755)
    text = "command = 'tool x'\nranks = 1\npython = false\n[environment]\nPATH = "
    write("job/job.toml", text + "'bin'")
    assert settings("job/job.toml").program == [str(on_path), "x"]
    on_path.chmod(0o644)
    assert settings("job/job.toml").program == [str(beside), "x"]
    assert settings("job/job.toml --python").program == [sys.executable, "--", "tool", "x"]


def test_a_link_to_an_executable_keeps_its_name(folder):
    os.symlink(sys.executable, "snake")
    assert settings("-n 1 --no-python snake").program == [str(folder / "snake")]


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ("absent", "", "no program 'absent' on PATH or in"),
        ("bin/absent", "", "no program 'bin/absent' at"),
        ("..", "", "no program '..'"),
        ("a.py", "", "a.py is not executable. Run chmod +x"),
        ("-m pytest", "", "Leave out either it or --no-python"),
        ("./tool", "echo\n", "does not start with its interpreter"),
        ("./tool", "#!/bin/sh\r\necho\r\n", "Windows line ends"),
        ("./tool", "#!/no/such/shell -e\n", "needs '/no/such/shell'"),
    ],
)
def test_what_cannot_be_executed_is_refused(words, text, message):
    write("tool", text, 0o755)
    with pytest.raises(ValueError, match=re.escape(message)):
        settings(f"-n 1 --no-python {words}")


@pytest.mark.parametrize(
    "text",
    [
        "n2:3\nn1\n",
        "n2 slots=3 max_slots=8\nn1 slots=1",
        "n2\nn2\nn2\nn1\n",
        "n2\nn1\nn2:2\n",
        "\ufeff# café\r\n\r\n  n2 : 3 # big\r\nn1:1 \r\n",
        "n2\tslots = 3\nn1 max-slots=1",
        "n2 max_slots=3\nn1 cpu=1",
        "n2 3\nn1 1",
        "n2:3, n1:1,\n",
    ],
)
def test_host_files_of_every_mpi(text):
    write("nodes", text)
    chosen = settings("--hosts nodes a.py")
    assert (list(chosen.hosts.items()), chosen.ranks) == ([("n2", 3), ("n1", 1)], 4)


def test_a_host_file_may_name_users():
    write("nodes", "ann@a slots=2\n10.0.0.2:3 user=bob")
    assert settings("--hosts nodes a.py").hosts == {"ann@a": 2, "bob@10.0.0.2": 3}


def test_a_host_is_not_taken_for_a_file():
    write("localhost", "other")
    write("a/log", "")
    assert [settings(f"--hosts {name} a.py").hosts for name in ("localhost", "a")] == [
        {"localhost": 1},
        {"a": 1},
    ]


def test_a_job_runs_on_the_host_file_beside_its_job_file():
    write("job/nodes", "localhost\nlocalhost\n")
    write("job/a.py", "import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])")
    write("job/job.toml", "command = 'a.py'\nhosts = 'nodes'")
    done = distops("run", "job/job.toml", "-np", "2")
    assert sorted(done.stdout.splitlines()) == ["0 2", "1 2"], done.stderr


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("nodes", "# none\n", "nodes names no host"),
        ("nodes", "a:2\nb c\n", "nodes, line 2: 'b c' is not a host"),
        ("nodes", "a slots=two", "line 1: 'two' is not a number of ranks"),
        ("nodes", "a:0", "line 1: the number of ranks must be from 1"),
        ("nodes", "a:2 slots=4", "more than one number of ranks"),
        ("nodes", "a:2 ifhn=a-ib", "'ifhn=a-ib' cannot be passed on"),
        ("nodes", "-oProxyCommand=x", "is not a host"),
        ("nodes", "a\n" * 1025, "line 1025: a has 1025 ranks by now, and one host takes at most"),
        ("nodes", "".join(f"n{i}:1024\n" for i in range(65)), "a job takes at most 65536"),
        ("/dev/zero", "", "over 1 MiB, the limit for a host file"),
        ("hosts.txt", "", "cannot read the host file hosts.txt: No such file"),
        ("etc/nodes", "", "cannot read the host file etc/nodes: No such file"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_in_a_host_file_are_named(name, text, message, capsys):
    write("nodes", text)
    with pytest.raises(SystemExit, match="2"):
        settings(f"--hosts {name} a.py")
    assert message in capsys.readouterr().err


def test_the_limit_of_ranks_is_for_each_host():
    write("job.toml", "command = 'a.py'\nranks = 2048\nhosts = ['a:1024', 'b:1024']")
    assert settings("job.toml").ranks == 2048
    assert settings("-n 1025 --hosts a:1024,b a.py").ranks == 1025
    for words in ("job.toml --no-mpi", "-n 2048 a.py", "-n 2048 --mpi a.py"):
        with pytest.raises(ValueError, match="not 2048: one host takes no more"):
            settings(words)
