"""Jobs on test hosts, as one process for each rank or for each host's launcher."""

import os
import subprocess
import time
from pathlib import Path
from tempfile import mkdtemp

LAUNCH = Path(__file__).parents[2] / "launch"
SECONDS = 120  # far below the default timeout, which a hang would meet

# The last bits of a matrix product depend on BLAS's threads.
_VARIABLES = {"PYTHONPATH": str(LAUNCH), "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Job:
    """Runs `command` behind each of `starts`, in `folder`. The hosts' end stops what is left."""

    def __init__(self, folder, starts, *command, **variables):
        logs = Path(mkdtemp(dir=folder))
        self._logs, self._processes = [logs / str(n) for n in range(len(starts))], []
        options = {"cwd": folder, "env": os.environ | _VARIABLES | variables}
        for words, log in zip(starts, self._logs, strict=True):
            with log.open("w") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                self._processes.append(subprocess.Popen([*words, *command], **streams, **options))

    @property
    def outputs(self):
        return [log.read_text() for log in self._logs]

    def __str__(self):
        return "".join(f"--- process {n}\n{output}" for n, output in enumerate(self.outputs))

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + SECONDS
        while "".join(self.outputs).count(text) < times:
            is_running = all(process.poll() is None for process in self._processes)
            assert is_running and time.monotonic() < deadline, str(self)
            time.sleep(0.02)

    def finish(self, codes=None):
        """Check the exit codes, which should all be 0 unless given, and return the outputs."""
        try:
            found = [process.wait(SECONDS) for process in self._processes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hung\n{self}") from None
        assert found == (codes or [0] * len(found)), str(self)
        return self.outputs
