import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.passes.lower.sparse import tensors
from tests.passes.lower.sparse.tensors import EMPTY, SHUFFLED, SORTED, longs, numbers, sparse
from tests.support.records import Record

DEFAULT = np.float64(-1.5)


def fill(indices, values, shape, default):
    return tf.raw_ops.SparseFillEmptyRows(
        indices=indices, values=values, dense_shape=shape, default_value=default
    )


RECORDS = [
    Record(
        "sparse_fill_empty_rows",
        fill,
        host_kernel="SparseFillEmptyRows",
        examples=[
            (*tensor, DEFAULT)
            for tensor in (
                SHUFFLED,
                SORTED,
                EMPTY,
                tensors.NO_ROWS,
                sparse([[0], [1]], [2]),
                sparse([[1, 2**62 - 1]], [3, 2**62]),
            )
        ],
        invalid=[
            (*tensor, DEFAULT)
            for tensor in (tensors.NEGATIVE_SIZE, tensors.TOO_FEW_VALUES, sparse([[0]], [0]))
        ],
        invalid_values=[(*sparse([[-1, 0]], [2, 2]), DEFAULT), (*sparse([[2]], [2]), DEFAULT)],
        strategy=tensors.sparse_tensors(max_entries=30).map(lambda tensor: (*tensor, DEFAULT)),
    ),
    Record(
        "sparse_fill_empty_rows_grad",
        lambda m, g: tf.raw_ops.SparseFillEmptyRowsGrad(reverse_index_map=m, grad_values=g),
        examples=[
            (longs([4, 0, 2]), numbers(6)),
            (longs([]), numbers(3)),
            (longs([]), numbers(0)),
            (longs([0]), np.array([np.inf, 1.0])),
        ],
        invalid_values=[(longs([-1]), numbers(2)), (longs([2]), numbers(2))],
        strategy=st.lists(st.integers(0, 7)).map(lambda sources: (longs(sources), numbers(8))),
        gradients=0,
    ),
]
