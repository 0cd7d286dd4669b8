"""Commands that start ranks of a program, and can be put in front of each other."""

import os
import subprocess
import sys
import textwrap

from distops.launcher import mpiexec

SECONDS = 60
PRELUDE = """
import os, subprocess, sys
def say(*words):  # in one write, since launchers mix pieces of lines
    os.write(1, f"= {' '.join(map(str, words))}\\n".encode())
"""
# `distops run` takes a script, and torchrun costs seconds, so these stand between launchers.
EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
AGENT = """
import os, subprocess, sys
size, command = sys.argv[1], sys.argv[2:]
job = dict(TORCHELASTIC_RUN_ID=os.urandom(8).hex(), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
ranks = [dict(job, RANK=str(rank), ROLE_RANK=str(rank)) for rank in range(int(size))]
workers = [subprocess.Popen(command, env=os.environ | rank) for rank in ranks]
sys.exit(max(abs(worker.wait()) for worker in workers))
"""
# As Ray or a container's entry point does. The ranks share a host, so the port is never used.
USUAL = AGENT.replace(
    "TORCHELASTIC_RUN_ID=os.urandom(8).hex()",
    "MASTER_ADDR='127.0.0.1', MASTER_PORT=str(10_000 + os.getpid() % 10_000)",
).replace("ROLE_RANK", "LOCAL_RANK")


class Launchers:
    def __init__(self, folder):
        self.folder, self.variables = folder, {}
        (folder / "exec.py").write_text(EXEC)
        (folder / "agent.py").write_text(AGENT)
        (folder / "usual.py").write_text(USUAL)

    def ours(self, size, *flags):
        return [sys.executable, "-m", "distops", "run", "-n", str(size), *flags, "exec.py"]

    def ours_over_mpi(self, size):
        return self.ours(size, "--mpi")

    def mpiexec(self, size):
        words, self.variables = mpiexec.command(size)
        return words

    def agent(self, size):
        """Sets torchrun's variables."""
        return [sys.executable, "-S", "agent.py", str(size)]

    def usual(self, size):
        """Sets the four usual variables."""
        return [sys.executable, "-S", "usual.py", str(size)]

    def python(self, source, name="job.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))
        return [sys.executable, name]

    def run(self, *commands, **variables):
        words = [word for command in commands for word in command]
        env = os.environ | self.variables | {"DISTOPS_TIMEOUT": "30"} | variables
        limit = ["timeout", str(SECONDS)]  # after SIGKILL, a launcher could not stop its ranks
        done = subprocess.run(
            [*limit, *words],
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode != 124, f"it hung:\n{done.stdout}{done.stderr}"
        return done

    def said(self, *commands, **variables):
        """Return the sorted lines that a successful job's processes passed to `say`."""
        done = self.run(*commands, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return sorted(line[2:] for line in done.stdout.splitlines() if line.startswith("= "))
