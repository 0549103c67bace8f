"""Ops that choose or move elements."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from graphfix.ext import Match

from ..common.gradients import dense_gradient
from ..common.partitions import per_row
from .rules import converter_rule, rank_of, sizes_of


@converter_rule("Select", "SelectV2", limits="floats only")
def select_by_gather(node: Match, flags: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Gathers from both operands, where multiplying by a mask would let a NaN through."""
    if not x.dtype.is_floating:
        node.decline(f"it takes floats, and these are {x.dtype.name}")
    if node.op == "Select" and rank_of(node, flags) == 1 and rank_of(node, x) > 1:
        flags = per_row(flags, x)

    def positions(operand: tf.Tensor) -> tf.Tensor:
        # Not by a reshape, which ONNX cannot do to a size of 0.
        flat = tf.constant(0)
        for size in sizes_of(node, operand):
            flat = tf.expand_dims(flat, -1) * size + tf.range(size)
        return flat

    chosen = tf.cast(flags, tf.int32)
    places = chosen * positions(x) + (1 - chosen) * (positions(y) + tf.size(x))
    both = tf.concat([tf.reshape(x, [-1]), tf.reshape(y, [-1])], 0)
    return tf.gather(dense_gradient(both), places)


@converter_rule("Unpack")
def unpack_by_slices(node: Match, x: tf.Tensor) -> list[tf.Tensor]:
    """Slices out each item."""
    before = (slice(None),) * (node.attr("axis") % rank_of(node, x))
    return [x[(*before, index)] for index in range(node.attr("num"))]


@converter_rule("Slice")
def slice_by_ends(node: Match, x: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Works out where each axis ends, for a strided slice."""
    if not rank_of(node, x):
        return tf.identity(x)
    ends = tf.where(size == -1, tf.shape(x, size.dtype), begin + size)
    bounds = (tf.ensure_shape(bound, [x.shape.rank]) for bound in (begin, ends))
    return tf.strided_slice(x, *bounds, tf.ones([x.shape.rank], size.dtype))


@converter_rule("OneHot")
def one_hot_by_comparing(
    node: Match, ids: tf.Tensor, depth: tf.Tensor, on: tf.Tensor, off: tf.Tensor
) -> tf.Tensor:
    """Compares each id with every position."""
    rank = rank_of(node, ids)
    axis = node.attr("axis") % (rank + 1)
    positions = tf.cast(tf.range(depth), tf.int64)
    for _ in range(rank - axis):
        positions = tf.expand_dims(positions, -1)
    is_on = tf.expand_dims(tf.cast(ids, tf.int64), axis) == positions
    return tf.gather(tf.stop_gradient(tf.stack([off, on])), tf.cast(is_on, tf.int32))


@converter_rule("ShapeN", "Rank")
def from_shapes(node: Match, tensors: Any) -> Any:
    """Takes each shape by itself, or the size of one."""
    if node.op == "Rank":
        return tf.size(tf.shape(tensors))
    return [tf.shape(tensor, node.attr("out_type")) for tensor in tensors]


@converter_rule("BroadcastArgs", "BroadcastGradientArgs", limits="known ranks")
def broadcast_shapes(node: Match, first: tf.Tensor, second: tf.Tensor) -> Any:
    """Pads both shapes with ones, and compares them."""
    ranks = [shape.shape.num_elements() for shape in (first, second)]
    if None in ranks:
        node.decline("the rank of a shape is not known")
    a, b = (
        tf.concat([tf.ones([max(ranks) - rank], first.dtype), shape], 0)
        for shape, rank in zip((first, second), ranks, strict=True)
    )
    if node.op == "BroadcastArgs":
        return tf.where(a == 1, b, a)
    # For equal shapes the kernel names no axes, and otherwise each of size 1.
    differ = tf.reduce_any(a != b)
    return [tf.cast(tf.where((shape == 1) & differ)[:, 0], first.dtype) for shape in (a, b)]
