"""What pytest-cov and pytest-xdist need inside a rank."""

import os
import warnings
from typing import Any

import pytest

# A rank measures, but neither erases earlier data nor reports.
COVERAGE_OPTIONS = {"cov_append": True, "cov_fail_under": 0, "cov_report": [""]}


class RankCoverage:
    """Leaves this rank's data in a file of its own, which the main session combines with others."""

    def __init__(self, config: pytest.Config) -> None:
        plugin = config.pluginmanager.get_plugin("_cov")
        self._controller: Any = getattr(plugin, "cov_controller", None)
        if self._controller:
            self._controller.finish = self.save  # its own would take the other ranks' files

    def save(self) -> None:
        if self._controller:
            with warnings.catch_warnings(action="ignore"):  # that this rank has measured nothing
                self._controller.cov.save()


class XdistFixtures:
    """Give a rank the identity of the xdist worker that started it."""

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return os.environ["PYTEST_XDIST_WORKER"]

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return os.environ["PYTEST_XDIST_TESTRUNUID"]
