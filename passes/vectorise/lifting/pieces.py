"""Hands each step of a loop its piece of a tensor, and joins the pieces that the steps give.

Both go through TensorLists. A slice in each step would have a gradient as large as the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from ...common.gradients import dense_gradient

STEPS_AT_ONCE = 2  # Each has half of the memory budget.


def in_pieces(tensor: tf.Tensor, sizes: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Cuts the first axis, and returns what reads the piece of a step."""
    stated = _element_shape(tensor.shape[1:])
    items = tf.raw_ops.TensorListSplit(
        tensor=dense_gradient(tensor), element_shape=stated, lengths=sizes
    )

    def piece(step: tf.Tensor) -> tf.Tensor:
        item = tf.raw_ops.TensorListGetItem(
            input_handle=items, index=step, element_shape=stated, element_dtype=tensor.dtype
        )
        item.set_shape([None, *tensor.shape[1:]])
        return dense_gradient(item)

    return piece


def run_steps(
    goes_on: Callable[..., tf.Tensor],
    step: Callable[..., tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]],
    state: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    like: Mapping[int, tf.Tensor] | None = None,
) -> tuple[list[tf.Tensor], list[tuple[tf.Tensor, tf.Tensor]]]:
    """Both functions take the step's number and the state. `step` gives a new state, and pieces.

    Returns the last state, and for each of `dtypes` the joined pieces and the size of each. The
    state may shrink along its first axis. Joining no pieces needs their other sizes to be static,
    or to be those of a tensor in `like`.
    """
    shapes: list[tf.TensorShape] = []

    def body(number: tf.Tensor, state: list[tf.Tensor], lists: list[tf.Tensor]) -> list[object]:
        state_after, pieces = step(number, state)
        shapes[:] = [piece.shape[1:] for piece in pieces]
        longer = [
            tf.raw_ops.TensorListPushBack(input_handle=items, tensor=dense_gradient(piece))
            for items, piece in zip(lists, pieces, strict=True)
        ]
        return [number + 1, list(map(dense_gradient, state_after)), longer]

    empty = [
        tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=dtype)
        for dtype in dtypes
    ]
    scalar, loose = tf.TensorShape([]), [tf.TensorShape([None, *t.shape[1:]]) for t in state]
    _, last, lists = tf.while_loop(
        lambda number, state, _: goes_on(number, state),
        body,
        [0, list(map(dense_gradient, state)), empty],
        [scalar, loose, [scalar] * len(empty)],
        parallel_iterations=STEPS_AT_ONCE,
    )
    parts = enumerate(zip(lists, dtypes, shapes, strict=True))
    return last, [_joined(*own, (like or {}).get(index)) for index, own in parts]


def _joined(
    items: tf.Tensor, dtype: tf.DType, inner: tf.TensorShape, like: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    stated = _element_shape(inner)
    if like is not None and not inner.is_fully_defined():
        stated = tf.concat([[-1], tf.shape(like)[1:]], 0)
    tensor, sizes = tf.raw_ops.TensorListConcatV2(
        input_handle=items,
        element_shape=stated,
        leading_dims=tf.zeros([0], tf.int64),
        element_dtype=dtype,
    )
    tensor.set_shape([None, *inner])
    return dense_gradient(tensor), sizes


def _element_shape(inner: tf.TensorShape) -> list[int]:
    return [-1, *(-1 if size is None else size for size in inner)]
