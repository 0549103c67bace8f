"""SparseFillEmptyRows and its gradient."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Match, require, rule
from graphfix.ext.building import tagging
from graphfix.ext.targets import UNCOMPILED

from ...common.filling import Filled, fill_empty_rows, fill_empty_rows_gradient
from ...common.partitions import length_of
from ...common.sorting import host_can_index, positions_of
from .coordinates import checked_sparse, extent
from .entries import take


@rule("SparseFillEmptyRows")
def sparse_fill_empty_rows(
    node: Match, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, default: tf.Tensor
) -> Filled:
    """Sorts a filler for each row in among the entries, and keeps those of the empty rows."""
    indices, values, shape = checked_sparse(node.op, indices, values, shape)
    if shape.shape[0] == 0:
        node.decline("a scalar has no rows")
    require(extent(shape) > 0, f"{node.op}: a scalar has no rows")
    if not host_can_index(indices):
        return fill_empty_rows(node.op, indices, values, shape[0], default)
    positions, end = positions_of(values), length_of(values)
    with tagging(UNCOMPILED):
        filled = Filled(
            *tf.raw_ops.SparseFillEmptyRows(
                indices=indices, values=positions, dense_shape=shape, default_value=end
            )
        )
    choices = tf.concat([values, tf.ensure_shape(default, [])[None]], 0)
    return filled._replace(values=take(choices, filled.values))


@rule("SparseFillEmptyRowsGrad")
def sparse_fill_empty_rows_grad(
    node: Match, reverse_index_map: tf.Tensor, gradient: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Gathers the gradients of the entries, and sums the rest for the default value."""
    return fill_empty_rows_gradient(node.op, reverse_index_map, gradient)
