"""Ops of a body that have no form for all rows, written for one row in ops that have one.

The result is lifted or padded like the rest of the body, so none of this knows of rows. Resizing
is left out: as gathers it is slower than its own kernel in a loop, unless the result is tiny.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ext import Context, Declined, Graph, Node, Value, replace, require, source_of
from graphfix.ext.analysis import live_nodes
from graphfix.ext.sizes import constant_of, shape_of

from ..common.gradients import dense_gradient, take
from ..common.partitions import count_ids
from ..common.seeds import is_seeded
from ..common.sorting import true_positions
from .lifting.values import dims_of

_MOST_PARTS = 32  # Each takes a pass over the values.


def decompose(context: Context, functions: Sequence[Graph]) -> bool:
    """Returns whether it changed anything."""
    edited = False
    for node in (node for function in functions for node in live_nodes(function)):
        if node.op in DECOMPOSITIONS and node.alive and not node.has_attr("_gradient_op_type"):
            with context.attempt(node) as attempt:
                if any(shape_of(value).rank is None for value in node.inputs):
                    raise Declined("the rank of its input is not known")
                built = context.build(partial(DECOMPOSITIONS[node.op], node), node.inputs, node)
                replace(node, built.outputs, built.effects)
            edited |= attempt.failure is None
    return edited


def _decline_if(is_unfit: object) -> None:
    if is_unfit:
        raise Declined("it is not of the kind that can be decomposed")


def _known(value: Value) -> Any:
    known = constant_of(value)
    _decline_if(known is None)
    return known


def _partition(node: Node, data: tf.Tensor, parts: tf.Tensor) -> list[tf.Tensor]:
    count = node.attr("num_partitions")
    _decline_if(parts.shape.rank != 1 or count > _MOST_PARTS)
    require(tf.equal(tf.shape(data)[0], tf.size(parts)), "DynamicPartition: the lengths differ")
    require(tf.reduce_all((parts >= 0) & (parts < count)), "DynamicPartition: no such partition")
    return [take(data, true_positions(tf.equal(parts, part))) for part in range(count)]


def _inverse(node: Node, order: tf.Tensor) -> tf.Tensor:
    _decline_if(order.shape.rank != 1 or constant_of(node.output) is not None)
    count = tf.size(order)
    require(tf.reduce_all(count_ids(order, count) > 0), "InvertPermutation: it is no permutation")
    return tf.math.unsorted_segment_sum(tf.cast(tf.range(count), order.dtype), order, count)


def _difference(node: Node, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """`unique` numbers values as it meets them, so those of `y` get the lowest numbers."""
    _decline_if(x.shape.rank != 1 or y.shape.rank != 1 or constant_of(node.outputs[0]) is not None)
    numbers = tf.unique(tf.concat([y, x], 0), tf.int64).idx
    places = true_positions(numbers[tf.size(y) :] > tf.reduce_max(numbers[: tf.size(y)]))
    return [tf.stop_gradient(tf.gather(x, places)), tf.cast(places, node.attr("out_idx"))]


def _reversed(node: Node, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    axis = node.attr("seq_dim")
    batch_axis = node.attr("batch_dim")
    _decline_if(x.shape[batch_axis] != 1 or lengths.shape != [1] or axis == batch_axis)
    size, length = tf.shape(x, tf.int64)[axis], tf.cast(lengths[0], tf.int64)
    require((length >= 0) & (length <= size), "ReverseSequence: a length is out of range")
    places = tf.range(size)
    places = tf.where(places < length, length - 1 - places, places)
    return tf.gather(dense_gradient(x), places, axis=axis)


def _require_one_set(*parts: Value) -> None:
    """Of the indices, values and shape of a sparse tensor: that a set operation made them."""
    maker = source_of(parts[0]).node
    _decline_if(maker.op != "DenseToDenseSetOperation" or [*map(source_of, parts)] != maker.outputs)
    _decline_if(shape_of(maker.inputs[0])[:-1] != [1])


def _set_size(node: Node, _: tf.Tensor, values: tf.Tensor, __: tf.Tensor) -> tf.Tensor:
    _require_one_set(*node.inputs)
    return tf.size(values)[None]


def _dense_set(node: Node, *tensors: tf.Tensor) -> tf.Tensor:
    indices, shape, values, _ = node.inputs
    _require_one_set(indices, values, shape)
    return tensors[2][None]


def _blocks(node: Node, x: tf.Tensor) -> list[int]:
    blocks: list[int] = _known(node.inputs[1]).tolist()
    others = [x.shape[0], *x.shape[len(blocks) + 1 :]]
    _decline_if(not all(others) or min(blocks, default=0) < 1 or len(blocks) >= x.shape.rank)
    return blocks


def _space_to_batch(node: Node, x: tf.Tensor, _: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
    """A dilated convolution is this op, a plain convolution, and the next op."""
    blocks = _blocks(node, x)
    for axis, block in reversed(list(enumerate(blocks, 1))):
        borders: list[Any] = [[0, 0]] * x.shape.rank
        borders[axis] = [tf.cast(paddings[axis - 1, side], tf.int32) for side in (0, 1)]
        x = tf.pad(x, borders)
        dims = dims_of(x)
        x = tf.reshape(x, [*dims[:axis], dims[axis] // block, block, *dims[axis + 1 :]])
        x = tf.transpose(x, [axis + 1, *range(axis + 1), *range(axis + 2, x.shape.rank)])
        x = tf.reshape(x, [block * dims[0], *dims_of(x)[2:]])
    return x


def _batch_to_space(node: Node, x: tf.Tensor, _: tf.Tensor, crops: tf.Tensor) -> tf.Tensor:
    blocks = _blocks(node, x)
    _decline_if(x.shape[0] % math.prod(blocks))
    for axis, block in enumerate(blocks, 1):
        dims = [x.shape[0] // block, *dims_of(x)[1:]]
        x = tf.reshape(x, [block, *dims])
        x = tf.transpose(x, [*range(1, axis + 2), 0, *range(axis + 2, x.shape.rank)])
        dims[axis] *= block
        x = tf.reshape(x, dims)
        before, after = (tf.cast(crops[axis - 1, side], tf.int32) for side in (0, 1))
        end = dims[axis] - after
        require((before >= 0) & (after >= 0) & (before <= end), "BatchToSpaceND: bad crops")
        x = x[(*[slice(None)] * axis, slice(before, end))]
    return x


def _choice(node: Node, logits: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """Among a row's own values: the best of them, with Gumbel's noise. Only finite ones count."""
    count = int(_known(node.inputs[1]))
    _decline_if(is_seeded(node) or logits.shape.rank != 2 or count < 1)
    _decline_if(not logits.shape[0] or logits.shape[1] is not None)
    logits = tf.cast(tf.stop_gradient(logits), tf.float64)[:, None]
    size, counts = tf.shape(logits)[2], tf.math.is_finite(logits)
    draws = tf.random.uniform([logits.shape[0], count, size], 1e-300, dtype=tf.float64)
    best = tf.argmax(tf.where(counts, logits - tf.math.log(-tf.math.log(draws)), -np.inf), 2)
    best = tf.where(tf.reduce_any(counts, 2), best, tf.cast(size, tf.int64))
    return tf.cast(best, node.output.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "BatchToSpaceND": _batch_to_space,
    "DynamicPartition": _partition,
    "InvertPermutation": _inverse,
    "ListDiff": _difference,
    "Multinomial": _choice,
    "ReverseSequence": _reversed,
    "SetSize": _set_size,
    "SpaceToBatchND": _space_to_batch,
    "SparseToDense": _dense_set,
}
