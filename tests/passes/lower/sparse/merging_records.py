import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.passes.lower.sparse import tensors
from tests.passes.lower.sparse.tensors import (
    EMPTY,
    SHUFFLED,
    SORTED,
    numbers,
    sparse,
    sparse_tensors,
)
from tests.support.records import Record

NAMES = ("a_indices", "a_values", "a_shape", "b_indices", "b_values", "b_shape")


def add(*inputs):
    return tf.raw_ops.SparseAdd(**dict(zip((*NAMES, "thresh"), inputs, strict=True)))


def extrema(*inputs):
    named = dict(zip(NAMES, inputs, strict=True))
    return tf.raw_ops.SparseSparseMinimum(**named), tf.raw_ops.SparseSparseMaximum(**named)


def add_grad(gradient, a, b, total):
    return tf.raw_ops.SparseAddGrad(
        backprop_val_grad=gradient, a_indices=a, b_indices=b, sum_indices=total
    )


def for_gradient(inputs):
    total = add(*inputs).sum_indices.numpy()
    return numbers(len(total)), inputs[0], inputs[3], total


@st.composite
def operands(draw, distinct=False):
    both = sparse_tensors(st.just(draw(tensors.shapes())), ordered=True, distinct=distinct)
    return *draw(both), *draw(both)


LEFT = sparse([[0, 0], [0, 3], [1, 1], [2, 0], [2, 2]], [3, 4], [0.1, 2.0, -3.0, 4.0, 1.0])
RIGHT = sparse([[0, 1], [0, 3], [1, 1], [2, 2], [2, 3]], [3, 4], [-0.1, -2.0, 1.5, -0.5, 7.0])
REPEATS = sparse([[0, 3], [0, 3], [0, 3], [2, 2]], [3, 4])
NOT_FINITE = sparse(RIGHT[0], [3, 4], [np.nan, np.nan, np.inf, -np.inf, -np.inf])
PAIRS = [
    (*LEFT, *RIGHT),
    (*LEFT, *EMPTY),
    (*EMPTY, *RIGHT),
    (*EMPTY, *EMPTY),
    (*LEFT, *REPEATS),
    (*REPEATS, *REPEATS),
    (*SORTED, *SORTED),
    (*SHUFFLED, SHUFFLED[0], numbers(7), SHUFFLED[2]),
]
MISMATCHED = [(*LEFT, *SORTED), (*LEFT, *sparse([], [3, 5])), tensors.TOO_FEW_VALUES * 2]
ZERO = np.float64(0)

RECORDS = [
    Record(
        "sparse_add",
        add,
        host_kernel="SparseAdd",
        examples=[
            *((*pair, ZERO) for pair in PAIRS),
            (*LEFT, *RIGHT, np.float64(0.5)),
            (*LEFT, *RIGHT, np.float64(100)),
            (*tensors.BEYOND_ITS_ROW, *LEFT, ZERO),
        ],
        invalid=[(*pair, ZERO) for pair in MISMATCHED],
        strategy=st.one_of(
            operands().map(lambda pair: (*pair, ZERO)),
            operands(distinct=True).map(lambda pair: (*pair, np.float64(2))),
        ),
    ),
    Record(
        "sparse_extremum",
        extrema,
        host_kernel="SparseAdd",
        examples=[*PAIRS, (*LEFT, *NOT_FINITE), (*NOT_FINITE, *LEFT)],
        invalid=MISMATCHED,
        invalid_values=[(*tensors.BEYOND_ITS_ROW, *LEFT)],
        strategy=operands(),
        xla=False,  # With both ops compiled together, XLA aborts as it reads the output sizes.
        gradients=0,
    ),
    Record(
        "sparse_add_grad",
        add_grad,
        host_kernel="SparseAddGrad",
        examples=[
            (numbers(4), LEFT[0], RIGHT[0], tensors.longs([[0, 0], [0, 1], [1, 1], [2, 3]])),
            (numbers(0), LEFT[0], RIGHT[0], EMPTY[0]),
            (numbers(0), EMPTY[0], EMPTY[0], EMPTY[0]),
            (numbers(7), SHUFFLED[0], SHUFFLED[0], SHUFFLED[0]),
        ],
        invalid=[
            (numbers(2), LEFT[0], RIGHT[0], LEFT[0]),
            (numbers(5), LEFT[0], SORTED[0], LEFT[0]),
        ],
        strategy=operands().map(lambda pair: for_gradient((*pair, ZERO))),
    ),
]
