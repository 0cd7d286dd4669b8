import runpy
from pathlib import Path

verdict = runpy.run_path(str(Path(__file__).with_name("pytorch_verdict.py")))
complaints = verdict["complaints"]
NINE = {f"test_{number}" for number in range(9)}


def test_nine_in_ten_are_enough_and_fewer_are_not():
    assert complaints(NINE, {"test_a"}, {"test_a"}) == []
    assert complaints(NINE - {"test_0"}, {"test_a"}, {"test_a"}) == ["Fewer than 90% pass."]


def test_the_docs_must_list_the_failures_and_no_others():
    assert complaints(NINE, {"test_a"}, {"test_0"}) == [
        "test_a fails, and the docs do not list it.",
        "test_0 passes, but the docs list it.",
    ]


def test_only_the_sections_table_lists_failures():
    manual = (
        "| `test_before` |\n## PyTorch's own tests\nSuch as `test_prose`.\n"
        "| `test_a`, `test_b` | `all_reduce` |\n## Next\n| `test_after` |\n"
    )
    assert verdict["listed_failures"](manual) == {"test_a", "test_b"}
