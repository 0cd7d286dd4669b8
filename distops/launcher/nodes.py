"""The launchers of one job, as each of them sees the others."""

import select
import time
from typing import Any, NamedTuple

from distops.launcher.node_link import Gone, Link


class _Vote(NamedTuple):
    value: object


class Nodes:
    """Votes divide the messages into stages, so that no attempt hears those of another."""

    def __init__(self, address: str, node: int, count: int) -> None:
        self.link = Link(address, node, count)
        self.own, self.count = node, count
        self.lost: set[int] = set()
        self._votes: dict[int, Any] = {}
        self._early: list[tuple[int, object]] = []  # of the next stage

    def news(self) -> list[tuple[int, object]]:
        """Return the messages of this stage that have come, each with its node."""
        news, messages, self._early = [], self._early + self.link.take(), []
        for node, message in messages:
            if node in self._votes:
                self._early.append((node, message))
            elif isinstance(message, _Vote):
                self._votes[node] = message.value
            elif node not in self.lost:
                news.append((node, message))
                if isinstance(message, Gone):
                    self.lost.add(node)
        return news

    def vote(self, value: object, seconds: float) -> dict[int, Any]:
        """End the stage, and return each node's value. One that takes longer is lost."""
        self.link.post(_Vote(value))
        self._votes[self.own], deadline = value, time.monotonic() + seconds
        self.news()
        while absent := set(range(self.count)) - self.lost - self._votes.keys():
            if not select.select([self.link.descriptor], [], [], _until(deadline))[0]:
                self.lost |= absent
            self.news()
        votes, self._votes = self._votes, {}
        return dict(sorted(votes.items()))


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
