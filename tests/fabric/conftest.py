import pytest

from distops.launcher.rendezvous import free_port


@pytest.fixture
def port():
    with free_port() as port:
        yield port
