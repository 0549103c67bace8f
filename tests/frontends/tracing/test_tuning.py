"""`tune=True` on functions and Keras models, by a rigged clock."""

import itertools
import json
from pathlib import Path

import jsonschema
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix
from graphfix import _tf_private
from graphfix.frontends.tuning import contest
from graphfix.targets.xla import XlaTarget
from tests.frontends import rows
from tests.support.clock import rig
from tests.support.compare import assert_same

X = tf.constant(np.linspace(-1, 1, 12).reshape(4, 3), tf.float32)
CALLS = 3 + 3 * 4  # The quiet ones, and three rounds of four forms.


def dropped(function):
    return {trial.form: trial.dropped for trial in function.report.tuning.trials if trial.dropped}


def pair(build, **options):
    """The stock function and the tuned one, each with a state of its own."""
    return build(), graphfix.optimize(build(), **{"target": "cpu", "tune": True, **options})


def assert_same_calls(stock, tuned, *args, calls=CALLS):
    for _ in range(calls):
        assert_same(tuned(*args), stock(*args))


def training():
    """Makes its variables on the first call, and has a loop to vectorise and a chain to fuse."""
    state = {}

    @tf.function(input_signature=[rows.SPEC])
    def step(batch):
        if not state:
            state.update(gain=tf.Variable(tf.ones([rows.WIDTH])), steps=tf.Variable(0.0))
        with tf.GradientTape() as tape:
            values = rows.mapped(batch, lambda row: row * state["gain"]).flat_values
            loss = tf.reduce_sum(tf.sin(tf.square(values) + 1))
        state["gain"].assign_sub(0.01 * tape.gradient(loss, state["gain"]))
        return loss, state["gain"].read_value(), state["steps"].assign_add(1)

    return step


@pytest.mark.parametrize("winner", ["stock", "chains"])
def test_all_forms_take_turns_on_one_state_and_the_fastest_stays(monkeypatch, winner):
    turns = rig(monkeypatch, **{winner: 1.0})
    stock, tuned = pair(training)
    for call in range(CALLS):
        batch = rows.batch([3, 0, 1 + call % 2])
        assert_same(tuned(batch), stock(batch))
    assert sorted(turns) == sorted(["stock", "rewrite", "xla", "chains"] * 3)
    report = tuned.report
    assert (report.tuning.winner, report.applied) == (winner, winner != "stock")
    assert ("xla_chains" in report.fired) == (winner == "chains")
    how = 'pass target="cpu", chains=True' if report.applied else "leave graphfix out"
    assert f"{winner} wins. Without tuning, {how}\n  rewrite: 10,000.00 ms, from 3" in str(report)
    assert graphfix.Report.from_json(report.to_json()) == report
    schema = Path(graphfix.__file__).parent / "report" / "report.schema.json"
    jsonschema.validate(json.loads(report.to_json()), json.loads(schema.read_text()))

    ran, call_flat = [], _tf_private.call_flat
    monkeypatch.setattr(contest, "timed", None)
    monkeypatch.setattr(_tf_private, "call_flat", lambda f, *a: ran.append(f) or call_flat(f, *a))
    assert_same_calls(stock, tuned, batch, calls=1)
    (ops,) = [{op.type for op in function.graph.get_operations()} for function in ran]
    assert any("While" in op for op in ops) == (winner == "stock")


def test_it_settles_within_a_hundred_calls_when_no_form_falls_behind(monkeypatch):
    rig(monkeypatch, rounds=None, xla=9.0)
    stock, tuned = pair(training)
    assert_same_calls(stock, tuned, rows.batch(), calls=100)
    assert [trial.calls for trial in tuned.report.tuning.trials] == [24] * 4
    assert (tuned.report.tuning.winner, tuned.report.target) == ("xla", "xla")


def break_xla(monkeypatch):
    """Has the last region, which a string keeps apart from the first, fail as it compiles."""
    obstacle = XlaTarget.kernel_obstacle
    monkeypatch.setattr(
        XlaTarget,
        "kernel_obstacle",
        lambda self, proto: None if proto.op == "MatrixSquareRoot" else obstacle(self, proto),
    )


def halfway(x, y):
    first = tf.strings.to_number(tf.strings.as_string(tf.sin(y), precision=2))
    return tf.linalg.sqrtm(tf.eye(3) * (first + 2)) * tf.reduce_sum(x)


def test_a_form_that_fails_to_compile_halfway_leaves_no_trace(monkeypatch):
    rig(monkeypatch, xla=1.0)
    break_xla(monkeypatch)

    def build():
        count, data = tf.Variable(0.0), iter(tf.data.Dataset.range(100))
        return tf.function(lambda: halfway(tf.cast(next(data), tf.float32), count.assign_add(1.0)))

    stock, tuned = pair(build)
    assert_same_calls(stock, tuned)
    assert dropped(tuned)["xla"].startswith("it failed with")
    assert tuned.report.tuning.winner == "rewrite"


def test_an_effect_that_cannot_be_taken_back_waits_for_the_compiler(monkeypatch, tmp_path):
    rig(monkeypatch)
    break_xla(monkeypatch)
    log = tmp_path / "log"

    @graphfix.optimize(target="cpu", tune=True)
    def step(x):
        tf.print("call", output_stream=f"file://{log}")
        return halfway(x, x[0, 0])

    for _ in range(CALLS):
        step(X)
    assert dropped(step)["xla"].startswith("it failed with")
    assert log.read_text() == "call\n" * CALLS


def test_a_form_is_not_tried_if_such_an_effect_has_to_come_first(monkeypatch):
    rig(monkeypatch)
    queue = tf.queue.FIFOQueue(CALLS, tf.float32, shapes=[[]])
    queue.enqueue_many(tf.range(float(CALLS)))
    tuned = graphfix.optimize(lambda: tf.square(queue.dequeue()), target="cpu", tune=True)
    assert [tuned().numpy() for _ in range(CALLS)] == [n * n for n in range(CALLS)]
    assert "QueueDequeueV2 would run before XLA has compiled" in dropped(tuned)["xla"]


def test_a_table_gets_each_insert_once(monkeypatch):
    turns = rig(monkeypatch)

    def build():
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        key = tf.constant(1, tf.int64)

        def step():
            value = tf.square(tf.sqrt(table.lookup(key))) + 1
            table.insert(key, value)
            return value

        return tf.function(step)

    assert_same_calls(*pair(build))
    assert "xla" in turns


def test_bad_input_fails_as_ever_and_costs_no_form_its_place(monkeypatch):
    rig(monkeypatch, xla=1.0)
    count = tf.Variable(0.0)

    @graphfix.optimize(target="cpu", tune=True)
    def step(x):
        tf.debugging.assert_positive(x + 0 * count.assign_add(1.0))
        return tf.sqrt(x)

    for _ in range(CALLS):
        step(tf.constant(4.0))
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(tf.constant(-4.0))
    assert (step.report.tuning.winner, count.numpy()) == ("xla", 2 * CALLS)


def seeded():
    return tf.function(lambda x: x + tf.random.uniform([], seed=1))


def with_its_own_queue():
    def step(x):
        queue = tf.raw_ops.FIFOQueueV2(component_types=[tf.float32])
        tf.raw_ops.QueueEnqueueV2(handle=queue, components=[x])
        return tf.raw_ops.QueueSizeV2(handle=queue)

    return tf.function(step)


def drawing_in_python():
    numbers = itertools.count()
    return tf.function(lambda x: x + next(numbers))


def counting_in_a_callback():
    def step(x):
        numbers = itertools.count()
        return x + tf.numpy_function(lambda: np.float32(next(numbers)), [], tf.float32)

    return tf.function(step)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (seeded, {}, "RandomUniform has a seed"),
        (with_its_own_queue, {}, "FIFOQueueV2 may have a state of its own"),
        (drawing_in_python, {}, "its Python code gives another graph"),
        (counting_in_a_callback, {}, "PyFunc may have a state of its own"),
        (lambda: tf.function(tf.sin), {"deterministic": True}, "under determinism"),
    ],
)
def test_what_another_form_would_change_is_not_tuned(monkeypatch, build, options, reason):
    turns = rig(monkeypatch)
    stock, tuned = pair(build, **options)
    assert_same_calls(stock, tuned, X, calls=8)
    assert (turns, f"not tuned, because {reason}" in str(tuned.report)) == ([], True)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_generator_gives_the_same_numbers_whoever_has_the_turn(monkeypatch, jit_compile):
    turns = rig(monkeypatch)

    def build():
        generator = tf.random.Generator.from_seed(1)
        return tf.function(lambda x: tf.sin(x) * generator.normal([3]), jit_compile=jit_compile)

    stock, tuned = pair(build, target="auto" if jit_compile else "cpu")
    assert_same_calls(stock, tuned, X)
    if jit_compile:
        assert "other random numbers" in dropped(tuned)["rewrite"]
    else:
        assert "xla" in turns


def test_a_compiled_function_may_be_faster_without_xla(monkeypatch):
    rig(monkeypatch, rewrite=1.0)
    stock, tuned = pair(lambda: tf.function(lambda x: tf.sin(x), jit_compile=True), target="xla")
    assert_same_calls(stock, tuned, X)
    assert "rewrite wins" in str(tuned.report)
    assert "and turn jit_compile off" in str(tuned.report)


def test_tapes_and_outer_functions_get_the_default_form(monkeypatch):
    turns = rig(monkeypatch)
    tuned = graphfix.optimize(lambda x: tf.sin(x), target="cpu", tune=True)
    outer = tf.function(lambda x: tuned(x))
    for _ in range(6):
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = tuned(X)
        assert_same([tape.gradient(y, X), outer(X)], [tf.cos(X), tf.sin(X)])
    assert (turns, "tuning has not begun" in str(tuned.report)) == ([], True)


def test_a_method_keeps_its_general_signature_and_its_arguments(monkeypatch):
    rig(monkeypatch, xla=1.0)

    class Model:
        @graphfix.optimize(target="cpu", tune=True)
        @tf.function(reduce_retracing=True)
        def add(self, x, total, *, scale=1.0):
            return total.assign_add(scale * tf.reduce_sum(x))

    model, total = Model(), tf.Variable(0.0)
    for size in range(1, CALLS + 2):
        assert model.add(tf.ones([size]), total, scale=2.0) == size * (size + 1)
    assert model.add.report.tuning.winner == "xla", str(model.add.report)


def test_stock_is_not_tried_where_it_crashes(monkeypatch, gpu):
    rig(monkeypatch)
    tuned = graphfix.optimize(training(), tune=True, skip=["xla_regions", "xla_chains"])
    steps = [tuned(rows.batch())[2].numpy() for _ in range(CALLS)]
    assert steps == list(range(1, CALLS + 1))
    assert dropped(tuned)["stock"] == "it may crash on this target"


def test_a_step_that_waits_for_other_workers_keeps_one_form(monkeypatch):
    turns = rig(monkeypatch)

    @graphfix.optimize(target="cpu", tune=True)
    def step(x):
        keys = {"group_size": 1, "group_key": 917, "instance_key": 917, "ordering_token": []}
        return tf.raw_ops.CollectiveReduceV2(input=tf.sin(x), merge_op="Add", final_op="Id", **keys)

    assert_same_calls(tf.sin, step, X, calls=6)
    assert (turns, "the same form on every worker" in step.report.tuning.refused) == ([], True)


def test_a_step_that_a_strategy_runs_is_tuned_as_a_whole(monkeypatch):
    rig(monkeypatch, xla=1.0)
    strategy = tf.distribute.MirroredStrategy(["/CPU:0"])
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
    step = graphfix.optimize(lambda x: total.assign_add(x * x), target="cpu", tune=True)
    for _ in range(CALLS):
        strategy.run(step, args=(tf.constant(2.0),))
    assert (step.report.tuning.winner, total.numpy()) == ("xla", 4 * CALLS)


@pytest.mark.parametrize(
    ("framework", "jit_compile", "steps"),
    [(keras, False, 1), (keras, True, 2), (tf_keras, False, 2), (tf_keras, True, 1)],
)
def test_fit_is_tuned_and_sees_each_batch_once(monkeypatch, framework, jit_compile, steps):
    # tf_keras turns XLA off when it sees a plugged-in device, such as the emulated GPU.
    monkeypatch.setattr("tf_keras.src.utils.tf_utils.can_jit_compile", lambda warn=False: True)
    winner = "rewrite" if jit_compile else "xla"
    turns = rig(monkeypatch, **{winner: 1.0})
    x = np.random.default_rng(0).normal(size=[30, 3]).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(2, drop_remainder=True)

    def trained(prepare):
        dense = framework.layers.Dense(1, "tanh", kernel_initializer="ones")
        model = prepare(framework.Sequential([framework.Input([3]), dense]))
        optimizer = framework.optimizers.SGD(0.1, momentum=0.5)
        model.compile(optimizer, "mse", jit_compile=jit_compile, steps_per_execution=steps)
        model.fit(data, epochs=2, verbose=0, shuffle=False)
        return model, [*model.get_weights(), np.int64(optimizer.iterations)]

    target = "xla" if jit_compile else "cpu"
    model, got = trained(lambda model: graphfix.optimize_model(model, target=target, tune=True))
    assert_same(got, trained(lambda model: model)[1])
    assert model.graphfix_reports["train"].tuning.winner == winner
    assert {"rewrite", "xla"} <= set(turns)


def test_a_model_under_a_strategy_predicts_each_batch_once(monkeypatch):
    rig(monkeypatch)
    with tf.distribute.MirroredStrategy(["/CPU:0"]).scope():
        model = tf_keras.Sequential([tf_keras.Input([1]), tf_keras.layers.Activation("tanh")])
        model.compile(steps_per_execution=2, jit_compile=False)
    x = np.linspace(0, 1, 20, dtype="float32")[:, None]
    graphfix.optimize_model(model, target="cpu", tune=True)
    assert_same(model.predict(x, batch_size=1, verbose=0), np.tanh(x))
    assert model.graphfix_reports["predict"].tuning.winner == "rewrite"


def test_tune_is_refused_where_it_cannot_work():
    with pytest.raises(graphfix.InputError, match="tuning needs real calls"):
        graphfix.check(tf.sin, inputs=X, tune=True)
    with pytest.raises(graphfix.InputError, match="cannot be tpu"):
        graphfix.optimize(tf.sin, target="tpu", tune=True)
    with pytest.raises(graphfix.InputError, match="tune is True or False"):
        graphfix.optimize(tf.sin, tune="xla")
