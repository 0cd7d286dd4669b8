"""What plain pytest reports for suites that use the plugin, and for those that do not."""

import pytest
from harness.suites import assert_output_is_shown_by_rank, run_suite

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
    from distops import PeerLostError, testing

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

    def test_deadlock(comm):
        comm.recv(0, tag=3) if comm.rank else comm.barrier()

    def test_setup(bad_setup): pass

    @pytest.mark.parametrize("i", range(200))
    def test_reuse(comm, per_module, from_conftest, i):
        log("reused", os.getpid())
        assert comm.allreduce(from_conftest + comm.rank) == 11

    # Ends the ranks that hold per_module, with no need to stop either in a hurry.
    def test_teardown(bad_teardown): pass

    def test_skip(comm):
        if comm.rank == 1:
            pytest.skip("only rank 1 knows")
        comm.barrier()

    def test_skip_and_failure(comm):
        if comm.rank == 1:
            pytest.skip()
        raise KeyError("not hidden")

    @pytest.fixture
    def ends_together(comm):
        yield
        comm.barrier()

    def test_skip_into_teardown(comm, ends_together):
        if comm.rank == 1:
            pytest.skip()
        comm.allreduce(1)

    def test_skip_and_late_failure(comm):
        if comm.rank == 1:
            pytest.skip()
        time.sleep(1.5)
        raise KeyError("late")

    @pytest.mark.ranks(2, timeout=0.5)
    def test_skip_and_hang(comm):
        if comm.rank == 1:
            pytest.skip()
        time.sleep(600)

    @pytest.fixture
    def skips_last():
        yield
        pytest.skip()

    def test_mismatch_and_skip_in_teardown(comm, skips_last):
        comm.allreduce([1] * (comm.rank + 1))

    def test_mismatch_and_then_skip(comm):
        try:
            comm.allreduce([1] * (comm.rank + 1))
        finally:
            comm.rank or pytest.skip()

    def test_bad_argument(comm):
        try:
            comm.allreduce(1, "nonsense" if comm.rank else "sum")
        finally:
            time.sleep(0.2 * comm.rank)

    def test_skip_and_crash(comm):
        if comm.rank == 1:
            pytest.skip()
        os._exit(3)

    @pytest.mark.ranks(3)
    def test_first_in_time(comm):
        if comm.rank == 2:
            raise KeyError("first")
        with pytest.raises(PeerLostError):
            comm.barrier()
        raise KeyError("later")

    def test_wrapped_echo(comm):
        if comm.rank == 1:
            try:
                raise KeyError("cause")
            finally:
                comm.close()
                time.sleep(0.2)
        try:
            comm.barrier()
        except PeerLostError as error:
            raise RuntimeError("wrapped") from error

    def test_xfail_call(comm):
        if comm.rank == 1:
            pytest.xfail()
        comm.barrier()

    def test_xfail_and_failure(comm):
        if comm.rank == 1:
            pytest.xfail()
        try:
            comm.barrier()
        except PeerLostError:
            raise KeyError("its own")

    def test_in_a_group(comm):
        group = comm.group([1, 0])
        assert comm.rank == 0
        group.barrier()

    def test_subtest(comm, subtests):
        with subtests.test():
            if comm.rank == 0:
                pytest.skip()
        with subtests.test():
            assert comm.rank == 0

    def test_exit(comm):
        if comm.rank == 0:
            os._exit(0)

    @pytest.mark.ranks(2, timeout=0.1)
    def test_all_hang():
        time.sleep(600)

    @pytest.mark.xfail(strict=True)
    def test_unexpected_pass(comm):
        if comm.rank == 1:
            with pytest.raises(PeerLostError):
                comm.barrier()

    def test_no_raise(comm):
        with pytest.raises(ZeroDivisionError):
            1 / comm.rank

    def test_kill_uncaught(comm):
        testing.kill(comm, 1)
        comm.barrier()

    def test_kill_never_due(comm):
        testing.kill(comm, 1, after=1)
        comm.barrier()

    @pytest.mark.ranks(1)
    def test_kill_all(comm):
        testing.kill(comm, 0)
        comm.barrier()

    def test_kill_and_crash(comm):
        testing.kill(comm, 1)
        with pytest.raises(PeerLostError):
            comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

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
        ("test_first_in_time", "failure", "rank 2 of 3: KeyError: 'first'"),
        ("test_wrapped_echo", "failure", "rank 1 of 2: KeyError: 'cause'"),
        ("test_xfail_and_failure", "failure", "rank 0 of 2: KeyError: 'its own'"),
        ("test_subtest", "failure", "rank 1 of 2: assert 1 == 0"),
        ("test_exit", "failure", "rank 0 of 2 exited with code 0"),
        ("test_all_hang", "failure", "ranks 0 and 1 of 2 did not finish within timeout=0.1 s"),
        ("test_unexpected_pass", "failure", "rank 0 of 2: [XPASS(strict)]"),
        ("test_no_raise", "failure", "rank 1 of 2: Failed: DID NOT RAISE"),
        ("test_skip_and_crash", "failure", "rank 0 of 2 exited with code 3"),
        ("test_skip_and_failure", "failure", "rank 0 of 2: KeyError: 'not hidden'"),
        ("test_skip_and_late_failure", "failure", "rank 0 of 2: KeyError: 'late'"),
        ("test_skip_and_hang", "failure", "rank 0 of 2 did not finish within timeout=0.5 s"),
        ("test_mismatch_and_skip_in_teardown", "failure", "rank "),
        ("test_mismatch_and_then_skip", "failure", "rank 1 of 2: distops.errors.MismatchError"),
        ("test_bad_argument", "failure", "rank 1 of 2: ValueError: allreduce on rank 1"),
        ("test_kill_uncaught", "failure", "rank 0 of 2: distops.errors.PeerLostError"),
        ("test_kill_never_due", "failure", "rank 1 of 2: Failed: the kill of rank 1 never"),
        ("test_kill_all", "failure", "every rank was killed or frozen on purpose"),
        ("test_kill_and_crash", "failure", "rank 0 of 2 was killed by SIGKILL"),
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
    assert "pluggy/" not in suite.output


def test_deadlock_fails_with_its_report_long_before_the_timeout(suite):
    outcome, text = suite.cases["test_deadlock"]
    assert outcome == "failure"
    assert "DeadlockError" in text
    assert "ranks 0 and 1 wait for each other." in text.splitlines()[0]
    assert "rank 1: recv(src=0, tag=3) at " in text


def test_rank_that_dies_between_tests_is_replaced(tmp_path):
    source = """
        import os, pathlib, signal, time

        def test_earlier(comm):
            pathlib.Path(f"pid{comm.rank}").write_text(str(os.getpid()))

        def test_between():
            pid = pathlib.Path("pid1").read_text()
            os.kill(int(pid), signal.SIGKILL)
            while os.path.exists(f"/proc/{pid}"):
                time.sleep(0.01)
            time.sleep(0.2)  # for the news to reach this process

        def test_innocent(comm):
            assert comm.allreduce(comm.rank + 1) == 3
    """
    suite = run_suite(tmp_path, {"test_a.py": source})
    assert suite.cases["test_innocent"][0] == "passed"
    assert "rank 1 of 2 was killed by SIGKILL after test_a.py::test_earlier" in suite.output


def test_skips_on_one_rank(suite):
    assert "only rank 1 knows" in suite.cases["test_skip"][1]
    skipped = {name for name, (outcome, _) in suite.cases.items() if outcome == "skipped"}
    assert skipped == {
        "test_skip",
        "test_skip_into_teardown",
        "test_skipped_by_hook",
        "test_xfail",
        "test_xfail_call",
    }
    assert "3 skipped, 2 xfailed" in suite.output


@pytest.mark.parametrize("name", ["test_assert", "test_in_a_group"])
def test_rank_waiting_in_a_collective_is_released_by_the_failure(suite, name):
    text = suite.cases[name][1]
    assert text.index("\nE       assert ") < text.index("rank 0 of 2: distops.errors.PeerLost")
    assert "had to be stopped" not in text


def test_the_other_tests_pass(suite):
    assert {name for name, (outcome, _) in suite.cases.items() if outcome == "passed"} == {
        *(f"test_reuse[{i}]" for i in range(200)),
        "test_warning",
        "test_local",
        "test_last_of_the_module",
        "test_local_again",
        "test_second_file",
        "test_plain",
    }


def test_output_is_shown_by_rank(suite):
    assert_output_is_shown_by_rank(suite)
    assert "UserWarning: mind this" in suite.output


def test_ranks_are_reused_until_a_failure(suite):
    reused = (suite.directory / "reused").read_text().split()
    assert (len(reused), len(set(reused))) == (400, 2)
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


def test_comm_of_a_plugin_that_was_loaded_first_is_not_hidden(tmp_path):
    files = {
        "theirs.py": "import pytest\n@pytest.fixture\ndef comm(): return 'theirs'",
        "test_a.py": "def test_it(comm): assert comm == 'theirs'",
    }
    assert run_suite(tmp_path, files, "-p", "theirs").cases == {"test_it": ("passed", "")}


def test_k_selects_and_x_stops(tmp_path):
    source = """
        import pytest

        @pytest.mark.ranks(1, 2)
        @pytest.mark.parametrize("culprit", [5, 1, 0])
        def test_it(comm, culprit):
            open(f"ran-{culprit}-of-{comm.size}", "w").close()
            assert comm.rank != culprit
    """
    suite = run_suite(tmp_path, {"test_a.py": source}, "-x", "-k", "2ranks")
    assert "1 failed, 1 passed, 3 deselected" in suite.output
    assert {path.name for path in tmp_path.glob("ran-*")} == {"ran-5-of-2", "ran-1-of-2"}
