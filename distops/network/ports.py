"""The names of a network's inputs, or of its outputs."""

from collections import Counter, defaultdict
from collections.abc import Sequence


class Ports:
    """Tensors, each under a given name or under its own, which may change.

    Two may share a name for a while, as when names are swapped.
    """

    def __init__(self, role: str, own_names: Sequence[str]) -> None:
        self._role, self._own_names = role, own_names
        self._entries: list[tuple[int, str | None]] = []
        self._under_own_name: set[int] = set()
        self._holders: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._shared: dict[str, None] = {}  # the names with several holders

    def __len__(self) -> int:
        return len(self._entries)

    def check_free(self, name: str, tensor: int) -> None:
        """Raise ValueError unless all names would differ once `tensor` has this one."""
        self._check_distinct()
        if (holders := self._holders.get(name)) and tensor not in holders:
            raise self._clash(name)

    def add(self, tensor: int, name: str | None = None) -> None:
        self._entries.append((tensor, name))
        if name is not None:
            self._count(name, tensor, 1)
        elif tensor not in self._under_own_name:
            self._under_own_name.add(tensor)
            self._count(self._own_names[tensor], tensor, 1)

    def renamed(self, tensor: int, old: str) -> None:
        if tensor in self._under_own_name:
            self._count(old, tensor, -1)
            self._count(self._own_names[tensor], tensor, 1)

    def by_name(self) -> dict[str, int]:
        """Return the tensors by their names, which must differ."""
        self._check_distinct()
        return {name or self._own_names[tensor]: tensor for tensor, name in self._entries}

    def _count(self, name: str, tensor: int, change: int) -> None:
        holders = self._holders[name]
        holders[tensor] += change
        if not holders[tensor]:
            del holders[tensor]
        if len(holders) > 1:
            self._shared[name] = None
        else:
            self._shared.pop(name, None)

    def _check_distinct(self) -> None:
        if self._shared:
            raise self._clash(next(iter(self._shared)))

    def _clash(self, name: str) -> ValueError:
        return ValueError(f"two {self._role} are named {name!r}. Give each a name of its own.")
