"""Row partitions, from ops that every target has and with sizes that come from shapes."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext.building import current_target, tagged

SORTED = "_graphfix_sorted"  # On an op whose result is in order, and nowhere negative.
DISTINCT = "_graphfix_distinct"  # On one whose ids hardly repeat. No result may depend on it.


def length_of(tensor: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """The size of the first axis."""
    known = tensor.shape[0] if tensor.shape.rank else None
    return tf.shape(tensor, dtype)[0] if known is None else tf.constant(known, dtype)


def splits_from_lengths(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.zeros([1], lengths.dtype), tf.cumsum(lengths)], axis=0)


def count_ids(ids: tf.Tensor, size: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """How often each of range(size) occurs in `ids`. Negative ids count for nothing."""
    target = current_target()
    # A GPU has no int64 kernel, and keeps most int32 tensors in host memory. All three are exact.
    runs = (t for t in (tf.int64, tf.float64) if target.runs("UnsortedSegmentSum", T=t))
    ones = tf.ones_like(ids, next(runs, tf.int32))
    return tf.cast(tf.math.unsorted_segment_sum(ones, ids, size), dtype)


def row_ids(splits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The row of each of `count` values, in the dtype of `splits`, in linear time.

    Splits [0, 2, 2, 5] mark the values 2, 2 and 5 as starts of rows. The marks per value are
    [0, 0, 2, 0, 0], and their running sum is the answer.
    """
    return tagged(tf.cumsum(count_ids(splits[1:], count + 1, splits.dtype)[:-1]), SORTED)


def expand_rows(lengths: tf.Tensor, count: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
    """The row splits for these lengths, and the row of each of their `count` values."""
    splits = splits_from_lengths(lengths)
    # XLA can fold this sum into a size. It cannot fold the last of the splits.
    return splits, row_ids(splits, tf.reduce_sum(lengths) if count is None else count)


def row_lengths(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    """`tensor`, whose rank is checked at run time if it is not known to be `rank`."""
    return tensor if tensor.shape.rank == rank else tf.ensure_shape(tensor, [None] * rank)


def per_row(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """`vector`, shaped to broadcast along the first axis of `like`."""
    if like.shape.rank is None:
        return tf.reshape(vector, tf.concat([[-1], tf.ones_like(tf.shape(like)[1:])], 0))
    return tf.reshape(vector, [-1] + [1] * (like.shape.rank - 1))


def refusing_negatives(ids: tf.Tensor) -> tf.Tensor:
    """For an op that would drop a negative id: now it is out of range at the other end."""
    return tf.where(ids < 0, tf.constant(ids.dtype.max - 1, ids.dtype), ids)
