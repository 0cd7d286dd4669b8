import json
import re
from pathlib import Path

import pytest
from launcher.jobs import distops

from distops.launcher import jobfile

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))

# Files like this one are in users' hands. Add to it, and never change it.
EVERY_KEY = """
command = ["show.py", "two words", 3]
ranks = 2
timeout = 60
collective_timeout = 7.5
restarts = 1
keep_going = true
tag_output = true
log_dir = "logs"
trace = "trace.json"
[environment]
GREETING = "héllo $HOME"
SEED = 4
"""
SHOW = """
import json, os, sys
names = ["WORLD_SIZE", "GREETING", "SEED", "DISTOPS_TIMEOUT"]
print(json.dumps([os.getcwd(), *sys.argv[1:], *map(os.getenv, names)]))
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my job").mkdir()
    (tmp_path / "my job/show.py").write_text(SHOW)
    (tmp_path / "my job/job.toml").write_text(EVERY_KEY)
    return tmp_path / "my job/job.toml"


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.name)
def test_examples_run(config, tmp_path):
    result = distops("run", config, "--log-dir", "logs", "--", "--epochs", "1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "All ranks hold the same bits." in (tmp_path / "logs/rank0.out").read_text()


def test_paths_are_relative_to_the_file(file, tmp_path):
    result = distops("run", "my job/job.toml", cwd=tmp_path)
    line = json.dumps([str(file.parent), "two words", "3", "2", "héllo $HOME", "4", "7.5"])
    assert sorted(result.stdout.splitlines()) == [f"[0] {line}", f"[1] {line}"]
    assert (file.parent / "logs/rank1.out").read_text() == f"{line}\n"
    assert (file.parent / "trace.json").stat().st_size > 0


def test_flags_override_the_file_on_either_side_of_it(file):
    result = distops("run", "-n", "1", file, "--no-tag-output", "--", "-n", "extra")
    assert json.loads(result.stdout)[1:6] == ["two words", "3", "-n", "extra", "1"]


def test_file_saved_on_windows(file):
    expected = jobfile.load(str(file))
    file.write_text(EVERY_KEY, encoding="utf-8-sig", newline="\r\n")
    assert jobfile.load(str(file)) == expected


def test_command_as_one_string_is_split_but_not_expanded(file):
    file.write_text("""command = "-m tool 'two words' $HOME *" """)
    assert jobfile.load(str(file))["command"] == ["-m", "tool", "two words", "$HOME", "*"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("restart = 1", "unknown key 'restart'. Did you mean 'restarts'?"),
        ("keep-going = true", "Did you mean 'keep_going'?"),
        ("[env]", "Did you mean 'environment'?"),
        ("n = 2", "Did you mean 'ranks'?"),
        ("zzz = 2", "unknown key 'zzz'. The keys are: command, ranks"),
        ("ranks = '2'", "'ranks': the number of ranks must be an integer, not '2'"),
        ("ranks = 100000", "'ranks': the number of ranks must be from 1 to 1024"),
        ("timeout = '5m'", "'timeout': timeout must be a number of seconds"),
        ("restarts = true", "'restarts': restarts must be an integer"),
        ("keep_going = 'no'", "'keep_going': it must be true or false"),
        ("command = []", "'command': it must name a script"),
        ("command = ['a.py', 3.10]", "'command': it must be text in quotes or an integer"),
        ("[environment]\nDEBUG = true", "for DEBUG, it must be text in quotes"),
        ("[environment]\nranks = 2", "Move it above [environment]"),
        ("ranks = 2", "has no 'command'"),
        ("\nranks: 2", "line 2"),
    ],
)
def test_mistakes_are_named(file, text, message):
    file.write_text(text)
    with pytest.raises(ValueError, match=f"job.toml.*{re.escape(message)}"):
        jobfile.load(str(file))


def test_mistake_is_a_usage_error(file):
    result = distops("run", file.with_name("absent.toml"))
    assert result.returncode == 2
    assert "absent.toml: No such file" in result.stderr
