"""init() without a launcher."""

import copy
import pickle

import pytest

import distops


def test_environment_sets_the_defaults_and_arguments_win(monkeypatch):
    monkeypatch.setenv("DISTOPS_TIMEOUT", "2.5")
    with distops.init() as alone:
        assert (alone.size, alone.transport, alone.timeout) == (1, "shm", 2.5)
    monkeypatch.setenv("DISTOPS_TRANSPORT", "pigeon")
    with distops.init("shm", timeout=7) as alone:
        assert alone.timeout == 7


def test_a_later_call_may_ask_only_for_what_is_in_force():
    with distops.init(exact_order=True) as first:
        assert distops.init() is distops.init("shm", exact_order=True) is first
        with pytest.raises(ValueError, match=r"asks for transport='mpi'.*exact_order=True"):
            distops.init("mpi")
    with distops.init(timeout=3) as first:
        with pytest.raises(ValueError, match=r"asks for exact_order=True.*exact_order=False"):
            distops.init(exact_order=True, timeout=4)
        assert (distops.init().timeout, distops.init(timeout=5).timeout) == (3, 5)
        assert first.timeout == 5


def test_a_deep_copy_holds_the_same_communicator():
    with distops.init() as comm:
        solver = {"comm": comm, "step": comm.allreduce, "state": [1.0]}
        twin = copy.deepcopy(solver)
        assert twin["comm"] is comm
        assert twin["state"] is not solver["state"]
        assert twin["step"](2) == 2
        with pytest.raises(TypeError, match="belongs to its process"):
            pickle.dumps(solver)


@pytest.mark.parametrize(
    ("environment", "arguments", "error", "message"),
    [
        ({}, {"transport": "tcp"}, ValueError, "init on rank 0: transport is 'tcp'.*shm"),
        ({}, {"timeout": 0}, ValueError, "timeout is 0.*above 0"),
        ({}, {"timeout": "5"}, TypeError, "timeout is '5'"),
        ({}, {"exact_order": "no"}, TypeError, "exact_order is 'no'"),
        ({"DISTOPS_TIMEOUT": "soon"}, {}, ValueError, "DISTOPS_TIMEOUT is 'soon'"),
        ({"DISTOPS_TRANSPORT": "tcp"}, {}, ValueError, "DISTOPS_TRANSPORT is 'tcp'"),
        ({"WORLD_SIZE": "4"}, {}, distops.BackendUnavailable, "distops run -n 4"),
    ],
)
def test_bad_settings_are_named(monkeypatch, environment, arguments, error, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        distops.init(**arguments)
