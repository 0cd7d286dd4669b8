import json
import os
from pathlib import Path
from textwrap import dedent

import pytest

from benchmarks.faults.job import DISTOPS_RUN, execute

PRELUDE = Path(__file__).with_name("prelude.py").read_text()


class Job:
    """A job that has ended and left nothing. `seen[rank]` lists what the rank passed to `say`."""

    def __init__(self, outcome):
        assert outcome.code is not None, f"the job hung\n{outcome.stdout}\n{outcome.stderr}"
        assert (outcome.orphans, outcome.files) == ([], [])
        self.code, self.stderr = outcome.code, outcome.stderr
        self.seen = {}
        for rank, value in map(json.loads, outcome.stdout.splitlines()):
            self.seen.setdefault(rank, []).append(value)
        print(outcome.stdout, outcome.stderr)  # shown if the test fails

    def errors(self):
        """Return each rank's errors as (type, ranks)."""
        return {
            rank: [(each["type"], each["ranks"]) for each in values if isinstance(each, dict)]
            for rank, values in self.seen.items()
            if any(isinstance(each, dict) for each in values)
        }


@pytest.fixture
def job(tmp_path):
    """Run `source` after prelude.py under `distops run`. Keywords become its global variables."""

    def run(size, source, *flags, under=(), **variables):
        settings = "".join(f"{name} = {value!r}\n" for name, value in variables.items())
        script = tmp_path / "job.py"
        script.write_text(PRELUDE + settings + dedent(source))
        return Job(execute([*under, *DISTOPS_RUN, "-n", str(size), *flags, os.fspath(script)], 30))

    return run
