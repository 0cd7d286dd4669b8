"""Where tests get a GPU: from the double of CuPy, unless `make test-gpu` asks for real ones."""

import os
from pathlib import Path

IS_REAL = os.environ.get("DISTOPS_TEST_GPU") == "1"
# DISTOPS_TEST_GPU=double runs on the double what CI has no time for, as real GPUs always do.
IS_THOROUGH = "DISTOPS_TEST_GPU" in os.environ
DOUBLES = Path(__file__).parents[1] / "doubles"


def environment():
    """The variables that give a subprocess the CuPy that the `cupy` fixture gives."""
    if IS_REAL:
        return {}
    paths = [str(DOUBLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
