"""How ranks find each other through PyTorch's store. Anybody may write there, so all is JSON."""

import hmac
import itertools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from distops import job
from distops.errors import BackendUnavailable, name_ranks
from distops.system import host
from distops.transport import failures
from distops.transport.fabric import addresses, token
from distops.transport.fabric.control import Card, FabricControl
from distops.waits import watch

_PAUSE_SECONDS = 0.002  # between looks at the store, whose own waits ignore Ctrl-C
_LONGEST_SECONDS = 10**6  # that PyTorch takes for a timeout


def served_at(address: str, timeout: float) -> Any:
    import torch.distributed as dist

    patience = timedelta(seconds=min(timeout, _LONGEST_SECONDS))
    return dist.PrefixStore("distops", dist.TCPStore(*addresses.split(address), timeout=patience))


class StoreMeeting:
    """All ranks make one. It gives a fresh `key`, and the ranks that are not on rank 0's host.

    A store outlives a destroyed group and a restarted job, and PyTorch uses the same prefix again.
    So a rank believes only entries whose name holds a nonce of this very meeting.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._others = store, rank, size, range(1, size)
        self._timeout, self._start = timeout, time.monotonic()
        self._rounds = itertools.count()
        self._answered: set[str] = set()
        if rank == 0:
            self.key = job.new_nonce()
        else:
            store.set(f"here/{rank}", nonce := job.new_nonce())
            self.key = self._read(f"{nonce}/key", [0])
        hosts = self._gather(host.identity())
        self.elsewhere = [rank for rank, each in enumerate(hosts) if each != hosts[0]]

    def connect(self) -> FabricControl:
        """Return the engine between the hosts. The caller must `release` it."""
        secret = self._agree_on_token()
        ips = self._together(self._own_ip)
        ip, far = ips[self._rank], [each for each in ips if not addresses.is_loopback(each)]
        if far and addresses.is_loopback(ip):  # as where the store's own host calls it localhost
            ip = addresses.own(far[0])
        made: list[FabricControl] = []
        with ExitStack() as stack:

            def start() -> tuple[list[Any], str]:
                made.append(control := FabricControl(self._rank, self._size, ip, lambda: secret))
                stack.callback(control.release)
                card = [ip, control.card.port, control.card.challenge.hex()]
                return card, self._sign(secret, self._rank, card)

            cards, proofs = zip(*self._together(start), strict=True)
            # Or whoever can write to the store could have the ranks' connections pass through it.
            if proofs != tuple(self._sign(secret, rank, cards[rank]) for rank in range(self._size)):
                raise BackendUnavailable(
                    "the ranks' addresses in PyTorch's store are not those that they wrote. Check "
                    "who else can reach that store."
                )
            made[0].cards = [Card(at, port, bytes.fromhex(text)) for at, port, text in cards]
            stack.pop_all()
        return made[0]

    def dismiss(self) -> None:
        """Keep rank 0, which may serve the store, until the others have read the outcome."""
        if self._rank:
            self._store.set(f"{self.key}/told/{self._rank}", "")
        else:
            self._await(lambda rank: self._store.check([f"{self.key}/told/{rank}"]))

    def _sign(self, secret: bytes, *facts: object) -> str:
        return hmac.digest(secret, json.dumps([self.key, *facts]).encode(), "sha256").hex()

    def _own_ip(self) -> str:
        server = getattr(getattr(self._store, "_underlying_non_prefix_store", None), "host", None)
        return addresses.own(server and addresses.resolve(server))

    def _agree_on_token(self) -> bytes:
        own = given = token.given()
        with suppress(BackendUnavailable):
            own = token.find()
        mark = own and self._sign(own, "mark")
        marks, are_given = zip(*self._gather((mark, bool(given))), strict=True)
        if own and set(marks) == {mark}:
            return own
        if given or any(are_given):  # who has set one does not want the store's
            self.dismiss()
            others = [rank for rank, each in enumerate(marks) if each != marks[0]] or [self._rank]
            raise BackendUnavailable(
                f"rank 0 has another token than {name_ranks(others)}. Set {token.VARIABLE} to the "
                "same secret on all hosts."
            )
        return str(self._gather(token.new() if self._rank == 0 else None)[0]).encode()

    def _together(self, step: Callable[[], Any]) -> list[Any]:
        """Return what `step` gave on each rank, or raise on all why it failed on the first."""
        own: tuple[Any, str | None]
        try:
            own = step(), None
        except (BackendUnavailable, OSError) as error:
            own = None, str(error)
        results, problems = zip(*self._gather(own), strict=True)
        if failed := [rank for rank, problem in enumerate(problems) if problem]:
            self.dismiss()
            raise BackendUnavailable(
                f"rank 0 shares no host (or network namespace) with {name_ranks(self.elsewhere)}, "
                f"and on {name_ranks(failed)}, {problems[failed[0]]}"
            )
        return list(results)

    def _gather(self, note: Any) -> list[Any]:
        store, name = self._store, f"{self.key}/{next(self._rounds)}"
        if self._rank:
            store.set(f"{name}/{self._rank}", json.dumps(note))
        else:
            self._await(partial(self._has_written, name))
            theirs = (json.loads(store.get(f"{name}/{rank}")) for rank in self._others)
            store.set(name, json.dumps([note, *theirs]))
        return list(json.loads(self._read(name, [])))

    def _has_written(self, name: str, rank: int) -> bool:
        """A rank that has yet to learn the key is told it."""
        if self._store.check([f"here/{rank}"]):
            nonce = self._store.get(f"here/{rank}").decode()
            if nonce not in self._answered:
                self._answered.add(nonce)
                self._store.set(f"{nonce}/key", self.key)
        return bool(self._store.check([f"{name}/{rank}"]))

    def _read(self, name: str, blamed: list[int]) -> str:
        while not self._store.check([name]):
            self._pause(blamed)
        return str(self._store.get(name).decode())

    def _await(self, has_come: Callable[[int], object]) -> None:
        ranks: Sequence[int] = self._others
        while ranks := [rank for rank in ranks if not has_come(rank)]:
            self._pause(ranks)

    def _pause(self, blamed: Sequence[int]) -> None:
        if time.monotonic() > self._start + self._timeout:
            raise failures.timed_out(blamed, self._timeout)
        watch.tick_since(self._start, self._timeout)
        time.sleep(_PAUSE_SECONDS)
