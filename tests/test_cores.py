import math

import pytest

from distops.system.cores import cpu_quota

V2, V1 = "0::/jobs/one\n", "4:memory:/other\n2:cpu,cpuacct:/jobs\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {}, math.inf),
        (V2, {"jobs/one/cpu.max": "max 100000"}, math.inf),
        (V2, {"jobs/one/cpu.max": "400000 100000", "jobs/cpu.max": "150000 100000"}, 1.5),
        (
            V1,
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "25000"},
            2,
        ),
        (
            V1,
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "1"},
            math.inf,
        ),
    ],
)
def test_quota_is_the_tightest_limit_above_the_process(tmp_path, membership, files, cores):
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
