"""init() without a launcher."""

import pytest

import distops


def test_environment_sets_the_defaults_and_arguments_win(monkeypatch):
    monkeypatch.setenv("DISTOPS_TIMEOUT", "2.5")
    with distops.init(exact_order=True) as alone:
        assert (alone.size, alone.transport, alone.timeout) == (1, "shm", 2.5)
    monkeypatch.setenv("DISTOPS_TRANSPORT", "pigeon")
    with distops.init("shm", timeout=7) as alone:
        assert alone.timeout == 7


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
