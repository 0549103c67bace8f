"""Programs to convert. Each holds many ops, since a conversion takes seconds whatever its size."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

raw = tf.raw_ops
PROGRAMS = []


@dataclass
class Program:
    call: object
    specs: list
    examples: list
    fired: dict  # By target, the rules and passes that have to act.

    def arrays(self, example):
        return [
            np.array(x, s.dtype.as_numpy_dtype).reshape([-1 if n is None else n for n in s.shape])
            for x, s in zip(example, self.specs, strict=True)
        ]


def program(specs, examples, both="", tflite="", onnx=""):
    fired = {"tflite": {*both.split(), *tflite.split()}, "onnx": {*both.split(), *onnx.split()}}

    def add(call):
        PROGRAMS.append(Program(call, specs, examples, fired))
        return call

    return add


ROWS, FLOATS = tf.TensorSpec([None, 2]), tf.TensorSpec([None])
IDS, PAIRS = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2], tf.int64)
LOW, HIGH = tf.int64.min, tf.int64.max
RANDOM = np.random.default_rng(0)


def normal(rows):
    return RANDOM.normal(size=(rows, 2))


def of_any_magnitude(count):
    return RANDOM.integers(LOW, HIGH, count) >> RANDOM.integers(0, 62, count) | 1


@program(
    [IDS, IDS],
    [
        ([7, -7, 7, -7, 0, 6, 6], [2, 2, -2, -2, 5, 3, -1]),
        ([HIGH, LOW, HIGH, LOW, LOW, 2**53 + 1, 2**53], [1, 1, -1, 3, HIGH, 7, LOW]),
        (of_any_magnitude(500), of_any_magnitude(500)),
        ([], []),
    ],
    both="running_product integer_quotient bits_by_arithmetic search_by_sorting integer_signs",
    tflite="unpack_by_slices inverse_by_scatter narrow_settings",
    onnx="integer_top_k",
)
def integers(x, y):
    small, keys = x % 5, tf.constant([[1, 1, 3]], tf.int64)
    return [
        *(x // y, x % y, raw.TruncateDiv(x=x, y=y), tf.sign(x), tf.abs(y), tf.bitwise.invert(x)),
        *(tf.bitwise.right_shift(x, 32), tf.bitwise.bitwise_and(x, 255)),
        *tf.math.top_k(x, tf.size(x)),
        tf.math.top_k(small, tf.size(x), index_type=tf.int64).indices,
        tf.math.invert_permutation(tf.math.top_k(small, tf.size(x)).indices),
        *(op(sorted_inputs=keys, values=small[None]) for op in (raw.LowerBound, raw.UpperBound)),
        tf.math.cumprod(small[:4] + 1, exclusive=True, reverse=True),
        tf.math.cumprod(tf.stack([small, small + 1, small - 2], 1), 1),
        *tf.unstack(tf.stack([x, y], 1)[::-1], axis=1),
    ]


@program(
    [ROWS, IDS],
    [
        (normal(6), [3, -1, 0, -1, -2, 3]),
        ([[np.nan, 1], [2, 3], [4, 5]], [-1, 1, 1]),
        ([], []),
    ],
    both="sum_by_scatter segment_extreme segment_mean sparse_segment",
    tflite="integer_segment_extreme partition_by_gathers",
    onnx="extreme_by_scatter seeded_product scatter_onto_zeros one_hot_by_comparing",
)
def segments(x, ids):
    kinds = tf.math.unsorted_segment_sum, tf.math.unsorted_segment_max, tf.math.unsorted_segment_min
    ascending = tf.range(tf.size(ids)) // 2 * 2
    return [
        *(reduce(data, ids, 4) for reduce in kinds for data in (x, ids * (2**40 + 1))),
        tf.math.unsorted_segment_prod(x, ids, 4),
        *(tf.math.segment_max(x, ascending), tf.math.segment_mean(x, ascending)),
        tf.sparse.segment_sqrt_n(x, ascending // 2, ascending),
        tf.scatter_nd(tf.abs(ids)[:, None], x, [5, 2]),
        tf.one_hot(ids, 3, axis=0),
        *tf.dynamic_partition(x, tf.cast(ids > 0, tf.int32), 2),
    ]


@program(
    [ROWS, IDS],
    [(normal(3), [1, 0, 1]), ([[1e-9, -4], [0, 2]], [0, 0])],
    both="by_formula cross_entropy_by_gather from_shapes broadcast_shapes unslice_by_scatter",
    onnx="select_by_gather slice_by_ends bias_by_broadcast identity_without_gradient",
)
def floats(x, labels):
    shape, other = tf.shape_n([x, x[:1]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        part = tf.tanh(x[1:, ::-1]) + tf.sigmoid(x[1:]) + tf.nn.relu(x[:-1])
    return [
        tape.gradient(part, x),
        tf.where(x > 0, tf.math.log(tf.stop_gradient(x)), x[0]),
        tf.math.log1p(tf.abs(x)),
        tf.math.is_inf(tf.math.log(tf.abs(tf.stop_gradient(x)))),
        raw.ClipByValue(t=tf.stop_gradient(x), clip_value_min=-1.0, clip_value_max=0.5),
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)[0],
        tf.slice(x, other - 1, tf.minimum(other - 2, 1) * [1, 0] + [0, 1]),
        raw.BiasAddGrad(out_backprop=x),
        *raw.BroadcastGradientArgs(s0=shape, s1=other),
        tf.cast(raw.PreventGradient(input=x), tf.int32),
    ]


@program(
    [ROWS, IDS],
    [(normal(7), [0, 3, 3, 4, 7]), (normal(1), [0, 0, 1]), ([], [0, 0, 0])],
    both="vectorise ragged_to_tensor ragged_gather ragged_range",
)
def ragged(values, splits):
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)

    def pool(row):
        return tf.reduce_sum(row * tf.nn.softmax(row[:, 0])[:, None], 0)

    return [
        tf.map_fn(pool, rows, fn_output_signature=tf.TensorSpec([2])),
        tf.where(rows.to_tensor() > 0, rows.to_tensor(), -1.0),
        tf.gather(rows, [1, 0, 1]),
        tf.ragged.range(rows.row_lengths()),
    ]


@program(
    [PAIRS, FLOATS, ROWS],
    [([[0, 1], [0, 3], [2, 0], [3, 3]], [1, -2, 3, 4], normal(4)), ([], [], normal(2))],
    both="sparse_dense_matmul sparse_reshape sparse_fill_empty_rows sparse_softmax sparse_reduce",
)
def sparse(indices, values, dense):
    size = tf.shape(dense, tf.int64)[0]
    matrix = tf.SparseTensor(indices, values, [size, size])
    return [
        tf.sparse.sparse_dense_matmul(matrix, dense),
        tf.sparse.reshape(matrix, [-1, 2]).indices,
        tf.sparse.fill_empty_rows(matrix, 9.0)[0].values,
        tf.sparse.softmax(matrix).values,
        tf.sparse.reduce_sum(matrix, 0),
    ]


@program(
    [ROWS, ROWS],
    [(normal(4), normal(3)), (normal(1), normal(5))],
    tflite="size_lists",
)
def recurrence(steps, start):
    def advance(i, state, every, last):
        state = tf.tanh(state * tf.gather(steps, i) + 1)
        return i + 1, state, every.write(i, state), last.write(0, state)

    count = tf.shape(steps)[0]
    lists = [tf.TensorArray(tf.float32, size, element_shape=[None, 2]) for size in (count, 1)]
    *_, every, last = tf.while_loop(lambda i, *_: i < count, advance, (0, start, *lists))
    return every.stack(), last.stack()[-1]
