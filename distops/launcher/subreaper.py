"""The process that parents a job's ranks, and leaves nothing of them behind.

As a subreaper, it has every descendant for its own, even one that calls `setsid`. When the
launcher has gone or is done, it kills and reaps until it has no child left.

It runs as a script, `/proc/self/fd/N LINK COMMAND...`, on the standard library alone so that it
starts quickly. LINK is a packet socket that carries marshalled values:

    from the launcher   (size, patience, will, signals for the ranks to block); (address, variables,
                        cores, descriptors) for each rank in turn; (signal, ranks) to send; and None
                        when it is done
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
else:  # their wrappers, which add only enums here, would double the subreaper's start-up
    import _signal as signal
    import _socket as socket

PACKET_BYTES = 1 << 16

_OUTLIVED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_HANDLED = (*_OUTLIVED, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ)
_WITNESS_SECONDS = 1.0  # within which the launcher's copy of a signal follows the one sent to all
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
    command: list[str],
    variables: dict[str, str],
    cores: list[int],
    descriptors: dict[int, int],
    blocked: list[int],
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
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the subreaper itself is killed
        if cores:
            os.sched_setaffinity(0, cores)
        for sig in _HANDLED:  # before they are unblocked, or our handler would swallow one
            signal.signal(sig, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.execve(command[0], command, os.environ | variables)
    except OSError as error:
        print(f"distops: cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(_CANNOT_START)


class _Witness:
    """A process beside the ranks, which gets a signal only if they all do.

    Slurm and systemd signal every process of a job. The launcher's copy would then come second,
    and break into the rank's answer to the first.
    """

    def __init__(self) -> None:
        self.descriptor, tell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._seen: dict[int, float] = {}
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.closerange(0, tell)
                os.closerange(tell + 1, os.sysconf("SC_OPEN_MAX"))
                while True:
                    os.write(tell, bytes([signal.sigwait(_OUTLIVED)]))
            finally:
                os._exit(0)

    def listen(self) -> None:
        try:
            self._seen |= dict.fromkeys(os.read(self.descriptor, PACKET_BYTES), time.monotonic())
        except BlockingIOError:
            return

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)

    def has_seen(self, sig: int) -> bool:
        self.listen()
        return sig in self._seen and time.monotonic() - self._seen[sig] < _WITNESS_SECONDS


def _families() -> dict[int, list[int]]:
    """Return each process's children."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):  # it ended meanwhile
            continue
        children.setdefault(parent, []).append(int(pid))
    return children


def _is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:
        return False


def _pythons(pid: int, children: dict[int, list[int]]) -> list[int]:
    """Return the outermost Pythons: the process itself, or those that it wraps."""
    if _is_python(pid):
        return [pid]
    return [each for child in children.get(pid, ()) for each in _pythons(child, children)]


def _targets(pid: int, sig: int, children: dict[int, list[int]]) -> list[int]:
    """Return where a rank's signal goes. A negative number is a process group."""
    group = [-pid if os.getpgid(pid) == pid else pid]
    if sig in (signal.SIGINT, signal.SIGCONT):  # as from a terminal
        return group
    if sig == signal.SIGKILL:  # its children go later, and their janitors last
        return [pid]
    # A program that saves its work needs its wrapper and its workers, which would die of these.
    return _pythons(pid, children) or (group if sig in (signal.SIGHUP, signal.SIGTERM) else [pid])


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
                for pid in _families().get(os.getpid(), ()) if overdue >= 0 else ():
                    if overdue > _JANITOR_SECONDS or not _is_janitor(pid):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.002)
    except ChildProcessError:
        pass


class _Subreaper:
    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.launcher = os.getppid()
        self.liveness: list[socket.socket] = []  # each rank has one bound while it runs
        self.running: dict[int, int] = {}  # process id to rank
        self.witness = _Witness()
        self.patience = 0.0
        self.will: list[str] = []
        self.secondary: set[int] = set()  # the ranks that have seen a peer go
        self.poller = select.poll()

    def start(self, command: list[str]) -> None:
        size, self.patience, self.will, blocked = marshal.loads(self.link.recv(PACKET_BYTES))
        plans = [marshal.loads(self.link.recv(PACKET_BYTES)) for _ in range(size)]
        # A missing socket means a rank that has ended, so all are bound before any rank starts.
        for address, _, _, descriptors in plans:
            own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            own.bind(address)
            self.liveness.append(own)
            self.poller.register(own, select.POLLIN)
            for source in descriptors.values():
                os.set_inheritable(source, False)
        for rank, (_, variables, cores, descriptors) in enumerate(plans):
            self.running[_start(command, variables, cores, descriptors, blocked)] = rank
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
        self.poller.register(self.witness.descriptor, select.POLLIN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        while os.getppid() == self.launcher:
            self._reap()
            for descriptor, _ in self.poller.poll(1000 * _PARENT_CHECK_SECONDS):
                if descriptor == woken:
                    os.read(woken, PACKET_BYTES)
                elif descriptor == self.witness.descriptor:
                    self.witness.listen()
                elif descriptor != self.link.fileno():
                    self._forward_reports()
                elif order := marshal.loads(self.link.recv(PACKET_BYTES)):
                    self._signal(*order)
                else:
                    self.will = []
                    return

    def _signal(self, sig: int, ranks: list[int]) -> None:
        if self.witness.has_seen(sig):
            return
        pids = [pid for pid, rank in self.running.items() if rank in ranks]
        children = {} if all(map(_is_python, pids)) else _families()
        for target in [target for pid in pids for target in _targets(pid, sig, children)]:
            try:
                os.kill(target, sig)
            except ProcessLookupError:  # its wrapper has reaped it
                continue

    def _reap(self) -> None:
        """Report the ranks that have ended."""
        while self.running:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == 0:
                return
            if pid == self.witness.pid and os.WIFSIGNALED(status):
                self.witness.pid = 0
            if pid not in self.running:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                self.link.send(marshal.dumps(("stopped", self.running[pid], os.WIFSTOPPED(status))))
            else:
                self._forward_reports()
                rank = self.running.pop(pid)
                self._close_liveness(rank)
                self.link.send(marshal.dumps(("exited", rank, os.waitstatus_to_exitcode(status))))

    def _close_liveness(self, rank: int) -> None:
        own = self.liveness[rank]
        if rank in self.secondary and len(self.running) + 1 < len(self.liveness):
            # `Job.is_lost` reads this mark, so that a slow starter blames only the first to go.
            self.liveness[rank] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.liveness[rank].bind(own.getsockname() + b"-secondary")
        self.poller.unregister(own)
        own.close()

    def _forward_reports(self) -> None:
        """Pass on what the ranks' `Job.report_*` sent."""
        for rank in self.running.values():
            try:
                while True:
                    report = self.liveness[rank].recv(PACKET_BYTES)
                    if report.startswith(b"lost"):
                        self.secondary.add(rank)
                    self.link.send(marshal.dumps(("report", rank, report)))
            except BlockingIOError:
                pass


def main() -> None:
    os.close(int(os.path.basename(__file__)))
    descriptor, *command = sys.argv[1:]
    link = socket.socket(fileno=int(descriptor))
    os.set_inheritable(link.fileno(), False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)  # until the last fork
    for sig in _HANDLED:  # the subreaper outlives signals meant for the job
        signal.signal(sig, lambda *_: None)
    subreaper = _Subreaper(link)
    try:
        subreaper.start(command)
        subreaper.watch()
    except (ConnectionError, EOFError):  # the launcher has gone
        pass
    finally:
        subreaper.witness.dismiss()
        _kill_descendants(subreaper.patience)
    if subreaper.will:
        os.execv(subreaper.will[0], subreaper.will)
    os._exit(0)  # the launcher is waiting, and there is nothing to finalise


if __name__ == "__main__":
    main()
