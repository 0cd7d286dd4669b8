"""The specs of a graph's tensors while it is edited, as far as they need no communicator."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distops.network.order import Order
from distops.network.spec import Spec

if TYPE_CHECKING:
    from distops.network.graph import Node


@dataclass(frozen=True)
class Fault:
    """Why a tensor has no spec: the error of a layer, its own or an earlier one."""

    node: int
    message: str


class Previews:
    """Specs that are kept until an edit changes them.

    An edit only marks its node. Reading a spec first visits the marked nodes that are not after it
    in the graph's order. Each is inferred again, and marks its readers only if its specs differ, so
    an edit costs as much as it changes. Nobody may ever read those specs, though, so that work is
    paid from a credit, which the inference that was asked for earns. Without credit a marked node
    is forgotten instead, and inferred when it is needed.
    """

    def __init__(self, nodes: Sequence["Node"], makers: Mapping[int, int], order: Order) -> None:
        # Not the graph itself: a cycle of references would keep a dropped network's weights.
        self._nodes, self._makers, self._order = nodes, makers, order
        self._specs: dict[int, Spec | Fault] = {}
        self._users: defaultdict[int, set[int]] = defaultdict(set)  # the nodes inferred from each
        self._credit = 0

    def get(self, tensor: int) -> Spec | Fault:
        if (maker := self._makers.get(tensor)) is not None:
            for index in self._order.marked.up_to(maker):
                self._visit(index)
            if tensor not in self._specs:
                for index in self._order.with_feeders([maker], self._is_kept):
                    self._infer(index)
                    self._credit += self._cost(index)
        return self._specs[tensor]

    def put(self, tensor: int, spec: Spec | Fault) -> None:
        if self._specs.get(tensor) != spec:
            self._forget(tensor)
            self._specs[tensor] = spec

    def added(self, index: int) -> None:
        """A new node's specs are wanted at once, to compare with those that it may replace."""
        self._credit += self._cost(index)
        self._try_to_infer(index)

    def changed(self, index: int) -> None:
        if self._is_kept(index):
            self._order.marked.add(index)

    def rewired(self, index: int, old: int, new: int) -> None:
        """A node may have thousands of inputs, so one that is like the old one marks nothing."""
        self._users[new].add(index)
        if new not in self._specs or self._specs[new] != self._specs.get(old):
            self.changed(index)

    def _visit(self, index: int) -> None:
        if self._credit > 0:
            self._credit -= self._cost(index)
            if self._try_to_infer(index):
                return
        for tensor in self._nodes[index].outputs:
            self._forget(tensor)

    def _try_to_infer(self, index: int) -> bool:
        if all(tensor in self._specs for tensor in self._nodes[index].inputs):
            with suppress(Exception):  # it comes again for whoever asks for these specs
                self._infer(index)
                return True
        return False

    def _infer(self, index: int) -> None:
        node = self._nodes[index]
        for tensor in node.inputs:
            self._users[tensor].add(index)
        for tensor, spec in self._outputs(index).items():
            self.put(tensor, spec)

    def _outputs(self, index: int) -> dict[int, Spec] | dict[int, Fault]:
        node, specs = self._nodes[index], {}
        for tensor in node.inputs:
            if isinstance(spec := self._specs[tensor], Fault):
                return dict.fromkeys(node.outputs, spec)
            specs[tensor] = spec
        try:
            return node.infer(specs)
        except (ValueError, TypeError) as error:
            return dict.fromkeys(node.outputs, Fault(index, str(error)))

    def _forget(self, tensor: int) -> None:
        for index in self._users.pop(tensor, ()):
            self.changed(index)
        self._specs.pop(tensor, None)

    def _is_kept(self, index: int) -> bool:
        return self._nodes[index].outputs[-1] in self._specs

    def _cost(self, index: int) -> int:
        return 1 + len(self._nodes[index].inputs)
