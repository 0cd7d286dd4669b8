"""These files build and download too much for `make test`, so their names lack the usual prefix."""

import sys

import pytest
from support.installs import CHECKOUT, run


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A folder with an sdist of the checkout and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=CHECKOUT)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path
