"""Steps that map over the rows of a ragged or sparse batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from .scenario import BY_HAND, PADDED, STOCK, TENSOR_ARRAY, Inputs, Scenario, normal, weights

WIDTH = 32
ROWS, MEAN_LENGTH = 256, 20

Lengths = np.typing.NDArray[np.int64]


def even(rows: int, rng: np.random.Generator) -> Lengths:
    return rng.integers(MEAN_LENGTH // 2, MEAN_LENGTH * 3 // 2 + 1, rows)


def skewed(rows: int, rng: np.random.Generator) -> Lengths:
    """One row in 64 is long, and those hold half of the values."""
    lengths = rng.integers(1, MEAN_LENGTH, rows)
    lengths[::64] = MEAN_LENGTH * 32
    return lengths


_LENGTHS: dict[str, Callable[[np.random.Generator], Lengths]] = {
    "even": partial(even, ROWS),
    "skewed, 10x": partial(skewed, ROWS * 10),
}
LONG_ROWS = "4 long rows"


def _ragged(rng: np.random.Generator, lengths: Lengths, *inner: int) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_lengths(normal(rng, lengths.sum(), *inner), lengths)


def _spec(*inner: int, dtype: tf.DType = tf.float32) -> tf.RaggedTensorSpec:
    return tf.RaggedTensorSpec([None, None, *inner], dtype, ragged_rank=1)


def _row_spec(*inner: int) -> tf.RaggedTensorSpec:
    return tf.RaggedTensorSpec([None, *inner], tf.float32, ragged_rank=0)


def _mask(x: tf.RaggedTensor) -> tf.Tensor:
    return tf.sequence_mask(x.row_lengths())


def _scenario(
    row: Callable[..., tf.Tensor],
    result: tf.TypeSpec,
    by_hand: Callable[..., tf.Tensor],
    padded: Callable[..., tf.Tensor] | None,
    signature: list[Any],
    batch: Callable[[np.random.Generator, Lengths], Inputs],
    variables: Sequence[tf.Variable] = (),
) -> Scenario:
    """`row` is the code for one example. The other forms give its results' flat values."""

    def mapped(*inputs: Any) -> tf.Tensor:
        rows = tf.map_fn(lambda example: row(*example), inputs, fn_output_signature=result)
        return rows.flat_values if isinstance(rows, tf.RaggedTensor) else rows

    def indexed(*inputs: tf.RaggedTensor) -> tf.Tensor:
        count = inputs[0].nrows(tf.int32)
        items = tf.TensorArray(result.dtype, count, element_shape=result.shape, infer_shape=False)
        for i in tf.range(count):
            items = items.write(i, row(*[x[i] for x in inputs]))
        return items.stack() if isinstance(result, tf.TensorSpec) else items.concat()

    def step(forward: Callable[..., tf.Tensor]) -> Callable[..., Any]:
        def train(*inputs: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(forward(*inputs)))
            return loss, tape.gradient(loss, variables)

        return train if variables else forward

    def made(lengths: Callable[[np.random.Generator], Lengths], seed: int = 0) -> Inputs:
        rng = np.random.default_rng(seed)
        return batch(rng, lengths(rng))

    forms = {STOCK: mapped, BY_HAND: by_hand}
    lengths = dict(_LENGTHS)
    if padded is not None:
        forms |= {TENSOR_ARRAY: indexed, PADDED: padded}
        lengths[LONG_ROWS] = lambda _: np.full(4, 50_000)
    return Scenario(
        {subject: step(form) for subject, form in forms.items()},
        signature,
        {name: partial(made, make) for name, make in lengths.items()},
        lambda size: made(partial(even, int(ROWS * size)), int(ROWS * size)),
    )


def _sequences(rng: np.random.Generator, lengths: Lengths) -> Inputs:
    return (_ragged(rng, lengths, WIDTH),)


def rescale() -> Scenario:
    gain = weights(WIDTH)
    return _scenario(
        lambda row: row * gain,
        _row_spec(WIDTH),
        lambda x: x.values * gain,
        lambda x: tf.boolean_mask(x.to_tensor() * gain, _mask(x)),
        [_spec(WIDTH)],
        _sequences,
        [gain],
    )


def standardise() -> Scenario:
    gain = weights(WIDTH)

    def row(x: tf.Tensor) -> tf.Tensor:
        centred = x * gain - tf.reduce_mean(x * gain, 0)
        return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 0) + 1)

    def by_hand(x: tf.RaggedTensor) -> tf.Tensor:
        ids, count, scaled = x.value_rowids(), x.nrows(), x.values * gain
        centred = scaled - tf.gather(tf.math.unsorted_segment_mean(scaled, ids, count), ids)
        variance = tf.math.unsorted_segment_mean(tf.square(centred), ids, count)
        return centred * tf.gather(tf.math.rsqrt(variance + 1), ids)

    def padded(x: tf.RaggedTensor) -> tf.Tensor:
        mask, scaled = _mask(x), x.to_tensor() * gain
        shares = tf.cast(mask, tf.float32)[..., None]
        shares /= tf.reduce_sum(shares, 1, keepdims=True)
        centred = scaled - tf.reduce_sum(scaled * shares, 1, keepdims=True)
        variance = tf.reduce_sum(tf.square(centred) * shares, 1, keepdims=True)
        return tf.boolean_mask(centred * tf.math.rsqrt(variance + 1), mask)

    return _scenario(row, _row_spec(WIDTH), by_hand, padded, [_spec(WIDTH)], _sequences, [gain])


def attention_pool() -> Scenario:
    project, query = weights(WIDTH, WIDTH), weights(WIDTH)

    def row(x: tf.Tensor) -> tf.Tensor:
        hidden = tf.tanh(x @ project)
        return tf.reduce_sum(hidden * tf.nn.softmax(tf.linalg.matvec(hidden, query))[:, None], 0)

    def by_hand(x: tf.RaggedTensor) -> tf.Tensor:
        ids, count, hidden = x.value_rowids(), x.nrows(), tf.tanh(x.values @ project)
        scores = tf.linalg.matvec(hidden, query)
        peaks = tf.stop_gradient(tf.math.unsorted_segment_max(scores, ids, count))
        shares = tf.exp(scores - tf.gather(peaks, ids))
        shares /= tf.gather(tf.math.unsorted_segment_sum(shares, ids, count), ids)
        return tf.math.unsorted_segment_sum(hidden * shares[:, None], ids, count)

    def padded(x: tf.RaggedTensor) -> tf.Tensor:
        hidden = tf.tanh(x.to_tensor() @ project)
        scores = tf.where(_mask(x), tf.linalg.matvec(hidden, query), -1e9)
        return tf.reduce_sum(hidden * tf.nn.softmax(scores)[..., None], 1)

    pooled = tf.TensorSpec([WIDTH])
    return _scenario(row, pooled, by_hand, padded, [_spec(WIDTH)], _sequences, [project, query])


def covariance() -> Scenario:
    width = 16
    project = weights(WIDTH, width)

    def gram(hidden: tf.Tensor) -> tf.Tensor:
        return tf.matmul(hidden, hidden, transpose_a=True)

    def by_hand(x: tf.RaggedTensor) -> tf.Tensor:
        hidden = x.values @ project
        products = hidden[:, :, None] * hidden[:, None, :]
        return tf.math.unsorted_segment_sum(products, x.value_rowids(), x.nrows())

    return _scenario(
        lambda x: gram(x @ project),
        tf.TensorSpec([width, width]),
        by_hand,
        lambda x: gram(x.to_tensor() @ project),
        [_spec(WIDTH)],
        _sequences,
        [project],
    )


def token_loss() -> Scenario:
    tags = 9
    classify = weights(WIDTH, tags)

    def losses(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ classify)

    def batch(rng: np.random.Generator, lengths: Lengths) -> Inputs:
        x = _ragged(rng, lengths, WIDTH)
        return x, x.with_values(rng.integers(0, tags, lengths.sum()))

    return _scenario(
        losses,
        _row_spec(),
        lambda x, labels: losses(x.values, labels.values),
        lambda x, labels: tf.boolean_mask(losses(x.to_tensor(), labels.to_tensor()), _mask(x)),
        [_spec(WIDTH), _spec(dtype=tf.int64)],
        batch,
        [classify],
    )


def message_passing() -> Scenario:
    encode = weights(WIDTH, WIDTH)

    def passed(nodes: tf.Tensor, edges: tf.Tensor, sent: Any = 1.0) -> tf.Tensor:
        hidden = tf.tanh(nodes @ encode)
        messages = tf.gather(hidden, edges[:, 0])
        messages = messages * sent if tf.is_tensor(sent) else messages
        return hidden + tf.math.unsorted_segment_sum(messages, edges[:, 1], tf.shape(nodes)[0])

    def by_hand(nodes: tf.RaggedTensor, edges: tf.RaggedTensor) -> tf.Tensor:
        offsets = tf.gather(nodes.row_starts(), edges.value_rowids())
        return passed(nodes.values, edges.values + offsets[:, None])

    def padded(nodes: tf.RaggedTensor, edges: tf.RaggedTensor) -> tf.Tensor:
        block = nodes.to_tensor()
        rows, longest, _ = tf.unstack(tf.shape(block, tf.int64))
        shifted = edges.to_tensor() + tf.range(rows)[:, None, None] * longest
        sent = tf.reshape(tf.cast(_mask(edges), tf.float32), [-1, 1])
        hidden = passed(tf.reshape(block, [-1, WIDTH]), tf.reshape(shifted, [-1, 2]), sent)
        return tf.boolean_mask(hidden, tf.reshape(_mask(nodes), [-1]))

    def batch(rng: np.random.Generator, lengths: Lengths) -> Inputs:
        ends = rng.integers(0, np.repeat(lengths, lengths * 2)[:, None], (lengths.sum() * 2, 2))
        return _ragged(rng, lengths, WIDTH), tf.RaggedTensor.from_row_lengths(ends, lengths * 2)

    signature = [_spec(WIDTH), _spec(2, dtype=tf.int64)]
    return _scenario(passed, _row_spec(WIDTH), by_hand, padded, signature, batch, [encode])


def argmax() -> Scenario:
    def by_hand(x: tf.RaggedTensor) -> tf.Tensor:
        ids, count = x.value_rowids(), x.nrows()
        is_peak = x.values == tf.gather(tf.math.unsorted_segment_max(x.values, ids, count), ids)
        places = tf.where(is_peak, tf.range(tf.size(ids, tf.int64)), tf.int64.max)
        return tf.math.unsorted_segment_min(places, ids, count) - x.row_starts()

    return _scenario(
        tf.argmax,
        tf.TensorSpec([], tf.int64),
        by_hand,
        lambda x: tf.argmax(x.to_tensor(-np.inf), 1),
        [_spec()],
        lambda rng, lengths: (_ragged(rng, lengths),),
    )


def sparse_matmul() -> Scenario:
    """Graphs of one size, whose numbers of edges are eight times the rows' lengths."""
    nodes = MEAN_LENGTH * 4
    gain = weights(WIDTH)

    def by_hand(adjacency: tf.SparseTensor, features: tf.Tensor) -> tf.Tensor:
        count = adjacency.dense_shape[0] * nodes
        places = adjacency.indices[:, 1:] + adjacency.indices[:, :1] * nodes
        blocks = tf.SparseTensor(places, adjacency.values, [count, count])
        product = tf.sparse.sparse_dense_matmul(blocks, tf.reshape(features * gain, [-1, WIDTH]))
        return tf.reshape(product, [-1, nodes, WIDTH])

    def batch(rng: np.random.Generator, lengths: Lengths) -> Inputs:
        shape = len(lengths), nodes, nodes
        graphs = np.repeat(np.arange(len(lengths)), lengths * 8)
        places = np.unique(graphs * nodes**2 + rng.integers(0, nodes**2, len(graphs)))
        indices = np.stack(np.unravel_index(places, shape), 1)
        adjacency = tf.SparseTensor(indices, normal(rng, len(places)), shape)
        return adjacency, tf.constant(normal(rng, len(lengths), nodes, WIDTH))

    return _scenario(
        lambda adjacency, features: tf.sparse.sparse_dense_matmul(adjacency, features * gain),
        tf.TensorSpec([nodes, WIDTH]),
        by_hand,
        None,
        [tf.SparseTensorSpec([None, nodes, nodes]), tf.TensorSpec([None, nodes, WIDTH])],
        batch,
        [gain],
    )


SCENARIOS = {
    f"map_{build.__name__}": build
    for build in (
        *(rescale, standardise, attention_pool, covariance),
        *(token_loss, message_passing, argmax, sparse_matmul),
    )
}
