"""Sorting and grouping of int64 keys, from ops that every target has.

XLA compiles `searchsorted` into a comparison of every pair, so what searches is kept out of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix.ext.building import current_target, tagging
from graphfix.ext.targets import UNCOMPILED, Fallback

from .choice import Result, choose
from .partitions import length_of


def positions_of(tensor: tf.Tensor) -> tf.Tensor:
    """0, 1, 2 and so on, for each item along the first axis."""
    return tf.range(length_of(tensor), dtype=tf.int64)


def sort_order(keys: tf.Tensor) -> tf.Tensor:
    """The positions of `keys`, lowest key first. Equal keys keep their order."""
    # As a matrix: XLA can abort the process when it bounds a Where that follows a vector's TopK.
    return tf.cast(tf.math.top_k(-keys[None], tf.shape(keys)[0]).indices, tf.int64)[0]


def with_shortcut(
    keys: tf.Tensor, applies: Callable[[], tf.Tensor], forms: Sequence[Callable[[], Result]]
) -> Result:
    """The first form if it `applies`, and otherwise the second, which sorts the keys.

    Only where such index work runs between compiled regions anyway, and the host can choose.
    """
    if current_target().fallback is not Fallback.AROUND_REGIONS or keys.shape.is_fully_defined():
        return forms[1]()
    with tagging(UNCOMPILED):
        return choose(applies(), forms)


def host_can_index(indices: tf.Tensor) -> bool:
    """Whether work on these runs between compiled regions on a CPU.

    A sparse kernel that is given positions for values then finds each entry's place in one pass.
    """
    return current_target().gaps_run_on_host and not indices.shape.is_fully_defined()


def position_dtype(op: str) -> tf.DType:
    """A type that holds every position exactly, and that `op` takes in the device's memory."""
    return tf.int64 if current_target().runs(op, T=tf.int64) else tf.float64


def placed(positions: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """A vector of `count` zeros, with `positions` at the distinct `places`."""
    positions = tf.cast(positions, position_dtype("UnsortedSegmentSum"))
    return tf.cast(tf.math.unsorted_segment_sum(positions, places, count), tf.int64)


def inverse_permutation(order: tf.Tensor) -> tf.Tensor:
    # XLA's InvertPermutation is for int32 only.
    return placed(positions_of(order), order, length_of(order))


def runs_of(sorted_keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each key: whether it starts a run of equal ones, and the number of its run."""
    starts = sorted_keys != tf.concat([sorted_keys[:1] - 1, sorted_keys], 0)[:-1]
    return starts, tf.cumsum(tf.cast(starts, tf.int64)) - 1


def true_positions(flags: tf.Tensor) -> tf.Tensor:
    """Where a vector holds True. Its size depends on the data, so do the arithmetic before it."""
    return tf.where(flags)[:, 0]
