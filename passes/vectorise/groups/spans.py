"""Chooses the nodes that leave the flat form together. All others stay flat.

A span starts at the nodes that were declined, and ends where its values can be flat again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import tensorflow as tf

from graphfix.ext import Node, Value
from graphfix.ext.analysis import live_nodes
from graphfix.ext.gradients import gradient_flow, is_float
from graphfix.ext.sizes import shape_of

from ..growth import weight_of


@dataclass
class Span:
    nodes: list[Node]  # Producers first.
    inputs: list[Value]
    outputs: list[Value]


def span_of(nodes: Collection[Node], is_seed: Callable[[Node], bool]) -> Span:
    """The seeds among `nodes`, and those of them that a seed depends on."""
    chosen: set[Node] = set()
    for node in reversed(list(nodes)):
        if is_seed(node) or not chosen.isdisjoint(_readers(node.outputs)):
            chosen.add(node)
    ordered = [node for node in nodes if node in chosen]
    graph = ordered[0].graph
    outside = {*live_nodes(graph), *graph.results} - chosen
    read = (value for node in ordered for value in node.inputs if value.node not in chosen)
    made = (value for node in ordered for value in node.outputs)
    outputs = [value for value in made if not outside.isdisjoint(value.users)]
    return Span(ordered, list(dict.fromkeys(read)), outputs)


def leaving(value: Value, tensor: tf.Tensor) -> tf.Tensor:
    """A span's result. A loop would send zeros back where no gradient came, and 0 * inf is NaN."""
    is_idle = is_float(value) and not gradient_flow(value.node.graph).of(value)
    return tf.stop_gradient(tensor) if is_idle else tensor


def _readers(values: Iterable[Value]) -> Iterable[Node]:
    return (user for value in values for user in value.users)


def cannot_be_flat(value: Value, heavy: float) -> bool:
    """Whether more than one of its sizes may differ by row, or it weighs at least `heavy`."""
    shape = shape_of(value)
    if shape.rank is None or value.dtype == tf.variant or value.node.op == "BroadcastGradientArgs":
        return True
    return shape.as_list().count(None) > 1 or weight_of(value) >= heavy
