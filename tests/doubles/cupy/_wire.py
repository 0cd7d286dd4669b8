"""Messages between the processes of one NCCL communicator, over Unix sockets of its own."""

import pickle
import socket
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress

_RETRY_SECONDS = 0.002


class Closed(Exception):
    """This end was closed during a wait."""


class Wire:
    """A peer that has gone is only silent, as it is to a kernel that polls its memory."""

    def __init__(self, name, rank, size, handlers):
        """`handlers` take the messages of their topics as they come, with the sender."""
        self._rank, self._handlers = rank, handlers
        self.gone = set()  # for the double's own rules
        self._links = {}
        self._inbox = defaultdict(deque)
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}-{rank}")
            listener.listen(size)
            for peer in range(rank):
                link = socket.socket(socket.AF_UNIX)
                while link.connect_ex(f"\0{name}-{peer}"):
                    time.sleep(_RETRY_SECONDS)
                link.sendall(bytes([rank]))
                self._links[peer] = link
            for _ in range(rank + 1, size):
                link = listener.accept()[0]
                self._links[link.recv(1)[0]] = link
        for peer, link in self._links.items():
            threading.Thread(target=self._read, args=(peer, link), name="wire", daemon=True).start()

    def _read(self, peer, link):
        with suppress(EOFError, OSError, pickle.UnpicklingError), link.makefile("rb") as stream:
            while True:
                self._deliver(peer, *pickle.load(stream))
        with self._changed:
            self.gone.add(peer)
            self._changed.notify_all()

    def _deliver(self, peer, topic, message):
        if topic in self._handlers:
            self._handlers[topic](peer, message)
            return
        with self._changed:
            self._inbox[peer, topic].append(message)
            self._changed.notify_all()

    def put(self, peer, topic, message=None):
        if peer == self._rank:
            self._deliver(peer, topic, message)
            return
        with self._sending, suppress(OSError):
            self._links[peer].sendall(pickle.dumps((topic, message)), socket.MSG_NOSIGNAL)

    def take(self, peer, topic):
        with self._changed:
            self._changed.wait_for(lambda: self._closed.is_set() or self._inbox[peer, topic])
            if self._closed.is_set():
                raise Closed
            return self._inbox[peer, topic].popleft()

    def await_all(self, peers, topic):
        """Wait until each has sent such a message or has gone."""
        with self._changed:
            self._changed.wait_for(
                lambda: all(peer in self.gone or self._inbox[peer, topic] for peer in peers)
            )

    def stop_waiting(self):
        with self._changed:
            self._closed.set()
            self._changed.notify_all()

    def close(self):
        self.stop_waiting()
        for link in self._links.values():
            with suppress(OSError), link:
                link.shutdown(socket.SHUT_RDWR)
