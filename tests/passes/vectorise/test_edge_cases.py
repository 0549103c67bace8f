"""Programs on which a plain lifting would differ from the loop."""

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from tests.support.compare import assert_same, stock_and_optimized
from tests.support.loops import WIDTH, assert_vectorised, has_loop, mapped, ragged, ragged_spec

ROWS = [ragged_spec(WIDTH)]
MATRIX = [tf.TensorSpec([None, None], tf.float64)]
BATCHES = [(ragged([4, 2, 5, 3], WIDTH),), (ragged([3, 0, 1, 0], WIDTH),)]


def loop_over(count, item, finish="stack", size=None, **settings):
    """A loop in the manner of `for i in tf.range(count)`."""
    items = tf.TensorArray(tf.float64, count if size is None else size, **settings)

    def step(i, items):
        return i + 1, items.write(i, item(i))

    return getattr(tf.while_loop(lambda i, _: i < count, step, (0, items))[1], finish)()


def test_a_failed_check_stops_an_update_whose_gradient_needs_no_forward_value():
    inside, upstream = tf.Variable(np.ones(WIDTH)), tf.Variable(np.ones(WIDTH))

    def step(x):
        def body(row):
            tf.debugging.assert_greater(tf.cumsum(tf.sort(row, 0)), np.float64(1e6))
            return tf.reduce_sum(row * inside)

        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(mapped(body, (x.with_values(x.values + upstream),)))
        for variable, gradient in zip(
            (inside, upstream), tape.gradient(loss, [inside, upstream]), strict=True
        ):
            variable.assign_sub(gradient)

    ours = graphfix.optimize(tf.function(step, input_signature=ROWS), target="cpu")
    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError):
            ours(*BATCHES[0])
    assert_same([inside.numpy(), upstream.numpy()], [np.ones(WIDTH)] * 2)
    assert not has_loop(ours)


def test_a_variable_that_all_rows_gather_alike_gets_a_dense_gradient():
    tables = [tf.Variable(np.ones((6, WIDTH))) for _ in range(3)]

    def body(row):
        places = tf.range(tf.shape(row)[0])[:, None]
        row += tf.stop_gradient(tf.gather(tables[0], 0)) + tf.gather_nd(
            tables[1].read_value(), places
        )
        return tf.concat([tf.nn.embedding_lookup(tables[2], [1]), row], 0)

    assert_vectorised(lambda x: mapped(body, (x,)), ROWS, BATCHES, tables)


def test_a_branch_may_guard_an_inner_size():
    def pick(row):
        return tf.cond(tf.size(row) > 5, lambda: row[5], lambda: row[0])

    stock, ours = stock_and_optimized(lambda x: tf.map_fn(pick, x), MATRIX)
    for size in (3, 6):
        assert_same(ours(np.eye(size)), stock(np.eye(size)))
    assert not has_loop(ours)


@pytest.mark.parametrize("spelling", ["one vector", "starts and ends"])
def test_chunks_are_clamped_as_slices_are(spelling):
    def chunks(x):
        bounds = tf.range(0, tf.shape(x)[0] + 4, 4)
        starts, ends = bounds[:-1], bounds[1:]

        def total(i):
            if spelling == "one vector":
                return tf.reduce_sum(x[bounds[i] : bounds[i + 1]])
            return tf.reduce_sum(x[bounds[:-1][i] : bounds[1:][i]]) + tf.reduce_sum(
                x[starts[i] : ends[i]]
            )

        return loop_over(tf.size(bounds) - 1, total)

    assert_vectorised(
        chunks, [tf.TensorSpec([None], tf.float64)], [(tf.range(10, dtype=tf.float64),)]
    )


def test_a_sorted_segment_of_infinities():
    def body(row):
        return tf.math.segment_max(tf.where(row > 0, row, -np.inf), tf.range(tf.shape(row)[0]) * 2)

    assert_vectorised(lambda x: mapped(body, (x,)), ROWS, BATCHES, gradients=False)


@pytest.mark.parametrize("finish", ["stack", "concat"])
def test_a_longer_tensor_array_ends_in_zeros(finish):
    def padded_rows(x):
        def padded(i):
            return tf.pad(x[i], [[0, 5 - tf.shape(x[i])[0]], [0, 0]])

        return loop_over(4, padded, finish, size=6, element_shape=[5, WIDTH])

    assert_vectorised(padded_rows, ROWS, BATCHES)


def test_the_stated_shape_of_a_result_is_checked():
    def doubled(x):
        return tf.map_fn(lambda row: row * 2, x, fn_output_signature=tf.TensorSpec([4], tf.float64))

    assert_vectorised(doubled, MATRIX, [(tf.ones([2, size], tf.float64),) for size in (4, 3)])


def sparse_batch(indices):
    values = np.arange(1.0, len(indices) + 1)
    return tf.SparseTensor(indices, values, [2, 4])


@pytest.mark.parametrize(
    "body",
    [
        lambda row: tf.reduce_sum(tf.reshape(tf.stack([row.values] * 2, 1), [-1])),
        lambda row: tf.reduce_sum(row.values[1:]),
        lambda row: tf.reduce_sum(tf.cumsum(row.values)),
    ],
)
def test_sparse_entries_out_of_order_fail_and_reach_no_other_row(body):
    batches = [(sparse_batch([[0, 0], [1, 1], [1, 2]]),), (sparse_batch([[1, 1], [1, 2], [0, 0]]),)]
    signature = [tf.SparseTensorSpec([None, 4], tf.float64)]
    assert_vectorised(lambda x: mapped(body, (x,)), signature, batches, gradients=False)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_a_long_row_is_not_added_up_in_half_precision(dtype):
    x = tf.RaggedTensor.from_row_lengths(tf.ones([3002], dtype), [3000, 2])
    ours = graphfix.optimize(
        tf.function(
            lambda x: mapped(lambda row: (tf.reduce_mean(row), tf.reduce_sum(row)), (x,)),
            input_signature=[ragged_spec(dtype=dtype)],
        ),
        target="cpu",
    )
    assert_same(ours(x), (tf.ones([2], dtype), tf.constant([3000, 2], dtype)))
    assert not has_loop(ours)


def test_a_branch_that_no_row_takes_leaves_no_nan_in_a_gradient():
    scale = tf.Variable(np.float64(0))

    def body(row):
        return tf.cond(tf.shape(row)[0] > 99, lambda: row * (1 / scale), lambda: row + scale)

    assert_vectorised(lambda x: mapped(body, (x,)), ROWS, BATCHES, [scale])


def test_the_gradient_of_a_product_with_zeros_and_tiny_factors():
    x = tf.ragged.constant([[0, 2, 3], [0, 0, 5], [1e-200, 1e-200, 1e200], []], tf.float64)
    assert_vectorised(lambda x: mapped(tf.reduce_prod, (x,)), [ragged_spec()], [(x,)])


def _pooled(x, i):
    return tf.reduce_sum(x[i], 0)


def _over_int64(x):
    items = tf.TensorArray(tf.float64, x.nrows(tf.int32))
    for i in tf.range(x.nrows()):
        items = items.write(tf.cast(i, tf.int32), _pooled(x, i))
    return items.stack()


def _appending(x):
    items = tf.TensorArray(tf.float64, 0, dynamic_size=True)
    for i in tf.range(x.nrows()):
        items = items.write(items.size(), _pooled(x, i))
    return items.stack()


def _bound_in_the_condition(x):
    items, i = tf.TensorArray(tf.float64, x.nrows(tf.int32)), 0
    while i < tf.size(x.row_splits) - 1:
        items = items.write(i, _pooled(x, i))
        i += 1
    return items.stack()


def _gathering_by_the_counter(x):
    sums = tf.reduce_sum(x, 1)
    return loop_over(x.nrows(tf.int32), lambda i: tf.tanh(tf.gather(sums, i)))


@pytest.mark.parametrize(
    "loop", [_over_int64, _appending, _bound_in_the_condition, _gathering_by_the_counter]
)
def test_other_spellings_of_a_loop_over_rows(loop):
    assert_vectorised(tf.autograph.to_graph(loop), ROWS, BATCHES)


def test_a_wide_bag_of_words_runs_in_slices():
    def bags(ids):
        return mapped(lambda row: tf.reduce_sum(tf.one_hot(row, 50_000), 0), (ids,))

    stock, ours = stock_and_optimized(bags, [ragged_spec(dtype=tf.int32)])
    ids = tf.ragged.constant([[1, 1, 7], []])
    assert_same(ours(ids), stock(ids))
    assert has_loop(ours) and "vectorise" in ours.report.fired


def test_a_shared_constant_divides_exactly():
    def program(rows):
        step = tf.constant(7.0)  # Inside a loop, Grappler does not see its value.
        return mapped(lambda row: tf.math.ceil(row / step), [rows])

    rows = tf.RaggedTensor.from_row_lengths(tf.range(1.0, 41.0) * 7, [15, 25])
    assert_vectorised(program, [ragged_spec(dtype=tf.float32)], [[rows]], gradients=False)


def test_half_precision_floor_division_is_not_widened():
    def program(rows, step):
        return mapped(lambda row: row // step, [rows])

    rows = tf.RaggedTensor.from_row_lengths(tf.cast(tf.range(200.0) / 10, tf.float16), [120, 80])
    signature = [ragged_spec(dtype=tf.float16), tf.TensorSpec([], tf.float16)]
    assert_vectorised(program, signature, [[rows, tf.constant(0.1, tf.float16)]], gradients=False)


def test_nested_dense_maps_of_open_sizes():
    def program(x, y):
        return tf.map_fn(lambda matrix: tf.map_fn(lambda row: tf.tanh(row * y), matrix), x)

    rng = np.random.default_rng(0)
    batches = [[tf.constant(rng.normal(size=s)) for s in ((2, n, 4), 4)] for n in (3, 1)]
    signature = [tf.TensorSpec([None] * rank, tf.float64) for rank in (3, 1)]
    assert_vectorised(program, signature, batches)


def test_an_op_on_small_rows_of_one_size_that_has_no_rule():
    """It counts as work on sizes, which comes before the groups and cannot have its own."""

    def missing(ids):
        return mapped(lambda row: tuple(tf.raw_ops.ListDiff(x=row, y=row[:1] + 1)), [ids])

    signature = [tf.TensorSpec([None, 3], tf.int32)]
    assert_vectorised(missing, signature, [(tf.constant([[0, 1, 1], [2, 0, 1]]),)])
