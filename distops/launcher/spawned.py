"""What a rank of `spawn` runs. It answers with (True, the result) or (False, a traceback)."""

import os
import pickle
import sys
import traceback

import cloudpickle

import distops
from distops import job
from distops.launcher.channel import RankEnd


def main() -> None:
    launcher, place, pid = RankEnd(), job.current(), os.getpid()
    try:
        function, arguments = pickle.loads(launcher.receive())
        launcher.send(cloudpickle.dumps((True, function(distops.init(), *arguments))))
    except BaseException as error:
        if os.getpid() != pid:  # a child that the function forked
            raise
        if isinstance(error, distops.PeerLostError):
            place.report_lost(error.ranks)
        launcher.send(pickle.dumps((False, traceback.format_exc())))
        sys.exit(1)
    finally:
        launcher.close()
