"""Engines with no passes, as the oracle for those with them."""

from dataclasses import replace

import numpy as np

from distops.cuda import to_host
from distops.network.device import as_device
from distops.network.engine import Engine
from distops.network.plan import make_plan


def plan_of(net, rank=0, size=1):
    return make_plan(net._graph, rank, size)


def plain_engine(net, comm, device="cpu"):
    place, plan = as_device(device), plan_of(net, comm.rank, comm.size)
    return Engine(replace(plan, constants=place.keep(plan.constants)), comm, place)


def bits(results):
    """Return what must be equal, in which all NaNs are alike."""
    arrays = {name: to_host(array) for name, array in results.items()}
    return {
        name: (x.dtype, x.shape, np.where(x == x, x, np.full_like(x, 77)).tobytes())
        for name, x in arrays.items()
    }
