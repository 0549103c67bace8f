"""The padding rule for loops.

XLA requires a loop to keep the shape of each value. So the sizes in its body are the same in every
step, and are worked out before the region.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

import tensorflow as tf

from graphfix.ext import Node, Value, source_of
from graphfix.ext.building import emit
from graphfix.ext.gradients import is_gradient
from graphfix.ext.ir import ARG, LOOPS
from graphfix.ext.ops import Family, facts, may_fail

from ...common.compile_time import SPANS_DEVICES, is_invariant
from ..operands import Operand, Run, Site
from ..padded import Padded
from ..sizes import Dim, Size
from .lists import PaddedList, merged


def loop(site: Site, run: Run) -> list[Operand]:
    node = site.node
    slots = [slot for slot in range(len(node.inputs)) if not is_invariant(node, slot)]
    first = [site.data(slot) for slot in slots]
    last: list[Padded] = []

    def operands(tensors: Sequence[tf.Tensor], like: Sequence[Padded]) -> list[Operand]:
        given = list(site.operands)
        for slot, x, tensor in zip(slots, like, tensors, strict=True):
            given[slot] = Operand(site.sizes, padded=x.holding(tensor))
        return given

    def goes_on(*tensors: tf.Tensor) -> tf.Tensor:
        (verdict,) = run(node.callee("cond"), operands(tensors, first), None)
        if verdict is None or verdict.dims:
            site.decline("its condition is no scalar")
        return tf.cast(verdict.padded.tensor, tf.bool)

    def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results = run(node.callee("body"), operands(tensors, first), None)
        last[:] = [_kept(site, x, results[slot]) for x, slot in zip(first, slots, strict=True)]
        return [x.tensor for x in last]

    # A loop of no steps has no sizes to check.
    is_pure = not any(inner.stateful for inner in node.callee("cond").nodes)
    if is_pure and site.sizes.can_check_late:
        starts = goes_on(*(x.tensor for x in first))
    else:
        with site.sizes.arithmetic():
            starts = _may_hold(site, node.callee("cond").results[0].inputs[0])
    with site.sizes.only_if(starts), site.in_order():
        outputs = tf.while_loop(goes_on, step, [x.tensor for x in first])
    return operands(tf.nest.flatten(outputs), last)


def _may_hold(site: Site, condition: Value) -> tf.Tensor | None:
    """The parts of the condition that the host can test before the first step, such as `i < n`."""
    node = source_of(condition).node
    if node.op == "LogicalAnd":
        parts = [part for value in node.inputs if (part := _may_hold(site, value)) is not None]
        return reduce(tf.logical_and, parts) if parts else None
    holds = _at_first(site, condition) if condition.dtype == tf.bool else None
    return holds if holds is not None and holds.shape.rank == 0 else None


def _at_first(site: Site, value: Value) -> tf.Tensor | None:
    node = value.node
    if node.op == ARG:
        return site.operands[node.graph.args.index(node)].host
    is_pointwise = facts(node.op).family in (Family.ELEMENTWISE, Family.BROADCASTING)
    if node.op != "Const" and (not is_pointwise or may_fail(node)):
        return None
    inputs = [_at_first(site, own) for own in node.inputs]
    return None if any(tensor is None for tensor in inputs) else emit(node, inputs)[value.index]


def _kept(site: Site, first: Padded, result: Operand | None) -> Padded:
    """A step's result, in the shape that the loop began with."""
    x = None if result is None else result.padded
    if isinstance(first, PaddedList) and isinstance(x, PaddedList):
        return merged(site, first, x)
    if x is None or x.rank != first.rank or first.tensor.dtype in (tf.variant, tf.resource):
        site.decline("one of its values changes its rank or its kind")
    if not is_gradient(site.node) and not all(map(_is_steady, first.dims, x.dims)):
        site.decline("one of its values may change its size")
    x = site.led_by(x, first.dims)
    x.tensor.set_shape(first.tensor.shape)
    return x


def _is_steady(before: Dim, after: Dim) -> bool:
    """XLA lets no value grow by a broadcast, so there the two are only checked to be the same."""
    if isinstance(before, Size) and isinstance(after, Size):
        return before.covers(after) or (after.covers(before) and not before.sizes.per_row)
    return before == after


def mark_loops(nodes: Iterable[Node]) -> None:
    """As TensorFlow marks those that it traces for XLA: the buckets reach a body as constants."""
    for node in nodes:
        if node.op in LOOPS:
            attrs = {"_xla_propagate_compile_time_consts": True, SPANS_DEVICES: None}
            node.graph.update(node, attrs=attrs)
