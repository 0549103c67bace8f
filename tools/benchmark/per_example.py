"""Maps that people batch by padding: attention, a convolution and a recurrence."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from .loops import ROWS, WIDTH, Lengths, even
from .scenario import PADDED, STOCK, Inputs, Scenario, normal, weights


def long_tailed(rows: int, rng: np.random.Generator) -> Lengths:
    return np.maximum(rng.lognormal(np.log(14), 0.7, rows).astype(np.int64), 1)


_LENGTHS: dict[str, Callable[[np.random.Generator], Lengths]] = {
    "even": partial(even, ROWS),
    "long-tailed": partial(long_tailed, ROWS),
    "long-tailed, 10x": partial(long_tailed, ROWS * 10),
    "8 rows of 1,000": lambda _: np.full(8, 1000),
}


def _scenario(encode: Callable[..., tf.Tensor], weight: tf.Variable) -> Scenario:
    """`encode` takes a batch and its mask. With no mask it is the code for one example."""

    def mapped(x: tf.RaggedTensor) -> tf.Tensor:
        return tf.map_fn(
            lambda row: encode(row[None])[0], x, fn_output_signature=tf.TensorSpec([WIDTH])
        )

    def padded(x: tf.RaggedTensor) -> tf.Tensor:
        return encode(x.to_tensor(), tf.sequence_mask(x.row_lengths())[..., None])

    def step(forward: Callable[..., tf.Tensor]) -> Callable[..., Any]:
        def train(x: tf.RaggedTensor) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(forward(x)))
            return loss, tape.gradient(loss, weight)

        return train

    def made(make: Callable[[np.random.Generator], Lengths]) -> Inputs:
        rng = np.random.default_rng(0)
        lengths = make(rng)
        return (tf.RaggedTensor.from_row_lengths(normal(rng, lengths.sum(), WIDTH), lengths),)

    return Scenario(
        {STOCK: step(mapped), PADDED: step(padded)},
        [tf.RaggedTensorSpec([None, None, WIDTH], ragged_rank=1)],
        {name: partial(made, make) for name, make in _LENGTHS.items()},
    )


def _masked(mask: tf.Tensor | None, x: tf.Tensor, other: Any = 0.0) -> tf.Tensor:
    return x if mask is None else tf.where(mask, x, other)


def attention() -> Scenario:
    project = weights(WIDTH, WIDTH)

    def encode(x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        scores = tf.matmul(x @ project, x, transpose_b=True) / WIDTH**0.5
        keys = None if mask is None else tf.transpose(mask, [0, 2, 1])
        return tf.reduce_sum(_masked(mask, tf.nn.softmax(_masked(keys, scores, -1e9)) @ x), 1)

    return _scenario(encode, project)


def convolution() -> Scenario:
    kernel = weights(3, WIDTH, WIDTH)

    def encode(x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.reduce_sum(_masked(mask, tf.tanh(tf.nn.conv1d(x, kernel / 6, 1, "SAME"))), 1)

    return _scenario(encode, kernel)


def recurrence() -> Scenario:
    mix = weights(WIDTH, WIDTH)

    def encode(x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        def cell(state: tf.Tensor, step: list[tf.Tensor]) -> tf.Tensor:
            return _masked(None if mask is None else step[1], tf.tanh(state @ mix + step[0]), state)

        steps = [tf.transpose(t, [1, 0, 2]) for t in (x, mask) if t is not None]
        return tf.foldl(cell, steps, tf.zeros_like(x[:, 0]))

    return _scenario(encode, mix)


SCENARIOS = {f"rows_{build.__name__}": build for build in (attention, convolution, recurrence)}
