"""Judges results in half precision, where two right answers differ by more than a tolerance.

So each is measured against a run in float64. The programs only add and multiply positive numbers:
nothing cancels, rounding leaves a small relative error, and a sum that stalls a large one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tests.support.compare import TOLERANCE, assert_same, floats_in

# A result of stock's that is this far off has stalled or overflowed, and sets no standard.
_LOST = 0.25
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def assert_as_exact(got: Any, stocks: list[Any], exact: Any, dtype: str) -> None:
    """No tensor of `got` is much farther from `exact` than in the worst of stock's results."""
    assert_same(_without_floats(got), _without_floats(stocks[0]))
    for ours, truth, *theirs in zip(*map(_in_float64, [got, exact, *stocks]), strict=True):
        our_error, their_error = _error(ours, truth), max(_error(x, truth) for x in theirs)
        if min(our_error, their_error) > _LOST:
            return  # An op of the program's own has stalled, and the gradients follow from that.
        assert their_error > _LOST or our_error <= 2 * their_error + TOLERANCE[dtype], (
            f"a result in {dtype} is off by {our_error:.1%}, and stock's by {their_error:.1%}"
        )


def _error(result: Any, truth: Any) -> float:
    """The largest relative error of any element."""
    scale = np.maximum(np.abs(truth), _SMALLEST_NORMAL_FLOAT16)
    errors = np.abs(result - truth) / scale
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))


def _without_floats(tree: Any) -> Any:
    def blank(part: Any) -> Any:
        return tf.zeros_like(part) if tf.is_tensor(part) and part.dtype.is_floating else part

    return tf.nest.map_structure(blank, tree, expand_composites=True)


def _in_float64(tree: Any) -> Iterator[Any]:
    for leaf in tf.nest.flatten(tree):
        if isinstance(leaf, tf.IndexedSlices):
            # Widened first, or making it dense would be one more sum that stalls.
            values = tf.cast(leaf.values, tf.float64)
            leaf = tf.convert_to_tensor(tf.IndexedSlices(values, leaf.indices, leaf.dense_shape))
        yield from (part.numpy().astype(np.float64) for part in floats_in(leaf))
