"""Every way to complete a list of requests."""

import os

from mpi4py import MPI

Request = MPI.Request


def until(attempt):
    while not (result := attempt()):
        os.sched_yield()
    return result


def _each(requests, tests):
    for index, request in enumerate(requests):
        status = MPI.Status()
        until(lambda: request.Test(status)) if tests else request.Wait(status)  # noqa: B023
        yield index, status


def _all(requests, tests):
    statuses = [MPI.Status() for _ in requests]
    if tests:
        until(lambda: Request.Testall(requests, statuses))
    else:
        Request.Waitall(requests, statuses)
    return enumerate(statuses)


def _any(requests, tests):
    while True:
        status = MPI.Status()
        if tests:
            index, done = Request.Testany(requests, status)
        else:
            index, done = Request.Waitany(requests, status), True
        if not done:
            os.sched_yield()
        elif index == MPI.UNDEFINED:
            return
        else:
            yield index, status


def _some(requests, tests):
    while True:
        statuses = [MPI.Status() for _ in requests]
        indices = (Request.Testsome if tests else Request.Waitsome)(requests, statuses)
        if indices is None:
            return
        if not indices:
            os.sched_yield()
        yield from zip(indices, statuses, strict=False)


def complete(step, requests):
    """Return the requests' statuses. The order in which they complete is free, so it is dropped."""
    way, tests = step.own.choice([_each, _all, _any, _some]), step.own.random() < 0.5
    step.log(f"{'Test' if tests else 'Wait'}{way.__name__}")
    done = sorted(way(requests, tests), key=lambda pair: pair[0])
    step.log("completed", [index for index, _ in done], "not null", [*map(bool, requests)])
    return [status for _, status in done]
