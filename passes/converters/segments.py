"""Segment reductions and scatters. tf2onnx's overwrite repeated indices, and wrap negative ids."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Match
from graphfix.ext.building import tagged
from graphfix.ext.targets import GUARDED

from ..common.extremes import with_nan_restored
from ..common.gradients import dense_gradient
from .rules import again, converter_rule, rank_of, sizes_of


def _flat(
    node: Match, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """A row for each id, the ids, the number of segments, and the sizes of a row.

    The negative ids go to a new first segment, so an id that is too large still fails.
    """
    inner = sizes_of(node, data)[rank_of(node, ids) :]
    if ids.shape.rank != 1:
        data, ids = tf.reshape(data, [tf.size(ids), *inner]), tf.reshape(ids, [-1])
    ids = tf.maximum(tf.cast(ids, tf.int64), -1) + 1
    return data, ids, tf.cast(count, tf.int32) + 1, inner


@converter_rule("UnsortedSegmentSum")
def sum_by_scatter(node: Match, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Scatters the rows, since a scatter adds those that meet."""
    data, ids, count, inner = _flat(node, data, ids, count)
    shape = tf.cast(tf.stack([count, *inner]), tf.int64)
    return tf.scatter_nd(tf.expand_dims(ids, 1), data, shape)[1:]


@converter_rule("ScatterNd")
def scatter_onto_zeros(
    node: Match, indices: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor
) -> tf.Tensor:
    """Adds the updates to zeros."""
    if node.attr("bad_indices_policy", "") == "IGNORE":
        node.decline("it is to ignore bad indices")
    if updates.dtype == tf.bool:
        return tf.scatter_nd(indices, tf.cast(updates, tf.int32), shape) > 0
    return tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates)


@converter_rule("UnsortedSegmentMax", "UnsortedSegmentMin")
def extreme_by_scatter(node: Match, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Scatters the rows onto the value that the kernel starts from."""
    data, ids, count, inner = _flat(node, data, ids, count)
    is_max = node.op.endswith("Max")
    start = tf.fill(
        [count, *inner], tf.constant(data.dtype.min if is_max else data.dtype.max, data.dtype)
    )
    scatter = tf.tensor_scatter_nd_max if is_max else tf.tensor_scatter_nd_min
    best = scatter(start, tf.expand_dims(ids, 1), data)
    return (with_nan_restored(node.op, best, data, ids) if data.dtype.is_floating else best)[1:]


@converter_rule("UnsortedSegmentProd", limits="floats only")
def seeded_product(node: Match, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Gives each segment a row of ones, so that none is empty."""
    if not data.dtype.is_floating or not node.target.runs(node.op, T=data.dtype):
        node.decline(f"{node.target.name} has no exact product of {data.dtype.name}")
    data, ids, count, inner = _flat(node, data, ids, count)
    seeds = tf.ones([count, *inner], data.dtype)
    ids = tf.concat([ids, tf.cast(tf.range(count), tf.int64)], 0)
    return tagged(again(node, [tf.concat([data, seeds], 0), ids, count]), GUARDED)[1:]


@converter_rule("InvertPermutation")
def inverse_by_scatter(node: Match, order: tf.Tensor) -> tf.Tensor:
    """Scatters each position to the place that it names."""
    positions = tf.cast(tf.range(tf.size(order)), order.dtype)
    return tf.scatter_nd(tf.expand_dims(order, 1), positions, tf.shape(order, order.dtype))


@converter_rule("DynamicPartition")
def partition_by_gathers(node: Match, data: tf.Tensor, parts: tf.Tensor) -> list[tf.Tensor]:
    """Gathers the rows of each part."""
    inner = sizes_of(node, data)[rank_of(node, parts) :]
    rows = tf.reshape(data, [tf.size(parts), *inner]) if parts.shape.rank != 1 else data
    rows, parts = dense_gradient(rows), tf.reshape(parts, [-1])
    return [tf.gather(rows, tf.where(parts == i)[:, 0]) for i in range(node.attr("num_partitions"))]


@converter_rule("UpperBound", "LowerBound", limits="one row of integers")
def search_by_sorting(node: Match, sorted_keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Sorts the values in among the keys, and counts the keys before each."""
    if not values.dtype.is_integer or 1 not in (sorted_keys.shape[0], values.shape[0]):
        node.decline("it takes one row of integers")
    parts = [tf.reshape(sorted_keys, [-1]), tf.reshape(values, [-1])]
    is_key = [tf.ones_like(parts[0], tf.int32), tf.zeros_like(parts[1], tf.int32)]
    # The sort is stable, so of equal ones those of the first part come first.
    step = 1 if node.op == "UpperBound" else -1
    both = tf.concat(parts[::step], 0)
    order = tf.math.top_k(-1 - both, tf.size(both)).indices
    before = tf.cumsum(tf.gather(tf.concat(is_key[::step], 0), order))
    counts = tf.scatter_nd(tf.expand_dims(order, 1), before, tf.shape(both))
    counts = counts[tf.size(parts[0]) :] if step == 1 else counts[: tf.size(parts[1])]
    return tf.cast(tf.expand_dims(counts, 0), node.attr("out_type"))


@converter_rule("StridedSliceGrad")
def unslice_by_scatter(
    node: Match,
    shape: tf.Tensor,
    begin: tf.Tensor,
    end: tf.Tensor,
    strides: tf.Tensor,
    part: tf.Tensor,
) -> tf.Tensor:
    """Slices the positions alike, and scatters to those."""
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {f"{name}_mask": node.attr(f"{name}_mask") for name in names}
    size = tf.reduce_prod(shape)
    positions = tf.strided_slice(tf.reshape(tf.range(size), shape), begin, end, strides, **masks)
    flat = tf.scatter_nd(tf.reshape(positions, [-1, 1]), tf.reshape(part, [-1]), [size])
    return tf.reshape(flat, shape)
