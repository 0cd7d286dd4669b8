"""Ranks under mpiexec, each beneath a `warden`, offering the pool what the launcher's do."""

import marshal
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from distops import job
from distops.cores import cpu_quota
from distops.credentials import is_same_user
from distops.launcher import channel, mpiexec, placement
from distops.launcher.events import Event, Exited, Message
from distops.launcher.output import STDERR, STDOUT, LinePipe, Sink
from distops.launcher.ranks import GRACE_SECONDS, Ranks
from distops.testing import warden

_CHECK_SECONDS = 0.05  # between looks at mpiexec and at signals that are due
_CLEAN_UP_SECONDS = 5.0  # for mpiexec to remove its files


class MpiRanks:
    """`size` workers. Closing kills what is left of them."""

    def __init__(self, size: int, sink: Sink, directory: Path) -> None:
        self.running = set(range(size))
        self._size = size
        self._sink = sink
        self._is_closing = False
        self._links: dict[int, socket.socket] = {}
        self._pipes: list[list[LinePipe]] = []
        self._channels: list[channel.LauncherEnd] = []
        self._far_ends: list[list[int]] = []
        self._signals: list[tuple[float, int]] = []  # when to send each to every rank
        words, variables = mpiexec.command(size)
        with ExitStack() as resources:
            self._resources = resources
            self._selector = self._resources.enter_context(selectors.DefaultSelector())
            for rank in range(size):
                self._open_streams(rank)
            address = f"distops-{job.new_nonce()}-wardens"
            listener = self._resources.enter_context(
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            )
            listener.bind("\0" + address)
            listener.listen(size)
            self._watch(listener, partial(self._admit, listener))
            # As the one rank of a job of ours, so that nothing beneath it outlives this process.
            self._mpiexec = Ranks(
                [*words, *channel.command_for(warden.__name__)],
                1,
                self._take_mpiexec_output,
                directory=directory,
                environment=variables | {warden.ADDRESS_VARIABLE: address},
            )
            self._resources.enter_context(self._mpiexec)
            self._resources = resources.pop_all()

    def _watch(self, source: socket.socket | int, handle: Callable[[], list[Event]]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def _open_streams(self, rank: int) -> None:
        far_ends: list[int] = []
        self._far_ends.append(far_ends)
        self._resources.callback(_close_all, far_ends)
        self._pipes.append([])
        for stream in (STDOUT, STDERR):
            near, far = os.pipe()
            self._resources.callback(os.close, near)
            far_ends.append(far)
            self._pipes[rank].append(pipe := LinePipe(rank, stream, near, self._sink))
            self._watch(near, partial(self._read_output, pipe))
        ours, theirs = socket.socketpair()
        far_ends.append(theirs.detach())
        self._channels.append(channel.LauncherEnd(self._resources.enter_context(ours)))
        self._watch(ours, partial(self._read_messages, rank))

    def _admit(self, listener: socket.socket) -> list[Event]:
        link = self._resources.enter_context(listener.accept()[0])
        if is_same_user(link) and (greeting := link.recv(warden.PACKET_BYTES)):
            rank = marshal.loads(greeting)
            shares = placement.shares(self._size, placement.usable_cores(), os.environ, cpu_quota())
            variables = shares[rank].variables | {"WORLD_SIZE": str(self._size)}
            variables |= dict.fromkeys(("DISTOPS_RANK", "RANK", "LOCAL_RANK"), str(rank))
            socket.send_fds(link, [marshal.dumps(variables)], self._far_ends[rank])
            _close_all(self._far_ends[rank])
            self._links[rank] = link
            self._watch(link, partial(self._hear_warden, rank))
        return []

    def _take_mpiexec_output(self, _: int, stream: int, lines: bytes) -> None:
        if not self._is_closing:  # by then it would only complain of ranks that we ended
            self._sink(0, STDERR, lines)

    def _read_output(self, pipe: LinePipe) -> list[Event]:
        pipe.read()
        if pipe.ended:
            self._selector.unregister(pipe.descriptor)
        return []

    def _read_messages(self, rank: int) -> list[Event]:
        if (end := self._channels[rank]).ended:
            return []
        bodies = end.read()
        if end.ended:
            self._selector.unregister(end.socket)
        return [Message(rank, body) for body in bodies]

    def _hear_warden(self, rank: int) -> list[Event]:
        self._selector.unregister(self._links[rank])
        with suppress(ConnectionError):
            if status := self._links[rank].recv(warden.PACKET_BYTES):
                return self._end(rank, marshal.loads(status))
        return []  # mpiexec is ending the job, and its status will be the rank's

    def _end(self, rank: int, status: int) -> list[Event]:
        self.running.remove(rank)
        self.flush_output(rank)
        return [*self._read_messages(rank), Exited(rank, status)]

    def send(self, message: bytes) -> None:
        """Send `message` to every rank. What does not fit at once goes during `poll`."""
        for end in self._channels:
            end.queue(message)
            end.write()

    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        for rank in self._links.keys() & ranks:
            with suppress(ConnectionError):
                self._links[rank].send(marshal.dumps(int(sig)), socket.MSG_NOSIGNAL)

    def stop(self, first: int | None = None) -> None:
        """Send the signal `first`, then SIGTERM and SIGKILL, each after a time of grace."""
        if first is not None:
            self.signal(first, self.running)
        for step, sig in enumerate((signal.SIGTERM, signal.SIGKILL), start=1):
            self._signals.append((time.monotonic() + step * GRACE_SECONDS, sig))

    def flush_output(self, rank: int) -> None:
        for pipe in self._pipes[rank]:
            pipe.flush()

    def poll(self, seconds: float) -> list[Event]:
        """Wait at most `seconds` for something to happen, and pass output to the sink."""
        while self._signals and min(self._signals)[0] <= time.monotonic():
            self._signals.remove(due := min(self._signals))
            self.signal(due[1], self.running)
        for end in self._channels:
            end.write()
        ends = [event for event in self._mpiexec.poll(0) if isinstance(event, Exited)]
        ready = self._selector.select(min(seconds, _CHECK_SECONDS))
        events = [event for key, _ in ready for event in key.data()]
        for _, status in ends:
            events += [event for rank in sorted(self.running) for event in self._end(rank, status)]
        return events

    def close(self) -> None:
        with self._resources:
            self._is_closing = True
            for link in self._links.values():
                link.shutdown(socket.SHUT_RDWR)
            deadline = time.monotonic() + _CLEAN_UP_SECONDS
            while self._mpiexec.running and (left := deadline - time.monotonic()) > 0:
                self._mpiexec.poll(left)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
