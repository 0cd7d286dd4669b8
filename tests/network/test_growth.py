"""Work grows no faster than the network. It is counted, not timed."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
from support import growth

from distops import Network

SMALL, FACTOR = 60, 6


def assert_linear(scenario, margin=1.15):
    growth.work_by_phase(scenario, 12)  # fills caches
    small, large = (growth.work_by_phase(scenario, size) for size in (SMALL, SMALL * FACTOR))
    ratios = {name: large[name] / small[name] for name in small}
    assert max(ratios.values()) < margin * FACTOR, ratios


@pytest.mark.parametrize("form", growth.FORMS)
def test_building_and_running(form):
    assert_linear(partial(growth.build_and_run, form))


@pytest.mark.ranks(2)
def test_collectives_that_are_checked_and_merged(comm):
    assert_linear(partial(growth.build_and_run, growth.many_collectives, comm=comm))


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled"])
@pytest.mark.parametrize("edit", growth.EDITS)
def test_editing(edit, order):
    assert_linear(partial(edit, order), margin=1.5)  # keeping the order takes a logarithm


def test_outputs_that_are_parts_of_one_array():
    assert_linear(growth.out_in_one_array)


def test_a_dropped_network_frees_its_weights_without_the_cycle_collector():
    gc.disable()
    try:
        weights = weakref.ref(Network().add_constant((3,), np.arange(3)).weights)
        assert weights() is None
    finally:
        gc.enable()
