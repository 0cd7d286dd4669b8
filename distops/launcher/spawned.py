"""What a rank of `spawn` runs, and the answers that it can give."""

import os
import pickle
import sys
import traceback
from typing import Any, NamedTuple

import distops
from distops.errors import is_secondary
from distops.launcher import shipping
from distops.launcher.channel import RankEnd
from distops.launcher.events import Raised


class Returned(NamedTuple):
    value: Any


def main() -> None:
    launcher, pid, rank = RankEnd(), os.getpid(), int(os.environ["DISTOPS_RANK"])
    try:
        function, arguments = pickle.loads(launcher.receive())
        result = function(distops.init(), *arguments)
        launcher.send(shipping.dumps(Returned(result)))
    except BaseException as error:
        if os.getpid() != pid:  # a child that the function forked
            raise
        kind = type(error).__name__
        launcher.send(pickle.dumps(Raised(rank, traceback.format_exc(), kind, is_secondary(error))))
        sys.exit(1)
    finally:
        launcher.close()
        # Threads that the function left may keep the process alive, but the rank is done.
        if departure := sys.modules.get("distops.comm.departure"):
            departure.close_all()
