"""A region holds only what its device can reach and compile."""

import pytest
import tensorflow as tf

import graphfix
from tests.passes.xla.test_regions import X, found, pair, regions
from tests.support.compare import assert_same, with_gradients
from tests.support.graphs import ops_in


def variable(value, device):
    with tf.device(device):
        return tf.Variable(value)


def read(v, x):
    return tf.tanh(x) * tf.cast(v[0], x.dtype)


def gathered(v, x):
    return tf.tanh(x) * tf.cast(tf.gather(v, [1, 0, 1]), x.dtype)


def updated(v, x):
    v.assign_add(tf.cast(tf.tanh(x[0, :2]) * 9, v.dtype))
    return read(v, x)


def in_a_loop(v, x):
    return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, updated(v, y)), (0, x))[1]


def in_a_cond(v, x):
    return tf.cond(x[0, 0] > 0, lambda: updated(v, x), lambda: -x)


def in_a_call(v, x):
    return tf.function(lambda x: read(v, x), jit_compile=None)(x * 2)


@pytest.mark.parametrize("function", [read, gathered, updated, in_a_loop, in_a_cond, in_a_call])
@pytest.mark.parametrize(
    ("value", "home", "scope"),
    [([1, 2], None, None), ([1.0, 2.0], "CPU", None), ([1.0, 2.0], "GPU", "CPU")],
)
@pytest.mark.parametrize("jit", [False, True])
def test_a_variable_on_another_device_stays_outside(gpu, function, value, home, scope, jit):
    theirs, ours = variable(value, home), variable(value, home)
    optimized = pair(lambda x: function(ours, x), jit=jit)[1]
    with tf.device(scope):
        assert_same(optimized(X), function(theirs, X))
    assert_same(ours.read_value(), theirs.read_value())
    assert found(optimized, "region")
    assert found(optimized, "other-device")


@pytest.mark.parametrize("device", [None, "CPU"])
def test_a_variable_on_the_same_device_costs_no_region(gpu, device):
    with tf.device(device):
        v = tf.Variable([1.0, 2.0])
        optimized = pair(lambda x: updated(v, x), jit=False)[1]
        optimized(X)
        assert regions(optimized, X) == 1
    assert not found(optimized, "other-device")


def test_a_tape_reaches_a_variable_on_the_host(gpu):
    v = variable([1.0, 2.0], "CPU")
    stock, optimized = pair(lambda x: gathered(v, x), jit=False)
    assert_same(with_gradients(optimized, [v])(X), with_gradients(stock, [v])(X))
    assert regions(optimized, X) == 1


@pytest.mark.parametrize("home", ["CPU", "GPU"])
def test_a_variable_that_is_an_argument_may_be_anywhere(gpu, home):
    stock, optimized = pair(read, jit=False)
    for device in (home, "CPU", "GPU"):
        v = variable([1.0, 2.0], device)
        assert_same(optimized(v, X), stock(v, X))
    assert found(optimized, "region")


@pytest.mark.parametrize("route", ["file", "decorator"])
@pytest.mark.parametrize("value", [[1, 2], [1.0, 2.0]])
def test_a_model_saved_on_a_cpu_runs_on_a_gpu(gpu, tmp_path, route, value):
    policy = {"experimental_variable_policy": "save_variable_devices"}
    policy = policy if isinstance(value[0], float) and route == "file" else {}
    with tf.device("CPU"):
        model = tf.Module()
        model.v = tf.Variable(value)
        model.f = tf.function(lambda x: in_a_loop(model.v, x), [tf.TensorSpec(X.shape)])
        if route == "decorator":
            model.f = graphfix.optimize(model.f, target="xla")
        tf.saved_model.save(model, tmp_path / "model", options=tf.saved_model.SaveOptions(**policy))
    if route == "file":
        report = graphfix.rewrite_file(tmp_path / "model", tmp_path / "out", target="xla")
        assert "xla_regions" in report.fired
    folder = tmp_path / ("out" if route == "file" else "model")
    loaded = tf.saved_model.load(folder, options=tf.saved_model.LoadOptions(**policy))
    assert_same(loaded.f(X), in_a_loop(tf.Variable(value), X))


@pytest.mark.parametrize(("device", "outside"), [("GPU", True), ("CPU", False)])
def test_a_gpu_has_a_shorter_list_of_kernels(gpu, device, outside):
    def function(x):
        image = tf.cast(x * 9, tf.int32)[None, :, :, None]
        return (
            tf.cast(tf.nn.conv2d(image, tf.ones([2, 2, 1, 1], tf.int32), 1, "VALID"), x.dtype) * 2
        )

    stock, optimized = pair(function, jit=False)
    with tf.device(device):
        assert_same(optimized(X), stock(X))
    assert bool(found(optimized, "no-kernel")) == outside


@pytest.mark.parametrize("device", [None, "CPU"])
def test_only_a_cpu_keeps_an_op_of_a_loop_over_rows(gpu, device):
    def resized(images):
        return tf.tanh(tf.image.resize(images, [3, 3]))

    with tf.device(device):
        pixels = tf.RaggedTensor.from_row_lengths(tf.tile(X, [2, 1]), [2, 2, 3, 3])
        images = tf.RaggedTensor.from_row_lengths(pixels, [2, 2])
        stock, optimized = pair(
            resized, [tf.RaggedTensorSpec([None, None, None, 3], ragged_rank=2)]
        )
        assert_same(optimized(images), stock(images))
        kept = "RaggedTensorToTensor" in ops_in(optimized.get_concrete_function())
    assert {"vectorise", "xla_regions"} <= optimized.report.fired
    assert kept == (device == "CPU")
