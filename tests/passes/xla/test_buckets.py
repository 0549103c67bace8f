"""How often XLA compiles, what the report says of it, and buckets in a SavedModel."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from graphfix.passes.masked.sizes import bucket_table

import graphfix
from tests.support.compare import assert_same, with_gradients
from tests.support.graphs import executed_nodes

RAGGED = tf.RaggedTensorSpec([None, None, 3], tf.float32, ragged_rank=1)


class Pooling(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(np.random.default_rng(0).normal(size=(3, 2)).astype("float32"))

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32)])
    def __call__(self, nodes, ids):
        return tf.math.segment_mean(tf.tanh(nodes @ self.weight), ids)


def batch(count):
    nodes = np.random.default_rng(count).normal(size=(count, 3)).astype("float32")
    return tf.constant(nodes), tf.range(count) // 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pooling"), Pooling()
    tf.saved_model.save(model, str(folder / "stock"), signatures=model.__call__)
    graphfix.rewrite_file(folder / "stock", folder / "xla", target="xla")
    return folder


def test_a_saved_model_runs_compiled_and_fine_tunes(saved):
    models = [tf.saved_model.load(str(saved / name)) for name in ("xla", "stock")]
    assert_same(*(with_gradients(model, [model.weight])(*batch(11)) for model in models))
    serve = models[0].signatures["serving_default"]
    nodes = executed_nodes(lambda: serve(**dict(zip(("nodes", "ids"), batch(11), strict=True))))
    assert sum("_XlaMustCompile" in node.attr for node in nodes) == 1
    assert not any("MatMul" in node.op or "Tanh" in node.op for node in nodes)


def test_the_same_model_gives_the_same_bytes(saved):
    graphfix.rewrite_file(saved / "stock", saved / "again", target="xla")
    graphfix.rewrite_file(saved / "xla", saved / "twice", target="xla")
    assert (
        len({(saved / n / "saved_model.pb").read_bytes() for n in ("xla", "again", "twice")}) == 1
    )


FINE_TUNING = """
import pathlib, sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
for count in (17, 18, 23, 26, 32, 33, 47, 64):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.ones([count, 3]), tf.range(count) // 2))
    tape.gradient(loss, model.weight)
    print(len(list(pathlib.Path(sys.argv[2]).glob("*before_optimizations.txt"))))
"""


def test_stock_tensorflow_compiles_forward_and_backward_once_per_bucket(saved, tmp_path):
    """XLA writes a file for each module that it compiles."""
    done = subprocess.run(
        [sys.executable, "-c", FINE_TUNING, saved / "xla", tmp_path],
        env={**os.environ, "XLA_FLAGS": f"--xla_dump_to={tmp_path}"},
        capture_output=True,
        text=True,
        check=True,
    )
    # A layout that a batch has just missed gets room to grow.
    assert done.stdout.split() == ["2"] * 2 + ["4"] * 4 + ["6"] * 2


@pytest.mark.parametrize("ratio", [1.0001, 1.25, 2.0, 1e12])
def test_buckets_grow_by_the_ratio(ratio):
    table = np.array(bucket_table(ratio))
    assert list(table[:2]) == [0, 1]
    assert (np.diff(table) > 0).all() and table[-1] == 2**31 - 1 and len(table) < 2000
    assert (table[3:] <= np.ceil(table[2:-1] * max(ratio, 1 + 1 / 64))).all()


def recompiles(function, *signature, **options):
    concrete = tf.function(function, jit_compile=True).get_concrete_function(*signature)
    rewritten = graphfix.rewrite(concrete, target="xla", **options)
    findings = [f for f in rewritten.report.findings if f.severity.value == "recompiles"]
    return findings, rewritten.graph is concrete


def test_a_ratio_changes_the_padding_only():
    model = Pooling()
    optimized = graphfix.optimize(model.__call__, target="xla", buckets=1.25)
    assert_same(optimized(*batch(11)), model(*batch(11)))
    constants = optimized.get_concrete_function().graph.get_operations()
    tables = [tf.get_static_value(op.outputs[0]) for op in constants if op.type == "Const"]
    assert any(np.array_equal(table, bucket_table(1.25)) for table in tables)


def test_without_buckets_the_report_says_so():
    (finding,), unchanged = recompiles(lambda x: tf.tanh(x.flat_values), RAGGED, buckets=False)
    assert unchanged and finding.reasons == ("buckets are turned off",)


def test_an_op_without_a_padding_rule_is_named():
    (finding,), unchanged = recompiles(lambda x: tf.linalg.qr(x.flat_values)[1], RAGGED)
    assert unchanged and finding.action.value == "left" and "Qr" in finding.reasons[0]


def test_a_size_that_is_an_argument_is_reported():
    def function(x, count):
        return tf.tile(x * 2, [count])

    specs = tf.TensorSpec([3]), tf.TensorSpec([], tf.int32)
    assert [finding.action.value for finding in recompiles(function, *specs)[0]] == ["rewritten"]
    (finding,), unchanged = recompiles(function, *specs, buckets=False)
    assert unchanged and (finding.code, finding.op) == ("recompiles-per-value", "Tile")
    assert __file__ in finding.source and "count" in finding.reasons[0]


def test_a_size_from_the_data_is_reported_when_it_is_not_padded():
    specs = tf.TensorSpec([4]), tf.TensorSpec([4], tf.int32)
    findings, _ = recompiles(lambda x, ids: tf.math.segment_sum(x, ids), *specs, buckets=False)
    assert [finding.code for finding in findings] == ["recompiles-per-value"]


def test_message_passing_is_padded():
    def passing(x, edges):
        messages = tf.gather(tf.tanh(x), edges[:, 0])
        return tf.math.unsorted_segment_sum(messages, edges[:, 1], tf.shape(x)[0])

    specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2], tf.int32)
    (finding,), _ = recompiles(passing, *specs)
    assert (finding.code, finding.action.value) == ("recompiles-per-shape", "rewritten")


def test_a_number_of_segments_from_the_data_is_padded():
    def function(x, ids, sizes):
        return tf.math.unsorted_segment_sum(x, ids, tf.reduce_sum(sizes))

    specs = tf.TensorSpec([4]), tf.TensorSpec([4], tf.int32), tf.TensorSpec([2], tf.int32)
    (finding,), _ = recompiles(function, *specs)
    assert (finding.code, finding.action.value) == ("recompiles-per-shape", "rewritten")


def actions(report):
    return {f.action.value for f in report.findings if f.code.startswith("recompiles")}


ROWS = tf.RaggedTensor.from_row_lengths(batch(5)[0], [2, 0, 3])


def test_a_saved_function_is_known_to_be_ragged_by_its_signature(tmp_path):
    model = tf.Module()
    model.pool = tf.function(
        lambda inputs: tf.reduce_mean(tf.sin(inputs["rows"].flat_values), 0), [{"rows": RAGGED}]
    )
    assert actions(graphfix.save(model, tmp_path, target="xla")) == {"rewritten"}
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(loaded.pool({"rows": ROWS}), model.pool({"rows": ROWS}))


def gathered_from_a_sum(x):
    return tf.sin(tf.gather(tf.add_n([x.values, x.values]), x.value_rowids()))


def routed(x):
    experts = tf.cast(x.values[:, 0] > 0, tf.int32)
    first, second = tf.dynamic_partition(x.values, experts, 2)
    places = tf.dynamic_partition(tf.range(tf.size(experts)), experts, 2)
    return tf.reduce_mean(tf.dynamic_stitch(places, [tf.sin(first), tf.cos(second)]), 0)


def sized_by_a_hash(x):
    copies = tf.shape(x.values)[0] * 1103515245 // 10**9
    return tf.tile(tf.sin(x.values), [copies, 1])


@pytest.mark.parametrize("program", [gathered_from_a_sum, routed, sized_by_a_hash])
def test_every_region_is_padded_and_agrees(program):
    stock = tf.function(program, [RAGGED])
    ours = graphfix.optimize(stock, target="xla")
    assert_same(with_gradients(ours)(ROWS), with_gradients(stock)(ROWS))
    assert actions(ours.report) == {"rewritten"}
