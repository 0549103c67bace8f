"""Two training steps as people write them, timed on the CPU without and with graphfix."""

import functools
import timeit

import numpy as np
import tensorflow as tf

import graphfix

WIDTH = 64
rng = np.random.default_rng(0)
kernel = tf.Variable(tf.random.normal([WIDTH, WIDTH]) / WIDTH)


def attend(row):  # One sentence, of shape [length, WIDTH].
    scores = tf.matmul(row @ kernel, row, transpose_b=True)
    return tf.reduce_mean(tf.nn.softmax(scores) @ row, 0)


def attention(sentences):
    return tf.map_fn(attend, sentences, fn_output_signature=tf.TensorSpec([WIDTH]))


def graph_network(nodes, senders, receivers, weights):
    for _ in range(2):
        messages = tf.gather(nodes @ kernel, senders) * weights[:, None]
        nodes = tf.tanh(tf.math.unsorted_segment_sum(messages, receivers, tf.shape(nodes)[0]))
    return nodes


def compare(title, model, *batch):
    def step(*batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(*batch)))
        return tape.gradient(loss, kernel)

    calls = [functools.partial(f, *batch) for f in (tf.function(step), graphfix.optimize(step))]
    stock, ours = (call() for call in calls)
    np.testing.assert_allclose(ours, stock, atol=1e-3 * np.abs(stock).max())
    before, after = (min(timeit.repeat(call, number=1, repeat=10)) * 1e3 for call in calls)
    print(f"{title}: {before:.0f} ms in stock, {after:.0f} ms with graphfix, {before / after:.1f}x")


lengths = 1 + rng.lognormal(2.5, 0.7, 512).astype(np.int64)
sentences = tf.RaggedTensor.from_row_lengths(tf.random.normal([lengths.sum(), WIDTH]), lengths)
ends = tf.random.uniform([2, 60_000], maxval=3000, dtype=tf.int32)
graph = tf.random.normal([3000, WIDTH]), ends[0], ends[1], tf.random.uniform([60_000])
compare("self-attention on each of 512 sentences", attention, sentences)
compare("a graph network on 60,000 edges", graph_network, *graph)
