"""What `import mpi4py` finds first in a rank. It puts ours, or else the real one, in its place."""

import os
import sys


def _install_ours() -> bool:
    try:
        from distops import mpi4py_alias
    except ImportError:  # a rank has started another Python
        return False
    if applies := mpi4py_alias.applies_here():
        mpi4py_alias.install()
    return applies


if not _install_ours():
    _folder = os.path.dirname(os.path.dirname(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    del sys.modules[__name__]
    __import__(__name__)
