"""argmax, argmin, top-k and sorting. Ties go to the first, as in the stock kernels."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.ops import for_ops

from ...common.gradients import take
from ...common.sorting import position_dtype
from ...common.widening import accumulating
from ..lifting.blocks import Blocks
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.partition import Fixed, Partition, narrow, product, wide
from ..lifting.values import (
    Flat,
    PerRow,
    dims_of,
    leading,
    move_axis,
    normal_axis,
    position_of,
    rank_of,
    reshape,
)
from .pointwise import like
from .reductions import row_peaks


def _arg_extreme(call: Call) -> Result:
    value = call.value(0)
    axis = normal_axis(int(call.constant(1)), rank_of(value))
    if not isinstance(value, Flat) or axis != value.axis:
        position = tf.constant(position_of(value, axis), call.attr("Tidx"))
        (found,) = call.emit(value.tensor, position)
        if isinstance(value, Flat):
            return value.with_tensor(found, value.axis - (axis < value.axis))
        return like(value, found)
    partition, count = value.partition, call.rows.count
    call.rows.require(partition.lengths > 0, f"{call.op}: the reduction axis is empty")
    scores = accumulating(tf.stop_gradient(value.tensor))
    scores = tf.cast(scores, tf.float32) if scores.dtype == tf.bool else scores
    is_max = call.op == "ArgMax"
    if scores.dtype.is_floating:
        # NaN never wins. Nor does an infinity on the losing side, against the last finite number.
        worst = tf.constant(scores.dtype.min if is_max else scores.dtype.max, scores.dtype)
        scores = tf.where(scores > worst if is_max else scores < worst, scores, worst)
    wins = tf.equal(scores, row_peaks("Max" if is_max else "Min", scores, partition))
    dtype = position_dtype("UnsortedSegmentMin")
    places = leading(tf.cast(partition.flat_indices, dtype), scores.shape.rank)
    places = tf.where(wins, places, tf.constant(dtype.max, dtype))
    first = tf.math.unsorted_segment_min(places, partition.ids, count)
    local = tf.cast(first, tf.int64) - leading(partition.starts, scores.shape.rank)
    return PerRow(tf.cast(local, call.attr("output_type")))


def _top_k(call: Call) -> Result:
    value, (k,) = call.value(0), call.sizes(1)
    if rank_of(value) < 1:
        raise Declined("its input is a scalar")
    if not isinstance(value, Flat) or value.axis != rank_of(value) - 1:
        return [like(value, tensor) for tensor in call.emit(value.tensor, call.same(1))]
    if not call.attr("sorted"):
        raise Declined("the order of its results is the kernel's own")
    partition, (total, *inner) = value.partition, dims_of(value.tensor)
    if not isinstance(k, Partition) or not k.equals(partition):
        fits = (wide(k) >= 0) & (wide(k) <= partition.lengths)
        call.rows.require(fits, "TopKV2: a row has fewer than k values")
    width = product(inner)
    columns = reshape(value.tensor, [total, width])
    keys = _sort_keys(columns)
    if isinstance(k, Partition):
        kept = k.as_axis(call.op)
        order = _descending(keys, partition.ids, value.tensor.dtype.size <= 4)
        if not kept.equals(partition):
            order = tf.gather(order, kept.positions + kept.spread(partition.starts))
    else:
        kept = call.rows.uniform(k)
        order = _best_of_blocks(keys, partition, k, kept, value.tensor.dtype.size <= 4)
    cells = order * wide(width) + tf.range(wide(width))
    values = take(tf.reshape(columns, [-1]), cells)
    indices = tf.cast(order - kept.spread(partition.starts)[:, None], call.node.outputs[1].dtype)
    if isinstance(k, Partition):
        return [Flat(reshape(t, [kept.total, *inner]), kept, value.axis) for t in (values, indices)]
    shape = [call.rows.count, k, *inner]
    return [PerRow(move_axis(reshape(t, shape), 1, len(inner) + 1)) for t in (values, indices)]


def _sort_keys(values: tf.Tensor) -> tf.Tensor:
    """int64 in the same order. A NaN among floats would disorder the other rows too."""
    if values.dtype == tf.uint64:
        raise Declined("uint64 has no order-keeping key")
    if not values.dtype.is_floating:
        shift = 2**31 if values.dtype == tf.uint32 else 0
        return tf.cast(values, tf.int64) - shift
    values = accumulating(tf.stop_gradient(values))
    integer = tf.int64 if values.dtype == tf.float64 else tf.int32
    bits = tf.cast(tf.bitcast(values, integer), tf.int64)
    return tf.where(bits < 0, integer.min - bits, bits)


def _descending(keys: tf.Tensor, ids: tf.Tensor, keys_are_narrow: bool) -> tf.Tensor:
    """For [total, columns] keys: the flat indices that sort each column within each row."""

    def order_of(lines: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.math.top_k(lines, tf.shape(lines)[1]).indices, tf.int64)

    lines = tf.transpose(keys)
    if keys_are_narrow:
        return tf.transpose(order_of(lines - ids * 2**32))
    by_key = order_of(lines)
    return tf.transpose(tf.gather(by_key, order_of(-tf.gather(ids, by_key)), batch_dims=1))


def _best_of_blocks(
    keys: tf.Tensor, partition: Partition, k: Fixed, kept: Partition, keys_are_narrow: bool
) -> tf.Tensor:
    """Sorts only the k best of each block, so that a long row costs a scan and not a sort."""
    blocks, k = Blocks.of(partition, narrow(k)), narrow(k)
    padded = blocks.pad(keys, -(2**31 if keys_are_narrow else 2**63))
    best = tf.math.top_k(tf.transpose(padded, [0, 2, 1]), k)
    shape = [blocks.count * k, dims_of(keys)[1]]
    candidates = reshape(tf.transpose(best.values, [0, 2, 1]), shape)
    places = blocks.firsts[:, None, None] + tf.cast(tf.transpose(best.indices, [0, 2, 1]), tf.int64)
    ids = tf.reshape(tf.tile(blocks.row_ids[:, None], [1, k]), [-1])
    order = _descending(candidates, ids, keys_are_narrow)
    winners = tf.gather(order, kept.positions + kept.spread(blocks.partition.starts * wide(k)))
    cells = winners * wide(shape[1]) + tf.range(wide(shape[1]))
    return tf.gather(tf.reshape(places, [-1]), cells)


RULES: dict[str, LiftingRule] = {**for_ops("ArgMax ArgMin", _arg_extreme), "TopKV2": _top_k}
