"""What the answers of a census must show before they make a verdict."""

import pytest

from distops.waits.census import Heard
from distops.waits.detector import Detector
from distops.waits.facts import RECEIVE, Facts, Place, Wait


def receiving(rank, src, since=0.0, polled_after=0.2, **counts):
    waits, places = [Wait(RECEIVE, "recv", "a.py:1", 1, [src], 0, True)], {1: Place(rank, **counts)}
    times = [5.0], [600.0], {}
    facts = Facts(rank, 3, places, {1: [0, 1, 2]}, waits, [[0]], "", 1, *times)
    return Heard(facts, polled_after, since, polled_after, (0.0, {}), {})


def told(now, *heard):
    by_address = {str(each.facts.rank): each for each in heard}
    return [int(address) for address, _ in Detector().judge(by_address, now)]


def test_a_cycle_that_has_stood_still_is_a_deadlock():
    assert told(0.5, receiving(0, 1), receiving(1, 0), receiving(2, 0)) == [0, 1, 2]


@pytest.mark.parametrize("now", [0.5, 1.3, 1.5, 9])
def test_waits_that_were_never_seen_at_one_moment_are_none(now):
    assert told(now, receiving(0, 1), receiving(1, 0, since=0.25, polled_after=0.4)) == []


def test_a_message_on_its_way_is_none():
    assert told(0.5, receiving(0, 1, sent={1: 3}), receiving(1, 0, arrived={0: 2})) == []
    assert told(0.5, receiving(0, 1, sent={1: 3}), receiving(1, 0, arrived={0: 3})) == [0, 1]


def test_only_traffic_between_the_suspects_puts_a_verdict_off():
    first, second = receiving(0, 1), receiving(1, 0)
    assert told(0.5, first._replace(changed={(1, 2): 0.45}), second) == [0, 1]
    assert told(0.5, first._replace(changed={(1, 1): 0.45}), second) == []
    assert told(0.5, first._replace(changed={(1, None): 0.45}), second) == []


def test_a_rank_that_has_just_begun_to_wait_for_the_cycle_is_awaited_but_not_for_ever():
    cycle = receiving(0, 1, polled_after=0.6), receiving(1, 0, polled_after=0.6)
    tail = receiving(2, 0, since=0.5, polled_after=0.3)
    assert told(0.95, *cycle, tail) == []
    assert told(0.95, *cycle, tail._replace(polled_after=0.6)) == [0, 1, 2]
    assert told(1.3, *cycle, tail) == [0, 1]
