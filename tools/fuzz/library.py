"""What a program may call besides TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from .pieces import VOCABULARY, WIDTH


def spec_of(register: str, dtype: Any) -> Any:
    if register in "ru":
        return tf.RaggedTensorSpec([None, None, WIDTH], dtype, 1)
    if register in "sz":
        return tf.SparseTensorSpec([None, None], dtype)
    if register == "i":
        return tf.RaggedTensorSpec([None, None], tf.int64)
    shape = {"j": [None], "p": [WIDTH], "t": [VOCABULARY, WIDTH]}.get(register, [None, WIDTH])
    return tf.TensorSpec(shape, tf.int64 if register == "j" else dtype)


def row_spec_of(register: str, dtype: Any) -> Any:
    if register == "b":
        return tf.TensorSpec([WIDTH], dtype)
    batch = spec_of(register, dtype)
    return tf.RaggedTensorSpec(batch.shape[1:], batch.dtype, 0)


def with_width(rows: Any) -> Any:
    """A map of no rows loses the inner shape of a ragged result in stock. This puts it back."""
    return rows.with_flat_values(tf.reshape(rows.flat_values, [-1, WIDTH]))


def count(rows: Any) -> Any:
    """The number of rows, as a float to divide by."""
    return tf.cast(_length(rows), rows.dtype)


def with_nan(values: Any, where: Any) -> Any:
    return tf.where(where, tf.constant(float("nan"), values.dtype), tf.stop_gradient(values))


def nan_flags(values: Any) -> Any:
    """1 for NaN and 0 for a number, so that no NaN reaches the rest of the program."""
    return tf.cast(tf.math.is_nan(values), values.dtype)


def wide(rows: Any, times: int) -> Any:
    """Rows of three numbers are too narrow for the rewrites of message passing."""
    return tf.concat([rows * (1 - copy / 16) for copy in range(times)], 1)


def narrow(rows: Any) -> Any:
    return tf.reduce_mean(tf.reshape(rows, [-1, rows.shape[1] // WIDTH, WIDTH]), 1)


def last_is_nan(table: Any) -> Any:
    return tf.concat([table[:-1], tf.constant(float("nan"), table.dtype, [1, WIDTH])], 0)


def attend(nodes: Any, senders: Any, receivers: Any, kernel: Any) -> Any:
    """Graph attention with two heads."""
    rows = tf.gather(tf.reshape(nodes, [VOCABULARY, 2, -1]), senders)
    logits = tf.einsum("nhk,kh->nh", tf.sin(rows), kernel)
    peak = tf.stop_gradient(tf.math.unsorted_segment_max(logits, receivers, VOCABULARY))
    powers = tf.exp(logits - tf.gather(peak, receivers))
    totals = tf.math.unsorted_segment_sum(powers, receivers, VOCABULARY)
    messages = rows * (powers / tf.gather(totals, receivers))[:, :, None]
    return tf.reshape(tf.math.unsorted_segment_sum(messages, receivers, VOCABULARY), nodes.shape)


def kernel_matrix(points: Any) -> Any:
    """Positive definite, with eigenvalues between 1 and 2."""
    distances = tf.reduce_sum(tf.square(tf.sin(points)[:, None] - tf.sin(points)[None]), -1)
    return tf.exp(-distances) / count(points) + tf.eye(tf.shape(points)[0], dtype=points.dtype)


def over_pairs(messages: Any, ids: Any) -> tuple[Any, Any]:
    """Some entries of a matrix of messages, and their receivers. Rounding has no say in which."""
    rows, columns = (tf.range(tf.shape(messages)[axis]) for axis in (0, 1))
    pairs = tf.where((rows[:, None] + 2 * columns + tf.size(ids)) % 3 > 0)
    return tf.gather_nd(messages, pairs) / 9, pairs[:, 0]


def for_total(term: Callable[[Any], Any], rows: Any, start: Any) -> Any:
    """`start` plus `term` of each row, in a `for` loop."""
    return _converted(_total)(term, rows, _length(rows), start)


def for_rows(step: Callable[[Any], Any], rows: Any) -> Any:
    """A map that is written as a `for` loop."""
    return _converted(_rows)(step, rows, _length(rows))


def _length(rows: Any) -> Any:
    return rows.nrows(tf.int32) if isinstance(rows, tf.RaggedTensor) else tf.shape(rows)[0]


@cache
def _converted(function: Callable[..., Any]) -> Any:
    """Programs are traced without AutoGraph, which is slow and needs their source in a file."""
    return tf.autograph.to_graph(function, recursive=False)


def _total(term: Callable[[Any], Any], rows: Any, length: Any, total: Any) -> Any:
    for index in tf.range(length):
        total += term(rows[index])
    return total


def _rows(step: Callable[[Any], Any], rows: Any, length: Any) -> Any:
    results = tf.TensorArray(rows.dtype, length, element_shape=[WIDTH])
    for index in tf.range(length):
        results = results.write(index, step(rows[index]))
    return results.stack()
