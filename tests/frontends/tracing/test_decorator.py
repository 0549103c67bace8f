"""An optimized function is a tf.function in every respect. Each test asserts a real rewrite."""

import copy
import gc
import threading

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from tests.support.compare import assert_same, stock_and_optimized, with_gradients
from tests.support.graphs import ops_in

X = np.array([-1.0, 0.5, 2.0], np.float32)


@pytest.fixture(autouse=True)
def _rewrite_softplus():
    @graphfix.rule("Softplus", always=True)
    def softplus(node, x):
        return tf.math.log1p(tf.exp(x))


def rewritten(function):
    return "softplus" in function.report.fired


def test_the_concrete_function_is_the_rewritten_graph_with_no_call_around_it():
    stock, ours = stock_and_optimized(lambda x: tf.nn.softplus(x))
    assert ours.report is None
    assert_same(ours(X), stock(X))
    ops = ops_in(ours.get_concrete_function(X))
    assert "Log1p" in ops and "Softplus" not in ops and "PartitionedCall" not in ops
    assert "Softplus" in ops_in(stock.get_concrete_function(X))


def test_every_spelling_gives_a_tf_function():
    def step(x):
        """Documented."""
        return tf.nn.softplus(x)

    for ours in (
        graphfix.optimize(step),
        graphfix.optimize(tf.function(step)),
        graphfix.optimize(target="cpu")(step),
        graphfix.optimize(graphfix.optimize(step)),
    ):
        assert isinstance(ours, tf.types.experimental.PolymorphicFunction)
        assert (ours.__name__, ours.__doc__) == ("step", "Documented.")
        assert_same(ours(X), step(X))
        assert rewritten(ours)


def test_it_retraces_as_tf_function_does():
    traces = []

    @graphfix.optimize
    def step(x, twice=False):
        traces.append(twice)
        return tf.nn.softplus(x) * (2 if twice else 1)

    step(X), step(X + 1), step(X[:2]), step(X, twice=True), step(X, True)
    assert traces == [False, False, True]
    assert step.experimental_get_tracing_count() == 3
    assert rewritten(step)


def test_an_input_signature_is_enforced():
    _, ours = stock_and_optimized(lambda x: tf.nn.softplus(x), [tf.TensorSpec([None])])
    assert ours.input_signature == (tf.TensorSpec([None]),)
    ours(X), ours(X[:1])
    assert ours.experimental_get_tracing_count() == 1 and rewritten(ours)
    with pytest.raises(TypeError):
        ours(X[None])


def test_composite_and_nested_structures_pass_through():
    def step(batch):
        rows = batch["rows"].with_flat_values(tf.nn.softplus(batch["rows"].flat_values))
        return {"rows": rows, "sparse": rows.to_sparse(), "nothing": None, "pair": (1, batch["n"])}

    batch = {"rows": tf.ragged.constant([[1.0, 2.0], [], [3.0]]), "n": tf.constant(4)}
    stock, ours = stock_and_optimized(step, target="cpu")
    assert_same(ours(batch), stock(batch))
    specs = [
        tf.nest.map_structure(
            lambda x: x is None or x.shape, f.get_concrete_function(batch).structured_outputs
        )
        for f in (ours, stock)
    ]
    assert str(specs[0]) == str(specs[1]) and rewritten(ours)


def test_variables_stay_live_and_effects_keep_their_order():
    def make():
        total = tf.Variable(X)

        def step(x):
            before = total.read_value()
            total.assign(tf.nn.softplus(total * x))
            total.assign_add(x)
            return before, tf.nn.softplus(total)

        return total, step

    (expected, stock), (total, step) = make(), make()
    ours = graphfix.optimize(step)
    for _ in range(3):
        assert_same(ours(X), stock(X))
    assert_same(total, expected)
    assert rewritten(ours) and ours.get_concrete_function(X).variables == (total,)


def test_variables_as_arguments_and_large_captures():
    table = tf.constant(np.arange(300, dtype=np.float32))
    stock, ours = stock_and_optimized(lambda v: tf.nn.softplus(v * table[:3]))
    for variable in (tf.Variable(X), tf.Variable(2 * X)):
        assert_same(with_gradients(ours)(variable), with_gradients(stock)(variable))
    assert rewritten(ours)


def test_tables_and_python_callbacks_survive_collection():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [3.0]), 0.0)

    @graphfix.optimize
    def step(words):
        return tf.nn.softplus(tf.py_function(lambda x: x + 1, [table.lookup(words)], tf.float32))

    step(tf.constant(["a", "b"]))
    gc.collect()
    assert_same(step(tf.constant(["a", "b"])), tf.nn.softplus([4.0, 1.0]))
    assert rewritten(step)


def test_a_method_creates_its_variables_on_the_first_call():
    class Scaler(tf.Module):
        gain = None

        @graphfix.optimize(target="cpu")
        @tf.function
        def __call__(self, x):
            if self.gain is None:
                self.gain = tf.Variable(2 * tf.ones_like(x))
            return tf.nn.softplus(x * self.gain)

    first, second = Scaler(), Scaler()
    assert_same(first(X), tf.nn.softplus(2 * X))
    assert second.__call__.report is None
    first.gain.assign(3 * first.gain)
    assert_same([first(X), second(X)], [tf.nn.softplus(6 * X), tf.nn.softplus(2 * X)])
    assert rewritten(first.__call__) and first.__call__.report.target == "cpu"


def test_a_bound_method_can_be_optimized():
    class Scaler(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def scale(self, x):
            return tf.nn.softplus(x)

    scaler = Scaler()
    ours = graphfix.optimize(scaler.scale)
    assert_same(ours(X), scaler.scale(X))
    assert rewritten(ours)


def _nested_control_flow():
    weight, table = tf.Variable(X), tf.Variable(np.outer(X, X))
    inner = tf.function(lambda x: tf.nn.softplus(x * weight))
    untouched = tf.function(lambda x: tf.sin(x) * weight)

    def step(x):
        for _ in tf.range(3):
            x = inner(x) + untouched(x) if tf.reduce_sum(x) > 0 else tf.nn.softplus(x - weight)
        x = tf.switch_case(tf.size(x) - 2, [lambda: x, lambda: tf.nn.softplus(x) * weight])
        return untouched(x) + tf.gather(table, 1)

    return step, [weight, table]


@pytest.mark.parametrize("order", [1, 2])
def test_outer_tapes_see_through_calls_conds_and_loops(order):
    step, variables = _nested_control_flow()
    stock, ours = stock_and_optimized(step)
    optimized = ours
    for _ in range(order):
        stock, ours = with_gradients(stock, variables), with_gradients(ours, variables)
    assert_same(ours(tf.constant(X)), stock(tf.constant(X)))
    assert "Softplus" not in ops_in(optimized.get_concrete_function(X))


def test_a_tape_in_an_outer_function_and_one_inside():
    step, variables = _nested_control_flow()
    want = tf.function(with_gradients(tf.function(step), variables))(X)
    ours = graphfix.optimize(step)
    assert_same(tf.function(with_gradients(ours, variables))(X), want)
    inside = graphfix.optimize(with_gradients(tf.function(step), variables))
    assert_same(inside(X), want)
    assert rewritten(ours) and rewritten(inside)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_custom_gradient_reads_the_forward_pass(in_loop):
    weight = tf.Variable(X)

    @tf.custom_gradient
    def odd(x):
        squashed, only_for_the_gradient = tf.nn.softplus(x), tf.cos(x)
        return squashed * 2, lambda upstream: upstream * squashed + only_for_the_gradient * x

    def step(x):
        for _ in tf.range(2) if in_loop else range(1):
            x = odd(x * weight)
        return x

    stock, ours = stock_and_optimized(step)
    x = tf.constant(X)
    assert_same(with_gradients(ours, [weight])(x), with_gradients(stock, [weight])(x))
    assert rewritten(ours)


def test_seeded_randomness_keeps_its_values():
    def draws(wrap):
        tf.random.set_seed(7)
        step = wrap(lambda: tf.nn.softplus(tf.random.normal([4])) + tf.random.uniform([4], seed=1))
        return step, [step(), step()]

    ours, got = draws(graphfix.optimize)
    assert_same(got, draws(tf.function)[1])
    tf.random.set_seed(None)
    assert rewritten(ours)


def test_a_strategy_runs_the_rewritten_graph():
    ours = graphfix.optimize(lambda x: tf.nn.softplus(x))
    assert_same(
        tf.distribute.MirroredStrategy(["/CPU:0"]).run(ours, (tf.constant(X),)), tf.nn.softplus(X)
    )
    assert rewritten(ours)


def test_it_is_saved_rewritten_and_a_loaded_function_can_be_optimized(tmp_path):
    step, variables = _nested_control_flow()
    module = tf.Module()
    module.weights = variables
    module.stock, module.ours = stock_and_optimized(step, [tf.TensorSpec([3])])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    again = graphfix.optimize(loaded.stock)
    want = with_gradients(loaded.stock, loaded.weights)(tf.constant(X))
    for function in (loaded.ours, again):
        assert_same(with_gradients(function, loaded.weights)(tf.constant(X)), want)
        assert "Softplus" not in ops_in(function.get_concrete_function(tf.TensorSpec([3])))


def test_a_run_time_error_names_the_users_line():
    def pick(x, i):
        return tf.gather(tf.nn.softplus(x), i)

    ours = graphfix.optimize(pick, target="cpu")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_decorator\.py.*in pick"):
        ours(X, tf.constant(9))
    assert rewritten(ours)


def test_threads_trace_at_once():
    functions = [graphfix.optimize(lambda x, k=k: tf.nn.softplus(x * k)) for k in range(4)]
    results = {}
    threads = [threading.Thread(target=lambda f=f: results.update({f: f(X)})) for f in functions]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_same([results[f] for f in functions], [tf.nn.softplus(X * k) for k in range(4)])
    assert all(map(rewritten, functions))


def test_it_can_be_copied():
    twin = copy.deepcopy(graphfix.optimize(lambda x: tf.nn.softplus(x)))
    assert_same(twin(X), tf.nn.softplus(X))
    assert rewritten(twin)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "gup"}, graphfix.InputError, "unknown target 'gup'"),
        ({"skip": "sparse_reshap"}, graphfix.InputError, "did you mean 'sparse_reshape'"),
        ({"strategy": "fast"}, graphfix.InputError, "unknown strategy"),
        ({"traget": "gpu"}, TypeError, "did you mean 'target'"),
        ({"outputs": ["y"]}, graphfix.InputError, "is for a GraphDef"),
    ],
)
def test_a_bad_option_fails_at_once(options, error, message):
    with pytest.raises(error, match=message):
        graphfix.optimize(**options)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    doubled = graphfix.optimize(lambda x: tf.map_fn(lambda row: 2 * row, x))
    (gc.enable if enabled else gc.disable)()
    try:
        doubled(tf.ones([3, 2]))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
    assert "vectorise" in doubled.report.fired


def test_a_first_trace_that_has_to_run_is_rewritten_too():
    """TensorFlow cannot lift an initialiser that reads an argument, and runs the trace with it."""
    state = []

    @graphfix.optimize(target="gpu")
    def step(lengths):
        values = tf.ragged.range(lengths).flat_values
        if not state:
            state.append(tf.Variable(3 + values[2]))
        return state[0].assign_add(tf.reduce_sum(values))

    assert [step(tf.constant([3, 2])).numpy() for _ in range(2)] == [9, 13]
    traces = step._list_all_concrete_functions()
    assert len(traces) == 2
    assert not any(op.type == "RaggedRange" for f in traces for op in f.graph.get_operations())
