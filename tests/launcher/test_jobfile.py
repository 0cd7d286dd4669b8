import json
import os
import random
import re
import shlex
from pathlib import Path

import pytest
from launcher.jobs import distops

from distops.launcher import jobfile, textfile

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
        ("command = 'a.py'\n[environment]\nrestarts = 2", "restarts is a key of the job"),
        ("command = 'a.py'\n[environment]\ntrace = 't.json'", "trace is a key of the job"),
        ("[environment]\nkeep_going = true", "Move it above [environment]"),
        ("grace = -1", "'grace': grace must be 0 or more seconds"),
        ("grace = inf", "'grace': grace must be 0 or more seconds, and finite"),
        ("grace = '30s'", "'grace': grace must be a number of seconds"),
        ("no-python = true", "Did you mean 'no_python'?"),
        ("python = '3.12'", "'python': it must be true or false"),
        ("python = true\nno_python = true", "'python' and 'no_python' disagree"),
        ('command = "a.py it\'s"', "a quote is never closed"),
        ('command = "a.py \\d+"', "put the text in single quotes"),
        ("ranks = 2", "has no 'command'"),
        ("\nranks: 2", "line 2"),
    ],
)
def test_mistakes_are_named(file, text, message):
    file.write_text(text)
    with pytest.raises(ValueError, match=f"job.toml.*{re.escape(message)}"):
        jobfile.load(str(file))


def load(file, text):
    file.write_text(text)
    return jobfile.load(str(file))


def test_backslashes_in_one_string_are_kept(file):
    fields = load(file, r"""command = '''a.py \d+\.txt "C:\my data\" 'a\\b' end\ x '''""")
    assert fields["command"] == ["a.py", r"\d+\.txt", "C:\\my data\\", r"a\\b", "end\\", "x"]


def test_one_string_is_otherwise_split_as_by_a_shell(file):
    rng = random.Random(0)
    for _ in range(500):
        text = "a.py " + "".join(rng.choices("ab#$ \t\n\"'", k=rng.randrange(12)))
        try:
            expected = shlex.split(text)
        except ValueError:
            with pytest.raises(ValueError, match="never closed"):
                load(file, f"command = {json.dumps(text)}")
        else:
            assert load(file, f"command = {json.dumps(text)}")["command"] == expected


@pytest.mark.parametrize("name", ["grace", "python", "no_python", "mpi", "hosts"])
@pytest.mark.parametrize("value", ['"x"', "5"])
def test_a_variable_may_have_the_name_of_a_key(file, name, value):
    fields = load(file, f"command = 'a.py'\n[environment]\n{name} = {value}")
    assert fields["environment"] == {name: value.strip('"')}
    assert fields.keys() == {"command", "directory", "environment"}


def test_a_key_that_has_strayed_among_the_variables_is_pointed_out(file, capsys):
    load(file, "command = 'a.py'\ngrace = 1\n[environment]\ngrace = 5\npython = '3'")
    assert capsys.readouterr().err == ""
    load(file, "command = 'a.py'\n[environment]\ngrace = 2")
    assert "key 'grace'? Move it above [environment]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command = " + "[" * 5000 + "]" * 5000, "nests deeper than 16"),
        ("x = " + "{a = " * 17 + "1" + "}" * 17, "nests deeper than 16"),
        ("x = " + "{a = " * 16 + "1" + "}" * 16, "unknown key 'x'"),
        ("a." * 200_000 + "a = 1", "nests deeper than 16"),
        ("[" + '"a" . ' * 100_000 + "a]", "nests deeper than 16"),
        ("#" * (textfile.MAX_BYTES + 1), "over 1 MiB, the limit for a job file"),
        ("#" * textfile.MAX_BYTES, "has no 'command'"),
        (f"command = ['a.py', '{'x' * 200_000}']", "200000 bytes is over the limit"),
        (f"ranks = '{'x' * 200_000}'", "must be an integer"),
        ("ranks = " + "9" * 5000, "job.toml is not valid TOML"),
        ("x" * 200_000 + " = 1", "unknown key 'xxx"),
    ],
    ids=lambda text: text[:20],
)
def test_limits_are_refused_in_few_words(file, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(file, text)
    assert len(str(caught.value)) < 600


def test_brackets_and_dots_in_text_are_no_nesting(file):
    deep = "[{." * 20
    strings = [f'"\\"{deep}"', f"'{deep}\\'", f'"""\n"{deep}""""', f"'''\n'{deep}''''"]
    fields = load(file, f"# {deep}\ncommand = [{', '.join(strings)}] # it's {deep}")
    assert fields["command"] == [f'"{deep}', f"{deep}\\", f'"{deep}"', f"'{deep}'"]


def test_a_file_without_end_is_refused(file):
    file.unlink()
    file.symlink_to("/dev/zero")
    with pytest.raises(ValueError, match="over 1 MiB"):
        jobfile.load(str(file))


def test_text_that_the_locale_cannot_pass_on_is_refused(file):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = distops("run", file, env=os.environ | ascii_locale)
    assert result.returncode == 2
    assert "'environment': this locale's encoding, ascii, cannot pass on" in result.stderr
    assert "PYTHONUTF8=1" in result.stderr


def test_mistake_is_a_usage_error(file):
    result = distops("run", file.with_name("absent.toml"))
    assert result.returncode == 2
    assert "absent.toml: No such file" in result.stderr
