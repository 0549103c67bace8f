"""Finds the entries that two lists of indices have in common."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import tensorflow as tf

from graphfix.ext import require
from graphfix.ext.building import tagging
from graphfix.ext.targets import UNCOMPILED

from ...common.partitions import count_ids, length_of
from ...common.sorting import (
    host_can_index,
    inverse_permutation,
    placed,
    positions_of,
    runs_of,
    sort_order,
    true_positions,
    with_shortcut,
)
from .coordinates import sort_keys


class Pairs(NamedTuple):
    """Entries of both lists, by key. Positions count through one list, then the next."""

    order: tf.Tensor  # The entry's position.
    partner: tf.Tensor  # The position of its match in the other list, or the one past the end.


def pair_up(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """Matches the n-th copy of a key in the first list with its n-th copy in the second.

    A pair has one item, that of its entry in the first list.
    """

    def sorted_once() -> Pairs:
        pairs = _sorted(_walk_keys(keys, first_count), first_count)
        kept = true_positions(pairs.partner >= first_count)
        return Pairs(*(tf.gather(part, kept) for part in pairs))

    forms = [lambda: _merged(keys, first_count), sorted_once]
    return with_shortcut(keys, partial(_both_rise, keys, first_count), forms)


def merged_on_host(
    first: tf.Tensor, second: tf.Tensor, shape: tf.Tensor
) -> tuple[tf.Tensor, Pairs]:
    """The union of two lists of indices, and what `pair_up` gives for it."""
    count, end = length_of(first), length_of(first) + length_of(second)
    require(end < 2**31, "there are too many entries to merge")
    # Entries count from 1, and each list has one half of an int64.
    own, other = positions_of(first) + 1, (positions_of(second) + 1) * 2**32
    with tagging(UNCOMPILED):
        indices, both, _ = tf.raw_ops.SparseAdd(
            a_indices=first,
            a_values=own,
            a_shape=shape,
            b_indices=second,
            b_values=other,
            b_shape=shape,
            thresh=tf.zeros([], tf.int64),
        )
    own = tf.bitwise.bitwise_and(both, 2**32 - 1) - 1
    other = tf.bitwise.right_shift(both, 32) + (count - 1)
    is_pair = (own >= 0) & (other >= count)
    return indices, Pairs(tf.where(own >= 0, own, other), tf.where(is_pair, other, end))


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
    return tf.reduce_all(rises[: tf.maximum(first_count - 1, 0)]) & tf.reduce_all(
        rises[first_count:]
    )


def _merged(keys: tf.Tensor, first_count: tf.Tensor) -> Pairs:
    """For lists that rise. The second's unmatched entries fill the places that the first leaves."""
    first, second, end = keys[:first_count], keys[first_count:], length_of(keys)
    found, hits = _matches(second, first)
    unmatched = _unnamed(tf.where(hits, found, -tf.ones([], tf.int64)), length_of(second))
    count, own = first_count + length_of(unmatched), positions_of(first)
    places = own + found - tf.cumsum(tf.cast(hits, tf.int64), exclusive=True)
    gaps = _unnamed(places, count)
    order = placed(
        tf.concat([own, first_count + unmatched], 0), tf.concat([places, gaps], 0), count
    )
    partner = (
        placed(tf.where(hits, found + (first_count - end), tf.zeros([], tf.int64)), places, count)
        + end
    )
    return Pairs(order, partner)


def _unnamed(positions: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The numbers below `count` that are not among `positions`."""
    return true_positions(tf.equal(count_ids(positions, count), 0))


def _matches(rising: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """How many of `rising` are below each key, and whether the next one equals it."""
    found = tf.raw_ops.LowerBound(sorted_inputs=rising[None], values=keys[None], out_type=tf.int64)[
        0
    ]
    return found, tf.equal(
        tf.gather(tf.concat([rising, [-1]], 0), found), keys
    )  # No key is negative.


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
    return Pairs(order, tf.where(paired, partner, count))


def look_up_both(
    op: str, first: tf.Tensor, second: tf.Tensor, indices: tf.Tensor
) -> list[tf.Tensor]:
    """`look_up` for two lists."""
    if not host_can_index(indices):
        return [look_up(op, wanted, indices) for wanted in (first, second)]
    end = length_of(indices)
    before_end = positions_of(indices) - end  # The kernel gives 0 for what it does not find.
    with tagging(UNCOMPILED):
        found = tf.raw_ops.SparseAddGrad(
            backprop_val_grad=before_end, a_indices=first, b_indices=second, sum_indices=indices
        )
    return [own + end for own in found]


def look_up(op: str, wanted: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """The position of each of `wanted` in `indices`, or the one past the end."""
    count = length_of(wanted)
    keys = sort_keys(op, tf.concat([wanted, indices], 0))

    def searched() -> tf.Tensor:
        found, hits = _matches(keys[count:], keys[:count])
        return tf.where(hits, found, length_of(indices))

    def matched() -> tf.Tensor:
        pairs = _sorted(keys, count)
        return tf.gather(pairs.partner, inverse_permutation(pairs.order)[:count]) - count

    return with_shortcut(keys, partial(_both_rise, keys, count), [searched, matched])
