"""The ranks of a job of several launchers: this host's own, and news of the others.

Each launcher passes on its own ranks' events. So all supervise the whole job and come to the same
decisions, and each carries them out on its own host. None of them is needed by the rest.
"""

import signal
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

from distops.job import Job
from distops.launcher.events import Event, Exited, RankEvent, Vanished
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.node_link import Gone
from distops.launcher.nodes import Nodes
from distops.launcher.output import Sink
from distops.launcher.ranks import SILENCE_SECONDS, Ranks
from distops.launcher.resources import Place

_LOOK_SECONDS = 0.25  # between looks at whether the other launchers still answer


class _Asked(NamedTuple):
    """What `ranks` write from now on are new stacks."""

    ranks: list[int]


class NodeRanks(Ranks):
    """`layout` has each node's ranks, and `places` this one's. The options are `LocalRanks`'."""

    def __init__(
        self,
        command: Sequence[str],
        places: Sequence[Place],
        sink: Sink,
        nodes: Nodes,
        layout: Sequence[range],
        **options: Any,
    ) -> None:
        self.has_left = False
        self._nodes, self._layout, self._own = nodes, layout, layout[nodes.own]
        self._local = LocalRanks(
            command, places, lambda rank, *output: sink(self._own[rank], *output), **options
        )
        super().__init__(layout[-1].stop, self._local.nonce)
        self._resources.enter_context(self._local)
        self.watch(self._local.fileno(), self._hear_own)
        self.watch(nodes.link.descriptor, self._hear_others)
        self._later(0, self._hear_others)  # what came along with the last vote

    def send(self, message: bytes) -> None:
        self._local.send(message)

    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        ranks = self.running.intersection(ranks)
        self._local.signal(sig, [self._own.index(rank) for rank in ranks if rank in self._own])
        if sig == signal.SIGKILL:
            self._later(0, partial(self._write_off_silent, ranks, time.monotonic()))

    def pause_output(self, is_paused: bool) -> None:
        self._local.pause_output(is_paused)

    def ask_for_stacks(self, ranks: list[int]) -> None:
        # Another host's stacks may have come already, since its launcher asks by itself.
        if own := [rank for rank in ranks if rank in self._own and rank in self.running]:
            self._nodes.link.post(_Asked(own))
            super().ask_for_stacks(own)

    def leave(self) -> None:
        """Follow only this host's ranks from now on. The job goes on without them, if it can."""
        self.has_left = True
        self.running.intersection_update(self._own)
        self.unwatch(self._nodes.link.descriptor)

    def _hear_own(self) -> Iterator[Event]:
        for local in cast(list[RankEvent], self._local.poll(0)):
            event = local._replace(rank=self._own[local.rank])
            self._nodes.link.post(event)
            yield event

    def _hear_others(self) -> Iterator[Event]:
        for node, message in self._nodes.news():
            if isinstance(message, Gone):
                yield from self._write_off(node, "was lost with its host or its launcher")
            elif isinstance(message, _Asked):
                self._dumps |= dict.fromkeys(message.ranks, "")
            else:
                if isinstance(message, Exited):
                    self._show_exit(message.rank)
                yield cast(Event, message)

    def _show_exit(self, rank: int) -> None:
        """Or this host's ranks would wait until their timeout for `rank` to join."""
        if len(self.running) == self.size:  # later exits may only follow from the first
            mark = self._resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            with suppress(OSError):  # another launcher on this machine has bound it
                mark.bind(Job(self.nonce, rank, self.size).exit_socket(rank))

    def _write_off_silent(self, killed: set[int], killed_at: float) -> Iterator[Event]:
        """A killed rank may take long to go, as with much memory, while its launcher is well."""
        silence = time.monotonic() - max(killed_at, self._nodes.link.heard_at)
        if silence < self._nodes.patience(SILENCE_SECONDS):
            self._later(_LOOK_SECONDS, partial(self._write_off_silent, killed, killed_at))
            return
        for node, ranks in enumerate(self._layout):
            if node != self._nodes.own and (self.running & killed).intersection(ranks):
                self._nodes.lost.add(node)
                yield from self._write_off(node, "was given up, since its launcher did not answer")

    def _write_off(self, node: int, fate: str) -> Iterator[Event]:
        for rank in sorted(self.running.intersection(self._layout[node])):
            self._show_exit(rank)
            yield Vanished(rank, fate)
            yield Exited(rank, -signal.SIGKILL)  # as a subreaper does when its launcher has gone
