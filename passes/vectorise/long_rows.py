"""On a CPU, a loop works on each row while it is in the cache. On long rows that wins."""

from __future__ import annotations

import math

from graphfix.ext import Context, Declined, Graph, Node
from graphfix.ext.analysis import live_nodes, reachable_graphs
from graphfix.ext.gradients import is_float
from graphfix.ext.ir import LOOPS
from graphfix.ext.sizes import shape_of

from ..common.compile_time import is_invariant

_LONG = 1536
# The flat forms of these copy or hash each value several times.
_LONG_WITH = {
    **dict.fromkeys(("Conv2D", "DenseToDenseSetOperation"), 512),
    **dict.fromkeys("AvgPool DepthwiseConv2dNative MaxPool Unique UniqueWithCounts".split(), 256),
}


def refuse_long_rows(context: Context, body: Graph) -> None:
    """For a body that works on ragged rows, and not just pointwise."""
    if context.target.is_host:
        limit = _long_row(body)
        context.turning_lengths.add(limit)
        if context.row_length >= limit:
            raise Declined(
                f"the batch that it was traced for has {context.row_length:.0f} values in a row, "
                "and on a CPU a loop over rows that long is faster"
            )


def _long_row(body: Graph) -> float:
    """The mean length of the rows from which a map with this body keeps its loop."""
    nodes = [node for function in reachable_graphs([body]) for node in live_nodes(function)]
    if any(map(_is_recurrence, nodes)):
        return math.inf
    return min((_LONG_WITH.get(node.op, _LONG) for node in nodes), default=_LONG)


def _is_recurrence(node: Node) -> bool:
    """Its steps are small however long the row is, so all rows gain by taking them together."""
    slots = range(len(node.inputs)) if node.op in LOOPS else ()
    state = [node.outputs[slot] for slot in slots if not is_invariant(node, slot)]
    floats = [shape_of(value) for value in state if is_float(value)]
    return bool(floats) and all(shape.is_fully_defined() for shape in floats)
