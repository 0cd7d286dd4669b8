"""A job's processes, seen from the launcher: start them, hear from them, stop them."""

import marshal
import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from distops import job
from distops.cores import cpu_quota
from distops.errors import DistopsError
from distops.launcher import channel, notes, placement
from distops.launcher.events import Aborted, Event, Exited, Late, Lost, Message, Raised, Recovered
from distops.launcher.output import STDERR, STDOUT, LinePipe, Pipe, Sink

GRACE_SECONDS = 1.0

_KEEPER = os.path.join(os.path.dirname(__file__), "keeper.py")
_PACKET_BYTES = 1 << 16
_DESCRIPTORS_PER_RANK = 8  # both ends of three pipes and a channel
_LONGEST_WAIT_SECONDS = 3600.0  # epoll refuses very long ones

_Schedule = list[tuple[float, int, list[int]]]  # seconds from now, signal and ranks


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + len(os.listdir("/proc/self/fd")) + 16
    if needed > hard:
        raise DistopsError(
            f"this job needs {needed} open files and the limit is {hard}. "
            "Use fewer ranks, or raise `ulimit -Hn`."
        )
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _pipe(ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    near, far = os.pipe()
    ours.callback(os.close, near)
    theirs.callback(os.close, far)
    return near, far


class Ranks:
    """`size` processes that run `command`. Closing kills what is left of them.

    `with_notes` is for a Python command: it gives `Raised` events and stacks. `placed=False` is
    for a command that starts ranks of its own: it gets no place in a job and no share of the cores.
    """

    def __init__(
        self,
        command: Sequence[str],
        size: int,
        sink: Sink,
        *,
        channels: bool = False,
        stdin: bool = False,
        whole_lines: bool = True,
        with_notes: bool = False,
        placed: bool = True,
        directory: str | os.PathLike[str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.size = size
        self.running = set(range(size))
        self.stopped: set[int] = set()  # by a signal such as SIGSTOP
        self._fell_back = False  # the keeper has met the time limit by itself
        self._pipe_type = LinePipe if whole_lines else Pipe
        self._pipes: list[list[Pipe]] = []
        self._notes: list[notes.NotePipe] = []
        self._channels: list[channel.LauncherEnd] = []
        # Unbuffered, so that output is live and a crash loses none.
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **(environment or {})}
        _allow_descriptors(size * _DESCRIPTORS_PER_RANK)
        with ExitStack() as ours, ExitStack() as theirs:
            self._selector = ours.enter_context(selectors.DefaultSelector())
            self._link, far_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._link).setblocking(True)
            theirs.enter_context(far_link).setblocking(True)
            self._selector.register(self._link, selectors.EVENT_READ)
            far_ends = [self._connect(rank, sink, channels, ours, theirs) for rank in range(size)]
            if with_notes:
                environment |= notes.variables(environment)
                for rank, ends in enumerate(far_ends):
                    near, ends[notes.DESCRIPTOR] = _pipe(ours, theirs)
                    self._notes.append(notes.NotePipe(rank, near))
                    self._selector.register(near, selectors.EVENT_READ, self._notes[rank])
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(far_link.fileno()), str(size), *command],
                stdin=None if stdin else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=directory,
                env=environment,
                pass_fds=[far_link.fileno(), *(fd for ends in far_ends for fd in ends.values())],
                # Not only a process group: a background group may not read the terminal.
                start_new_session=True,
            )
            ours.callback(self._end_keeper)
            theirs.close()
            nonce = job.new_nonce()
            shares = placement.shares(size, placement.usable_cores(), environment, cpu_quota())
            for rank, (share, ends) in enumerate(zip(shares, far_ends, strict=True)):
                place = job.Job(nonce, rank, size)
                variables = place.environment() | share.variables
                variables |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
                plan = (variables, share.cores) if placed else ({}, [])
                self._link.send(marshal.dumps((place.beacon(rank), *plan, ends)))
            self._resources = ours.pop_all()

    def _connect(
        self, rank: int, sink: Sink, with_channel: bool, ours: ExitStack, theirs: ExitStack
    ) -> dict[int, int]:
        """Open a rank's streams, and return its ends by the numbers that they take there."""
        far_ends = {}
        self._pipes.append([])
        for stream in (STDOUT, STDERR):
            descriptor, far_ends[stream] = _pipe(ours, theirs)
            pipe = self._pipe_type(rank, stream, descriptor, sink)
            self._pipes[rank].append(pipe)
            self._selector.register(descriptor, selectors.EVENT_READ, pipe)
        if with_channel:
            near, far = socket.socketpair()
            self._channels.append(channel.LauncherEnd(ours.enter_context(near)))
            far_ends[channel.DESCRIPTOR] = theirs.enter_context(far).fileno()
            self._selector.register(near, selectors.EVENT_READ, rank)
        return far_ends

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def _end_keeper(self) -> None:
        self._link.shutdown(socket.SHUT_RDWR)
        self._keeper.wait()

    def send(self, message: bytes) -> None:
        """Send `message` to every rank. What does not fit at once goes during `poll`."""
        for end in self._channels:
            if not end.ended:
                end.queue(message)
                end.write()
                self._watch(end)

    def stop(self, first: int | None = None, delay: float = 0.0) -> None:
        """Send the signal `first`, then SIGTERM and SIGKILL, each after a time of grace."""
        self._schedule(([], []))  # in place of the fallback
        self._schedule(self._stop_schedule(first, delay))

    def set_fallback(self, stacks_at: float, stop_at: float, after_failure: float) -> None:
        """Have the keeper stop the job by itself unless `stop` is called first.

        This process cannot while it waits for a reader of its output. Times are seconds from now,
        or from the first exit that is not with 0.
        """
        stacks = [(stacks_at, int(notes.STACK_SIGNAL), list(range(self.size)))]
        at_limit = stacks + self._stop_schedule(signal.SIGTERM, stop_at)
        self._schedule((at_limit, self._stop_schedule(signal.SIGTERM, after_failure)))

    def is_behind(self) -> bool:
        """Tell whether `poll` has yet to give events from before any fallback at the time limit."""
        return not self._fell_back and any(key.data is None for key, _ in self._selector.select(0))

    def _stop_schedule(self, first: int | None, delay: float) -> _Schedule:
        steps = [0 if first is None else int(first), int(signal.SIGTERM), int(signal.SIGKILL)]
        if first == signal.SIGTERM:
            del steps[0]
        everyone = list(range(self.size))
        return [
            (delay + step * GRACE_SECONDS, sig, everyone) for step, sig in enumerate(steps) if sig
        ]

    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        self._schedule([(0.0, int(sig), list(ranks))])

    def ask_for_stacks(self, ranks: Sequence[int]) -> None:
        """Have `ranks` write their Python stacks, which `dump` returns after a little `poll`."""
        if self._notes and not self._fell_back:
            for rank in self.running.intersection(ranks):
                self._notes[rank].dump = ""
            self.signal(notes.STACK_SIGNAL, ranks)

    def dump(self, rank: int) -> str:
        """Return the stacks that `rank` wrote when it was last asked, or as it crashed."""
        return self._notes[rank].dump if self._notes else ""

    def _schedule(self, schedule: _Schedule | tuple[_Schedule, _Schedule]) -> None:
        with suppress(OSError):  # they have ended already
            self._link.send(marshal.dumps(schedule), socket.MSG_NOSIGNAL)

    def poll(self, seconds: float) -> list[Event]:
        """Wait at most `seconds` for something to happen, and pass output to the sink.

        A rank's `Exited` comes after all of its messages and output.
        """
        events: list[Event] = []
        for key, _ in self._selector.select(min(seconds, _LONGEST_WAIT_SECONDS)):
            if key.data is None:
                events += self._hear_keeper()
            elif isinstance(key.data, notes.NotePipe):
                events += self._read_notes(key.data)
                if key.data.ended:
                    self._selector.unregister(key.fd)
            elif isinstance(key.data, Pipe):
                key.data.read()
                if key.data.ended:
                    self._selector.unregister(key.fd)
            else:
                events += self._exchange(key.data)
        return events

    def flush_output(self, rank: int) -> None:
        """Pass on all that `rank` has printed so far."""
        for pipe in self._pipes[rank]:
            pipe.flush()

    def _read_notes(self, pipe: notes.NotePipe) -> list[Event]:
        return [Raised(pipe.rank, traceback) for traceback in pipe.read()]

    def _exchange(self, rank: int) -> list[Event]:
        if not self._channels or (end := self._channels[rank]).ended:
            return []
        end.write()
        messages = end.read()
        self._watch(end)
        return [Message(rank, body) for body in messages]

    def _watch(self, end: channel.LauncherEnd) -> None:
        if end.ended:
            self._selector.unregister(end.socket)
        else:
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if end.unsent else 0)
            self._selector.modify(end.socket, wanted, self._selector.get_key(end.socket).data)

    def _hear_keeper(self) -> list[Event]:
        try:
            packet = self._link.recv(_PACKET_BYTES)
        except ConnectionResetError:  # it left a late `stop` unread; its reports are still queued
            return []
        if not packet:
            self._selector.unregister(self._link)
            # Ranks that are left were killed by the kernel along with their keeper.
            return [event for rank in sorted(self.running) for event in self._end(rank, -9)]
        kind, rank, detail = marshal.loads(packet)
        if kind == "exited":
            return self._end(rank, detail)
        if kind == "fallback":
            self._fell_back = True
            return []
        if kind == "stopped":
            (self.stopped.add if detail else self.stopped.discard)(rank)
            return []
        word, *words = detail.split()
        numbers = list(map(int, words))
        match word:
            case b"lost":
                return [Lost(rank, numbers)]
            case b"late":
                return [Late(rank, numbers)]
            case b"abort":
                return [Aborted(rank, *numbers)]
        return [Recovered(rank)]

    def _end(self, rank: int, status: int) -> list[Event]:
        self.running.remove(rank)
        self.flush_output(rank)
        raised = self._read_notes(self._notes[rank]) if self._notes else []
        return [*raised, *self._exchange(rank), Exited(rank, status)]
