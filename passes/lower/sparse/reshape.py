"""SparseReshape, as arithmetic on flat positions."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Match, require, rule

from ...common.partitions import length_of, with_rank
from ...common.sorting import positions_of
from .coordinates import checked_size, extent, strides


@rule("SparseReshape")
def sparse_reshape(
    node: Match, indices: tf.Tensor, shape: tf.Tensor, new_shape: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Flattens each index with the old strides, and takes it apart with the new ones."""
    indices, shape, new_shape = with_rank(indices, 2), with_rank(shape, 1), with_rank(new_shape, 1)
    require(extent(indices, 1) == extent(shape), f"{node.op}: indices and shape differ in rank")
    missing = tf.cast(new_shape == -1, tf.int64)
    missing_count, given = tf.reduce_sum(missing), new_shape + 2 * missing
    size, given_size = checked_size(node.op, shape), checked_size(node.op, given)
    require(
        (missing_count == 0) | ((missing_count == 1) & (given_size > 0)),
        f"{node.op}: only one size may be -1, and then no other may be 0",
    )
    inferred = 1 + missing_count * (size // tf.maximum(given_size, 1) - 1)
    require(given_size * inferred == size, f"{node.op}: the shapes differ in number of elements")
    resolved = given + missing * (inferred - 1)

    unchanged = _same_shape(shape, resolved)
    require(
        (size > 0) | (length_of(indices) == 0) | unchanged,
        f"{node.op}: a tensor with no elements has entries",
    )

    axes = tf.transpose(indices)  # A CPU is slow along a short last axis.
    flat = tf.reduce_sum(axes * strides(shape)[:, None], axis=0, keepdims=True)
    # Div rounds to zero as the kernel does, so a negative position stays out of range.
    quotients = tf.raw_ops.Div(x=flat, y=tf.maximum(strides(resolved), 1)[:, None])
    # Each quotient less the part that the axis before it took. FloorMod is not on every GPU.
    taken = tf.concat([tf.zeros_like(flat), quotients], axis=0)[:-1] * resolved[:, None]
    new_axes = quotients - taken
    if shape.shape.is_compatible_with(resolved.shape):
        # The kernel then returns its input, where an index beyond a row is not in the next one.
        chosen = positions_of(resolved) + tf.cast(unchanged, tf.int64) * length_of(resolved)
        new_axes = tf.gather(tf.concat([new_axes, axes], 0), chosen)
    return tf.transpose(new_axes), resolved


def _same_shape(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Compares two shapes whose ranks may differ. The marks line up only if they do not."""
    mark = tf.constant([-1], tf.int64)
    return tf.reduce_all(tf.concat([one, mark, other], 0) == tf.concat([other, mark, one], 0))
