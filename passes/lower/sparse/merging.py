"""Pointwise ops on two sparse tensors, over the union of their entries."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import tensorflow as tf

from graphfix.ext import Match, check_values, require, rule

from ...common.partitions import length_of, with_rank
from ...common.sorting import host_can_index, true_positions
from ...common.widening import comparable, widened
from .coordinates import check_within, checked_sparse, extent, sort_keys
from .entries import take, take_or_zero
from .matching import are_in_order, look_up_both, merged_on_host, pair_up

_ORDERED = "operands are in row-major order, as the op asks, or have the same indices"


class _Union(NamedTuple):
    """Each entry of the output, with its value in one operand and that in the other, or zero."""

    indices: tf.Tensor
    paired: tf.Tensor
    own: tf.Tensor
    other: tf.Tensor


@rule(
    "SparseAdd",
    limits=f"{_ORDERED}; outer tapes get the true second derivative, which TensorFlow drops",
)
def sparse_add(node: Match, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Sorts the entries of both operands together, and adds those that meet."""
    *operands, threshold = inputs
    union, dtype = _union(node.op, operands), node.attr("T")
    total = tf.cast(union.own + union.other, dtype)
    magnitude = tf.abs(widened(total))
    # Only a sum can fall below the threshold. A NaN does.
    large = tf.cast(with_rank(threshold, 0), magnitude.dtype) <= magnitude
    kept = true_positions(~union.paired | large)
    return tf.gather(union.indices, kept), take(total, kept), operands[2]


@rule("SparseSparseMinimum", "SparseSparseMaximum", limits=_ORDERED)
def sparse_extremum(node: Match, *operands: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Sorts the entries of both operands together, and compares each with its match or zero."""
    union, dtype = _union(node.op, list(operands)), node.attr("T")
    check_within(node.op, union.indices, operands[2])
    choose = tf.minimum if node.op == "SparseSparseMinimum" else tf.maximum
    chosen = comparable(choose(comparable(union.own, dtype), comparable(union.other, dtype)), dtype)
    return union.indices, tf.cast(chosen, dtype)


@rule("SparseAddGrad", limits=_ORDERED)
def sparse_add_grad(node: Match, gradient: tf.Tensor, *indices: tf.Tensor) -> list[tf.Tensor]:
    """Each entry of an operand takes the gradient of the sum's entry at its index, or zero."""
    *operands, summed = (with_rank(own, 2) for own in indices)
    # TensorFlow declares this op to have no gradient.
    gradient = tf.stop_gradient(widened(with_rank(gradient, 1)))
    require(extent(gradient) == extent(summed), f"{node.op}: gradient and sum differ in size")
    for own in operands:
        require(extent(own, 1) == extent(summed, 1), f"{node.op}: the indices differ in rank")
    found = look_up_both(node.op, operands[0], operands[1], summed)
    return [tf.cast(take_or_zero(gradient, own), node.attr("T")) for own in found]


def _union(op: str, operands: list[tf.Tensor]) -> _Union:
    a_indices, a_values, a_shape = checked_sparse(op, *operands[:3])
    b_indices, b_values, b_shape = checked_sparse(op, *operands[3:])
    require(extent(a_shape) > 0, f"{op}: the operands are scalars")
    require(extent(a_shape) == extent(b_shape), f"{op}: the operands differ in rank")
    require(a_shape == b_shape, f"{op}: the operands differ in shape")
    indices, first_count = tf.concat([a_indices, b_indices], 0), length_of(a_indices)
    keys = cache(lambda: sort_keys(op, indices))
    check_values(lambda: are_in_order(keys(), first_count), f"{op}: {_ORDERED}")
    if host_can_index(indices):
        merged, pairs = merged_on_host(a_indices, b_indices, a_shape)
    else:
        pairs = pair_up(keys(), first_count)
        merged = tf.gather(indices, pairs.order)
    values = tf.concat([widened(a_values), widened(b_values)], 0)
    return _Union(
        merged,
        pairs.partner < length_of(indices),
        take(values, pairs.order),
        take_or_zero(values, pairs.partner),
    )
