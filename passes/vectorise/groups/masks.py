"""Takes out of a padded function the masks that protect nothing.

A result is masked so that no gradient comes back from its padding. That is needless if it has no
gradient, or if whatever reads it masks the same padding.
"""

from __future__ import annotations

import numpy as np

from graphfix.ext import Graph, Node, Value, replace
from graphfix.ext.analysis import live_nodes
from graphfix.ext.gradients import is_float
from graphfix.ext.ir import RESULT
from graphfix.ext.ops import Family, facts
from graphfix.ext.sizes import constant_of

from ...masked.padded import ZEROED, ZEROS_ARE_READ

_MASKS = {"SelectV2": 0, "MulNoNan": 1}  # The input that says where the padding is.


def drop_needless_masks(function: Graph) -> None:
    nodes, reached = live_nodes(function), {r.inputs[0] for r in function.results}
    for node in reversed(nodes):
        if facts(node.op).has_gradient and any(is_float(v) and v in reached for v in node.outputs):
            reached.update(node.inputs)
    live = {*nodes, *function.results}

    def is_guarded(value: Value, mask: Value) -> bool:
        """Whether its gradient is zero in the padding anyway."""
        users = [user for user in value.users if user in live and user.alive]
        return value not in reached or all(guards(user, value, mask) for user in users)

    def guards(user: Node, value: Value, mask: Value) -> bool:
        if user.op == RESULT or not any(is_float(v) and v in reached for v in user.outputs):
            return True
        is_masked = user.op in _MASKS and _parts(user)[1] == value and user.inputs.count(value) == 1
        if is_masked and (_parts(user)[0] == mask or user.has_attr(ZEROS_ARE_READ)):
            return True
        passes_zeros = user.op in ("ExpandDims", "Squeeze") or _scales_by_constant(user, value)
        return passes_zeros and is_guarded(user.output, mask)

    for node in reversed(nodes):
        is_optional = node.alive and node.has_attr(ZEROED) and not node.has_attr(ZEROS_ARE_READ)
        if is_optional and is_guarded(node.output, _parts(node)[0]):
            replace(node, [_parts(node)[1]])


def _parts(node: Node) -> tuple[Value, Value]:
    """The mask, and what it is applied to."""
    slot = _MASKS[node.op]
    return node.inputs[slot], node.inputs[1 - slot]


def _scales_by_constant(node: Node, value: Value) -> bool:
    """Whether the node keeps the value's shape, and passes a gradient of zero back as zero."""
    op = facts(node.op)
    if op.family not in (Family.ELEMENTWISE, Family.BROADCASTING):
        return False
    others = [constant_of(other) for other in node.inputs if other != value]
    is_linear = node.inputs.count(value) == 1 and (
        op.adds or node.inputs.index(value) in op.linear_in
    )
    return bool(is_linear) and all(
        known is not None and not known.ndim and np.isfinite(known) and known != 0
        for known in others
    )
