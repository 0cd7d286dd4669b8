"""This process's place in COMM_WORLD."""

from distops import job


def rank() -> int:
    return job.current().rank
