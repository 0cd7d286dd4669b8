"""Runs commands as a user would who has nothing of this checkout but its path."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
JOB = CHECKOUT / "tests" / "install" / "job.py"


def attempt(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command, cwd, **variables):
    done = attempt(*command, cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout
    return done.stdout


def new_environment(folder, *requirements):
    """Return the Python of a new virtual environment in `folder`."""
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    pip(python, "install", "--no-compile", *requirements)
    return python


def pip(python, *words):
    run(sys.executable, "-m", "pip", "--python", python, *words, cwd=python.parent)


def run_job(*launch, home):
    """Run job.py from the installation in `home`; return its processor and instruction set."""
    lines = run(*launch, JOB, cwd=home).splitlines()
    first, second = (tuple(line.split()[-3:]) for line in lines)
    assert first == second
    assert Path(first[2]).is_relative_to(home)
    return first[:2]
