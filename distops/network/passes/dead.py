"""Dropping what no output needs."""

from dataclasses import replace

from distops.network.plan import Plan


def drop_dead_layers(plan: Plan) -> Plan:
    """Return a plan without unread steps and constants. Collectives stay, since peers wait."""
    needed = set(plan.outputs.values())
    steps = []
    for step in reversed(plan.steps):
        if step.op.members or not needed.isdisjoint(step.outputs):
            steps.append(step)
            needed.update(step.inputs)
    constants = {tensor: value for tensor, value in plan.constants.items() if tensor in needed}
    return replace(plan, steps=tuple(reversed(steps)), constants=constants)
