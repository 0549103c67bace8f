"""Which loops are maps, what goes in and out of them, and where they are caught."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix
from tests.support.compare import assert_same, stock_and_optimized, with_gradients
from tests.support.graphs import ops_in, ops_on_host
from tests.support.loops import (
    LENGTHS,
    WIDTH,
    assert_agree,
    assert_vectorised,
    has_loop,
    mapped,
    ragged,
    ragged_spec,
)

ROWS = [ragged_spec(WIDTH)]
ROW = tf.RaggedTensorSpec([None, WIDTH], tf.float64, ragged_rank=0)
BATCHES = [(ragged(lengths, WIDTH),) for lengths in LENGTHS]
X = BATCHES[1][0]


@pytest.fixture
def gain():
    return tf.Variable(np.linspace(0.5, 1.5, WIDTH))


def rescale(x, gain):
    return tf.map_fn(lambda row: tf.sin(row * gain), x, fn_output_signature=ROW)


def pool(x, gain):
    return tf.map_fn(
        lambda row: tf.reduce_sum(tf.sin(row * gain), 0),
        x,
        fn_output_signature=tf.TensorSpec([WIDTH], tf.float64),
    )


def test_the_gradient_of_a_ragged_map_no_longer_crashes_a_gpu(gpu, gain):
    step = with_gradients(lambda x: rescale(x, gain), [gain])
    stock, ours = stock_and_optimized(step, ROWS)
    with pytest.raises(tf.errors.InternalError, match="No unary variant"):
        stock(X)
    with tf.device("/CPU:0"):
        want = stock(X)
    assert_same(ours(X), want)
    assert ours.report.target == "gpu" and not ops_on_host(ours, X)


def test_an_outer_tape_gets_the_same_gradients(gain):
    stock, ours = stock_and_optimized(lambda x: rescale(x, gain), ROWS)
    assert_same(with_gradients(ours, [gain])(X), tf.function(with_gradients(stock, [gain]))(X))
    assert not has_loop(ours)


def test_second_derivatives_under_nested_tapes(gain):
    def energy(x):
        rows = tf.RaggedTensor.from_row_splits(tf.sin(X.values * gain) * x, X.row_splits)
        pooled = tf.TensorArray(tf.float64, size=5, element_shape=[WIDTH])
        for i in tf.range(5):
            pooled = pooled.write(i, tf.reduce_sum(tf.nn.softmax(rows[i]) ** 2, 0))
        return pooled.stack()

    converted = tf.autograph.to_graph(energy)
    step = with_gradients(with_gradients(converted, [gain]), [gain])
    stock, ours = stock_and_optimized(step, [tf.TensorSpec([], tf.float64)])
    assert_same(ours(0.7), stock(0.7))
    assert not has_loop(ours)


def test_a_loop_that_stays_under_a_persistent_tape(gain):
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.scan(lambda total, row: tf.sin(total * row * gain), x, gain * 1.0)
        return loss, tape.gradient(loss, gain)

    stock, ours = stock_and_optimized(step, [tf.TensorSpec([None, WIDTH], tf.float64)])
    assert_same(ours(X.values), stock(X.values))
    assert has_loop(ours) and not ours.report.findings


@pytest.mark.parametrize("api", ["v1", "ragged"])
def test_the_other_spellings_of_map_fn(api, gain):
    from tensorflow.python.ops.ragged import ragged_map_ops

    map_fn = tf.compat.v1.map_fn if api == "v1" else ragged_map_ops.map_fn
    assert_vectorised(lambda x: map_fn(lambda r: r * gain, x, dtype=ROW), ROWS, BATCHES, [gain])


def test_int32_splits(gain):
    row = tf.RaggedTensorSpec([None, WIDTH], tf.float64, 0, tf.int32)
    assert_vectorised(
        lambda x: tf.map_fn(lambda r: r[1:] * gain, x, fn_output_signature=row),
        [ragged_spec(WIDTH, splits_dtype=tf.int32)],
        [(ragged(lengths, WIDTH, splits_dtype=np.int32),) for lengths in LENGTHS],
        [gain],
    )


def nested_batches():
    for outer in ([2, 0, 3], [1], [0, 0]):
        inner = ragged([3, 0, 1, 4, 2][: sum(outer)], WIDTH)
        yield (tf.RaggedTensor.from_row_lengths(inner, outer),)


@pytest.mark.parametrize(
    "document",
    [
        lambda d: d * 2.0,
        lambda d: d.flat_values[::2],
        lambda d: d.row_lengths(),
        lambda d: mapped(tf.sin, (d,)),
        lambda d: mapped(lambda words: words[1:] * tf.reduce_sum(words, 0), (d,)),
        lambda d: mapped(lambda words: tf.sort(words[:, 0]), (d,)),
        lambda d: tf.reduce_sum(
            mapped(lambda words: tf.reduce_sum(tf.nn.softmax(words * 1.0), 0), (d,)), 0
        ),
    ],
    ids=["pointwise", "flat values", "lengths", "map", "new lengths", "sort", "pooling twice"],
)
def test_ragged_rank_two_and_nested_maps(document):
    signature = [tf.RaggedTensorSpec([None, None, None, WIDTH], tf.float64, 2)]
    assert_vectorised(lambda d: mapped(document, (d,)), signature, list(nested_batches()))


def test_a_ragged_result_from_dense_rows():
    def body(item, count):
        return item[:count], tf.RaggedTensor.from_row_lengths(
            item, [count, 4 - count], validate=False
        )

    signature = [tf.TensorSpec([None, 4], tf.float64), tf.TensorSpec([None], tf.int64)]
    batch = tf.constant(np.arange(12.0).reshape(3, 4)), tf.constant([4, 0, 2], tf.int64)
    assert_vectorised(lambda *rows: mapped(body, rows), signature, [batch])


def test_sparse_rows_in_and_out():
    def body(matrix, features):
        product = tf.sparse.sparse_dense_matmul(matrix, features)
        transposed = tf.sparse.sparse_dense_matmul(matrix, product, adjoint_a=True)
        return product, transposed, matrix.with_values(matrix.values * features[0, 0])

    rng = np.random.default_rng(0)
    dense = rng.normal(size=(3, 4, 5)) * (rng.random((3, 4, 5)) < 0.4) * [[[1]], [[0]], [[1]]]
    features = tf.constant(rng.normal(size=(3, 5, 2)))
    signature = [
        tf.SparseTensorSpec([None, None, None], tf.float64),
        tf.TensorSpec([None, None, 2], tf.float64),
    ]
    batches = [(tf.sparse.from_dense(d), features) for d in (dense, 0 * dense, dense[:, :, :4])]
    assert_vectorised(lambda *rows: mapped(body, rows), signature, batches, gradients=False)

    # Stock has no gradient through a sparse row's values, only through the dense operand.
    def products(features):
        return mapped(lambda *row: body(*row)[:2], (batches[0][0], features))

    assert_vectorised(products, signature[1:], [(features,)])


def test_rows_of_two_inputs_broadcast_as_they_did():
    pairs = [([2, 3], [2, 3]), ([1, 3, 0], [4, 1, 1]), ([2, 3], [3, 2])]
    batches = [(ragged(a, WIDTH), ragged(b, WIDTH, seed=1)) for a, b in pairs]
    assert_vectorised(lambda *rows: mapped(lambda a, b: a * b + a, rows), ROWS * 2, batches)


def test_a_dense_result_needs_rows_of_one_length():
    batches = [(ragged(lengths, WIDTH),) for lengths in ([2, 2], [1, 3], [0, 0])]
    assert_vectorised(lambda x: tf.map_fn(tf.sin, x, fn_output_signature=tf.float64), ROWS, batches)


def test_no_rows_fail_where_the_loop_did():
    stock, ours = stock_and_optimized(
        lambda x: tf.map_fn(tf.sin, x, fn_output_signature=tf.float64), ROWS
    )
    for function in (stock, ours):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"element.shape"):
            function(ragged([], WIDTH))
    assert not has_loop(ours)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_values_that_are_not_finite_stay_in_their_row(target):
    def body(row):
        extremes = tf.reduce_max(row), tf.reduce_min(row), tf.reduce_sum(row)
        return (
            *extremes,
            tf.argmax(row),
            tf.cumsum(row),
            tf.nn.softmax(tf.cast(row, tf.float64)),
            tf.tensordot(row, row, 1),
        )

    big, inf, nan = float(np.finfo(np.float32).max), np.inf, np.nan
    rows = [
        [1.0, nan, 0.5],
        [2.0, 1.0],
        [-inf, -inf],
        [1e30, 1.0],
        [0.25, 0.5],
        [-big],
        [1.0, inf],
        [3.0],
    ]
    signature, batch = [ragged_spec(dtype=tf.float32)], (tf.ragged.constant(rows),)
    ours = assert_vectorised(
        lambda x: mapped(body, (x,)), signature, [batch], gradients=False, target=target
    )
    assert ours(*batch)[4][4].numpy().tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    "loss", ["MeanSquaredError", "BinaryCrossentropy", "SparseCategoricalCrossentropy"]
)
def test_the_ragged_losses_of_tf_keras(loss):
    is_sparse = loss.startswith("Sparse")

    def step(x):
        labels = x.with_flat_values(
            tf.argmax(x.values, 1) if is_sparse else tf.cast(x.values > 0, x.dtype)
        )
        return getattr(tf_keras.losses, loss)()(labels, x.with_flat_values(tf.sigmoid(x.values)))

    assert_vectorised(step, ROWS, BATCHES[:3])


def test_a_loop_written_by_hand(gain):
    def by_hand(x, scales):
        count = x.nrows(tf.int32)
        pooled = tf.TensorArray(tf.float64, size=count + 1, element_shape=[WIDTH])
        joined = tf.TensorArray(
            tf.float64, size=0, dynamic_size=True, infer_shape=False, element_shape=[None, WIDTH]
        )
        total = tf.zeros([], tf.float64)
        for i in tf.range(count):
            row = x[i] * gain * scales[i]
            pooled = pooled.write(i, tf.reduce_sum(row, 0) * tf.cast(i, tf.float64))
            joined = joined.write(i, row[1:])
            total += tf.reduce_sum(tf.square(x[i]))
        return pooled.stack(), joined.concat(), total

    scales = tf.constant(np.arange(1.0, 6.0))  # Longer than most batches, and shorter than one.
    signature = [*ROWS, tf.TensorSpec([None], tf.float64)]
    batches = [(x, scales) for (x,) in BATCHES]
    assert_vectorised(tf.autograph.to_graph(by_hand), signature, batches, [gain])


def test_gradients_keep_their_kind():
    table, unused = tf.Variable(np.ones((4, WIDTH))), tf.Variable(np.ones(WIDTH))
    computed = tf.Variable(np.ones((4, WIDTH)))

    def step(x):
        doubled = computed * 2

        def body(row):
            ids = tf.cast(tf.abs(row[:, 0]), tf.int32)
            looked_up = (
                tf.gather(table, ids) + tf.gather(doubled, ids) + tf.stop_gradient(unused * 1)
            )
            return looked_up, tf.reduce_sum(row * unused)

        return mapped(body, (x,))[0]

    ours = assert_vectorised(step, ROWS, BATCHES[:2], [table, unused, computed])
    assert all(isinstance(gradient, tf.Tensor) for gradient in ours(X)[1])


def test_dropout_keeps_its_distribution_and_differs_by_row():
    def body(row):
        return tf.nn.dropout(row, 0.25), tf.random.normal([2], dtype=tf.float64)

    ours = graphfix.optimize(tf.function(lambda x: mapped(body, (x,)), input_signature=ROWS))
    kept, noise = ours(tf.ones_like(ragged([4000] * 4, WIDTH)))
    assert not has_loop(ours)
    assert set(np.unique(kept.flat_values).round(6)) == {0, round(4 / 3, 6)}
    assert np.mean(kept.flat_values == 0) == pytest.approx(0.25, abs=0.02)
    assert len(np.unique(noise)) == 8 and not np.array_equal(kept[0], kept[1])


def test_a_failing_assert_comes_before_a_later_update(gain):
    def step(x):
        def body(row):
            tf.debugging.assert_positive(tf.shape(row)[0], "an empty row")
            return tf.reduce_sum(row, 0)

        gain.assign_add(tf.reduce_sum(mapped(body, (x,)), 0))

    ours, before = graphfix.optimize(tf.function(step, input_signature=ROWS)), gain.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match="an empty row"):
        ours(X)
    assert_same(gain.numpy(), before)
    assert not has_loop(ours)


def test_the_body_reads_a_variable_between_its_updates():
    def make():
        gain = tf.Variable(np.ones(WIDTH))

        def step(x):
            gain.assign(gain * 2)
            pooled = pool(x, gain)
            gain.assign(gain + 1)
            return pooled

        return tf.function(step, input_signature=ROWS)

    stock, ours = make(), graphfix.optimize(make())
    assert_same([ours(X) for _ in range(5)], [stock(X) for _ in range(5)])
    assert not has_loop(ours)


@pytest.mark.parametrize("traced_before", [False, True])
def test_a_nested_function_is_vectorised_and_the_users_copy_is_not(gain, traced_before):
    inner = tf.function(lambda x: rescale(x, gain), input_signature=ROWS)
    middle = tf.function(lambda x: inner(x) * 2.0, input_signature=ROWS)
    if traced_before:
        middle(X)
    ours = graphfix.optimize(tf.function(with_gradients(middle, [gain]), input_signature=ROWS))
    assert not has_loop(ours)
    assert has_loop(inner) and has_loop(middle)
    assert_same(ours(X), tf.function(with_gradients(middle, [gain]))(X))


def test_a_tape_inside_a_nested_function(gain):
    inner = tf.function(with_gradients(lambda x: rescale(x, gain), [gain]))
    ours = graphfix.optimize(tf.function(lambda x: inner(x), input_signature=ROWS))
    assert not has_loop(ours)
    assert_same(ours(X), inner(X))


def test_a_map_inside_a_cond_inside_a_loop(gain):
    def step(x):
        total = tf.zeros([WIDTH], tf.float64)
        for i in tf.range(3):
            total = tf.sin(total) + (tf.reduce_sum(pool(x, gain), 0) if i > 0 else gain)
        return total

    stock, ours = stock_and_optimized(with_gradients(tf.function(step), [gain]), ROWS, target="cpu")
    assert_agree(stock, ours, BATCHES[:2])
    assert not [op for op in ops_in(ours.get_concrete_function()) if "Ragged" in op]


def test_a_saved_forward_graph_is_vectorised_and_fine_tunes(gain, tmp_path):
    module = tf.Module()
    module.gain = gain
    module.step = tf.function(lambda x: pool(rescale(x, gain), gain), input_signature=ROWS)
    tf.saved_model.save(module, str(tmp_path / "before"))
    report = graphfix.rewrite_file(tmp_path / "before", tmp_path / "after", target="cpu")
    before, after = (tf.saved_model.load(str(tmp_path / name)) for name in ("before", "after"))
    want = tf.function(with_gradients(before.step, [before.gain]))(X)
    assert_same(with_gradients(after.step, [after.gain])(X), want)
    assert report.fired == {"vectorise"}
    assert not [
        op for op in ops_in(after.step.concrete_functions[0]) if "While" in op or "Variant" in op
    ]


def custom(x):
    scale = tf.reduce_sum(x)
    return tf.custom_gradient(lambda y: (y * 1.0, lambda dy: dy * scale))(x * 2)


@pytest.mark.parametrize(
    ("body", "reason", "advice"),
    [
        (custom, "custom gradient", "stop_gradient"),
        (
            lambda row: tf.linalg.eigvalsh(
                tf.matmul(row, row, transpose_b=True) + tf.eye(tf.shape(row)[0], dtype=row.dtype)
            ),
            "two axes",
            "MatMul",
        ),
        (
            lambda row: row * tf.random.stateless_normal(tf.shape(row), [1, 2], dtype=row.dtype),
            "no form",
            "before the map",
        ),
        (lambda row: (tf.print(end=""), row)[1], "has an effect", "print that after"),
    ],
)
def test_the_report_names_the_op_and_line_that_kept_a_loop(body, reason, advice):
    stock, ours = stock_and_optimized(
        with_gradients(lambda x: mapped(body, (x,))), ROWS, target="cpu"
    )
    assert_same(ours(X), stock(X))
    finding = next(f for f in ours.report.findings if f.code == "row-loop" and f.action == "left")
    assert has_loop(ours) and advice in finding.advice
    assert reason in finding.reasons[0] and "test_maps.py:" in finding.reasons[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: tf.map_fn(
                lambda i: tf.reduce_sum(x[:i]), tf.range(3) * 1, fn_output_signature=x.dtype
            ),
            None,
        ),
        (
            lambda x: tf.map_fn(lambda p: p + tf.random.normal([], seed=1, dtype=p.dtype), x),
            "seeded",
        ),
    ],
)
def test_a_dense_map_stays_where_all_rows_at_once_would_cost_more_or_differ(function, reason):
    _, ours = stock_and_optimized(function, [tf.TensorSpec([None, WIDTH], tf.float64)])
    assert has_loop(ours) == (reason is not None)
    assert reason is None or reason in ours.report.findings[0].reasons[0]


@pytest.mark.parametrize(("function", "stays"), [(pool, True), (rescale, False)])
def test_a_loop_over_very_long_rows_stays_on_a_cpu_unless_it_is_pointwise(function, stays, gain):
    stock, ours = stock_and_optimized(lambda x: function(x, gain), ROWS, target="cpu")
    long_rows = ragged([5000, 4000], WIDTH)
    assert_same([ours(long_rows), ours(X)], [stock(long_rows), stock(X)])
    assert has_loop(ours) == stays == ("4500 values in a row" in str(ours.report))


@pytest.mark.parametrize(
    ("body", "length", "stays"),
    [
        (lambda row: tf.reduce_max(row, 0), 600, False),
        (lambda row: tf.nn.avg_pool1d(row[None], 3, 1, "SAME")[0], 600, True),
        (lambda row: tf.foldl(lambda total, x: tf.sin(total + x), row), 2000, False),
    ],
)
def test_the_body_decides_which_rows_are_long(body, length, stays):
    stock, ours = stock_and_optimized(lambda x: mapped(body, [x]), ROWS, target="cpu")
    rows = ragged([length] * 2, WIDTH)
    assert_same(ours(rows), stock(rows))
    assert ("vectorise" not in ours.report.fired) == stays
