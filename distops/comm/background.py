"""Submitted calls. One lane runs the collectives in order, and another waits for transfers."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from distops._core import Gate
from distops.comm.callsite import call_site, submitted_at
from distops.comm.intercept import unwrap
from distops.comm.lane import Lane
from distops.comm.letters import Transfer
from distops.comm.streams import Selection, adopted, move_to
from distops.comm.transfers import Transfers
from distops.errors import DistopsError, in_call

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_STOP_SECONDS = 1.0  # for a lane to notice that its transport is broken


# The signatures of the Communicator's methods, giving the arguments of a Transfer.
def send(x: Any, dst: Any, *, tag: Any = 0) -> tuple[Any, ...]:
    return x, dst, None, tag, None


def recv(src: Any, *, tag: Any = 0, out: Any = None) -> tuple[Any, ...]:
    return None, None, src, tag, out


def sendrecv(x: Any, dst: Any, src: Any, *, tag: Any = 0, out: Any = None) -> tuple[Any, ...]:
    return x, dst, src, tag, out


_TRANSFERS: dict[str, Callable[..., Any]] = {"send": send, "recv": recv, "sendrecv": sendrecv}


def second_thread() -> DistopsError:
    return DistopsError(
        "another thread is inside a collective of this communicator, or a run of one of its "
        "engines. Give each thread a communicator of its own, with group()."
    )


class _Turn:
    """Whose the gate is: the thread's that is inside an engine's run, or else the lane's."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.runner = self._lane = 0

    def note_lane(self, thread: int) -> None:
        self._lane = thread
        self._gate.reserved_for = self.runner or thread

    def hold(self, run: Callable[[], T], name: str, rank: int) -> T:
        thread = threading.get_ident()
        if self.runner or not self._gate.enter():
            raise in_call(second_thread(), name, rank)
        try:
            self.runner = self._gate.reserved_for = thread
            self._gate.leave()
            return run()
        finally:
            self._gate.reserved_for, self.runner = self._lane, 0


class Background:
    def __init__(self, gate: Gate, attribute: Callable[[Exception, str], None]) -> None:
        self._attribute = attribute
        self.turn = _Turn(gate)
        self._collectives = Lane("distops collectives", self.turn.note_lane)
        self._transfers = Lane("distops transfers")
        self._unfinished: set[Future[Any]] = set()
        self._waits: OrderedDict[int, Callable[[], None]] = OrderedDict()  # by id of the future

    def submit(
        self, comm: object, transfers: Transfers, method: Any, args: Any, kwargs: Any
    ) -> Future[Any]:
        from concurrent.futures import Future  # with logging, it would slow every start

        bound = unwrap(method)
        if not isinstance(bound, MethodType):
            raise TypeError(
                f"method is {method!r}. Pass a bound method and then its arguments, as in "
                "comm.submit(comm.allreduce, x)."
            )
        if isinstance(bound.__self__, type(comm)) and bound.__self__ is not comm:
            raise ValueError(
                f"method is {bound.__name__} of another communicator. Use that one's submit."
            )
        transfers.check_threads()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # the peers count on the call
        self._unfinished.add(future)
        if bound.__self__ is comm and bound.__name__ in _TRANSFERS:
            self._start_transfer(future, transfers, bound.__name__, args, kwargs)
            return future
        call = partial(method, *args, **kwargs)
        job = partial(self._run_collective, future, call, call_site(), Selection.of_this_thread())
        # An engine that was built on another communicator takes its turn there too.
        other = getattr(bound.__self__, "_takes_turns_in", None)
        if isinstance(other, Background) and other is not self:
            other._unfinished.add(future)
            future.add_done_callback(other._unfinished.discard)
            self._collectives.add_in_order_of(other._collectives, job)
        else:
            self._collectives.add(job)
        return future

    def has_collectives(self) -> bool:
        return self._collectives.is_busy()

    def finish_collectives(self) -> None:
        if self.turn.runner != threading.get_ident():  # inside a run, they came later than it
            self._collectives.finish()

    def finish(self) -> None:
        # A callback on one lane may submit to the other.
        while self._collectives.is_busy() or self._transfers.is_busy():
            self._collectives.finish()
            self._transfers.finish()

    def stop(self, break_transport: Callable[[], None]) -> None:
        lanes = self._collectives, self._transfers
        if self._unfinished and any(lane.is_busy() for lane in lanes):
            break_transport()
        for lane in lanes:
            lane.finish(_STOP_SECONDS)
            lane.retire()

    def _run_collective(
        self,
        future: Future[Any],
        call: Callable[[], Any],
        site: str,
        selection: Selection | None,
        end_other_turn: Callable[[], None] = lambda: None,
    ) -> None:
        submitted_at.set(site)
        try:
            move_to(selection)
            with adopted(selection):
                result = call()
        except BaseException as error:
            end_other_turn()
            self._settle(future, future.set_exception, error)
        else:
            end_other_turn()
            self._settle(future, future.set_result, result)

    def _start_transfer(
        self, future: Future[Any], transfers: Transfers, name: str, args: Any, kwargs: Any
    ) -> None:
        """It starts in the caller's thread, which gives it its place among the blocking ones."""

        def fail(error: Exception) -> None:
            self._attribute(error, name)
            self._settle(future, future.set_exception, error)

        def deliver() -> None:
            transfer.then = None  # a cycle, which would keep the arrays alive
            try:
                result = transfer.result()
            except Exception as error:
                fail(error)
            else:
                self._settle(future, future.set_result, result)

        def see_through() -> None:
            try:
                move_to(transfer.selection)
                transfers.wait(name, transfer)
            except Exception as error:
                fail(error)

        try:
            transfer = Transfer(transfers.size, transfers.gpus, *_TRANSFERS[name](*args, **kwargs))
            transfer.then = deliver
            transfers.start(transfer)
        except Exception as error:
            fail(error)
        else:
            self._waits[id(future)] = see_through
            if transfer.is_done():
                self._waits.pop(id(future), None)
            else:
                self._transfers.add_once(self._run_waits)

    def _run_waits(self) -> None:
        """Waiting for the oldest transfer moves all of them, and finishes those that can be."""
        while True:
            try:
                _, wait = self._waits.popitem(last=False)
            except KeyError:
                return
            wait()

    def _settle(self, future: Future[Any], setter: Callable[[Any], None], outcome: Any) -> None:
        try:
            self._unfinished.remove(future)
        except KeyError:  # a transfer finished in one thread while its wait failed in another
            return
        self._waits.pop(id(future), None)
        setter(outcome)
