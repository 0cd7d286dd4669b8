"""What mpiexec starts for each rank of a test: the rank's parent, and its line to pytest.

mpiexec passes on no descriptors, merges the ranks' output and does not tell how each one ended. So
this process fetches the rank's streams from pytest, forks the rank, relays signals to it and
reports its end. It outlasts the rank, or mpiexec would kill the others before they had reported.

    to pytest     the rank's number; later its exit code, or minus its signal
    from pytest   variables, with the descriptors of STREAMS; later signals to send
"""

import marshal
import os
import signal
import socket
import threading
from contextlib import suppress

from distops import job
from distops.credentials import is_same_user
from distops.launcher import channel
from distops.launcher.output import STDERR, STDOUT

ADDRESS_VARIABLE = "DISTOPS_WARDENS"
STREAMS = (STDOUT, STDERR, channel.DESCRIPTOR)
PACKET_BYTES = 1 << 16


def main() -> None:
    for name in job.Job("", 0, 1).environment():  # they describe mpiexec, the keeper's only rank
        del os.environ[name]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect("\0" + os.environ.pop(ADDRESS_VARIABLE))
        if not is_same_user(link):
            raise PermissionError("another user has taken the address of the pytest session")
        link.send(marshal.dumps(job.current().rank))
        variables, descriptors, _, _ = socket.recv_fds(link, PACKET_BYTES, len(STREAMS))
        if pid := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            _watch(link, pid)
            os._exit(0)
    os.environ.update(marshal.loads(variables))
    for source, target in zip(descriptors, STREAMS, strict=True):
        os.dup2(source, target)
        os.close(source)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    from distops.testing import worker  # only now, since libraries read the variables as they load

    worker.main()


def _watch(link: socket.socket, pid: int) -> None:
    """Return when pytest hangs up."""
    threading.Thread(target=_report_end, args=(link, pid), daemon=True).start()
    with suppress(ConnectionError):
        while order := link.recv(PACKET_BYTES):
            os.kill(pid, marshal.loads(order))
    os.kill(pid, signal.SIGKILL)


def _report_end(link: socket.socket, pid: int) -> None:
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # unreaped, it keeps its id
    assert end is not None
    with suppress(ConnectionError):
        link.send(marshal.dumps(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
