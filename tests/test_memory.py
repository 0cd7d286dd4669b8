"""The memory that is left is the least that the host and any cgroup allow."""

import pytest

from distops.system.memory import available_bytes

V1, V2 = "sys/fs/cgroup/memory/job", "sys/fs/cgroup/job"


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"proc/self/cgroup": "0::/job", f"{V2}/memory.max": "max"}, 8 * 1024),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                f"{V2}/memory.max": "5000\n",
                f"{V2}/memory.current": "3000\n",
                f"{V2}/memory.stat": "file 900\nshmem 870\ninactive_file 10\nactive_file 20\n",
            },
            2030,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/job\n1:cpu:/",
                f"{V1}/memory.limit_in_bytes": "5000\n",
                f"{V1}/memory.usage_in_bytes": "4000\n",
                f"{V1}/memory.stat": "active_file 1\ntotal_inactive_file 10\ntotal_active_file 2\n",
            },
            1012,
        ),
    ],
)
def test_available_bytes(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected
