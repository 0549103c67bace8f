"""Merges index work that a function repeats, as each layer of a graph network does.

Grappler would do that too, but only after each copy had been given a size and a pad of its own.
"""

from __future__ import annotations

from collections.abc import Hashable

from graphfix.ext import Graph, Node, Value
from graphfix.ext.analysis import live_nodes
from graphfix.ext.gradients import GradientFlow
from graphfix.ext.sizes import FOLDED_TYPES, shape_of

from ..common.compile_time import is_small


def merge_repeats(graph: Graph) -> None:
    named = set(GradientFlow(graph).read_by_custom_gradients())
    firsts: dict[Hashable, Node] = {}
    for node in filter(_is_index_work, live_nodes(graph)):
        first = firsts.setdefault(_identity(node), node)
        if first is not node and not (node.control_users or node in named or graph.must_keep(node)):
            graph.redirect(node.output, first.output)
            graph.prune([node])


def _is_index_work(node: Node) -> bool:
    """A node without inputs is a constant, which costs nothing, or stands for something else."""
    is_pure = bool(node.inputs) and not node.stateful and not node.callees
    return is_pure and len(node.output_dtypes) == 1 and node.output.dtype in FOLDED_TYPES


def _identity(node: Node) -> Hashable:
    inputs = tuple(map(_content, node.inputs))
    return node.op, inputs, _settings(node), str(shape_of(node.output))


def _content(value: Value) -> Hashable:
    return _settings(value.node) if value.node.op == "Const" and is_small(value) else value


def _settings(node: Node) -> Hashable:
    attrs = frozenset((name, attr.SerializeToString()) for name, attr in node.proto.attr.items())
    return attrs, node.device, frozenset(node.controls)
