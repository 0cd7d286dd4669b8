"""What plain pytest reports for suites that use the plugin, and for those that do not."""

import subprocess
import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

CONFTEST = """
    import pytest

    @pytest.fixture
    def from_conftest():
        return 5

    def pytest_collection_modifyitems(items):
        for item in items:
            if item.name == "test_skipped_by_hook":
                item.add_marker(pytest.mark.skip(reason="by hook"))
"""
FIRST = """
    import os, signal, time, warnings
    import pytest

    def log(name, text):
        with open(name, "a") as file:
            print(text, file=file)

    @pytest.fixture(scope="module")
    def per_module():
        log("module", "up")
        yield
        log("module", "down")

    @pytest.fixture
    def bad_setup(comm):
        assert comm.rank == 0, "in setup"
        comm.barrier()

    @pytest.fixture
    def bad_teardown(comm):
        yield
        assert comm.rank == 0, "in teardown"

    def test_assert(comm):
        log("failed", os.getpid())
        print("said by", comm.rank)
        assert [comm.rank, 5] == [0, 5]
        comm.barrier()

    def test_crash(comm):
        if comm.rank == 1:
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    @pytest.mark.ranks(2, timeout=0.3)
    def test_hang(comm):
        if comm.rank == 1:
            time.sleep(600)
        comm.barrier()

    def test_setup(bad_setup): pass
    def test_teardown(bad_teardown): pass

    @pytest.mark.parametrize("i", range(3))
    def test_reuse(comm, per_module, from_conftest, i):
        log("reused", os.getpid())
        assert comm.allreduce(from_conftest + comm.rank) == 11

    def test_skip(comm):
        if comm.rank == 1:
            pytest.skip("only rank 1 knows")
        comm.barrier()

    def test_skip_and_failure(comm):
        if comm.rank == 1:
            pytest.skip()
        raise KeyError("not hidden")

    def test_skipped_by_hook(comm):
        raise AssertionError

    @pytest.mark.xfail(strict=True)
    def test_xfail(comm):
        assert comm.rank == 0

    def test_warning(comm):
        warnings.warn("mind this")

    @pytest.mark.ranks(0)
    def test_bad_size(): pass

    @pytest.mark.ranks(2, timout=1)
    def test_bad_option(): pass

    def test_late_request(request):
        request.getfixturevalue("comm")

    @pytest.fixture(scope="module")
    def local():
        yield
        log("local", "down")

    def test_local(local): pass
    def test_last_of_the_module(comm): pass
"""
SECOND = """
    import os

    def test_local_again():
        assert open("local").read() == "down\\n"

    def test_second_file(comm, from_conftest):
        assert comm.size == 2
"""
NO_RANKS = """
    import os

    if "DISTOPS_RANK" in os.environ:
        open("imported by a rank", "w")

    def test_plain(): pass
"""


class Suite(NamedTuple):
    directory: object
    output: str
    cases: dict  # each test's name to its outcome and text


def run_suite(directory, files, *options):
    for name, source in (files | {"pytest.ini": "[pytest]"}).items():
        (directory / name).write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", "--basetemp=temp", *options]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    cases = {}
    for case in ElementTree.parse(directory / "junit.xml").iter("testcase"):
        outcomes = [(child.tag, f"{child.text}\n{child.get('message')}") for child in case]
        [cases[case.get("name")]] = outcomes or [("passed", "")]
    return Suite(directory, result.stdout, cases)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    files = {
        "conftest.py": CONFTEST,
        "test_a.py": FIRST,
        "test_b.py": SECOND,
        "test_c.py": NO_RANKS,
    }
    return run_suite(tmp_path_factory.mktemp("suite"), files)


@pytest.mark.parametrize(
    ("name", "outcome", "beginning"),
    [
        ("test_assert", "failure", "rank 1 of 2: assert [1, 5] == [0, 5]"),
        ("test_crash", "failure", "rank 1 of 2 was killed by SIGKILL"),
        ("test_setup", "error", "rank 1 of 2: AssertionError: in setup"),
        ("test_teardown", "error", "rank 1 of 2: AssertionError: in teardown"),
        ("test_skip_and_failure", "failure", "rank 0 of 2: KeyError: 'not hidden'"),
        ("test_bad_size", "error", "ValueError: pytest.mark.ranks: the number of ranks must"),
        ("test_bad_option", "error", "TypeError: pytest.mark.ranks: there is no option 'timout'"),
        ("test_late_request", "failure", "comm was requested after the test had begun"),
    ],
)
def test_failure_begins_with_its_cause(suite, name, outcome, beginning):
    assert suite.cases[name][0] == outcome
    assert suite.cases[name][1].startswith(beginning)


def test_hang_names_the_rank_and_shows_its_stack(suite):
    outcome, text = suite.cases["test_hang"]
    assert outcome == "failure"
    assert "CollectiveTimeout" in text
    assert "rank 1 of 2 had not finished" in text
    assert "in test_hang\n" in suite.output


def test_skips_on_one_rank(suite):
    assert "only rank 1 knows" in suite.cases["test_skip"][1]
    skipped = {name for name, (outcome, _) in suite.cases.items() if outcome == "skipped"}
    assert skipped == {"test_skip", "test_skipped_by_hook", "test_xfail"}
    assert "2 skipped, 1 xfailed" in suite.output


def test_the_other_tests_pass(suite):
    assert {name for name, (outcome, _) in suite.cases.items() if outcome == "passed"} == {
        *(f"test_reuse[{i}]" for i in range(3)),
        "test_warning",
        "test_local",
        "test_last_of_the_module",
        "test_local_again",
        "test_second_file",
        "test_plain",
    }


def test_output_is_shown_by_rank(suite):
    lines = [line.strip("- ") for line in suite.output.splitlines()]
    for rank in (0, 1):
        assert lines[lines.index(f"said by {rank}") - 1] == f"Captured stdout rank {rank}"
    assert "last words" in lines
    assert "UserWarning: mind this" in suite.output


def test_ranks_are_reused_until_a_failure(suite):
    reused = (suite.directory / "reused").read_text().split()
    assert (len(reused), len(set(reused))) == (6, 2)
    assert set(reused).isdisjoint((suite.directory / "failed").read_text().split())
    assert (suite.directory / "module").read_text().split() == ["up", "up", "down", "down"]


def test_ranks_import_only_the_files_they_need(suite):
    assert not (suite.directory / "imported by a rank").exists()


def test_choosing_a_test_by_its_id(tmp_path):
    source = """
        import pytest

        @pytest.mark.ranks(1, 2)
        @pytest.mark.parametrize("word", ["a", "b"])
        def test_it(comm, word):
            print(f"<{word} {comm.rank} of {comm.size}>")
    """
    suite = run_suite(tmp_path, {"test_a.py": source}, "-s", "test_a.py::test_it[b-1ranks]")
    assert suite.cases == {"test_it[b-1ranks]": ("passed", "")}
    assert suite.output.count("<") == suite.output.count("<b 0 of 1>") == 1


def test_suite_that_does_not_use_the_plugin_is_unchanged(tmp_path):
    source = """
        import os, sys
        import pytest

        @pytest.fixture
        def comm():
            return "ours"

        def test_own_fixture(comm):
            assert comm == "ours"
            assert "DISTOPS_RANK" not in os.environ

        @pytest.mark.parametrize("comm", [1])
        def test_own_parameter(comm):
            assert "DISTOPS_RANK" not in os.environ

        def test_imports():
            assert "distops.testing.plugin" in sys.modules
            assert not {"numpy", "distops.launcher"} & sys.modules.keys()
    """
    cases = run_suite(tmp_path, {"test_a.py": source}).cases
    names = ["test_own_fixture", "test_own_parameter[1]", "test_imports"]
    assert cases == dict.fromkeys(names, ("passed", ""))
