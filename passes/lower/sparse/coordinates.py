"""The checks and the index arithmetic that sparse ops share. Ranks need not be known."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graphfix.ext import check_values, require
from graphfix.ext.building import current_target

from ...common.partitions import length_of, with_rank
from ...common.sorting import positions_of


def extent(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor | int:
    """The size of an axis, as a number where that spares a check at run time."""
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def checked_sparse(
    op: str, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The parts of a sparse tensor, which have to agree in size. The indices become int64."""
    indices, values, shape = with_rank(indices, 2), with_rank(values, 1), with_rank(shape, 1)
    require(extent(indices) == extent(values), f"{op}: indices and values differ in number")
    require(extent(indices, 1) == extent(shape), f"{op}: indices and shape differ in rank")
    return tf.cast(indices, tf.int64), values, tf.cast(shape, tf.int64)


def check_within(op: str, indices: tf.Tensor, shape: tf.Tensor) -> None:
    check_values(lambda: (indices >= 0) & (indices < shape), f"{op}: indices are within the shape")


def product(sizes: tf.Tensor) -> tf.Tensor:
    # XLA cannot take a size from a running product. Old GPUs have no other for int64.
    if current_target().runs("Prod", T=tf.int64):
        return tf.reduce_prod(sizes)
    return tf.math.cumprod(tf.concat([tf.ones([1], tf.int64), sizes], 0))[-1]


def checked_size(op: str, shape: tf.Tensor) -> tf.Tensor:
    """The number of elements in a dense tensor of this shape, which has to fit in int64."""
    # In integers, so that no compiled region has to run before the check.
    room = tf.truncatediv(tf.constant(tf.int64.max, tf.int64), tf.maximum(shape, 1))
    fits = tf.reduce_all(tf.math.cumprod(shape, exclusive=True) <= room)
    require(
        tf.reduce_all(shape >= 0) & (fits | tf.reduce_any(shape == 0)),
        f"{op}: a size is negative, or the flat index overflows int64",
    )
    return product(shape)


def strides(shape: tf.Tensor) -> tf.Tensor:
    return tf.math.cumprod(shape, exclusive=True, reverse=True)


def flat_positions(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Row-major positions. An index beyond the shape lands past the end, not in the next row."""
    axes = _by_axis(indices)
    inside = tf.reduce_all((axes >= 0) & (axes < shape[:, None]), axis=0)
    return tf.where(inside, tf.reduce_sum(axes * strides(shape)[:, None], axis=0), product(shape))


def _by_axis(indices: tf.Tensor) -> tf.Tensor:
    """A CPU is slow to broadcast along a short last axis."""
    return tf.transpose(indices)


def sort_keys(op: str, indices: tf.Tensor) -> tf.Tensor:
    """A number for each index, such that they compare as the indices do in row-major order.

    It counts within the box around the indices, since the kernels accept some beyond the shape.
    """
    axes = _by_axis(indices)
    # No GPU has Min for int64, and Grappler would turn the Max of a negation into one.
    lowest = -1 - tf.maximum(tf.reduce_max(-1 - axes, axis=1), -1)
    box = tf.maximum(tf.reduce_max(axes, axis=1), 0) - lowest + 1
    checked_size(op, box)
    return tf.reduce_sum((axes - lowest[:, None]) * strides(box)[:, None], axis=0)


def axis_flags(op: str, axes: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """For each axis of `shape`, whether it is among `axes`, which may count from the end."""
    known, rank = tf.get_static_value(axes), shape.shape[0]
    if known is not None and rank and np.all((known >= -rank) & (known < rank)):
        return tf.constant(np.isin(np.arange(rank), known % rank))
    axes, rank = tf.reshape(tf.cast(axes, tf.int64), [-1, 1]), length_of(shape)
    require((axes >= -rank) & (axes < rank), f"{op}: an axis is out of range")
    return tf.reduce_any(tf.where(axes < 0, axes + rank, axes) == positions_of(shape), axis=0)


def on_axes(flags: tf.Tensor, tensor: tf.Tensor, elsewhere: int = 0) -> tf.Tensor:
    """Indices or a shape, with `elsewhere` on the axes that `flags` leaves out."""
    return tf.where(flags, tensor, tf.constant(elsewhere, tf.int64))
