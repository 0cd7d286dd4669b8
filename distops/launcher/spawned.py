"""What a rank of `spawn` runs, and the answers that it can give."""

import math
import os
import pickle
import sys
import traceback
from typing import Any, NamedTuple

import distops
from distops import mpi4py_alias, shipping
from distops.errors import is_secondary
from distops.launcher.channel import RankEnd
from distops.launcher.events import Raised

_SHUTDOWN = "distops.comm.shutdown"  # the launcher imports this file too, and needs no NumPy


class Returned(NamedTuple):
    value: Any


def main() -> None:
    launcher, pid, rank = RankEnd(), os.getpid(), int(os.environ["DISTOPS_RANK"])
    has_returned = False
    try:
        function, arguments = pickle.loads(launcher.receive())
        result = function(distops.init(), *arguments)
        sys.modules[_SHUTDOWN].finish_submitted()
        launcher.send(shipping.dumps(Returned(result)))
        has_returned = True
    except BaseException as error:
        if os.getpid() != pid:  # a child that the function forked
            raise
        text, kind = traceback.format_exc(), type(error).__name__
        text += mpi4py_alias.advice(text)
        launcher.send(pickle.dumps(Raised(rank, text, kind, is_secondary(error))))
        sys.exit(1)
    finally:
        launcher.close()
        # Threads that the function left may keep the process alive, but the rank is done.
        if shutdown := sys.modules.get(_SHUTDOWN):
            shutdown.close_all(math.inf if has_returned else shutdown.HASTY_SECONDS)
