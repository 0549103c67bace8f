"""`check` on a function."""

import warnings

import pytest
import tensorflow as tf

import graphfix
from graphfix.report.findings import Action, Severity
from graphfix.report.sketches import Where

ROWS = tf.RaggedTensorSpec([None, None, 2], tf.float32, ragged_rank=1)
ROW = tf.RaggedTensorSpec([None, 2], tf.float32, ragged_rank=0)


def batch():
    return tf.RaggedTensor.from_row_lengths(tf.ones([3, 2]), [1, 2])


def scaled(rows, weight):
    return tf.map_fn(lambda row: tf.tanh(row * weight), rows, fn_output_signature=ROW)


def training(forward):
    weight = tf.Variable(2.0)

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(rows, weight))
        return tape.gradient(loss, weight)

    return tf.function(step, input_signature=[ROWS])


def loops(report):
    return [(f.severity, f.action) for f in report.findings if f.code == "row-loop"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_loop_whose_gradient_crashes_stock_tensorflow_is_a_crash(gpu, nested):
    step = training(tf.function(scaled) if nested else scaled)
    report = graphfix.check(step)
    assert loops(report) == [(Severity.CRASH, Action.REWRITTEN)] and not report.applied
    assert "would be rewritten by vectorise" in str(report)
    assert step.experimental_get_tracing_count() == 0
    with pytest.raises(tf.errors.InternalError, match="No unary variant"):
        step(batch())


def test_only_the_loop_that_is_differentiated_is_a_crash():
    def forward(rows, weight):
        constant = scaled(rows, 3.0)
        return scaled(constant, weight)

    report = graphfix.check(training(forward))
    severities = {f.node: f.severity for f in report.findings if f.code == "row-loop"}
    assert severities == {"map/while": Severity.HOST, "map_1/while": Severity.CRASH}


def test_the_same_loop_is_only_slow_on_a_cpu():
    assert loops(graphfix.check(training(scaled), target="cpu")) == [
        (Severity.SLOW, Action.REWRITTEN)
    ]


def test_it_says_what_optimize_does_and_draws_the_finished_graph():
    step = training(scaled)
    optimized = graphfix.optimize(step, target="gpu")
    optimized.get_concrete_function()

    def gist(report):
        return [(f.code, f.action, f.node, f.rule, f.source) for f in report.findings]

    report = graphfix.check(optimized)
    assert gist(report) == gist(optimized.report)
    before, after = report.changes[report.findings[0]]
    assert [box.where for box in before.boxes if box.is_subject] == [Where.NOWHERE]
    assert {box.where for box in after.boxes} == {Where.DEVICE}
    assert any(box.is_subject for box in after.boxes)


def test_a_function_without_a_signature_takes_examples_or_specs():
    def pad(rows):
        return rows.to_tensor()

    for inputs in ((batch(),), ROWS, {"rows": ROWS}):
        assert [f.op for f in graphfix.check(pad, inputs=inputs).problems] == [
            "RaggedTensorToTensor"
        ]
    assert not graphfix.check(tf.function(lambda: tf.ones(2))).findings
    with pytest.raises(graphfix.InputError, match="pass inputs="):
        graphfix.check(tf.function(pad))
    with pytest.raises(graphfix.InputError, match="name its `outputs`"):
        graphfix.check(tf.compat.v1.GraphDef(), inputs=(1,))


def test_it_runs_nothing_and_neither_warns_nor_enforces_strict():
    table, calls = tf.Variable(tf.zeros([100_000, 64])), tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32), ROWS])
    def step(ids, rows):
        calls.assign_add(1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(tf.reverse(table, [0]), ids))
        return tape.gradient(loss, table), rows.to_tensor()

    with warnings.catch_warnings():
        warnings.simplefilter("error", graphfix.DensificationWarning)
        report = graphfix.check(step, strict=True, skip="ragged_to_tensor")
    assert {f.code for f in report.remaining} == {"costly-densification", "no-kernel"}
    assert calls.numpy() == 0
