"""Chooses all of a region's buckets together, from those that it has been compiled for.

If each size had its own ladder, four independent sizes on three rungs would make 81 compilations.
So the host remembers each layout, which is a bucket for every size, and takes the cheapest that
holds the batch. Only if none does, it makes one with room to spare.

What is remembered is only a suggestion. Every layout is checked against the batch before its use.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..common.choice import choose
from ..masked.costs import Costs, logarithms
from ..masked.sizes import LARGEST, SMALLEST

_REMEMBERED = 32
# A layout is good enough up to this many times the bytes of a batch whose sizes are this many times
# larger, plus what goes unnoticed.
_WASTE, _UNNOTICED = 1.5, 1e6
_ROOM, _ROOM_TO_GROW = 1.1, 1.7  # For a batch unlike all before, and after a near miss.
_RUNG = math.log(2) / 4
_MINOR_SHARE = 0.05  # A size that accounts for less of the bytes is simply doubled.
_ALIKE = (
    1.3  # Related sizes this close get one bucket after a near miss, so their order may change.
)


def chosen_layout(
    true: tf.Tensor, families: Sequence[int], costs: Costs, starts_exact: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The buckets for these sizes, and whether they are those of a first batch without padding.

    Sizes with one number in `families` keep their order.
    """
    sizes, count = tf.clip_by_value(true, 0, LARGEST), true.shape[0]
    memory = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
    # Regions of a loaded model may share a table. The last line counts the layouts.
    keys = tf.reshape(tf.range((_REMEMBERED + 1) * count, dtype=tf.int64), [-1, count]) + (
        count << 32
    )
    absent = tf.constant(-1, tf.int64)
    lines = tf.raw_ops.LookupTableFindV2(table_handle=memory, keys=keys, default_value=absent)
    lines.set_shape(keys.shape)
    known, latest = lines[:-1], lines[-1, 0]
    limit = _WASTE * costs.total(logarithms(sizes)[None] + math.log(_WASTE))[0] + _UNNOTICED
    prices = tf.where(_hold(known, sizes, families), costs.total(logarithms(known)), math.inf)
    cheapest, price = tf.gather(known, tf.argmin(prices)), tf.reduce_min(prices)

    def new_layout() -> tf.Tensor:
        layout = _with_room(sizes, np.equal.outer(families, families), known, costs, limit)
        if starts_exact:
            layout = tf.where(latest < 0, sizes, layout)
        is_new = price > costs.total(logarithms(layout)[None])[0]
        place = tf.gather(keys, tf.stack([(latest + 1) % _REMEMBERED, _REMEMBERED]))
        entries = tf.stack([layout, tf.fill([count], latest + 1)])
        taken = tf.cast(is_new, tf.int32) * 2
        stored = tf.raw_ops.LookupTableInsertV2(
            table_handle=memory, keys=place[:taken], values=entries[:taken]
        )
        with tf.control_dependencies([stored]):
            return tf.where(is_new, layout, cheapest)

    layout = choose(price <= limit, [lambda: cheapest, new_layout])
    layout.set_shape([count])
    is_first = (latest < 0) | tf.reduce_all(tf.equal(sizes, known[0]))
    return layout, is_first & tf.reduce_all(tf.equal(layout, sizes))


def _hold(layouts: tf.Tensor, sizes: tf.Tensor, families: Sequence[int]) -> tf.Tensor:
    """The padding rules count on buckets that keep the order of the sizes, and keep 0 and 1."""
    fits = (layouts >= sizes) & tf.equal(tf.minimum(layouts, 2), tf.minimum(sizes, 2))
    shifts = np.array(families, np.int64) << 32  # They keep each family together.
    ordered, order = tf.math.top_k(sizes + shifts, len(families))
    buckets = tf.gather(layouts + shifts, order, axis=1)
    steps, may_step = buckets[:, :-1] - buckets[:, 1:], ordered[:-1] > ordered[1:]
    in_order = tf.equal(steps, 0) | ((steps > 0) & may_step)
    return tf.reduce_all(fits, axis=1) & tf.reduce_all(in_order, axis=1)


def _with_room(
    sizes: tf.Tensor, related: Any, known: tf.Tensor, costs: Costs, limit: tf.Tensor
) -> tf.Tensor:
    logs, old = logarithms(sizes), logarithms(known)
    terms = costs.terms(logs[None])
    shares = tf.reduce_sum(tf.transpose(terms) * costs.powers, 0) / (tf.reduce_sum(terms) + 1)
    # A layout is near if the batch has not outgrown it by far, nor would waste much of it.
    joined = costs.total(tf.maximum(old, logs))
    near = (known[:, 0] >= 0) & (joined <= limit) & (joined <= _WASTE**2 * costs.total(old))
    is_miss = tf.reduce_any(near)
    room = tf.where(is_miss, math.log(_ROOM_TO_GROW), math.log(_ROOM))
    room /= tf.sqrt(tf.maximum(tf.reduce_sum(shares), 1))  # Several sizes may multiply.
    wanted = logs + tf.where(shares < _MINOR_SHARE, math.log(2), room)
    # No size gets more than a larger one does.
    wanted = tf.reduce_min(tf.where((sizes >= sizes[:, None]) & related, wanted, math.inf), axis=1)
    # It also holds all that the near ones held, so that independent sizes do not take turns.
    held = tf.reduce_max(tf.where(near[:, None], old, 0), axis=0) - _RUNG / 2
    wanted = tf.maximum(wanted, tf.minimum(held, logs + math.log(4)))
    below = (logs <= logs[:, None] + tf.where(is_miss, math.log(_ALIKE), 0) + 1e-5) & related
    wanted = tf.reduce_max(tf.where(below, wanted, 0), axis=1)
    rungs = tf.cast(tf.math.ceil(wanted / _RUNG), tf.float64)
    layout = tf.cast(tf.round(tf.exp(rungs * _RUNG)), tf.int64)
    return tf.where(sizes > 1, tf.clip_by_value(layout, SMALLEST, LARGEST), sizes)
