import pytest

from distops import _core

ENGINES = [(name, threads) for name in _core.instruction_sets() for threads in (1, 2)]


@pytest.fixture(params=ENGINES, ids=lambda engine: "{}-{}".format(*engine))
def every_engine(request, use_engine):
    """Run the test on every instruction set of this machine, with one thread and with two."""
    use_engine(*request.param)
    return request.param


@pytest.fixture
def engines(use_engine):
    """The same as a generator, for tests whose inputs and oracle cost more than the kernel."""

    def select_in_turn():
        for engine in ENGINES:
            use_engine(*engine)
            yield engine

    return select_in_turn
