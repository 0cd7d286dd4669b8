"""Pure functions from a plan to a faster one that gives the same bits."""

from collections.abc import Sequence

from distops.network.deadlock import Exchange
from distops.network.passes.buffers import reuse_buffers
from distops.network.passes.dead import drop_dead_layers
from distops.network.passes.fold import fold_constants
from distops.network.passes.fuse import fuse_pointwise
from distops.network.passes.merge import merge_collectives
from distops.network.plan import Plan


def simplify(plan: Plan, on_gpu: bool) -> Plan:
    """Run the passes that come before the ranks compare their collectives."""
    # Dead layers are not worth folding, and folding a shape can leave its tensor unread.
    return drop_dead_layers(fold_constants(drop_dead_layers(plan), on_gpu))


def schedule(plan: Plan, by_rank: Sequence[Sequence[Exchange]], on_gpu: bool) -> Plan:
    """Run the passes that come after `by_rank` has passed the deadlock check."""
    plan = merge_collectives(plan, by_rank)
    # Blocks that suit a CPU's cache would only multiply a GPU's launches.
    return reuse_buffers(plan if on_gpu else fuse_pointwise(plan))
