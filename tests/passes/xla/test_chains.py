"""`chains=True`: XLA for the ops that it fuses, and TensorFlow's kernels for the rest."""

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from tests.support.compare import assert_same

NODES, IDS = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)
MESSAGES = [NODES, IDS, IDS, tf.TensorSpec([None])]


def graph_of(nodes, edges):
    random = np.random.default_rng(edges)
    ends = random.integers(nodes, size=[2, edges], dtype=np.int32)
    arrays = random.normal(size=[nodes, 4]), *ends, random.normal(size=edges)
    return [tf.constant(a, spec.dtype) for a, spec in zip(arrays, MESSAGES, strict=True)]


def passing(x, senders, receivers, weights):
    messages = tf.tanh(tf.gather(x, senders)) * weights[:, None]
    pooled = tf.math.unsorted_segment_sum(messages, receivers, tf.shape(x)[0])
    return tf.matmul(pooled, x, transpose_a=True)


def training(x, *edges):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.square(passing(x, *edges)))
    return loss, tape.gradient(loss, x)


def both(function, signature, **options):
    stock = tf.function(function, input_signature=signature)
    return stock, graphfix.optimize(stock, **{"target": "cpu", "chains": True, **options})


def regions(function):
    """The ops of each."""
    library = function.get_concrete_function().graph.as_graph_def().library.function
    return [{n.op for n in f.node_def} for f in library if "_XlaMustCompile" in f.attr]


def test_a_gather_scale_and_sum_is_one_padded_region_that_a_tape_can_enter():
    stock, ours = both(passing, MESSAGES)
    (ops,) = regions(ours)

    def with_gradients(function, inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[::3])
            result = function(*inputs)
        return result, tape.gradient(result, inputs[::3])

    for inputs in (graph_of(5, 11), graph_of(3, 0)):
        assert_same(with_gradients(ours, inputs), with_gradients(stock, inputs))
    assert ops >= {"GatherV2", "Mul", "UnsortedSegmentSum"}
    assert "MatMul" not in ops
    outside = {op.type for op in ours.get_concrete_function().graph.get_operations()}
    assert outside & {"Pad", "PadV2"}
    assert "GatherV2" in "".join(c for f in ours.report.findings for c in f.dropped_checks)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_chains_on_both_sides_of_a_product(target, request):
    if target == "gpu":
        request.getfixturevalue("gpu")
    stock, ours = both(training, MESSAGES, target=target)
    assert_same(ours(*graph_of(5, 11)), stock(*graph_of(5, 11)))
    assert len(regions(ours)) > 1
    assert not any("MatMul" in ops for ops in regions(ours))


def test_under_validate_a_bad_index_still_fails():
    _, ours = both(passing, MESSAGES, validate=True)
    x, senders, *others = graph_of(5, 11)
    with pytest.raises(tf.errors.InvalidArgumentError):
        ours(x, senders + 5, *others)


def test_a_maximum_keeps_its_nan():
    stock, ours = both(lambda x, y: tf.sin(tf.maximum(tf.exp(x) * 2, y)) + 1, [NODES, NODES])
    inputs = tf.constant([[np.nan, 1, 2, np.nan]]), tf.constant([[1, np.nan, 2, np.nan]])
    assert_same(ours(*inputs), stock(*inputs))


@pytest.mark.parametrize(
    ("shape", "options", "count"),
    [
        ([512, 128], {"buckets": False}, 1),
        ([None, 128], {"buckets": False}, 0),
        ([8, 8], {}, 0),
        ([512, 128], {"chains": False}, 0),
    ],
)
def test_a_chain_is_compiled_only_if_it_is_large_and_compiles_once(shape, options, count):
    _, ours = both(lambda x: tf.reduce_sum(tf.exp(x) * x, 1), [tf.TensorSpec(shape)], **options)
    assert len(regions(ours)) == count


def test_rewriting_twice_adds_nothing():
    once = both(passing, MESSAGES)[1].get_concrete_function()
    assert graphfix.rewrite(once, "cpu", chains=True).graph is once
