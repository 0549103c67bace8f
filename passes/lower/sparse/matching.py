"""Finds the entries that two lists of indices have in common, with one sort."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from ...common.partitions import count_ids, length_of
from ...common.sorting import inverse_permutation, merge_order, positions_of, runs_of
from .coordinates import sort_keys


class Pairs(NamedTuple):
    """One item per entry of both lists, by key. Positions count through one list, then the next."""

    order: tf.Tensor  # The entry's position.
    in_first: tf.Tensor
    paired: tf.Tensor
    partner: tf.Tensor  # The position of its match in the other list, or the one past the end.


def pair_up(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """Matches the n-th copy of a key in the first list with its n-th copy in the second.

    The sort is stable, so a run of equal keys reads `a a a b b`. Each match is then as far away as
    there are `a`s.
    """
    count, order = length_of(keys), merge_order(keys, first_count)
    in_first = order < first_count
    _, run = runs_of(tf.gather(keys, order))
    distance = tf.gather(count_ids(tf.where(in_first, run, -tf.ones_like(run)), count), run)
    wanted = positions_of(keys) + tf.where(in_first, distance, -distance)
    other = tf.minimum(wanted, count - 1)
    partner = tf.gather(order, other)
    paired = (wanted < count) & (tf.gather(run, other) == run)
    paired &= (partner < first_count) != in_first
    return Pairs(order, in_first, paired, tf.where(paired, partner, count))


def look_up(op: str, wanted: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """The position of each of `wanted` in `indices`, or the one past the end."""
    count = length_of(wanted)
    pairs = pair_up(sort_keys(op, tf.concat([wanted, indices], 0)), count)
    return tf.gather(pairs.partner, inverse_permutation(pairs.order)[:count]) - count
