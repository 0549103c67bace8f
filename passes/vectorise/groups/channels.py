"""Moves the few channels of a tensor of pairs to the front, for the ops that work on it in turn.

    sum(square(x[:, None] - y[None]), -1)     on [n, m, 3]  ->  on [3, n, m]

A CPU broadcasts and reduces along a short last axis one element at a time, which takes four times
as long.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ext import Graph, Node, Value, replace
from graphfix.ext.analysis import live_nodes
from graphfix.ext.ops import Family, facts
from graphfix.ext.sizes import constant_of, shape_of

from ..rules.pointwise import NARROW

_POINTWISE = (Family.ELEMENTWISE, Family.BROADCASTING)


def move_channels_first(function: Graph) -> bool:
    """For a padded function of one row. Returns whether it moved any."""
    chains = [chain for chain in _chains(live_nodes(function)) if _pays(chain)]
    mover = _Mover(function)
    results = {node: mover.twin(node) for chain in chains for node in chain}
    for node, result in reversed(results.items()):
        if node.alive:
            replace(node, [result])
    return bool(chains)


def _is_pairs(value: Value) -> bool:
    shape = shape_of(value)
    return bool(shape.rank and shape.as_list().count(None) > 1 and 1 < (shape[-1] or 0) <= NARROW)


def _can_move(node: Node) -> bool:
    family = facts(node.op).family
    if len(node.outputs) != 1 or not node.inputs or node.stateful or node.controls:
        return False
    if family in _POINTWISE or node.op == "BroadcastTo":
        return _is_pairs(node.output) and all(shape_of(v).rank is not None for v in node.inputs)
    if not _is_pairs(node.inputs[0]):
        return False
    if family is Family.REDUCTION:
        return constant_of(node.inputs[1]) is not None
    return node.op == "Shape" or _keeps_shape(node) or _channels_cut(node) is not None


def _keeps_shape(node: Node) -> bool:
    shape = node.inputs[-1].node
    return node.op == "Reshape" and shape.op == "Shape" and shape.inputs[0] == node.inputs[0]


def _channels_cut(node: Node) -> list[Any] | None:
    """The start, end and step of a slice that takes all of the other axes."""
    others = 2 ** (shape_of(node.inputs[0]).rank - 1) - 1
    masks = {"begin": others, "end": others, "ellipsis": 0, "new_axis": 0, "shrink_axis": 0}
    if node.op != "StridedSlice" or any(node.attr(f"{m}_mask") != n for m, n in masks.items()):
        return None
    known = [constant_of(value) for value in node.inputs[1:]]
    if any(k is None or 2 ** (k.size - 1) - 1 != others for k in known):
        return None
    return [k[-1:] for k in known] if (known[2][:-1] == 1).all() else None  # type: ignore[index]


def _chains(nodes: Sequence[Node]) -> list[list[Node]]:
    """Nodes that can move, joined where one hands pairs to another. Producers come first."""
    chain_of: dict[Node, list[Node]] = {}
    for node in filter(_can_move, nodes):
        before = {id(c): c for v in node.inputs if _is_pairs(v) and (c := chain_of.get(v.node))}
        chain = [*(member for own in before.values() for member in own), node]
        chain_of.update(dict.fromkeys(chain, chain))
    return list({id(chain): chain for chain in chain_of.values()}.values())


def _pays(chain: list[Node]) -> bool:
    """To transpose pairs on their way in or out takes about as long as one slow op."""
    members = set(chain)
    crossing = {v for node in chain for v in node.inputs if v.node not in members}
    crossing |= {node.output for node in chain if not members.issuperset(node.users)}
    return sum(map(_is_slow, chain)) > sum(map(_is_pairs, crossing))


def _is_slow(node: Node) -> bool:
    if facts(node.op).family in _POINTWISE:
        return any(shape_of(value).rank and not _is_pairs(value) for value in node.inputs)
    return node.op not in ("Reshape", "Shape")


class _Mover:
    def __init__(self, function: Graph) -> None:
        self._function = function
        self._moved: dict[tuple[Value, int], Value] = {}  # By a value, and the rank that it meets.

    def twin(self, node: Node) -> Value:
        """The node's result, computed with the channels first."""
        first, shape = node.inputs[0], shape_of(node.output).as_list()
        attrs, family = {}, facts(node.op).family
        rank = max(len(shape), shape_of(first).rank)
        inputs = [self._first(first, rank)]
        if node.op == "Shape":
            return self._picked(self._like(node, inputs, shape), [*range(1, rank), 0])
        if family in _POINTWISE:
            inputs = [self._first(value, rank) for value in node.inputs]
        elif node.op == "BroadcastTo":
            inputs.append(self._picked(node.inputs[1], [rank - 1, *range(rank - 1)]))
        elif node.op == "Reshape":
            inputs.append(self._add("Shape", inputs[:1], [rank], T=first.dtype, out_type=tf.int32))
            attrs = {"Tshape": tf.int32}
        elif (cut := _channels_cut(node)) is not None:
            inputs += map(self._constant, cut)
            attrs = {"begin_mask": 0, "end_mask": 0, "Index": tf.int32}
        else:
            axes = (np.asarray(constant_of(node.inputs[1])).ravel() + 1) % rank
            inputs.append(self._constant(axes))
            attrs = {"Tidx": tf.int32}
            if 0 in axes and not node.attr("keep_dims"):
                return self._like(node, inputs, shape, **attrs)
        moved = self._like(node, inputs, [shape[-1], *shape[:-1]], **attrs)
        self._moved[node.output, len(shape)] = moved
        return self._transposed(moved, [*range(1, len(shape)), 0])

    def _first(self, value: Value, rank: int) -> Value:
        """With its last axis first, once it is broadcast to `rank` axes."""
        if shape_of(value).rank and (value, rank) not in self._moved:
            longer = value
            while len(shape := shape_of(longer).as_list()) < rank:
                inputs = [longer, self._constant(0)]
                longer = self._add("ExpandDims", inputs, [1, *shape], T=value.dtype)
            self._moved[value, rank] = self._transposed(longer, [rank - 1, *range(rank - 1)])
        return self._moved.get((value, rank), value)

    def _transposed(self, value: Value, order: list[int]) -> Value:
        shape = [shape_of(value)[axis] for axis in order]
        return self._add("Transpose", [value, self._constant(order)], shape, T=value.dtype)

    def _picked(self, sizes: Value, order: list[int]) -> Value:
        inputs = [sizes, self._constant(order), self._constant(0)]
        types = {"Tparams": sizes.dtype, "Tindices": tf.int32, "Taxis": tf.int32}
        return self._add("GatherV2", inputs, [len(order)], **types)

    def _constant(self, numbers: Any) -> Value:
        tensor = tf.make_tensor_proto(numbers, tf.int32)
        return self._add("Const", [], list(np.shape(numbers)), value=tensor, dtype=tf.int32)

    def _like(self, node: Node, inputs: list[Value], shape: list[Any], **attrs: Any) -> Value:
        return self._add(node.op, inputs, shape, **{**node.proto.attr, **attrs})

    def _add(self, op: str, inputs: list[Value], shape: list[Any], **attrs: Any) -> Value:
        attrs["_output_shapes"] = [tf.TensorShape(shape)]
        return self._function.add(op, op, inputs, attrs=attrs).output
