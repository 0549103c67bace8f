"""Replaces `tf.repeat`, which is behind `value_rowids()` and ragged broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf

from graphfix.ext import (
    Action,
    Context,
    Declined,
    Graph,
    Node,
    Pass,
    Severity,
    Stage,
    Value,
    replace,
    source_of,
)
from graphfix.ext.analysis import live_nodes

from ...common.gradients import take
from ...common.partitions import expand_rows, length_of, row_ids
from ...common.widening import accumulating
from .repeat_pattern import Repeat, find_gradients, find_repeat, inner_shape_reads

_COMPLAINT = "tf.repeat builds a mask of rows x the longest row, and tiles its data to that size"
_REGION_ATTRS = ("_tpu_replicate", "_xla_outside_compilation", "_XlaScope")


class LinearRepeat(Pass):
    """Computes tf.repeat and value_rowids() in linear time, and once for each partition."""

    name = "linear_repeat"
    stage = Stage.SPEED_UP
    order = 30

    def run(self, context: Context) -> None:
        shared: dict[Hashable, Value] = {}
        for gather in context.nodes("GatherV2"):
            repeat = find_repeat(gather)
            if repeat is None or repeat.data.dtype == tf.variant:
                continue
            with context.attempt(gather) as attempt:
                context.record(gather, "slow-repeat", Severity.SLOW, Action.REWRITTEN, _COMPLAINT)
                _rewrite(context, repeat, _row_ids(context, repeat, shared))
            if attempt.failure is not None:
                reasons = [f"{self.name} declined: {attempt.failure}"]
                context.record(
                    gather,
                    "slow-repeat",
                    Severity.HARMLESS,
                    Action.LEFT,
                    _COMPLAINT,
                    reasons=reasons,
                )


def make_repeats_linear(context: Context, graph: Graph) -> None:
    """For a map's body, whose mask would need groups of rows. The map's finding covers this."""
    for node in live_nodes(graph):
        repeat = find_repeat(node) if node.op == "GatherV2" and node.alive else None
        if repeat is not None and repeat.data.dtype != tf.variant:
            with context.attempt(node):
                _rewrite(context, repeat, _row_ids(context, repeat, {}))


def _row_ids(context: Context, repeat: Repeat, shared: dict[Hashable, Value]) -> Value:
    gather = repeat.gather
    if repeat.splits is None:
        inputs = [repeat.lengths, *repeat.shapes]
        return context.build(_from_lengths, inputs, gather, repeat.controls).outputs[0]
    place = gather.device, *(gather.attr(name, None) for name in _REGION_ATTRS)
    key = source_of(repeat.splits), place, repeat.controls
    if key not in shared or not shared[key].node.alive:
        [shared[key]] = context.build(_from_splits, [key[0]], gather, repeat.controls).outputs
    return shared[key]


def _from_lengths(lengths: tf.Tensor, *shapes: tf.Tensor) -> tf.Tensor:
    lengths = tf.cast(lengths, tf.int64)
    for shape in shapes:
        lengths = tf.broadcast_to(lengths, shape)
    return expand_rows(tf.maximum(tf.reshape(lengths, [-1]), 0))[1]


def _from_splits(splits: tf.Tensor) -> tf.Tensor:
    # Only their differences counted, so they need not start at 0.
    splits = tf.cast(splits, tf.int64)
    splits -= splits[0]
    return row_ids(splits, splits[-1])


def _rewrite(context: Context, repeat: Repeat, rows: Value) -> None:
    def swap(
        node: Node, code: Callable[..., tf.Tensor], *inputs: Value, after: Sequence[Node] = ()
    ) -> None:
        dtype = node.output.dtype
        waits = [*node.controls, *repeat.controls, *after]
        replace(
            node, context.build(lambda *x: tf.cast(code(*x), dtype), inputs, node, waits).outputs
        )

    def items(data: tf.Tensor) -> tf.Tensor:
        """`data` with the axes that are repeated along merged into one."""
        if repeat.depth == 1:
            return data
        shape = tf.shape(data)
        merged = tf.reduce_prod(shape[: repeat.depth], keepdims=True)
        return tf.reshape(data, tf.concat([merged, shape[repeat.depth :]], 0))

    def gradient(upstream: tf.Tensor, ids: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
        count = length_of(items(data), tf.int32)
        total = tf.math.unsorted_segment_sum(accumulating(upstream), ids, count)
        return tf.reshape(total, tf.shape(tf.expand_dims(data, repeat.depth)))

    def forward(data: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return take(items(data), ids)

    gather, data = repeat.gather, repeat.data
    graph = gather.graph
    for found in find_gradients(repeat):
        swap(found.total, gradient, found.upstream, rows, data, after=found.controls)
    for node in inner_shape_reads(repeat):
        swap(node, lambda x: tf.shape(x)[repeat.depth :], data)
    for node in gather.inputs[1].users:
        if node.op == "Size":
            swap(node, tf.size, rows)
    if repeat.splits is not None:
        swap(gather, lambda ids: ids, rows)
    else:
        swap(gather, forward, data, rows)
    if not graph.keeps_names and (repeat.where.alive or repeat.tile.alive):
        raise Declined("something else reads the mask or the tiled data")
