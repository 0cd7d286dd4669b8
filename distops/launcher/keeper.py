"""The process that parents a job's ranks, and leaves nothing of them behind.

It is a subreaper, so every descendant stays its own, even one that calls `setsid`. When the
launcher has gone or is done, it kills and reaps until it has no child left.

It runs as a script, `keeper.py LINK COMMAND...`, on the standard library alone so that it starts
quickly. LINK is a packet socket that carries marshalled values:

    from the launcher   (size, patience, will); (beacon, variables, cores, descriptors) for each
                        rank in turn; (signal, ranks) to send; and None when it is done
    to the launcher     ("report", rank, words), ("stopped", rank, whether it is) and
                        ("exited", rank, status)

The patience is the seconds that descendants get to end by themselves. The will is a command to run
last if the launcher goes before it is done.
"""

import ctypes
import fcntl
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
else:  # their wrappers, which add only enums here, would double the keeper's start-up
    import _signal as signal
    import _socket as socket

PACKET_BYTES = 1 << 16

_OUTLIVED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# The first three would kill or confuse a rank's children, and the last would kill its janitors.
_NOT_FOR_CHILDREN = (signal.SIGURG, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL)
# These remove a program's files in /dev/shm once it has died, so they are killed last.
_JANITORS = (b".resource_tracker import main", b"torch_shm_manager")
_JANITOR_SECONDS = 2.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127
# A process that the launcher forked can hold the link open, so the parent is checked as well.
_PARENT_CHECK_SECONDS = 0.5

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _start(
    command: list[str], variables: dict[str, str], cores: list[int], descriptors: dict[int, int]
) -> int:
    """Start a rank in a process group of its own, and return its id."""
    pid = os.fork()
    if pid:
        return pid
    try:
        # Out of the way first, since one's source may be another's target.
        moved = {to: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for to, fd in descriptors.items()}
        for target, source in moved.items():
            os.dup2(source, target)
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the keeper itself is killed
        if cores:
            os.sched_setaffinity(0, cores)
        os.execve(command[0], command, os.environ | variables)
    except OSError as error:
        print(f"distops: cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(_CANNOT_START)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):  # it ended meanwhile
            continue
        if parent == os.getpid():
            found.append(int(pid))
    return found


def _is_janitor(pid: int) -> bool:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
    return any(name in command for name in _JANITORS)


def _kill_descendants(patience: float) -> None:
    """Kill a generation at a time: the children of the dead become ours."""
    due = time.monotonic() + patience
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                overdue = time.monotonic() - due
                for pid in _children() if overdue >= 0 else ():
                    if overdue > _JANITOR_SECONDS or not _is_janitor(pid):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.002)
    except ChildProcessError:
        pass


class _Keeper:
    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.launcher = os.getppid()
        self.beacons: list[socket.socket] = []
        self.running: dict[int, int] = {}  # process id to rank
        self.patience = 0.0
        self.will: list[str] = []
        self.echoes: set[int] = set()  # the ranks that have seen a peer go
        self.poller = select.poll()

    def start(self, command: list[str]) -> None:
        size, self.patience, self.will = marshal.loads(self.link.recv(PACKET_BYTES))
        plans = [marshal.loads(self.link.recv(PACKET_BYTES)) for _ in range(size)]
        # A missing beacon means a rank that has ended, so all are bound before any rank starts.
        for address, _, _, descriptors in plans:
            beacon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            beacon.bind(address)
            self.beacons.append(beacon)
            self.poller.register(beacon, select.POLLIN)
            for source in descriptors.values():
                os.set_inheritable(source, False)
        for rank, (_, variables, cores, descriptors) in enumerate(plans):
            self.running[_start(command, variables, cores, descriptors)] = rank
            for source in descriptors.values():
                os.close(source)
            if rank == 0:  # the only rank that gets standard input
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch(self) -> None:
        """Return when the launcher has gone, or is done."""
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self.poller.register(woken, select.POLLIN)
        self.poller.register(self.link, select.POLLIN)
        while os.getppid() == self.launcher:
            self._reap()
            for descriptor, _ in self.poller.poll(1000 * _PARENT_CHECK_SECONDS):
                if descriptor == woken:
                    os.read(woken, PACKET_BYTES)
                elif descriptor != self.link.fileno():
                    self._forward_reports()
                elif order := marshal.loads(self.link.recv(PACKET_BYTES)):
                    self._signal(*order)
                else:
                    self.will = []
                    return

    def _signal(self, sig: int, ranks: list[int]) -> None:
        for pid, rank in self.running.items():
            if rank in ranks:
                # To the group, as a terminal would, unless the rank does not lead one.
                to_group = os.getpgid(pid) == pid and sig not in _NOT_FOR_CHILDREN
                os.kill(-pid if to_group else pid, sig)

    def _reap(self) -> None:
        """Report the ranks that have ended."""
        while self.running:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == 0:
                return
            if pid not in self.running:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                self.link.send(marshal.dumps(("stopped", self.running[pid], os.WIFSTOPPED(status))))
            else:
                self._forward_reports()
                rank = self.running.pop(pid)
                self._put_out_beacon(rank)
                self.link.send(marshal.dumps(("exited", rank, os.waitstatus_to_exitcode(status))))

    def _put_out_beacon(self, rank: int) -> None:
        beacon = self.beacons[rank]
        if rank in self.echoes and len(self.running) + 1 < len(self.beacons):
            # `Job.is_lost` reads this mark, so that a slow starter blames only the first to go.
            self.beacons[rank] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.beacons[rank].bind(beacon.getsockname() + b"-echo")
        self.poller.unregister(beacon)
        beacon.close()

    def _forward_reports(self) -> None:
        """Pass on what the ranks' `Job.report_*` sent."""
        for rank in self.running.values():
            try:
                while True:
                    report = self.beacons[rank].recv(PACKET_BYTES)
                    if report.startswith(b"lost"):
                        self.echoes.add(rank)
                    self.link.send(marshal.dumps(("report", rank, report)))
            except BlockingIOError:
                pass


def main() -> None:
    descriptor, *command = sys.argv[1:]
    link = socket.socket(fileno=int(descriptor))
    os.set_inheritable(link.fileno(), False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # The keeper outlives signals meant for the job. A handler, unlike SIG_IGN, ends at exec.
    for sig in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, *_OUTLIVED):
        signal.signal(sig, lambda *_: None)
    keeper = _Keeper(link)
    try:
        keeper.start(command)
        keeper.watch()
    except (ConnectionError, EOFError):  # the launcher has gone
        pass
    finally:
        _kill_descendants(keeper.patience)
    if keeper.will:
        os.execv(keeper.will[0], keeper.will)
    os._exit(0)  # the launcher is waiting, and there is nothing to finalise


if __name__ == "__main__":
    main()
