"""A rank's tests: it finds the session's files at once, and imports each when it is wanted."""

import zlib
from pathlib import Path

import pytest
from _pytest.warnings import catch_warnings_for_item

from distops.testing import messages
from distops.testing.messages import Address, Position


class Collection:
    def __init__(self) -> None:
        self._unread: dict[Path, list[pytest.File]] = {}
        self._nodeids: dict[Path, str] = {}
        self._by_address: dict[Path, dict[Address, pytest.Item]] = {}  # in the file's own order
        self._kept: dict[tuple[Path, str], list[pytest.Item]] = {}
        self._checksums: dict[Path, int] = {}
        self._problems: dict[str, pytest.CollectReport] = {}
        self._is_listing = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self._session = session
        session.perform_collect([argument.partition("::")[0] for argument in session.config.args])
        self._is_listing = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not (self._is_listing and isinstance(collector, pytest.File)):
            return None
        self._unread.setdefault(collector.path, []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._problems[report.nodeid] = report

    def _read(self, path: Path) -> None:
        session, by_address = self._session, self._by_address.setdefault(path, {})
        for file in self._unread.pop(path, []):
            with catch_warnings_for_item(session.config, file.ihook, "collect", None):
                items = list(session.genitems(file))
            by_address |= {messages.address_of(item): item for item in items}
            # Hooks add marks here. What they drop stays known, as the choice may have been made.
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
            self._kept[path, type(file).__name__] = items
            self._nodeids[path] = file.nodeid
            ids = sorted(address.nodeid for address in by_address)
            self._checksums[path] = zlib.crc32(ascii(ids).encode())

    def find(self, address: Address) -> pytest.Item | None:
        self._read(address.file)
        items, position = self._by_address[address.file], address.position
        if position and position.checksum != self._checksums.get(address.file):
            return [*items.values()][position.number] if position.total == len(items) else None
        return items.get(address._replace(position=None))

    def tests_of(self, listing: messages.Listing) -> dict[pytest.Item, Address]:
        """Return the tests that the suite's hooks have kept, in their order."""
        self._read(path := listing.file)
        known, checksum = self._by_address[path], self._checksums.get(path, 0)
        addresses = {
            item: address._replace(position=Position(checksum, len(known), number))
            for number, (address, item) in enumerate(known.items())
        }
        return {item: addresses[item] for item in self._kept.get(listing, []) if item in addresses}

    def problems_of(self, path: Path) -> list[pytest.CollectReport]:
        """Return the reports of the file and its classes that failed or were skipped."""
        file = self._nodeids.get(path)
        return [it for node, it in self._problems.items() if node.partition("::")[0] == file]

    def explain_absence(self, address: Address) -> str:
        causes = [
            report.longreprtext
            for node, report in self._problems.items()
            if address.nodeid.startswith(node)
        ]
        return "\n".join(causes) or (
            f"This rank did not collect {address.nodeid}. A test's name and parameter ids must "
            "be the same in every process."
        )
