"""How many bytes padded code works through, as a polynomial in its sizes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


class Costs:
    def __init__(self, terms: Mapping[Any, int], sizes: Sequence[Hashable]) -> None:
        """`terms` has a factor for each tuple of sizes: {(n, n): 4} is a matrix of floats."""
        powers = [[term.count(size) for size in sizes] for term in terms]
        self.powers = np.array(powers, np.int64).reshape(len(terms), len(sizes))
        self._factors = np.array(list(terms.values()), np.int64)
        # Each term's sizes by number. Shorter terms are filled up with that of a size of 1.
        width = self.powers.sum(1).max(initial=1)
        self._numbers = np.full([len(terms), width], len(sizes), np.int64)
        for numbers, own in zip(self._numbers, self.powers, strict=True):
            numbers[: own.sum()] = np.repeat(np.arange(len(sizes)), own)

    def terms(self, sizes: tf.Tensor) -> tf.Tensor:
        """The bytes of each term, for each line of sizes."""
        with_one = tf.pad(tf.maximum(sizes, 1), [[0, 0], [0, 1]], constant_values=1)
        products = tf.reduce_prod(tf.gather(with_one, self._numbers, axis=1), axis=2)
        return products * self._factors.astype(sizes.dtype.as_numpy_dtype)

    def total(self, sizes: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.terms(sizes), axis=1)
