"""Who waits for whom, across all of a job's communicators. docs/architecture.md has the design.

Only `own.py` and `watch.py` use the core, so the launcher can ask a job without NumPy.
"""
