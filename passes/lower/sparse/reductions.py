"""Reductions and the softmax of a sparse tensor, as segment reductions."""

from __future__ import annotations

from functools import partial

import numpy as np
import tensorflow as tf

from graphfix.ext import Match, require, rule

from ...common.extremes import with_nan_restored
from ...common.partitions import length_of
from ...common.sorting import (
    inverse_permutation,
    positions_of,
    runs_of,
    sort_order,
    true_positions,
    with_shortcut,
)
from ...common.widening import comparable, widened
from .coordinates import (
    axis_flags,
    check_within,
    checked_size,
    checked_sparse,
    extent,
    flat_positions,
    on_axes,
    product,
    sort_keys,
)
from .entries import take, zeros_with_gradient

_NAN = "a NaN always wins the maximum, where the kernel's choice depends on its position"


@rule("SparseReduceSum", "SparseReduceMax", limits=_NAN)
def sparse_reduce(
    node: Match, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor
) -> tf.Tensor:
    """Reduces the values by their flat position in the output."""
    indices, values, shape = checked_sparse(node.op, indices, values, shape)
    kept = _kept_axes(node.op, axes, shape)
    indices, shape = on_axes(kept, indices), on_axes(kept, shape, 1)
    check_within(node.op, indices, shape)
    reduced = _reduce(node.op, values, flat_positions(indices, shape), product(shape))
    return tf.cast(tf.reshape(reduced, _output_axes(node, kept, shape)), values.dtype)


@rule("SparseReduceSumSparse", "SparseReduceMaxSparse", limits=_NAN)
def sparse_reduce_sparse(
    node: Match, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Sorts the entries by the axes that remain, and reduces each run to one entry."""
    indices, values, shape = checked_sparse(node.op, indices, values, shape)
    kept = _kept_axes(node.op, axes, shape)
    indices = on_axes(kept, indices)
    keys = sort_keys(node.op, indices)
    order = sort_order(keys)
    starts, run = runs_of(tf.gather(keys, order))
    reduced = _reduce(node.op, take(values, order), run, length_of(run))
    firsts = true_positions(starts)
    return (
        tf.gather(_output_axes(node, kept, indices), tf.gather(order, firsts)),
        tf.cast(take(reduced, tf.gather(run, firsts)), values.dtype),
        _output_axes(node, kept, on_axes(kept, shape, 1)),
    )


def _kept_axes(op: str, axes: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    rank = tf.rank(axes) if axes.shape.rank is None else axes.shape.rank
    require(rank <= 1, f"{op}: axes are neither a scalar nor a vector")
    checked_size(op, shape)
    reduced = axis_flags(op, axes, shape)
    known = tf.get_static_value(reduced)
    return ~reduced if known is None else tf.constant(~known)


def _output_axes(node: Match, kept: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Indices or a shape, without the reduced axes unless the node keeps them."""
    if node.attr("keep_dims"):
        return tensor
    return tf.gather(tensor, _axis_numbers(kept), axis=tensor.shape.rank - 1)


def _axis_numbers(flags: tf.Tensor) -> tf.Tensor:
    known = tf.get_static_value(flags)
    if known is not None:
        return tf.constant(np.flatnonzero(known), tf.int64)
    # XLA has to work these out as it compiles, which it cannot through Where or Cumsum.
    axis = positions_of(flags)
    flagged_so_far = _count(flags & (axis <= axis[:, None]))
    wanted = tf.range(_count(flags))
    return _count(flagged_so_far <= wanted[:, None])


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int64), axis=-1)


def _reduce(op: str, values: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The widened sum or maximum of each segment, and zero for an empty one."""
    wide = widened(values)
    if "Sum" in op:
        return tf.math.unsorted_segment_sum(wide, ids, count)
    largest = tf.math.unsorted_segment_max(comparable(wide, values.dtype), ids, count)
    # A segment maximum starts at the lowest finite number. That hides -inf, and an empty segment.
    above = wide != -np.inf if wide.dtype.is_floating else tf.ones_like(ids, tf.bool)
    state = tf.math.unsorted_segment_max(tf.cast(above, tf.float32), ids, count)
    if wide.dtype.is_floating:
        largest = tf.where(state > 0, largest, tf.constant(-np.inf, wide.dtype))
        largest = with_nan_restored("UnsortedSegmentMax", largest, wide, ids)
    return tf.where(state >= 0, comparable(largest, values.dtype), tf.zeros([], wide.dtype))


@rule("SparseSoftmax")
def sparse_softmax(
    node: Match, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> tf.Tensor:
    """Sorts the entries, as the kernel does, and normalises each run that shares a row."""
    indices, values, shape = checked_sparse(node.op, indices, values, shape)
    require(extent(shape) >= 2, f"{node.op}: the rank is below 2")
    checked_size(node.op, shape)
    keys, count = sort_keys(node.op, indices), length_of(values)
    forms = partial(positions_of, keys), partial(sort_order, keys)
    order = with_shortcut(keys, lambda: tf.reduce_all(keys[:-1] <= keys[1:]), forms)
    _, row = runs_of(tf.gather(keys - indices[:, -1], order))

    wide = widened(values)
    logits = tf.gather(tf.stop_gradient(wide), order)
    weights = tf.exp(logits - tf.gather(tf.math.unsorted_segment_max(logits, row, count), row))
    softmax = weights / _row_sums(weights, row)

    # The op's gradient reads the output as if it were in the order of the input. This factor is 1,
    # and has just those derivatives, of every order. For sorted entries they are the true ones.
    moved = softmax * tf.exp(zeros_with_gradient(wide))
    change = _row_sums(moved - softmax, tf.gather(row, inverse_permutation(order)))
    return tf.cast(moved / (1 + change), values.dtype)


def _row_sums(values: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """For each value, the sum of its row."""
    return take(tf.math.unsorted_segment_sum(values, row, length_of(row)), row)
