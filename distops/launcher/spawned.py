"""What a rank of `spawn` runs, and the answers that it can give."""

import os
import pickle
import sys
import traceback
from typing import Any, NamedTuple

import cloudpickle

import distops
from distops.launcher.channel import RankEnd


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    traceback: str
    lost: list[int] | None  # the peers whose going was the cause


def main() -> None:
    launcher, pid = RankEnd(), os.getpid()
    try:
        function, arguments = pickle.loads(launcher.receive())
        result = function(distops.init(), *arguments)
        launcher.send(cloudpickle.dumps(Returned(result)))
    except BaseException as error:
        if os.getpid() != pid:  # a child that the function forked
            raise
        lost = error.ranks if isinstance(error, distops.PeerLostError) else None
        if isinstance(error, distops.MismatchError):  # a peer's own error may be the cause
            lost = []
        launcher.send(pickle.dumps(Raised(traceback.format_exc(), lost)))
        sys.exit(1)
    finally:
        launcher.close()
        # Threads that the function left may keep the process alive, but the rank is done.
        if departure := sys.modules.get("distops.comm.departure"):
            departure.close_all()
