"""Puts rows of like sizes into groups, in each step, and cuts the groups to the memory budget.

Few groups waste work on padding, and many on running each op once per group. So several ladders
of widths are tried on the batch's own sizes, and the cheapest is taken.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphfix.ext.building import current_target

from ...common.partitions import count_ids
from ...common.sorting import position_dtype, positions_of, sort_order
from ...masked.costs import Costs
from ...masked.sizes import SMALLEST

# Widths fall from the longest row's by this ratio, for this many rungs.
_LADDERS = [(2, 0), (2, 1), (1.6, 2), (2, 2), (1.4, 3), (1.6, 4), (1.4, 6), (1.25, 9), (2, 31)]
_LADDERS += [(1.4, 31), (1.15, 31)]
_RUNGS = 32
_MAX_KEYS = 8
_HEIGHTS = SMALLEST * 8 ** np.arange(8, dtype=np.int64)
# The bytes that a device works through in the time that it takes to start an op.
_OP_ON_HOST, _OP_ON_DEVICE = 3e3, 1e6


@dataclass
class Work:
    """What one row takes, given its sizes."""

    sizes: Sequence[tf.Tensor]  # Each has an element for each row.
    costs: Costs
    keys: Sequence[int]  # The sizes that do not follow from each other.
    ops: int  # What starting a step costs, as a number of plain ops.


class Plan(NamedTuple):
    order: tf.Tensor  # The rows, in the order that they run in.
    slice_ids: tf.Tensor  # For each of those, the number of its slice.
    # How many rows, the last ones, are a slice each and are better off without masks.
    large_rows: tf.Tensor | None = None


def plan(work: Work, count: tf.Tensor, budget: float, may_unmask: bool) -> Plan:
    sizes = tf.cast(tf.stack(work.sizes, 1), tf.float32)
    if not work.keys:
        order = tf.range(tf.cast(count, tf.int64))
        return Plan(
            order, order // _rows_within(budget, tf.reduce_sum(work.costs.total(sizes[:1])))
        )
    start_up = work.ops * (_OP_ON_HOST if current_target().is_host else _OP_ON_DEVICE)
    # A size of 0 is padded even in a slice of one row.
    is_large = (work.costs.total(sizes) > start_up) & tf.reduce_all(sizes > 0, axis=1) & may_unmask
    groups, row_bytes = _groups(work, sizes * tf.cast(~is_large, tf.float32)[:, None], start_up)
    large = tf.cast(is_large, tf.int64)
    order = sort_order(groups + large * tf.size(row_bytes, tf.int64))
    groups, places = tf.gather(groups, order), positions_of(order)
    numbers = tf.cast(places, position_dtype("UnsortedSegmentMin"))
    firsts = tf.gather(tf.math.unsorted_segment_min(numbers, groups, tf.size(row_bytes)), groups)
    places -= tf.cast(firsts, tf.int64)
    most = _rows_within(budget, row_bytes)
    if current_target().compiles:
        is_first = _starts_even_slice(places, groups, most)
    else:
        is_first = tf.equal(places % tf.gather(most, groups), 0)
    slice_ids = tf.cumsum(tf.maximum(tf.cast(is_first, tf.int64), tf.gather(large, order))) - 1
    return Plan(order, slice_ids, tf.cast(tf.reduce_sum(large), tf.int32) if may_unmask else None)


def _groups(work: Work, sizes: tf.Tensor, start_up: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's group on the cheapest ladder, and the bytes of a padded row of each group."""
    keys = _keys(tf.math.log(tf.maximum(tf.gather(sizes, list(work.keys[:_MAX_KEYS]), axis=1), 1)))
    distinct, groups = tf.unique(tf.reshape(keys, [-1]), tf.int64)
    count = tf.size(distinct)
    widths = tf.math.unsorted_segment_max(tf.tile(sizes, [keys.shape[0], 1]), groups, count)
    row_bytes, members = work.costs.total(widths), count_ids(groups, count, tf.float32)
    groups = tf.reshape(groups, tf.shape(keys))
    costs = tf.reduce_sum(tf.gather(row_bytes + start_up / members, groups), axis=1)
    return tf.gather(groups, tf.argmin(costs)), row_bytes


def _starts_even_slice(places: tf.Tensor, groups: tf.Tensor, most: tf.Tensor) -> tf.Tensor:
    """Cuts each group into up to four equal slices that are more than half of a `_HEIGHTS` entry.

    XLA then compiles a width once for 2 to 32 rows, once for 33 to 256, and so on.
    """
    members = count_ids(groups, tf.size(most))
    heights = tf.reduce_max(tf.where(2 * members[:, None] > _HEIGHTS, _HEIGHTS, SMALLEST), axis=1)
    slices = tf.gather((members - 1) // tf.minimum(heights, most) + 1, groups)
    return places * slices % tf.gather(members, groups) < slices


def _rows_within(budget: float, row_bytes: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(budget / tf.maximum(row_bytes, 1), 1, 2**31), tf.int64)


def _keys(logs: tf.Tensor) -> tf.Tensor:
    """For each ladder and row, a number that is equal where all of the sizes are on one rung."""
    if current_target().compiles:  # Its regions pad to powers of two, whatever the batch.
        rungs = tf.math.ceil(tf.maximum(logs - math.log(2 * SMALLEST), 0) / math.log(2) - 1e-4)
        rungs = rungs[None]
    else:
        ratios, lowest = np.array(_LADDERS, np.float32).T[:, :, None, None]
        rungs = tf.minimum((tf.reduce_max(logs, axis=0) - logs) / np.log(ratios), lowest)
    digits = _RUNGS ** np.arange(logs.shape[1] + 1, dtype=np.int64)
    ladders = digits[-1] * np.arange(rungs.shape[0])[:, None]
    return tf.reduce_sum(tf.cast(rungs, tf.int64) * digits[:-1], axis=2) + ladders
