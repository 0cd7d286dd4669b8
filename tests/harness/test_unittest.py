"""Several sizes on the methods of a `unittest.TestCase`."""

import pytest
from harness.suites import run_suite

SUITE = {
    "test_cases.py": """
        import unittest
        import pytest
        import distops

        @pytest.mark.ranks(1, 2)
        class TestSums(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                comm = distops.init()
                with open("set_up", "a") as file:
                    file.write(f"{comm.rank}/{comm.size} ")
                cls.size = comm.size

            def setUp(self):
                self.comm = distops.init()

            def test_sum(self):
                self.assertEqual(self.comm.allreduce(10**self.comm.rank), int("1" * self.size))
                self.assertEqual(self.id().rpartition(".")[2], "test_sum")

            @unittest.skip("not today")
            def test_skipped(self):
                self.fail()

            @pytest.mark.ranks(2)
            def test_one_size(self):
                self.assertEqual(self.comm.size, 2)

        class TestParts(unittest.TestCase):
            @pytest.mark.ranks(1, 2)
            def test_subtests(self):
                for rank in range(3):
                    with self.subTest(rank=rank):
                        self.assertNotEqual((rank, distops.init().rank), (1, 1))

            def test_plain(self):
                pass
        """
}
OUTCOMES = {
    "test_sum[1ranks]": "passed",
    "test_sum[2ranks]": "passed",
    "test_skipped[1ranks]": "skipped",
    "test_skipped[2ranks]": "skipped",
    "test_one_size": "passed",
    "test_subtests[1ranks]": "passed",
    "test_subtests[2ranks]": "failure",
    "test_plain": "passed",
}


def outcomes(suite):
    return {name: outcome for name, (outcome, _) in suite.cases.items()}


def test_each_size_is_a_test_and_the_last_failure_runs_again(tmp_path):
    suite = run_suite(tmp_path, SUITE)
    assert outcomes(suite) == OUTCOMES, suite.output
    assert "(1, 1) == (1, 1)" in suite.cases["test_subtests[2ranks]"][1]
    assert sorted((tmp_path / "set_up").read_text().split()) == ["0/1", "0/2", "1/2"]
    again = run_suite(tmp_path, SUITE, "--lf", "--collect-only", "-q")
    assert selected(again) == ["TestParts::test_subtests[2ranks]"]


def selected(suite):
    lines = suite.output.splitlines()
    return [line.partition("::")[2] for line in lines if line.startswith("test_cases.py::")]


@pytest.mark.parametrize(
    "options",
    [["test_cases.py::TestSums::test_sum[1ranks]"], ["-n", "1", "-k", "test_sum and 1ranks"]],
    ids=["by id", "by keyword under xdist"],
)
def test_one_size_can_be_chosen(tmp_path, options):
    suite = run_suite(tmp_path, SUITE, *options)
    assert outcomes(suite) == {"test_sum[1ranks]": "passed"}, suite.output
    assert (tmp_path / "set_up").read_text() == "0/1 "
