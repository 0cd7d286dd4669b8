"""Whether a run of PyTorch's own tests is good enough."""

import re

TARGET = 0.9
HEADING = "## PyTorch's own tests\n"


def listed_failures(manual):
    """Return the tests that the table under HEADING names."""
    section = manual.split(HEADING)[1].partition("\n## ")[0]
    rows = "\n".join(line for line in section.splitlines() if line.startswith("|"))
    return set(re.findall(r"`(test_\w+)`", rows))


def complaints(passed, failed, listed):
    """Return what is wrong with a run, given the sets of its tests' names."""
    found = [f"{name} fails, and the docs do not list it." for name in sorted(failed - listed)]
    found += [f"{name} passes, but the docs list it." for name in sorted(passed & listed)]
    if len(passed) < TARGET * len(passed | failed):
        found.append(f"Fewer than {TARGET:.0%} pass.")
    return found
