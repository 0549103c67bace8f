"""Per-row code under `tf.map_fn`: its gradient crashes on a GPU, until the loop is vectorised.

It runs on the emulated GPU, so that it shows the crash on any machine.
"""

import re

import tensorflow as tf

import graphfix

graphfix.emulate_gpu()

gain = tf.Variable([1.0, 2.0])
batch = tf.ragged.constant([[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]], ragged_rank=1)


@tf.function
def train_step(batch):
    row = tf.RaggedTensorSpec([None, 2], ragged_rank=0)
    with tf.GradientTape() as tape:
        scaled = tf.map_fn(lambda values: values * gain, batch, fn_output_signature=row)
        loss = tf.reduce_sum(tf.square(scaled.flat_values))
    gain.assign_sub(0.005 * tape.gradient(loss, gain))
    return loss


try:
    train_step(batch)
except tf.errors.InternalError as error:
    print("stock crashes:", re.search("No unary.*?GPU", error.message)[0])

optimized = graphfix.optimize(train_step)
print("with graphfix it trains: loss", ", ".join(f"{optimized(batch):.1f}" for _ in range(3)))
print(f"\n{optimized.report}")
