"""`distops run`: a Python program on several ranks, from a terminal."""

import signal
import sys
from collections.abc import Sequence

from distops.launcher import output
from distops.launcher.failures import Supervisor
from distops.launcher.ranks import Exited, Ranks

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def signal_exit_code(sig: int) -> int:
    """Return the code that a shell gives for death by `sig`."""
    return 128 + sig


def run(python_arguments: Sequence[str], size: int) -> int:
    """Run the job and return its exit code. This takes over the process's signal handlers."""
    received: list[int] = []
    with Ranks([sys.executable, *python_arguments], size, output.write_bytes, stdin=True) as ranks:
        supervisor = Supervisor(ranks)

        def forward(sig: int, _: object) -> None:
            received.append(sig)
            supervisor.stop(sig)

        for sig in _FORWARDED:
            if signal.getsignal(sig) != signal.SIG_IGN:  # as under nohup
                signal.signal(sig, forward)
        exits = {event.rank: event for event in supervisor.events() if isinstance(event, Exited)}
    if supervisor.first_failure is None:
        return signal_exit_code(received[0]) if received else 0
    failure = exits[supervisor.first_failure]
    print(f"distops run: rank {failure.rank} of {size} {failure.describe()}", file=sys.stderr)
    return failure.status if failure.status > 0 else signal_exit_code(-failure.status)
