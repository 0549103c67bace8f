"""How many bytes padded code works through, as a polynomial in its sizes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Costs:
    powers: Any  # For each term, the power of each size.
    factors: Any

    @classmethod
    def of(cls, terms: Mapping[Any, int], sizes: Sequence[Hashable]) -> Costs:
        """`terms` has a factor for each tuple of sizes: {(n, n): 4} is a matrix of floats."""
        powers = [[term.count(size) for size in sizes] for term in terms]
        shaped = np.array(powers, np.float32).reshape(len(terms), len(sizes))
        return cls(shaped, np.array(list(terms.values()), np.float32))

    def terms(self, logs: tf.Tensor) -> tf.Tensor:
        """The bytes of each term, for each line of logarithms of the sizes."""
        return tf.exp(tf.reduce_sum(logs[:, None] * self.powers, axis=2)) * self.factors

    def total(self, logs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.terms(logs), axis=1)


def logarithms(sizes: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(tf.cast(sizes, tf.float32), 1))
