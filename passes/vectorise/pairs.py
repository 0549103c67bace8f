"""Rewrites a body to find and read pairs in a flattened matrix, which can leave a padded block.

    pairs = tf.where(near)           places = tf.where(flattened(near))
    tf.gather_nd(scores, pairs)      pairs = places // n, places % n
                                     tf.gather(flattened(scores), pairs[:, 0] * n + pairs[:, 1])

How many pairs there are is known only once the block has run, so no padding rule could do this.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import tensorflow as tf

from graphfix.ext import Context, Graph, Node, Value, replace
from graphfix.ext.analysis import live_nodes
from graphfix.ext.ops import ignores_bad_indices
from graphfix.ext.sizes import shape_of

from .groups.spans import cannot_be_flat


def flatten_pairs(context: Context, body: Graph) -> bool:
    """Returns whether it changed anything."""
    found: set[Node] = set()  # The searches, and all that is computed from them.
    edits: list[tuple[Node, Callable[..., tf.Tensor]]] = []
    for node in live_nodes(body):
        if node.op == "Where" and _holds_pairs(node.inputs[0]):
            found.add(node)
            edits.append((node, _where))
        elif any(value.node in found for value in node.inputs):
            found.add(node)
            edits += [(node, _gather_nd)] * _reads_pairs(node)
    for node, code in edits:
        built = context.build(code, node.inputs, like=node)
        replace(node, built.outputs, built.effects)
    return bool(edits)


def _holds_pairs(value: Value) -> bool:
    return shape_of(value).rank is not None and cannot_be_flat(value, math.inf)


def _reads_pairs(node: Node) -> bool:
    if node.op != "GatherNd" or ignores_bad_indices(node):
        return False
    params, indices = node.inputs
    depth = shape_of(indices)[-1] if shape_of(indices).rank else None
    return _holds_pairs(params) and bool(depth) and shape_of(params)[depth:].is_fully_defined()


def _where(mask: tf.Tensor) -> tf.Tensor:
    places, columns = tf.where(tf.reshape(mask, [-1]))[:, 0], list[tf.Tensor]()
    for size in tf.unstack(tf.shape(mask, tf.int64))[:0:-1]:
        before = places // size
        places, columns = before, [places - before * size, *columns]
    return tf.stack([places, *columns], 1)


def _gather_nd(params: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    columns = tf.unstack(tf.cast(indices, tf.int64), axis=-1)
    sizes = tf.unstack(tf.shape(params, tf.int64))
    places, fits = columns[0], (columns[0] >= 0) & (columns[0] < sizes[0])
    for column, size in zip(columns[1:], sizes[1:], strict=False):
        places, fits = places * size + column, fits & (column >= 0) & (column < size)
    lines = tf.reshape(params, [-1, *params.shape[len(columns) :]])
    return tf.gather(lines, tf.where(fits, places, tf.constant(-1, tf.int64)))
