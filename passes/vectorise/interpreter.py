"""Walks a loop's body, and has each node lifted by its rule."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from graphfix.ext import Declined, Node, Value
from graphfix.ext.analysis import effects_within, nodes_within, source_line
from graphfix.ext.gradients import has_custom_gradient
from graphfix.ext.ir import CALLS, CASES, CONDS
from graphfix.ext.ops import Family, joined, ops_of
from graphfix.ext.sizes import constant_of, shape_of

from ..common.gradients import dense_gradient, tie
from ..masked.rows import WIDEST
from . import idle
from .custom_gradients import lift_custom_gradient
from .growth import refuse_growth
from .halves import lift_widely
from .lifting.call import Call, LiftingRule, Result, read
from .lifting.partition import Rows
from .lifting.values import Encoded, Flat, Lifted, Listed, PerRow, Same, Sizes
from .rules import (
    contractions,
    control,
    creation,
    encoding,
    images,
    indexing,
    joining,
    layers,
    lists,
    loops,
    ordering,
    pointwise,
    reductions,
    reshaping,
    scans,
    segments,
    sets,
    sizes,
    slicing,
)

_FAMILIES = (
    *(contractions, control, creation, encoding, images, indexing, joining, layers, lists, loops),
    *(ordering, pointwise, reductions, reshaping, scans, segments, sets, slicing),
)
RULES: dict[str, LiftingRule] = joined(*(family.RULES for family in _FAMILIES))

# Their rules apply even where every input is the same for all rows.
_NEVER_SAME = {"Assert", "RaggedTensorToVariant", "SerializeSparse", *ops_of(Family.RANDOM)}
_PASS_THROUGH = ("Identity", "IdentityN", "Snapshot", "NoOp")


class Blocked(Declined):
    """A decline that names the node of the body which caused it."""

    def __init__(self, node: Node, reason: object) -> None:
        line = source_line(node)
        super().__init__(f"{node.op}{f' at {line}' if line else ''}: {reason}")
        self.node, self.reason = node, reason


def run_nodes(nodes: Sequence[Node], rows: Rows, values: dict[Value, Lifted]) -> None:
    """Adds the outputs of `nodes` to `values`."""
    while nodes:
        # The nodes that have no flat form, and with None those that depend on them.
        waiting: dict[Node, Blocked | None] = {}
        for node in nodes:
            if any(value.node in waiting for value in node.inputs):
                waiting[node] = None
                continue
            try:
                run_node(node, rows, values)
            except Blocked as blocked:
                if rows.policy.detour is None:
                    raise
                waiting[node] = blocked
        done = (
            set(rows.policy.detour(waiting, rows, values)) if waiting and rows.policy.detour else ()
        )
        nodes = [node for node in waiting if node not in done]


def run_node(node: Node, rows: Rows, values: dict[Value, Lifted]) -> None:
    try:
        call = Call(node, rows, [read(values, value) for value in node.inputs], run_nodes)
        with tf.device(node.device):
            outputs = _lift_once(call)
    except Blocked:
        raise
    except Declined as declined:
        raise Blocked(node, declined) from None
    for value, lifted in zip(node.outputs, outputs, strict=False):
        if lifted is not None:
            note_shape(lifted, shape_of(value))
            values[value] = lifted


def _lift_once(call: Call) -> Sequence[Lifted | None]:
    """Equal nodes share a result, and so the index arithmetic that follows from it."""
    node = call.node
    if has_custom_gradient(node):
        return lift_custom_gradient(call)
    if node.has_attr(WIDEST) and not isinstance(call.value(0), Same):
        return [Same(tf.reduce_max(call.value(0).tensor))]
    if node.op in _PASS_THROUGH:
        return call.inputs
    if shield := idle.shared_shield(call):
        return [shield]
    attrs = [(k, v.SerializeToString()) for k, v in sorted(node.proto.attr.items()) if k[0] != "_"]
    key = node.op, node.device, *attrs, *call.inputs
    shares = not node.stateful and not node.callees
    result = call.rows.once(key, lambda: _lift(call)) if shares else _lift(call)
    return result if isinstance(result, Sequence) else [result]


def _lift(call: Call) -> Result:
    node = call.node
    if node.op in CALLS:
        return call.run(node.callee("f"), call.rows, call.inputs)
    if len(node.outputs) == 1 and not node.stateful:
        known = constant_of(node.output)
        if known is not None and node.op != "EnsureShape":
            key = "constant", node.output.dtype, repr(known.tolist()), known.shape
            return call.rows.once(key, lambda: Same(tf.constant(known, node.output.dtype)))
    followed = sizes.follow(call)
    if followed is not None:
        return followed
    varies = any(isinstance(v, (Encoded, Listed)) for v in call.inputs) or not all(
        isinstance(value, Same) for value in call.values
    )
    if varies or node.op in _NEVER_SAME or _is_stateful_cond(node):
        if node.op not in RULES:
            raise Declined(_why_no_rule(node))
        result = lift_widely(RULES[node.op], call)
        if node.op in pointwise.RULES or node.op in contractions.RULES or node.op == "BroadcastTo":
            refuse_growth(call, result)
        idle.check_lifted(call, result)
        return result
    if _has_effects(node):
        raise Declined(_why_no_rule(node))
    tensors = call.emit(*idle.shared_operands(call))
    # The loop handed each variable a dense gradient, and an optimizer can tell the difference.
    if node.op == "ReadVariableOp":
        return Same(dense_gradient(tensors[0]))
    if node.op in ("ResourceGather", "ResourceGatherNd"):
        return Same(tie(tensors, [call.same(0)])[0])
    return [slicing.noting_slice(call, tensor) for tensor in tensors]


def _is_stateful_cond(node: Node) -> bool:
    return node.op in CONDS | CASES and (node.stateful or _has_effects(node))


def _has_effects(node: Node) -> bool:
    return bool(effects_within(node)) or any(map(has_custom_gradient, nodes_within(node)))


def _why_no_rule(node: Node) -> str:
    if node.callees:
        return "it calls a function that cannot be seen into"
    if node.has_effect:
        return "it has an effect, which has to happen once for each row"
    return "there is no form of it for all rows at once"


def note_shape(value: Lifted, shape: tf.TensorShape) -> None:
    if isinstance(value, (Sizes, Encoded, Listed)) or shape.rank is None:
        return
    dims = shape.as_list()
    if isinstance(value, Flat):
        dims = [None, *dims[: value.axis], *dims[value.axis + 1 :]]
    value.tensor.set_shape([None, *dims] if isinstance(value, PerRow) else dims)
