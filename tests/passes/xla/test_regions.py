"""How a function is split into compiled regions, and what the split must not change."""

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from graphfix.ext.analysis import live_nodes, reachable_graphs
from graphfix.frontends.tracing.concrete import compiles, read_concrete
from tests.support.compare import assert_same, with_gradients
from tests.support.graphs import executed_nodes, ops_in

X = tf.constant(np.random.default_rng(0).normal(size=(5, 3)), tf.float32)
ROWS = tf.TensorSpec([None, 3])
ARITHMETIC = {"AddV2", "MatMul", "Mul", "Sum", "Tanh"}


def on_host(x):
    """Drops the fraction, by way of an op that XLA does not have."""
    return tf.strings.to_number(tf.strings.as_string(tf.cast(x, tf.int32)))


def pair(function, signature=None, jit=True, **options):
    compiled = tf.function(function, input_signature=signature, jit_compile=jit or None)
    optimized = graphfix.optimize(compiled, target="xla", **options)
    return tf.function(function, input_signature=signature), optimized


def regions(function, *args):
    """How many regions there are, given that no float arithmetic is outside them."""
    concrete = function.get_concrete_function(*args)
    if compiles(concrete):
        return 1
    main = read_concrete(concrete)[0].main
    graphs = reachable_graphs([main], lambda node: not node.attr("_XlaMustCompile", False))
    nodes = [node for graph in graphs for node in live_nodes(graph)]
    assert not [node for node in nodes if node.op in ARITHMETIC and node.output.dtype.is_floating]
    return sum(node.attr("_XlaMustCompile", False) for node in nodes)


def found(function, code):
    return [finding for finding in function.report.findings if finding.code == code]


def check(function, *args, count, **options):
    stock, optimized = pair(function, **options)
    assert_same(with_gradients(optimized)(*args), with_gradients(stock)(*args))
    assert regions(optimized, *args) == count
    assert "xla_regions" in optimized.report.fired
    return optimized


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.reduce_sum(tf.tanh(x) * tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None]),
        lambda x: tf.reduce_sum(tf.boolean_mask(x * 2, x[:, 0] * 2 > 0) ** 2),
        lambda x: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * y), (0, x))[1],
        lambda x: tf.cond(x[0, 0] > 0, lambda: x * 2, lambda: -x),
    ],
)
def test_what_stock_xla_compiles_is_unchanged_or_only_padded(function):
    compiled = tf.function(function, jit_compile=True)
    padded = graphfix.rewrite(compiled.get_concrete_function(ROWS), target="xla")
    assert {f.code for f in padded.report.problems} == {"recompiles-per-shape"}
    assert_same([padded.graph(X), padded.graph(X[:3])], [function(X), function(X[:3])])

    concrete = tf.function(function, jit_compile=True).get_concrete_function(X)
    rewritten = graphfix.rewrite(concrete, target="xla")
    assert rewritten.graph is concrete
    assert not rewritten.report.problems
    assert_same(concrete(X), function(X))


def test_a_plain_function_becomes_one_region():
    optimized = check(lambda x: tf.nn.silu(x) * x, X, count=1, jit=False)
    assert compiles(optimized.get_concrete_function(X))


def test_independent_host_ops_share_one_gap():
    def function(x):
        return on_host(x * 3) * x + on_host(tf.tanh(x) * 9) * x, on_host(x) * x

    optimized = check(function, X, count=2)
    assert {finding.op for finding in found(optimized, "no-kernel")} == {
        "AsString",
        "StringToNumber",
    }


def test_regions_span_nested_calls():
    inner = tf.function(lambda x: on_host(x * 3) * x)
    check(lambda x: tf.tanh(inner(tf.tanh(x))) + inner(x), X, count=2)


def test_a_function_without_floats_is_compiled_too():
    stock, optimized = pair(lambda text: tf.cumsum(tf.strings.length(text) * 2))
    assert_same(optimized(["a", "bc"]), stock(["a", "bc"]))
    assert regions(optimized, tf.constant(["a", "bc"])) == 1


def test_a_size_from_the_data_is_computed_between_regions():
    def function(x):
        count = tf.cumsum(tf.cast(x[:, 0] * 2 > 0, tf.int32))[-1]
        return tf.tanh(x[:count])

    check(function, X, count=2, signature=[ROWS])


@pytest.mark.parametrize("buckets", [True, False])
def test_a_width_that_is_counted_from_row_ids_is_computed_before_the_region(buckets):
    def function(x, ids):
        return tf.RaggedTensor.from_value_rowids(x * x, ids, 4, validate=False).to_tensor() * 2

    check(function, X, tf.constant([0, 0, 1, 3, 3]), count=1, buckets=buckets)


def test_a_mask_whose_size_meets_another_leaves_the_region():
    def function(x, targets):
        return tf.boolean_mask(x * x, tf.eye(tf.shape(x)[0], 3, dtype=tf.bool)) * targets

    check(function, X, X[0], count=1, signature=[ROWS, tf.TensorSpec([None])])


def test_sizes_that_need_only_the_shapes_of_results_cost_no_region():
    def function(ragged):
        for _ in range(2):
            values = tf.tanh(ragged.flat_values)
            odd = tf.where(tf.range(tf.shape(values)[0]) % 2 == 1)[:, 0]
            ragged = tf.RaggedTensor.from_value_rowids(tf.gather(values, odd), odd // 2)
        return ragged * 2

    check(function, tf.RaggedTensor.from_row_lengths(X, [2, 3]), count=1)


def test_a_legal_loop_stays_inside_its_region():
    def function(x):
        return tf.scan(lambda total, row: tf.tanh(total + row), on_host(x))

    stock, optimized = pair(function)
    assert_same(optimized(X), stock(X))
    assert regions(optimized, X) == 1


def test_a_loop_that_a_tape_may_enter_has_regions_in_its_body():
    def function(x):
        return tf.scan(lambda total, row: tf.tanh(tf.linalg.matvec(x[:3], total) + row), x)

    assert found(check(function, X, count=1, jit=False), "gradient")


def test_a_few_small_ops_in_a_loop_are_not_worth_a_region():
    stock, optimized = pair(lambda x: tf.scan(lambda a, b: tf.tanh(a + b), x), jit=False)
    assert_same(optimized(X), stock(X))
    assert not found(optimized, "region")


def test_the_bodies_of_illegal_control_flow_are_split():
    def function(x):
        step = lambda i, y: (i + 1, tf.tanh(y) + on_host(y) @ y[:3])  # noqa: E731
        y = tf.while_loop(lambda i, y: i < 2, step, (0, x))[1]
        return tf.cond(y[0, 0] > 0, lambda: on_host(y) * y, lambda: y)

    check(function, X, count=2)


def test_a_loop_whose_shapes_vary_is_not_compiled_for_each():
    def function(x):
        grow = lambda i, y: (i + 1, tf.concat([y, tf.linalg.qr(y @ x[:3])[1]], 0))  # noqa: E731
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
        return tf.while_loop(lambda i, y: i < 3, grow, (0, x), shapes)[1]

    stock, optimized = pair(function)
    assert_same(optimized(X), stock(X))
    assert found(optimized, "varying-shape")
    assert "not used" in found(optimized, "recompiles-per-shape")[0].message


def test_a_loop_that_may_change_a_size_is_compiled_only_if_asked():
    def function(x, ids):
        step = lambda n, _: (n + 1, tf.range(tf.shape(x)[0] * 2))  # noqa: E731
        shapes = (tf.TensorShape([]), tf.TensorShape([None]))
        return tf.while_loop(lambda n, _: n < 2, step, (0, ids), shapes)[1], x * x

    stock, optimized = pair(function, [ROWS, tf.TensorSpec([None], tf.int32)], jit=False)
    assert_same(optimized(X, [1, 2]), stock(X, [1, 2]))
    assert found(optimized, "varying-shape")


def test_effects_keep_their_order():
    def build():
        total, seen = tf.Variable(1.0), []

        def function(x):
            total.assign(total * 2)
            tf.numpy_function(seen.append, [total + 0], [])
            total.assign_add(on_host(total * 3) * x[0, 0])
            tf.numpy_function(seen.append, [total + 0], [])
            total.assign(total * total)

        return function, total, seen

    (ours, *got), (stock, *want) = build(), build()
    pair(ours)[1](X), tf.function(stock)(X)
    assert_same([got[0].read_value(), got[1]], [want[0].read_value(), want[1]])


def test_an_assert_runs_before_the_update_that_waits_for_it():
    total = tf.Variable(0.0)

    def function(x):
        with tf.control_dependencies([tf.debugging.assert_positive(x * 2, "too low")]):
            total.assign_add(tf.reduce_sum(x))

    optimized = pair(function, jit=False)[1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too low"):
        optimized(X)
    assert total == 0
    optimized(tf.ones([5, 3]))
    assert total == 15


def test_asserts_on_the_way_cost_no_region():
    def function(x):
        for _ in range(3):
            with tf.control_dependencies([tf.debugging.assert_less(x * 2, 9.0, "too high")]):
                x = tf.tanh(x) * 2
        return x

    optimized = check(function, X, count=1, jit=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too high"):
        optimized(X + 9)


def test_an_assert_that_xla_drops_is_reported():
    def function(x):
        tf.debugging.assert_positive(x)
        return tf.debugging.check_numerics(x * 2, "not finite")

    optimized = pair(function)[1]
    assert compiles(optimized.get_concrete_function(X))
    dropped = found(optimized, "dropped-assert")
    assert {finding.op for finding in dropped} == {"Assert", "CheckNumerics"}
    assert __file__ in dropped[0].source


def test_the_checks_of_a_lowered_kernel_still_run():
    def function(sparse, shape):
        return tf.sparse.reshape(sparse, shape) * 2.0

    optimized = pair(function, [tf.SparseTensorSpec([None, None]), tf.TensorSpec([2], tf.int64)])[1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of elements"):
        optimized(tf.sparse.from_dense(X), [4, 4])


def noisy(x):
    return x * tf.random.stateless_normal(tf.shape(x), [1, 2])


def test_seeded_numbers_keep_their_values():
    check(noisy, X, count=1, jit=False)
    check(lambda x: noisy(x) + on_host(x), X, count=1)


def test_seeded_numbers_stay_those_of_xla_where_stock_compiles():
    function = lambda ragged: noisy(ragged.flat_values)  # noqa: E731
    ragged = tf.RaggedTensor.from_row_lengths(X, [2, 3])
    assert_same(pair(function)[1](ragged), tf.function(function, jit_compile=True)(ragged))


def test_a_tape_enters_a_compiled_cond():
    def function(x):
        return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x * x) * x, lambda: -x) + on_host(x)

    check(function, X, count=1)


def test_two_tapes_enter_branches_that_are_regions_of_different_shapes():
    def function(x):
        inner = lambda: tf.cond(x[0, 1] > 0, lambda: tf.tile(x * x, [2, 1]), lambda: tf.sin(x))  # noqa: E731
        return tf.cond(x[0, 0] < 0, lambda: tf.tanh(x[:3]), inner)

    stock, optimized = (with_gradients(with_gradients(f)) for f in pair(function, jit=False))
    assert_same(optimized(X), stock(X))


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_split_function_is_not_compiled_whole_after_loading(on_disk, tmp_path):
    model = tf.Module()
    model.f = tf.function(lambda x: on_host(x) * x, [ROWS], jit_compile=True)
    model.f = model.f if on_disk else graphfix.optimize(model.f)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    if on_disk:
        graphfix.rewrite_file(tmp_path / "saved", tmp_path / "fixed", target="xla")
    loaded = tf.saved_model.load(str(tmp_path / ("fixed" if on_disk else "saved")))
    assert_same(with_gradients(loaded.f)(X), with_gradients(lambda x: on_host(x) * x)(X))


@pytest.mark.parametrize("buckets", [True, False])
def test_gradients_keep_their_kinds(buckets):
    gathered, compared, read = (tf.Variable(X) for _ in range(3))
    nested = tf.function(lambda x: (tf.identity(x), tf.square(compared)))

    def function(x, y, z, ids):
        at = tf.argmax(tf.tanh(tf.gather(x, ids.flat_values)), 1)
        late = tf.cast(
            on_host(tf.cast(at, tf.float32) * tf.sign(tf.floor(y[0, 0] * y[0, 0]))), tf.int32
        )
        mixed = tf.gather(gathered, at) * tf.gather(tf.identity(read), late) * tf.gather(x, late)
        return mixed * tf.gather(nested(z)[0], at)

    args = X, X, X, tf.ragged.constant([[0, 3], [4]])
    stock, optimized = pair(
        function, [ROWS, ROWS, ROWS, tf.type_spec_from_value(args[3])], buckets=buckets
    )
    got, want = (with_gradients(f, [gathered, compared, read])(*args) for f in (optimized, stock))
    assert_same(got, want)
    assert set(got[1][3].indices.numpy()) == set(want[1][3].indices.numpy())
    assert regions(optimized, *args) == 2


def test_a_custom_gradient_survives_the_split():
    weight = tf.Variable(2.0)

    @tf.custom_gradient
    def clipped(x):
        y = tf.tanh(x * weight)
        return y * 2, lambda dy, variables: (dy * y * 7, [tf.reduce_sum(y)])

    check(lambda x: clipped(on_host(x) + x * weight) * x, X, count=2)


def test_a_node_on_another_device_stays_there():
    def function(x):
        with tf.device("/CPU:0"):
            y = tf.exp(x)
        return tf.tanh(y) * y

    optimized = check(function, X, count=1, jit=False)
    assert [finding.op for finding in found(optimized, "other-device")] == ["Exp"]


def test_rewriting_twice_is_rewriting_once():
    def function(ragged):
        return tf.tanh(on_host(ragged.flat_values * 2))

    concrete = tf.function(function).get_concrete_function(tf.RaggedTensorSpec([None, None]))
    once = graphfix.rewrite(concrete, target="xla").graph
    assert once is not concrete
    assert graphfix.rewrite(once, target="xla").graph is once


def test_a_tf1_graph_is_only_lowered():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3])
        tf.strings.as_string(tf.math.segment_sum(tf.tanh(x), [0, 0, 1, 1, 2]))
    rewritten = graphfix.rewrite(graph.as_graph_def(), target="xla").graph
    assert {op.name for op in graph.get_operations()} <= {node.name for node in rewritten.node}
    assert not {"SegmentSum", "PartitionedCall"} & set(ops_in(rewritten))
    assert not rewritten.library.function


def test_regions_run_on_the_emulated_gpu(gpu):
    weight = tf.Variable(2.0)

    def function(ragged):
        return tf.reduce_mean(tf.tanh(ragged * weight), 1) * on_host(weight)

    ragged = tf.RaggedTensor.from_row_lengths(X, [2, 3])
    stock, optimized = pair(function)
    assert_same(*(with_gradients(f, [weight])(ragged) for f in (optimized, stock)))
    (region,) = (n for n in executed_nodes(optimized, ragged) if "_XlaMustCompile" in n.attr)
    assert "GPU" in region.device and "GPU" in weight.device


@pytest.mark.parametrize("jit", [True, False])
def test_stock_xla_runs_on_the_emulated_gpu(gpu, jit):
    total = tf.Variable(tf.zeros_like(X))

    @tf.function(jit_compile=jit or None)
    def function(x):
        with tf.xla.experimental.jit_scope():
            return total.assign_add(tf.tanh(x) * x)

    assert_same([function(X), total.read_value()], [tf.tanh(X) * X] * 2)
    assert jit or "_XlaRun" in {node.op for node in executed_nodes(function, X)}


def recurrence(x):
    return tf.scan(lambda state, step: tf.tanh(state @ tf.eye(3) + step), x[:, None])


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_a_step_differentiates_a_compiled_loop_that_it_calls(target):
    compiled = tf.function(recurrence, jit_compile=True)
    step = graphfix.optimize(tf.function(with_gradients(compiled), [ROWS]), target=target)
    assert_same(step(X), with_gradients(recurrence)(X))
    assert {"compiled_lists", "xla_regions"} & step.report.fired


def test_a_loop_over_a_whole_ragged_batch_has_a_region():
    def function(batch):
        def centre(count, rows):
            means = tf.reduce_mean(rows, 1, keepdims=True)
            return count + 1, tf.where(rows > means, rows - means, rows / 2)

        shapes = tf.TensorShape([]), tf.RaggedTensorSpec([None, None])
        return tf.while_loop(lambda count, _: count < 2, centre, (0, batch), shapes)[1]

    stock, optimized = pair(function, [tf.RaggedTensorSpec([None, None])])
    batch = tf.RaggedTensor.from_row_lengths(X[:, 0], [2, 3])
    assert_same(optimized(batch), stock(batch))
    assert regions(optimized) == 1


def test_a_loop_of_non_max_suppression_stays_whole():
    def function(boxes):
        def kept(own):
            return tf.reduce_sum(tf.gather(own, tf.image.non_max_suppression(own, own[:, 0], 2)))

        return tf.map_fn(kept, boxes, fn_output_signature=tf.float32)

    boxes = tf.random.stateless_uniform([3, 6, 4], [0, 0])
    stock, optimized = pair(function)
    assert_same(optimized(boxes), stock(boxes))
    assert compiles(optimized.get_concrete_function(boxes))


@pytest.mark.parametrize("spec", [ROWS, tf.TensorSpec([5, 3])])
def test_a_compiled_cond_whose_branches_differ_in_size_gives_the_right_one(spec):
    def function(x, count):
        return tf.tile(tf.cond(x[0, 0] > 0, lambda: x[:count] * 2, lambda: x + 1), [2, 1])

    stock, optimized = pair(function, [spec, tf.TensorSpec([], tf.int32)])
    for x in (abs(X), -abs(X)):
        assert_same(optimized(x, 2), stock(x, 2))
    assert found(optimized, "varying-shape")


def test_a_reshape_of_nothing_resolves_its_open_size_as_stock_does():
    signature = [tf.TensorSpec([None, None, 2])]
    stock, optimized = pair(lambda x: tf.reshape(tf.sin(x), [tf.shape(x)[0], -1]), signature)
    for shape in ([2, 3, 2], [0, 3, 2], [3, 0, 2], [0, 0, 2]):
        assert_same(optimized(tf.ones(shape)), stock(tf.ones(shape)))
    assert "xla_regions" in optimized.report.fired


@pytest.mark.parametrize("in_a_function", [False, True])
def test_an_outer_tape_gets_a_trace_with_the_loop_outside(in_a_function):
    stock, optimized = pair(recurrence, [ROWS])
    assert_same(optimized(X), stock(X))
    assert not found(optimized, "gradient")
    taped = with_gradients(optimized)
    assert_same((tf.function(taped) if in_a_function else taped)(X), with_gradients(stock)(X))
    assert found(optimized, "gradient")


def test_a_function_without_loops_has_one_trace_with_and_without_a_tape():
    _, optimized = pair(tf.sin, [ROWS])
    assert_same(optimized(X), with_gradients(optimized)(X)[0])
    assert optimized.experimental_get_tracing_count() == 1


def test_a_padded_function_can_be_compiled_into_its_caller(tmp_path):
    model = tf.Module()
    stock, model.step = pair(lambda x: tf.nn.softmax(x, 0), [ROWS])
    assert_same(model.step(X), stock(X))
    tf.saved_model.save(model, str(tmp_path))
    for step in (model.step, tf.saved_model.load(str(tmp_path)).step):
        assert_same(tf.function(lambda x, step=step: step(x), jit_compile=True)(X), stock(X))


def test_a_called_function_with_jit_compile_runs_its_rows_in_groups():
    def pairs(batch):
        def body(x):
            return tf.reduce_sum(tf.tanh(x @ tf.transpose(x)))

        return tf.map_fn(body, batch, fn_output_signature=tf.float32)

    stock, optimized = pair(pairs)
    batch = tf.RaggedTensor.from_row_lengths(X, [2, 3])
    assert_same(optimized(batch), stock(batch))
    assert [finding.action.value for finding in found(optimized, "row-loop")] == ["rewritten"]
