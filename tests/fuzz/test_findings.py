"""Each difference that a campaign found, shrunk."""

import pytest
import tensorflow as tf

from tools.fuzz.comparison import StockFails, compare
from tools.fuzz.library import for_total
from tools.fuzz.programs import Setup


def test_two_tapes_outside_a_padded_region():
    """Within XLA, the gradient of Slice is an op that has no gradient."""

    def program(r):
        return r - tf.reduce_sum(r, 1, keepdims=True) / 4

    assert "xla_regions" in compare(program, Setup("xla", tapes=("outside", "outside")))


def test_two_tapes_outside_a_region_that_is_a_whole_branch():
    """A cond's gradient gives the shape of one branch to a result that it has to read."""

    def program(d, j):
        def inner():
            return tf.cond(
                tf.size(j) > 3,
                lambda: tf.reshape(tf.stack([d, tf.cos(d)]), [-1, 3]),
                lambda: tf.sin(d),
            )

        return tf.cond(tf.size(j) % 2 > 0, lambda: tf.tile(d[:3], [2, 1]), inner)

    setup = Setup("xla", tapes=("outside", "outside"), static=True, batches=((4,),))
    assert "xla_regions" in compare(program, setup)


def test_two_tapes_outside_a_cond_that_reads_a_variable():
    """Traced under the tapes, the cond is wrapped in a call and differentiated at once."""

    def program(d, j, p, w):
        return tf.cond(
            tf.size(j) > 3,
            lambda: tf.reshape(tf.stack([d, tf.cos(d)]), [-1, 3]),
            lambda: tf.sin(d @ w + p),
        )

    setup = Setup("xla", tapes=("outside", "outside"), static=True, batches=((4,),))
    assert "xla_regions" in compare(program, setup)


def test_a_loop_whose_value_changes_size_is_not_compiled():
    def program(d, j):
        def body(count, _):
            return count + 1, tf.range(tf.shape(d, tf.int64)[0] * 2)

        shapes = tf.TensorShape([]), tf.TensorShape([None])
        return tf.while_loop(lambda count, _: count < 2, body, (0, j), shapes)[1], tf.sin(d @ d[:3])

    assert "xla_regions" in compare(program, Setup("xla"))


@pytest.mark.parametrize("outer", ["inside", "outside"])
def test_a_variable_that_only_a_map_reads_under_two_tapes(outer):
    """Its handle is first captured while the hook has the tapes stopped."""

    def program(i, table):
        spec = tf.TensorSpec([3], table.dtype)
        return tf.map_fn(
            lambda j: tf.reduce_sum(tf.gather(table, j), 0), i, fn_output_signature=spec
        )

    assert "vectorise" in compare(program, Setup(tapes=("inside", outer)))


@pytest.mark.parametrize("target", ["gpu", "xla"])
def test_a_lowering_in_a_loop_whose_value_shrinks(target):
    """Grappler takes the size in the first step for that of every step."""

    def program(j):
        def body(count, j):
            return count + 1, tf.math.segment_sum(j, tf.range(tf.size(j)) // 2)

        shapes = tf.TensorShape([]), tf.TensorShape([None])
        return tf.while_loop(lambda count, _: count < 2, body, (0, j), shapes)[1]

    assert "segment_sum" in compare(program, Setup(target, static=True, batches=((1, 5, 3),)))


def test_a_region_is_given_more_axes_than_pad_takes():
    def program(i, r, w):
        def body(rows):
            return tf.reduce_sum(tf.repeat(rows[0][:2], tf.size(rows[1]), 0), 0)

        return tf.map_fn(body, [r, i], fn_output_signature=tf.TensorSpec([3], w.dtype))

    setup = Setup("xla", tapes=("inside",), batches=((1, 9, 3),))
    assert "xla_regions" in compare(program, setup)


def test_stock_states_a_false_shape_for_an_empty_result():
    def program(p, r):
        r = tf.RaggedTensor.from_tensor(r.to_tensor(p, shape=[None, 2, 3]))
        nested = tf.RaggedTensor.from_row_splits(r, tf.range(r.nrows() + 1), validate=False)
        return tf.reduce_sum(nested.to_tensor(p), [1, 2])

    assert "ragged_to_tensor" in compare(program, Setup("gpu@1.15", static=True, batches=((),)))


def test_a_gradient_that_stock_fails_to_build_sets_no_standard():
    def program(r):
        return tf.gather(tf.gather(r, tf.range(r.nrows())).values, [0, 0])

    with pytest.raises(StockFails):
        compare(program, Setup("gpu", route="file", tapes=("outside",), batches=((1, 2), (3, 4))))


def test_a_row_of_unknown_rank_is_padded():
    def program(s, t):
        s = tf.sparse.reduce_max(tf.sparse.reshape(s, [-1, 2, 20]), 1, output_is_sparse=True)
        ids = tf.RaggedTensor.from_value_rowids(s.indices[:, 1], s.indices[:, 0], s.dense_shape[0])

        def body(j):
            return tf.reduce_sum(tf.gather(t, tf.pad(j, [[0, 1]])), 0)

        return tf.map_fn(body, ids, fn_output_signature=tf.TensorSpec([3], t.dtype))

    assert "vectorise" in compare(program, Setup("gpu@1.15", batches=((5, 1, 2, 1),)))


def test_a_sparse_quotient_has_a_second_derivative_for_a_vector():
    def program(s, t):
        return s / (2 + tf.sin(t[:, 1]))

    setup = Setup("cpu", tapes=("outside", "outside"), batches=((5, 1, 4, 3),))
    assert "fuse" in compare(program, setup)


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_pairs_that_are_only_compared_send_no_gradient_back(target):
    def program(r):
        def body(x):
            distances = tf.norm(x[:, None] - x[None], axis=-1)  # Its gradient at 0 is NaN.
            is_wide = tf.cast(tf.reduce_max(distances) > 1, x.dtype)
            return is_wide * tf.reduce_sum(tf.tanh(x @ tf.transpose(x)))

        return tf.map_fn(body, r, fn_output_signature=r.dtype)

    assert "vectorise" in compare(program, Setup(target, tapes=("inside",), batches=((2, 5, 3),)))


def test_a_loop_of_no_steps_checks_no_size_in_a_region_with_effects():
    def program(d, p, w):
        p = for_total(lambda x: x * d[0], d, p) * w[1]
        w.assign_sub(w / 9)
        return p

    assert "xla_regions" in compare(program, Setup("xla", batches=((), (2, 1))))
