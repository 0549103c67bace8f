"""The buckets that a region remembers: how many it comes to, and that each holds its batch."""

import numpy as np
import pytest
import tensorflow as tf
from graphfix.passes.masked.costs import Costs
from graphfix.passes.xla.layouts import chosen_layout

import graphfix
from tests.support.compare import assert_same, with_gradients


def layouts_of(batches, families=None, steady_after=4):
    count = len(batches[0])
    costs = Costs({(size,): 4000 for size in range(count)}, range(count))
    choose = tf.function(
        lambda sizes: chosen_layout(sizes, families or range(count), costs, steady_after),
        input_signature=[tf.TensorSpec([count], tf.int64)],
        autograph=False,
    )
    layouts, exact = zip(*(choose(np.array(sizes, np.int64)) for sizes in batches), strict=True)
    return np.array(layouts), list(map(bool, exact))


def test_independent_sizes_do_not_multiply():
    batches = np.random.default_rng(0).uniform(1, 3, (200, 6)) * [30, 50, 300, 500, 3000, 5000]
    layouts, _ = layouts_of(batches)
    assert (
        len(np.unique(layouts, axis=0)) <= 10 < 50 < len(np.unique(np.log2(batches) // 1, axis=0))
    )


def test_sizes_that_never_vary_are_not_padded():
    layouts, exact = layouts_of([[100, 3], [100, 3], [37, 3], [100, 3]], steady_after=1)
    assert layouts[[0, 1, 3]].tolist() == [[100, 3]] * 3
    assert exact == [True, True, False, True]


def test_ragged_sizes_lose_their_padding_only_if_they_stay_from_the_start():
    layouts, exact = layouts_of([[100, 3]] * 5 + [[120, 3], [100, 3]])
    assert exact == [False] * 3 + [True, True, False, True]
    assert layouts[exact].tolist() == [[100, 3]] * 3
    layouts, exact = layouts_of([[100, 3]] * 3 + [[99, 3]] * 9)
    assert not any(exact) and len(np.unique(layouts, axis=0)) == 1


def test_every_layout_keeps_the_order_of_related_sizes_and_0_and_1():
    batches = np.exp(np.random.default_rng(0).uniform(-1, 5, (400, 4))).astype(np.int64)
    layouts, _ = layouts_of(batches, families=[0, 0, 0, 1], steady_after=1)
    assert (layouts >= batches).all() and (layouts == batches)[batches < 2].all()
    sizes, buckets = batches[:, :3], layouts[:, :3]
    assert (buckets[:, :, None] <= buckets[:, None])[sizes[:, :, None] <= sizes[:, None]].all()


def test_a_region_with_checks_of_sizes_uses_its_layout():
    """A first dense batch is exact, so a ladder would give it the bucket 64."""
    specs = [tf.TensorSpec([None, 3])] * 2
    ours = graphfix.optimize(tf.function(lambda x, y: tf.sin(x * y), specs), target="xla")
    graph = ours.get_concrete_function().graph
    (region,) = (op for op in graph.get_operations() if "PartitionedCall" in op.type)
    padded = [tensor.name for tensor in region.inputs if tensor.dtype == tf.float32]

    def inputs(x, y):
        fed = {given.name: value for given, value in zip(graph.inputs, (x, y), strict=True)}
        return tf.graph_util.import_graph_def(graph.as_graph_def(), fed, padded)

    x = tf.ones([37, 3])
    assert [tensor.shape[0] for tensor in tf.function(inputs)(x, x)] == [37, 37]


def test_a_ragged_batch_that_stays_gives_equal_results_without_its_padding():
    def pooled(rows):
        return tf.reduce_max(tf.math.log(rows), 1) + tf.reduce_mean(rows, 1)

    spec = tf.RaggedTensorSpec([None, None], tf.float64)
    stock = tf.function(with_gradients(pooled), input_signature=[spec])
    ours = graphfix.optimize(stock, target="xla")
    for lengths in [[3, 9, 1]] * 5 + [[2, 9], [3, 9, 1]]:
        rows = tf.RaggedTensor.from_row_lengths(np.arange(sum(lengths)) + 1.0, lengths)
        assert_same(ours(rows), stock(rows))
    assert "xla_regions" in ours.report.fired


def test_layers_that_repeat_index_work_share_its_pads():
    def network(depth):
        def run(states, senders, receivers):
            for _ in range(depth):
                messages = tf.gather(tf.sin(states), tf.maximum(senders, 0))
                states = tf.math.unsorted_segment_sum(messages, receivers, tf.shape(states)[0])
            return states

        specs = [tf.TensorSpec([None, 3]), *[tf.TensorSpec([None], tf.int32)] * 2]
        stock = tf.function(with_gradients(run), input_signature=specs)
        ours = graphfix.optimize(stock, target="xla")
        batch = tf.random.normal([5, 3]), tf.constant([0, -1, 4]), tf.constant([1, 1, -1])
        assert_same(ours(*batch), stock(*batch))
        return [op.type for op in ours.get_concrete_function().graph.get_operations()].count("Pad")

    assert network(3) == network(1) > 0


def second_derivative(x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(tf.sin(tf.matmul(x[:, None] * y[:, :1, None], tf.eye(3))))
    return tape.gradient(energy, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, y: tf.einsum("h...k,...k->h...", tf.stack([x, 2 * x]), y),
        lambda x, y: tf.slice(x, [1, 0], [tf.shape(x)[0] - 1, 2]) * tf.reduce_sum(y),
        second_derivative,
    ],
)
def test_a_dense_step_is_padded_through_its_gradient(forward):
    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            loss = tf.reduce_sum(tf.sin(forward(x, y)))
        return tape.gradient(loss, [x, y])

    signature = [tf.TensorSpec([None, 3])] * 2
    ours = graphfix.optimize(tf.function(step, signature, jit_compile=True))
    ours.get_concrete_function()
    for rows, others in [(5, 5), (3, 3), (4, 1)]:
        x, y = (tf.random.stateless_normal([n, 3], [n, k]) for k, n in enumerate((rows, others)))
        assert_same(ours(x, y), step(x, y))
    found = {f.action.value for f in ours.report.findings if f.code.startswith("recompiles")}
    assert found == {"rewritten"}


def test_an_outer_tape_sees_no_difference_between_an_exact_batch_and_a_padded_one():
    def step(x):
        return tf.nn.softmax(x @ tf.transpose(x)) @ x

    ours = graphfix.optimize(tf.function(step, [tf.TensorSpec([None, 3])]), target="xla")
    for rows in (5, 3, 5):
        x = tf.random.stateless_normal([rows, 3], [rows, 0])
        assert_same(with_gradients(ours)(x), with_gradients(step)(x))
    assert "xla_regions" in ours.report.fired
