"""Which layers feed which, and an order of them that is kept up as they are rewired."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import cycle

_END = -1  # of the list, both before its first node and after its last
_GAP = 1 << 64  # between the labels of nodes that are appended


class Worklist:
    """Nodes to visit in the order of their labels, which may change meanwhile."""

    def __init__(self, labels: Mapping[int, int]) -> None:
        self._labels = labels
        self._nodes: set[int] = set()
        self._heap: list[tuple[int, int]] = []  # also has labels and nodes that are out of date

    def add(self, node: int) -> None:
        if node not in self._nodes:
            self._nodes.add(node)
            self.relabelled(node)

    def relabelled(self, node: int) -> None:
        if node in self._nodes:
            heappush(self._heap, (self._labels[node], node))

    def up_to(self, last: int) -> Iterator[int]:
        """Yield those that are not after `last`. Each stays until the next is asked for."""
        while self._heap and self._heap[0][0] <= self._labels[last]:
            label, node = self._heap[0]
            if node in self._nodes and label == self._labels[node]:
                yield node
                self._nodes.remove(node)
            else:
                heappop(self._heap)


class Order:
    """A topological order of the nodes 0, 1, ..., as a linked list whose labels increase.

    An edge that runs forwards cannot close a cycle, and costs nothing. For one that runs backwards,
    only nodes between its ends are searched, from both ends in turn, and the side that is
    exhausted first moves past the other end.
    """

    def __init__(self) -> None:
        self.labels = {_END: 0}
        self.marked = Worklist(self.labels)
        self._next, self._previous = {_END: _END}, {_END: _END}
        self._feeders: list[Counter[int]] = []  # by node; an edge may be there several times
        self._readers: list[Counter[int]] = []

    def add(self, feeders: Sequence[int]) -> None:
        """Add a node as early as it can be, so that it is before whatever it may replace."""
        node = len(self._feeders)
        self._feeders.append(Counter(feeders))
        self._readers.append(Counter())
        for feeder in feeders:
            self._readers[feeder][node] += 1
        self._insert(node, max(feeders, key=self.labels.__getitem__, default=_END))

    def connect(self, feeder: int, reader: int) -> bool:
        """Add an edge and return True, unless it would close a cycle."""
        if self.labels[feeder] >= self.labels[reader] and not self._put_before(feeder, reader):
            return False
        self._feeders[reader][feeder] += 1
        self._readers[feeder][reader] += 1
        return True

    def disconnect(self, feeder: int, reader: int) -> None:
        for edges, node in (self._feeders[reader], feeder), (self._readers[feeder], reader):
            edges[node] -= 1
            if not edges[node]:
                del edges[node]

    def with_feeders(self, nodes: Iterable[int], is_given: Callable[[int], bool]) -> list[int]:
        """Return `nodes` in their own order, but each after all that feed it and are not given."""
        ordered: dict[int, None] = {}
        waiting = list(nodes)[::-1]  # no recursion, since networks can be deep
        while waiting:
            node = waiting[-1]
            feeders = () if node in ordered else self._feeders[node]
            if missing := [each for each in feeders if not (each in ordered or is_given(each))]:
                waiting += sorted(missing, reverse=True)
            else:
                ordered[waiting.pop()] = None
        return list(ordered)

    def _put_before(self, feeder: int, reader: int) -> bool:
        """Return False, with nothing moved, if `reader` leads to `feeder`."""
        low, high = self.labels[reader], self.labels[feeder]
        upstream, downstream = {feeder}, {reader}
        searches = (
            (upstream, self._search(upstream, self._feeders, low, high)),
            (downstream, self._search(downstream, self._readers, low, high)),
        )
        for found, search in cycle(searches):
            if reader in upstream or feeder in downstream:
                return False
            if not next(search, False):
                self._move(found, self._previous[reader] if found is upstream else feeder)
                break
        return True

    def _search(
        self, found: set[int], edges: Sequence[Counter[int]], low: int, high: int
    ) -> Iterator[bool]:
        """Extend `found` along `edges` to nodes with labels in a range, an edge at a time."""
        waiting = list(found)
        while waiting:
            for node in edges[waiting.pop()]:
                if node not in found and low <= self.labels[node] <= high:
                    found.add(node)
                    waiting.append(node)
                yield True

    def _move(self, nodes: Iterable[int], after: int) -> None:
        for node in sorted(nodes, key=self.labels.__getitem__):
            self._link(self._previous[node], self._next[node])
            self._insert(node, after)
            after = node

    def _insert(self, node: int, after: int) -> None:
        """Spread out the fewest next nodes, n, whose labels span more than n squared.

        That is Dietz and Sleator's rule, which relabels O(log n) nodes for an insertion on average.
        """
        spread, beyond, base = [node], self._next[after], self.labels[after]
        self._link(after, node)
        self._link(node, beyond)
        while beyond != _END and self.labels[beyond] - base <= (len(spread) + 1) ** 2:
            spread.append(beyond)
            beyond = self._next[beyond]
        gap = _GAP if beyond == _END else (self.labels[beyond] - base) // (len(spread) + 1)
        for at, each in enumerate(spread, 1):
            self.labels[each] = base + at * gap
            self.marked.relabelled(each)

    def _link(self, first: int, second: int) -> None:
        self._next[first], self._previous[second] = second, first
