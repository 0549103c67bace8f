"""Reductions, and softmax. Along the ragged axis they become segment ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.building import current_target
from graphfix.ext.ops import Family, facts, for_ops, ops_of

from ...common.gradients import take
from ...common.widening import accumulating
from ..lifting.blocks import Blocks
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.partition import Partition, product, wide
from ..lifting.values import (
    Dense,
    Flat,
    PerRow,
    dims_of,
    leading,
    normal_axis,
    position_of,
    rank_of,
    reshape,
)
from .pointwise import like

_SEGMENT_OPS = {
    "Sum": (tf.math.segment_sum, tf.math.unsorted_segment_sum),
    "Max": (tf.math.segment_max, tf.math.unsorted_segment_max),
    "Min": (tf.math.segment_min, tf.math.unsorted_segment_min),
}


def reduce(op: str, value: Dense, axes: Sequence[int], keep_dims: bool = False) -> Dense:
    positions = [position_of(value, axis) for axis in axes]
    if not isinstance(value, Flat) or value.axis not in axes:
        reduced = getattr(tf.raw_ops, op)(
            input=value.tensor, axis=tf.constant(positions, tf.int32), keep_dims=keep_dims
        )
        if isinstance(value, Flat) and not keep_dims:
            return value.with_tensor(reduced, value.axis - sum(a < value.axis for a in axes))
        return like(value, reduced)
    if op not in _ALONG_ROWS:
        raise Declined("there is no form of it along the ragged axis")
    inner = [position for position in positions if position]
    reduced = _ALONG_ROWS[op](value.tensor, value.partition, inner)
    for axis in sorted(axes) if keep_dims else ():
        reduced = tf.expand_dims(reduced, axis + 1)
    return PerRow(reduced)


def row_sums(tensor: tf.Tensor, partition: Partition, inner: Sequence[int] = ()) -> tf.Tensor:
    terms = tf.reduce_sum(accumulating(tensor), inner) if inner else accumulating(tensor)
    return tf.cast(_by_row("Sum", terms, partition), tensor.dtype)


def _by_row(op: str, tensor: tf.Tensor, partition: Partition) -> tf.Tensor:
    """A segment op. What it gives for an empty row is a sum's zero, and otherwise not defined."""
    sorted_op, unsorted_op = _SEGMENT_OPS[op]
    # On a CPU the ops for sorted ids are several times faster, and so are their gradients.
    is_faster = current_target().is_host and tensor.dtype.is_floating
    if not is_faster or partition.uniform is not None:
        return unsorted_op(tensor, partition.ids, partition.rows.count)
    # The result ends with the last row that has values.
    reduced = sorted_op(tensor, partition.ids)
    missing = partition.rows.count - tf.shape(reduced)[0]
    padded = tf.pad(reduced, [[0, missing], *[[0, 0]] * (tensor.shape.rank - 1)])
    padded.set_shape([None, *tensor.shape[1:]])
    return padded


def row_peaks(op: str, tensor: tf.Tensor, partition: Partition) -> tf.Tensor:
    """For each value, its row's "Max" or "Min". Use it only where a NaN or an infinity is moot."""
    return tf.gather(_by_row(op, tf.stop_gradient(tensor), partition), partition.ids)


def _means(tensor: tf.Tensor, partition: Partition, inner: Sequence[int]) -> tf.Tensor:
    is_integer = tensor.dtype.is_integer
    sums = row_sums(tf.cast(tensor, tf.int64) if is_integer else tensor, partition, inner)
    counts = partition.lengths * wide(product([dims_of(tensor)[axis] for axis in inner]))
    counts = leading(counts, sums.shape.rank)
    divisor = tf.cast(tf.maximum(counts, 1), sums.dtype)
    if is_integer:
        return tf.cast(tf.truncatediv(sums, divisor), tensor.dtype)
    # The mean of an empty row is NaN. Getting it from 0 / 0 would put a NaN into the gradient too,
    # so the row divides by 1, and the NaN is added afterwards.
    undefined = tf.where(counts > 0, 0.0, np.nan)
    return sums / divisor + tf.cast(undefined, sums.dtype)


def _products(tensor: tf.Tensor, partition: Partition, inner: Sequence[int]) -> tf.Tensor:
    factors = tf.reduce_prod(tensor, inner) if inner else tensor
    if tensor.dtype.is_integer:
        return tf.math.unsorted_segment_prod(factors, partition.ids, partition.rows.count)
    # The gradient of a product by segments divides, which fails on zeros and tiny numbers.
    blocks = Blocks.of(partition)
    totals = tf.reduce_prod(blocks.pad(factors, 1), axis=1)
    running = blocks.running(totals, tf.reduce_prod, 1, exclusive=False)
    ones = tf.ones([1, *dims_of(factors)[1:]], tensor.dtype)
    lasts = blocks.partition.splits[1:] * tf.cast(partition.lengths > 0, tf.int64)
    return take(tf.concat([ones, running], axis=0), lasts)


def _extremes(op: str) -> Callable[[tf.Tensor, Partition, Sequence[int]], tf.Tensor]:
    def extremes(tensor: tf.Tensor, partition: Partition, inner: Sequence[int]) -> tf.Tensor:
        tensor, partition = _merged_with_rows(tensor, partition, inner)
        found = _by_row(op, tensor, partition)
        if not tensor.dtype.is_floating:
            return found
        # A segment op starts from the last finite number, and loses NaN. A sum tells of both.
        values, identity = tf.stop_gradient(tensor), facts(op).identity(tensor.dtype)
        seen = _by_row("Sum", _marks(values, identity), partition)
        return tf.where(seen > 0.5, found, seen + tf.constant(identity, seen.dtype))

    return extremes


def _marks(values: tf.Tensor, infinity: float) -> tf.Tensor:
    """NaN for NaN, 0 for `infinity`, and at least 1 for any other value."""
    if current_target().is_host:  # A CPU's comparisons and selects are not vectorised.
        largest = tf.constant(values.dtype.max, values.dtype)
        return tf.exp(values + largest if infinity < 0 else largest - values)
    counted = tf.cast(tf.not_equal(values, infinity), values.dtype)
    return tf.where(tf.math.is_nan(values), values, counted)


def _merged_with_rows(
    tensor: tf.Tensor, partition: Partition, inner: Sequence[int]
) -> tuple[tf.Tensor, Partition]:
    """One segment op over all reduced axes, so that ties share the gradient equally."""
    if not inner:
        return tensor, partition
    dims = dims_of(tensor)
    kept = [axis for axis in range(1, len(dims)) if axis not in inner]
    merged = partition.times(product([dims[axis] for axis in inner]))
    tensor = tf.transpose(tensor, [0, *inner, *kept])
    return reshape(tensor, [merged.total, *(dims[axis] for axis in kept)]), merged


def _norms(tensor: tf.Tensor, partition: Partition, inner: Sequence[int]) -> tf.Tensor:
    if not tensor.dtype.is_floating:
        raise Declined("only the norm of real floats is lifted along the ragged axis")
    return tf.sqrt(row_sums(tf.square(tensor), partition, inner))


def _any(tensor: tf.Tensor, partition: Partition, inner: Sequence[int]) -> tf.Tensor:
    return row_sums(tf.cast(tensor, tf.float32), partition, inner) > 0


_ALONG_ROWS: dict[str, Callable[[tf.Tensor, Partition, Sequence[int]], tf.Tensor]] = {
    "Sum": row_sums,
    "Mean": _means,
    "Prod": _products,
    "Max": _extremes("Max"),
    "Min": _extremes("Min"),
    "EuclideanNorm": _norms,
    "Any": _any,
    "All": lambda tensor, partition, inner: ~_any(~tensor, partition, inner),
}


def _reduction(call: Call) -> Result:
    value = call.value(0)
    axes = [normal_axis(int(axis), rank_of(value)) for axis in call.constant(1).flat]
    if len(set(axes)) < len(axes):
        raise Declined("it names an axis twice")
    return reduce(call.op, value, axes, call.attr("keep_dims"))


def _l2_loss(call: Call) -> Result:
    value = call.value(0)
    total = reduce("Sum", like(value, tf.square(value.tensor)), range(rank_of(value)))
    return like(total, total.tensor / 2)


def softmax(value: Dense, logarithm: bool) -> Dense:
    if rank_of(value) < 1:
        raise Declined("its input is a scalar")
    if not isinstance(value, Flat) or value.axis != rank_of(value) - 1:
        return like(value, (tf.nn.log_softmax if logarithm else tf.nn.softmax)(value.tensor))
    ids, logits = value.partition.ids, value.tensor
    shifted = logits - row_peaks("Max", logits, value.partition)
    weights = tf.exp(shifted)
    # An empty row's sum is never read, but its zero would put NaN into second derivatives.
    empty = tf.cast(
        leading(tf.equal(value.partition.lengths, 0), weights.shape.rank), weights.dtype
    )
    sums = row_sums(weights, value.partition) + empty
    result = shifted - take(tf.math.log(sums), ids) if logarithm else weights * take(1 / sums, ids)
    return value.with_tensor(result)


RULES: dict[str, LiftingRule] = {
    **for_ops(ops_of(Family.REDUCTION), _reduction),
    "L2Loss": _l2_loss,
    "Softmax": lambda call: softmax(call.value(0), logarithm=False),
    "LogSoftmax": lambda call: softmax(call.value(0), logarithm=True),
}
