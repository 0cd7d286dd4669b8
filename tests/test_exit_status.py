"""What exit handlers are told must be the code that Python then exits with."""

import signal
import subprocess
import sys

import pytest

PRELUDE = """
import atexit, sys, threading
from sys import exit as leave, exit
from distops import exit_status
exit_status.watch()
atexit.register(lambda: print(exit_status.code()))
"""


@pytest.mark.parametrize(
    ("program", "code"),
    [
        ("", 0),
        ("sys.exit()", 0),
        ("sys.exit(3)", 3),
        ("raise SystemExit(259)", 3),
        ("exit(7)", 7),
        ("leave(8)", 8),
        ("quit('words')", 1),
        ("1 / 0", 1),
        ("raise KeyboardInterrupt", 128 + signal.SIGINT),
        ("try: sys.exit(4)\nexcept SystemExit as error: assert error.code == 4", 0),
        ("try: sys.exit(4)\nexcept SystemExit as error: error.code = 5; raise", 5),
        ("threading.Thread(target=sys.exit, args=[6]).start()", 0),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", 0),
    ],
)
def test_code(program, code):
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True)
    assert int(done.stdout) == code
    assert done.returncode in (code, 128 - code)
