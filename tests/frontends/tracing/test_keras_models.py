"""`graphfix.optimize_model`, on Keras 3 and on tf_keras."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix
from graphfix.engine.driver import Driver
from tests.frontends import rows
from tests.support.compare import assert_same

both = pytest.mark.parametrize("framework", [keras, tf_keras], ids=["keras", "tf_keras"])


def gain_model(framework, over_rows):
    class Gain(framework.layers.Layer):
        def __init__(self):
            super().__init__()
            self.gain = self.add_weight(name="gain", shape=[rows.WIDTH], initializer="ones")

        def call(self, x):
            return over_rows(x, lambda row: tf.tanh(row * self.gain))

    class Pooled(framework.Model):
        def __init__(self):
            super().__init__()
            self.scale = Gain()

        def call(self, x):
            return tf.reduce_sum(self.scale(x), axis=1)

    return Pooled()


def dataset():
    x = rows.batch([3, 0, 2, 1, 4, 1, 0, 2])
    y = np.linspace(-1, 1, 8 * rows.WIDTH, dtype="float32").reshape(8, rows.WIDTH)
    with tf.device("/CPU:0"):
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(4)


def compiled(framework, model, **settings):
    model.compile(framework.optimizers.SGD(0.1), "mse", **{"jit_compile": False, **settings})
    return model


def outcome(model):
    data = dataset()
    model.fit(data, epochs=2, verbose=0)
    results = [model.evaluate(data, verbose=0), model.predict(data, verbose=0)]
    return [tf.cast(value, tf.float32) for value in (*results, *model.get_weights())]


@pytest.fixture(scope="module")
def twin():
    """What the model does when it is written with `map_flat_values`."""
    with tf.device("/CPU:0"):
        return outcome(compiled(keras, gain_model(keras, rows.flat)))


def assert_vectorised(model, target):
    reports = model.graphfix_reports
    assert reports.keys() == {"train", "test", "predict"}
    for report in reports.values():
        assert (report.target, "vectorise" in report.fired) == (target, True)


@both
def test_a_mapped_gain_trains_on_the_gpu_where_stock_crashes(gpu, framework, twin):
    stock = compiled(framework, gain_model(framework, rows.mapped))
    with pytest.raises(tf.errors.OpError, match="RaggedTensorVariant"):
        stock.fit(dataset(), verbose=0)

    model = graphfix.optimize_model(gain_model(framework, rows.mapped), strict=True)
    assert_same(outcome(compiled(framework, model)), twin)
    assert_vectorised(model, "gpu")


@both
def test_under_jit_compile_the_compiled_step_is_the_one_rewritten(framework, twin, monkeypatch):
    # tf_keras turns XLA off when it sees a plugged-in device, such as the emulated GPU.
    monkeypatch.setattr("tf_keras.src.utils.tf_utils.can_jit_compile", lambda warn=False: True)
    model = compiled(framework, gain_model(framework, rows.mapped), jit_compile=True)
    assert_same(outcome(graphfix.optimize_model(model)), twin)
    assert_vectorised(model, "xla")


@both
def test_it_replaces_steps_already_made_and_touches_no_other_model(framework, twin):
    model = compiled(framework, gain_model(framework, rows.mapped), steps_per_execution=2)
    model.predict(dataset(), verbose=0)
    graphfix.optimize_model(model, target="cpu")
    assert_same(outcome(model), twin)
    assert_vectorised(model, "cpu")
    trainer = sys.modules[framework.Model.make_train_function.__module__]
    assert trainer.tf.function is tf.function


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy", "sparse_categorical_crossentropy"])
def test_stock_losses_on_ragged_targets_train_on_the_gpu(gpu, loss):
    x = rows.batch()
    y = tf.cast(x > 0, tf.float32)
    y = y[:, :, 0] if loss.startswith("sparse") else y

    def trained(prepare):
        start = tf_keras.initializers.Constant(np.arange(9).reshape(3, 3) / 9)
        dense = tf_keras.layers.Dense(rows.WIDTH, "sigmoid", kernel_initializer=start)
        model = tf_keras.Sequential([tf_keras.Input(type_spec=rows.SPEC), dense])
        prepare(model).compile(tf_keras.optimizers.SGD(0.5), loss, jit_compile=False)
        model.fit(x, y, epochs=2, shuffle=False, verbose=0)
        return model

    with tf.device("/CPU:0"):
        stock = trained(lambda model: model)
    model = trained(graphfix.optimize_model)
    assert_same(model.get_weights(), stock.get_weights())
    assert "vectorise" in model.graphfix_reports["train"].fired


@pytest.mark.parametrize(
    ("framework", "name"), [(keras, "m.keras"), (tf_keras, "m")], ids=["keras", "tf_keras"]
)
def test_an_optimized_model_is_saved_and_loaded_as_any_other(framework, name, tmp_path):
    model = framework.Sequential([framework.Input([2]), framework.layers.Dense(1)])
    compiled(framework, graphfix.optimize_model(model))
    model.train_on_batch(np.ones([2, 2]), np.ones([2, 1]))
    assert model.graphfix_reports.keys() == {"train"}
    model.save(str(tmp_path / name))
    loaded = framework.models.load_model(str(tmp_path / name))
    assert_same(loaded.get_weights(), model.get_weights())


def test_a_model_saved_in_the_hook_goes_on_training_when_it_is_loaded(tmp_path):
    model = compiled(tf_keras, graphfix.optimize_model(gain_model(tf_keras, rows.mapped)))
    model.fit(dataset(), verbose=0)
    with graphfix.export_hook() as reports:
        model.save(str(tmp_path))
    assert "vectorise" in reports[0].fired
    loaded = tf_keras.models.load_model(str(tmp_path))
    for each in (model, loaded):
        each.fit(dataset(), verbose=0)
    assert_same(loaded.get_weights(), model.get_weights())


def test_a_subclass_that_makes_its_own_function():
    class Own(tf_keras.Model):
        def make_predict_function(self, force=False):
            self.predict_function = tf.function(lambda it: tf.ragged.range(next(it)).flat_values)
            return self.predict_function

    model = graphfix.optimize_model(Own(), target="gpu")
    assert list(model.predict(np.array([2, 1]), verbose=0)) == [0, 1, 0]
    assert model.graphfix_reports["predict"].fired == {"ragged_range"}


@both
def test_a_step_that_builds_the_optimizer_is_rewritten_once(framework, monkeypatch):
    runs, run = [], Driver.run
    monkeypatch.setattr(Driver, "run", lambda *args: runs.append(run(*args)))
    model = graphfix.optimize_model(compiled(framework, gain_model(framework, rows.flat)))
    model.fit(dataset().take(1), verbose=0)
    assert len(runs) == 1


@pytest.mark.parametrize(("target", "is_said"), [("auto", True), ("xla", False)])
def test_the_report_says_that_a_lookup_layer_keeps_keras_from_xla(target, is_said):
    lookup = keras.layers.IntegerLookup(vocabulary=[5, 7])
    model = keras.Sequential(
        [keras.Input([2], dtype="int64"), lookup, keras.layers.Embedding(3, 2)]
    )
    graphfix.optimize_model(model, target=target).predict(np.array([[7, 1]]), verbose=0)
    report = model.graphfix_reports["predict"]
    said = 'with the layer IntegerLookup, so XLA was not tried: pass target="xla"'
    assert (said in str(report), "xla_regions" in report.fired) == (is_said, not is_said)


def test_what_cannot_be_rewritten_is_said():
    model = compiled(keras, gain_model(keras, rows.flat), run_eagerly=True)
    with pytest.warns(UserWarning, match="no graph to rewrite"):
        graphfix.optimize_model(model).make_train_function()
    with pytest.raises(TypeError, match="takes a Keras model"):
        graphfix.optimize_model(keras.layers.Dense(1))
    with pytest.raises(TypeError, match="did you mean 'target'"):
        graphfix.optimize_model(model, taget="gpu")
