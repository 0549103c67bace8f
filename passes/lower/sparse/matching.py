"""Finds the entries that two lists of indices have in common."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import tensorflow as tf

from ...common.partitions import count_ids, length_of
from ...common.sorting import inverse_permutation, positions_of, runs_of, sort_order, with_shortcut
from .coordinates import sort_keys


class Pairs(NamedTuple):
    """One item per entry of both lists, by key. Positions count through one list, then the next."""

    order: tf.Tensor  # The entry's position.
    in_first: tf.Tensor
    paired: tf.Tensor
    partner: tf.Tensor  # The position of its match in the other list, or the one past the end.


def pair_up(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """Matches the n-th copy of a key in the first list with its n-th copy in the second."""
    forms = [
        lambda: _merged(keys, first_count),
        lambda: _sorted(_walk_keys(keys, first_count), first_count),
    ]
    return with_shortcut(keys, partial(_both_rise, keys, first_count), forms)


def are_in_order(keys: tf.Tensor, first_count: tf.Tensor) -> tf.Tensor:
    """For each entry of two lists, whether `pair_up` treats it as a kernel would."""
    keys, position = _walk_keys(keys, first_count), positions_of(keys)
    return (position == first_count) | (tf.gather(keys, tf.maximum(position - 1, 0)) <= keys)


def _walk_keys(keys: tf.Tensor, first_count: tf.Tensor) -> tf.Tensor:
    """Keys whose sort gives what a kernel's walk along both lists gives.

    That walk also pairs off two equal lists in any order, as when both come from one list of edges.
    """
    position, half = positions_of(keys), length_of(keys) // 2
    local = tf.where(position < first_count, position, position - first_count)
    halves_agree = tf.reduce_all(keys[:half] == keys[half : 2 * half])
    return tf.where((2 * first_count == length_of(keys)) & halves_agree, local, keys)


def _both_rise(keys: tf.Tensor, first_count: tf.Tensor) -> tf.Tensor:
    rises = keys[:-1] < keys[1:]
    return tf.reduce_all(rises | tf.equal(positions_of(rises), first_count - 1))


def _merged(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """For lists that rise. A match is then the next entry, or the one before."""
    first, second = keys[:first_count], keys[first_count:]
    count, places = length_of(keys), _search(second, first) + positions_of(first)
    # The second list fills the places that are left, in its order.
    taken = count_ids(places, count)
    in_first, firsts_before = taken > 0, tf.cumsum(taken, exclusive=True)
    seconds = tf.range(first_count, first_count + count) - firsts_before
    order = tf.where(in_first, firsts_before, seconds)
    ordered = tf.gather(keys, order)
    repeats = tf.concat([[False], tf.equal(ordered[:-1], ordered[1:]), [False]], 0)
    paired = repeats[:count] | repeats[1 : count + 1]
    around = tf.pad(order, [[1, 1]])
    partner = tf.where(paired, tf.where(in_first, around[2:], around[:-2]), count)
    return Pairs(order, in_first, paired, partner)


def _search(rising: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """How many of `rising` are below each key."""
    found = tf.raw_ops.LowerBound(sorted_inputs=rising[None], values=keys[None], out_type=tf.int64)
    return found[0]


def _sorted(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """The sort is stable, so a run of equal keys reads `a a a b b`.

    Each match is then as far away as there are `a`s.
    """
    count, order = length_of(keys), sort_order(keys)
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
    keys = sort_keys(op, tf.concat([wanted, indices], 0))

    def searched() -> tf.Tensor:
        found, end = _search(keys[count:], keys[:count]), length_of(indices)
        there = tf.gather(tf.concat([keys[count:], [-1]], 0), found)  # No key is negative.
        return tf.where(tf.equal(there, keys[:count]), found, end)

    def matched() -> tf.Tensor:
        pairs = _sorted(keys, count)
        return tf.gather(pairs.partner, inverse_permutation(pairs.order)[:count]) - count

    return with_shortcut(keys, partial(_both_rise, keys, count), [searched, matched])
