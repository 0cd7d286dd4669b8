"""A plan as a table and as a drawing."""

from collections.abc import Iterable, Sequence
from math import prod

from distops.kernels.shapes import DYNAMIC
from distops.network.graph import Node
from distops.network.plan import Plan
from distops.network.spec import Spec

_MOST_CONSTANTS = 8  # that are listed singly
_MOST_LISTED = 4  # tensors in one cell
_WIDEST = 32  # a longer cell pushes its own row along, and no other


def describe(plan: Plan) -> str:
    """Return a table with a row for each input, step and output, and the constants and totals."""
    names, specs = [_shown(name) for name in plan.names], plan.specs
    rows = [("input", _shown(name), str(specs[at]), "", "") for name, at in plan.inputs.items()]
    if len(plan.constants) <= _MOST_CONSTANTS:
        rows += [("constant", names[at], str(specs[at]), "", "") for at in plan.constants]
    else:
        size = _size(specs[tensor] for tensor in plan.constants)
        rows.append(("constants", f"{len(plan.constants)} tensors", size, "", ""))
    for number, step in enumerate(plan.steps, 1):
        made = _listed([names[tensor] for tensor in step.outputs])
        shapes = _listed([str(specs[tensor]) for tensor in step.outputs])
        source = f"{step.op} of {_listed([names[tensor] for tensor in step.inputs])}"
        rows.append(
            (f"step {number}", made, shapes, _moved(plan, step), f"{source}  ({step.site})")
        )
    for name, tensor in plan.outputs.items():
        rows.append(("output", _shown(name), str(specs[tensor]), "", names[tensor]))
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST), default=0)
        for column in zip(*rows, strict=True)
    ]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([_title(plan), *lines, _totals(plan)])


def to_dot(plan: Plan) -> str:
    """Return a Graphviz graph of the steps, with the tensors' shapes on its edges."""
    lines = [f"label={_label(_title(plan))}", "node [shape=box]"]
    makers = {tensor: f"t{tensor}" for tensor in (*plan.inputs.values(), *plan.constants)}
    for tensor, node in makers.items():
        shape = "plaintext" if tensor in plan.constants else "ellipse"
        lines.append(f"{node} [shape={shape}, label={_label(plan.names[tensor])}]")

    def edge(tensor: int, node: str) -> str:
        return f"{makers[tensor]} -> {node} [label={_label(str(plan.specs[tensor]))}]"

    for number, step in enumerate(plan.steps, 1):
        label = _label(f"{number}. {step.name}", str(step.op), _moved(plan, step))
        style = ", style=filled, fillcolor=lightblue" if step.op.members else ""
        lines.append(f"s{number} [label={label}{style}]")
        lines += [edge(tensor, f"s{number}") for tensor in step.inputs]
        makers.update(dict.fromkeys(step.outputs, f"s{number}"))
    for number, (name, tensor) in enumerate(plan.outputs.items()):
        lines += [f"o{number} [shape=ellipse, label={_label(name)}]", edge(tensor, f"o{number}")]
    return "digraph engine {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _title(plan: Plan) -> str:
    return f"Engine on rank {plan.rank} of {plan.size}"


def _totals(plan: Plan) -> str:
    collectives = [step for step in plan.steps if step.op.members]
    # Each of a collective step's outputs comes from one of its first inputs.
    given = (plan.specs[at] for step in collectives for at in step.inputs[: len(step.outputs)])
    return (
        f"Steps: {len(plan.steps)}. Exchanges: {len(collectives)}, of {_size(given)}. "
        f"Buffers: {len(set(plan.buffers.values()))}."
    )


def _moved(plan: Plan, step: Node) -> str:
    if step.op.is_view:
        return "view"
    read = () if step.op.reads_only_shapes else step.inputs
    return " -> ".join(_size(plan.specs[at] for at in side) for side in (read, step.outputs))


def _size(specs: Iterable[Spec]) -> str:
    """Return their bytes, where n stands for the product of a tensor's dynamic lengths."""
    fixed = scaled = 0
    for spec in specs:
        if spec.is_static:
            fixed += spec.nbytes
        else:
            scaled += spec.dtype.itemsize * prod(at for at in spec.shape if at != DYNAMIC)
    if not scaled:
        return _bytes(fixed)
    return f"{_bytes(scaled)}*n" + f" + {_bytes(fixed)}" * bool(fixed)


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{round(count / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _listed(items: Sequence[str]) -> str:
    if len(items) <= _MOST_LISTED:
        return ", ".join(items)
    return f"{', '.join(items[: _MOST_LISTED - 1])} and {len(items) - _MOST_LISTED + 1} more"


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _label(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_shown(line).translate(escapes) for line in lines) + '"'
