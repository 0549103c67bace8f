"""Chooses all of a region's buckets together, from those that it has been compiled for.

If each size had its own ladder, four independent sizes on three rungs would make 81 compilations.
So the host remembers each layout, which is a bucket for every size, and takes the cheapest that
holds the batch. Only if none does, it makes one with room to spare.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ext.analysis import CACHE
from graphfix.ext.building import tagging

from ..common.choice import choose
from ..masked.costs import Costs
from ..masked.sizes import LARGEST, SMALLEST

_REMEMBERED = 32  # The first lines of the memory are layouts.
_LATEST = _REMEMBERED  # This one counts them.
# Its sizes, its layout, whether that was exact, and how many more equal calls make sizes steady.
_LAST_CALL = _LATEST + np.arange(1, 5)
_STEADY = _LAST_CALL[-1:] + 1  # The sizes that are run without padding.
_UNNOTICED = 10**6  # Bytes of padding.
_DOUBLED = 4  # So many rungs double a size.
_RUNGS = np.minimum(np.round(SMALLEST * 2 ** (np.arange(128) / _DOUBLED)), LARGEST).astype(np.int64)
_MINOR_SHARE = 5  # In percent of the bytes. A size that accounts for less is simply doubled.


def chosen_layout(
    true: tf.Tensor, families: Sequence[int], costs: Costs, steady_after: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The buckets for these sizes, and whether they are exact, so that nothing is padded.

    They are for the sizes of the first `steady_after` calls, if those were all the same.
    Sizes with one number in `families` keep their order.
    """
    sizes = tf.clip_by_value(true, 0, LARGEST)
    memory = _Memory(families)
    last_sizes, last_layout, was_exact, awaited = tf.unstack(memory.read(_LAST_CALL))
    is_repeat, awaited = tf.reduce_all(tf.equal(sizes, last_sizes)), awaited[0]

    def choose_anew() -> list[tf.Tensor]:
        left = tf.where(awaited < 0, tf.cast(steady_after, tf.int64), awaited)
        left *= tf.cast(is_repeat | (awaited < 0), tf.int64)
        layout, is_exact = _cheapest(sizes, families, costs, tf.equal(left, 1), memory)
        notes = [tf.cast(is_exact, tf.int64), tf.maximum(left - 1, 0)]
        flags, counts = (tf.fill(sizes.shape, note) for note in notes)
        with memory.written(_LAST_CALL, tf.stack([sizes, layout, flags, counts])):
            return list(tf.identity_n([layout, flags]))

    forms = [lambda: [last_layout, was_exact], choose_anew]
    layout, flags = choose(is_repeat & tf.equal(awaited, 0), forms)
    layout.set_shape([len(families)])
    return layout, flags[0] > 0


class _Memory:
    """Numbered lines, each with a number for every size. One that was never written is all -1."""

    def __init__(self, families: Sequence[int]) -> None:
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
        # Without its note of types, which a cond's branch would take for that of a variable.
        self._table = tf.reshape(table, [])
        # Regions of a loaded model may share a table.
        self._columns = np.arange(len(families)) + (zlib.crc32(repr(families).encode()) << 30)

    def read(self, lines: Any) -> tf.Tensor:
        keys, absent = self._keys(lines), tf.constant(-1, tf.int64)
        found = tf.raw_ops.LookupTableFindV2(
            table_handle=self._table, keys=keys, default_value=absent
        )
        found.set_shape(keys.shape)
        return found

    def written(self, lines: Any, values: tf.Tensor) -> AbstractContextManager[None]:
        """What is made in the block waits for the writing."""
        with tagging(CACHE):  # A branch does not inherit the tags around its cond.
            stored = tf.raw_ops.LookupTableInsertV2(
                table_handle=self._table, keys=self._keys(lines), values=values
            )
        waiting: AbstractContextManager[None] = tf.control_dependencies([stored])
        return waiting

    def _keys(self, lines: Any) -> Any:
        return lines[:, None] * len(self._columns) + self._columns


def _cheapest(
    sizes: tf.Tensor, families: Sequence[int], costs: Costs, settles: tf.Tensor, memory: _Memory
) -> tuple[tf.Tensor, tf.Tensor]:
    """With `settles`, these sizes become the steady ones."""
    lines = memory.read(np.concatenate([np.arange(_LATEST + 1), _STEADY]))
    known, latest, steady = lines[:_LATEST], lines[_LATEST, 0], lines[-1]
    # A layout is good enough up to 1.5 times the bytes of sizes that are 1.5 times as large.
    limit = costs.total((sizes * 3 // 2)[None])[0] * 3 // 2 + _UNNOTICED
    prices = tf.where(_hold(known, sizes, families), costs.total(known), tf.int64.max)
    cheapest, price = tf.gather(known, tf.argmin(prices)), tf.reduce_min(prices)

    def new_layout() -> tf.Tensor:
        layout = tf.where(settles, sizes, _with_room(sizes, families, known, costs, limit))
        is_new = (price > costs.total(layout[None])[0]) | tf.equal(price, tf.int64.max) | settles
        places = tf.stack([(latest + 1) % _REMEMBERED, _LATEST, _STEADY[0]])
        entries = tf.stack([layout, tf.fill(sizes.shape, latest + 1), sizes])
        taken = tf.where(settles, 3, tf.where(is_new, 2, 0))
        with memory.written(places[:taken], entries[:taken]):
            return tf.where(is_new, layout, cheapest)

    layout = choose((price <= limit) & ~settles, [lambda: cheapest, new_layout])
    layout.set_shape(sizes.shape)
    is_steady = settles | tf.reduce_all(tf.equal(sizes, steady))
    return layout, is_steady & tf.reduce_all(tf.equal(layout, sizes))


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
    sizes: tf.Tensor, families: Sequence[int], known: tf.Tensor, costs: Costs, limit: tf.Tensor
) -> tf.Tensor:
    """A batch that is like none before gets a tenth more. One that just missed is taken to grow."""
    terms, related = costs.terms(sizes[None]), np.equal.outer(families, families)
    shares = tf.reduce_sum(tf.transpose(terms) * costs.powers, 0)
    shares //= tf.reduce_sum(terms) // 100 + 1
    growth = tf.where(tf.reduce_sum(shares) > 150, 2, 3)  # In rungs: fewer where sizes multiply.
    # Equal sizes are as a rule one size under several symbols.
    shares = tf.reduce_sum(tf.where(tf.equal(sizes, sizes[:, None]), shares, 0), axis=1)
    joined = costs.total(tf.maximum(known, sizes))
    near = (known[:, 0] >= 0) & (joined <= limit) & (joined <= 2 * costs.total(known))
    missed, own = tf.reduce_any(near), _rung(sizes)
    wanted = tf.where(missed, own + growth, _rung(sizes + sizes // 10))
    wanted = tf.where(shares < _MINOR_SHARE, own + _DOUBLED, wanted)
    # No size gets more than a larger one does.
    wanted = tf.reduce_min(tf.where((sizes >= sizes[:, None]) & related, wanted, len(_RUNGS)), 1)
    # It holds all that the near ones held, so that independent sizes do not take turns.
    held = _rung(tf.reduce_max(tf.where(near[:, None], known, 0), axis=0))
    wanted = tf.maximum(wanted, tf.minimum(held, own + 2 * _DOUBLED))
    # After a miss, neighbours share a bucket, so that they may change places.
    below = (sizes <= sizes[:, None]) | (missed & (own <= own[:, None] + 1))
    wanted = tf.reduce_max(tf.where(below & related, wanted, 0), axis=1)
    return tf.where(sizes > 1, tf.gather(_RUNGS, tf.minimum(wanted, len(_RUNGS) - 1)), sizes)


def _rung(sizes: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.LowerBound(sorted_inputs=_RUNGS[None], values=sizes[None])[0]
