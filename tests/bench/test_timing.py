from distops.bench import timing


def test_only_the_call_is_timed_and_each_follows_a_rewrite(monkeypatch):
    log = []
    cost = {"rewrite": 50_000, "line up": 7_000, "call": 300}
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: sum(cost[step] for step in log))
    seconds = timing.time_batch(
        lambda: log.append("call"), lambda: log.append("rewrite"), lambda: log.append("line up"), 4
    )
    assert log == ["rewrite", "line up", "call"] * 4
    assert seconds == 300 / 1e9


def test_the_figure_is_the_median_batch_of_the_slowest_rank():
    assert timing.typical_seconds([(1, 5), (4, 2), (90, 3)]) == 5
