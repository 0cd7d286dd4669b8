"""How the two ends of a connection prove that they know the token, before it carries anything.

The caller signs the listener's challenge with a nonce of its own, and the listener signs that whole
greeting. So the token never travels, and neither proof serves twice. A caller learns the challenge
with the listener's address, or else from a refusal.
"""

import enum
import hmac
import os
import struct
from typing import NamedTuple

_MAGIC = b"distops1"
_FIELDS = struct.Struct("<8s5I16s")
_PROOF_BYTES = 32

# What a refusal begins with. Anybody could have sent one, so it only words an error.
CHALLENGE, WRONG_TOKEN, WRONG_SIZE, TAKEN, UNWANTED = b"C", b"T", b"S", b"R", b"U"


class Purpose(enum.IntEnum):
    COLLECTIVES = 0  # these two are the core's routes, as the listener sees them
    TRANSFERS = 1
    CONTROL = 2
    JOINING = 3


class Greeting(NamedTuple):
    purpose: int
    rank: int  # in the job, of the caller
    size: int
    wire: int = 0  # the listener's number for it
    peer: int = 0  # the caller's rank on that wire


class RefusedError(Exception):
    def __init__(self, answer: bytes) -> None:
        self.answer = answer


class Greeter:
    def __init__(self, token: bytes) -> None:
        self._token = token
        self.challenge = os.urandom(16)
        self._heard: dict[int | None, set[bytes]] = {}  # by wire, with None for control messages

    def greet(self, greeting: Greeting, challenge: bytes) -> bytes:
        """Without a challenge, this asks for one."""
        if not challenge:
            return _MAGIC
        fields = _FIELDS.pack(_MAGIC, *greeting, os.urandom(16))
        return fields + self._sign(b"call", challenge, fields)

    def hear(self, data: bytes) -> Greeting:
        if data == _MAGIC:
            raise RefusedError(CHALLENGE + self.challenge)
        fields, proof = data[:-_PROOF_BYTES], data[-_PROOF_BYTES:]
        if len(fields) != _FIELDS.size:
            raise RefusedError(b"")
        if not hmac.compare_digest(proof, self._sign(b"call", self.challenge, fields)):
            raise RefusedError(WRONG_TOKEN)
        said = Greeting(*_FIELDS.unpack(fields)[1:-1])
        heard = self._heard.setdefault(said.wire if said.purpose < Purpose.CONTROL else None, set())
        if proof in heard:
            raise RefusedError(b"")
        heard.add(proof)
        return said

    def forget(self, wire: int) -> None:
        """Its greetings may be heard again, so the listener must refuse them from now on."""
        self._heard.pop(wire, None)

    def answer(self, greeting: bytes) -> bytes:
        return self._sign(b"answer", greeting)

    def is_answer(self, data: bytes, greeting: bytes) -> bool:
        return hmac.compare_digest(data, self.answer(greeting))

    def _sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self._token, b"".join(parts), "sha256")
