"""Sparse ops whose CPU kernels sort, or work out each position by itself, as gathers and sums.

The rules in `lower/sparse` take any rank and type, and on a CPU are no faster than these kernels.
Here only the usual cases get a short form, and the kernel keeps the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import tensorflow as tf

from graphfix.ext import Node, check_values
from graphfix.ext.building import emit, tagged
from graphfix.ext.sizes import constant_of

from ..common.choice import SETTLED, choose
from ..common.gradients import dense_gradient
from ..common.partitions import refusing_negatives
from .editing import Editor
from .sums import sorted_sum
from .views import FLOATS

_LEAST_STATIC_ENTRIES = 4096
POINTWISE = {
    "SparseDenseCwiseAdd": tf.add,
    "SparseDenseCwiseDiv": tf.divide,
    "SparseDenseCwiseMul": tf.multiply,
}


def sparse_pointwise(editor: Editor, node: Node) -> bool:
    """For a matrix and a dense operand of its shape, or one number for each row or column."""
    known = editor.sizes.dims(node.inputs[3])
    if not _is_worth_it(editor, node) or (known is not None and not 0 < len(known) <= 2):
        return False
    is_one = [size == 1 for size in (1, *known)[-2:]] if known else [False, False]
    usual = [axes for axes in ((0, 1), (0,), (1,)) if not any(is_one[axis] for axis in axes)]

    def code(*inputs: tf.Tensor) -> tf.Tensor:
        indices, values, shape, dense = inputs
        own = tf.concat([tf.ones([2], tf.int64), tf.shape(dense, tf.int64)], 0)[-2:]
        is_valid = (tf.rank(dense) <= 2) & tf.equal(tf.size(indices), 2 * tf.size(values))

        def gathered(axes: tuple[int, ...]) -> tf.Tensor:
            table = tf.reshape(dense, shape if axes[1:] else [-1])
            places = indices if axes[1:] else indices[:, axes[0], None]
            inside, message = (
                partial(_is_inside, indices, shape),
                f"{node.op}: indices are in range",
            )
            with tf.control_dependencies([] if axes[1:] else check_values(inside, message)):
                return POINTWISE[node.op](values, tf.gather_nd(table, places))

        def first_that_fits(cases: Sequence[tuple[int, ...]]) -> tf.Tensor:
            if not cases:
                # Its second derivative is IndexedSlices, which the other branches could not match.
                return tagged(emit(node, [*inputs[:3], dense_gradient(dense)])[0], SETTLED)
            fits = tf.reduce_all(tf.equal(own, tf.where([0 in cases[0], 1 in cases[0]], shape, 1)))
            forms = partial(gathered, cases[0]), partial(first_that_fits, cases[1:])
            return choose(fits & is_valid, forms)

        return first_that_fits(usual)

    if usual:
        editor.replace(node, code, node.inputs)
    return bool(usual)


def sparse_sum(editor: Editor, node: Node) -> bool:
    """For a matrix that is summed along one axis."""
    summed = constant_of(node.inputs[3])
    if not _is_worth_it(editor, node) or summed is None or summed.shape not in ((), (1,)):
        return False
    if not -2 <= summed.item() < 2:
        return False
    kept, keeps_dims = int(1 - summed.item() % 2), bool(node.attr("keep_dims"))

    def code(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        ids, count = indices[:, kept], tf.unstack(shape, 2)[kept]
        # Rows are usually in order, and that kernel is five times as fast on single numbers.
        is_sorted = not kept and tf.reduce_all(ids <= tf.concat([ids[1:], [count - 1]], 0))
        forms = (
            lambda: sorted_sum(values, ids, count),
            lambda: tf.math.unsorted_segment_sum(values, refusing_negatives(ids), count),
        )
        sums = choose(is_sorted, forms)
        return tf.expand_dims(sums, 1 - kept) if keeps_dims else sums

    editor.replace(node, code, node.inputs[:3])
    return True


def _is_worth_it(editor: Editor, node: Node) -> bool:
    dims = editor.dims(node.inputs[0])
    if dims[1:] != (2,) or node.output.dtype not in FLOATS or len(editor.dims(node.inputs[1])) != 1:
        return False
    return not isinstance(dims[0], int) or dims[0] >= _LEAST_STATIC_ENTRIES


def _is_inside(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return (indices >= 0) & (indices < shape)
