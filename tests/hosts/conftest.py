from contextlib import ExitStack

import pytest
from support.hosts import do_without_hosts

from benchmarks.hosts.cluster import HostsUnavailable, cluster


@pytest.fixture
def make_hosts():
    """A function that makes so many test hosts, which last until the test ends."""
    with ExitStack() as stack:

        def make(count):
            try:
                return stack.enter_context(cluster(count))
            except HostsUnavailable as reason:
                do_without_hosts(reason)

        yield make
