"""What a converter will refuse. It has no host to fall back on, so the report can only say so."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Action, Context, Graph, Node, Pass, Severity, Stage
from graphfix.ext.analysis import housekeeping, is_check, live_nodes, users_node
from graphfix.ext.ir import ARG
from graphfix.ext.targets import FAULT


class Refusals(Pass):
    """Names the nodes that will not convert."""

    name = "refusals"
    stage = Stage.PLACE
    order = 90

    def run(self, context: Context) -> None:
        if not context.target.converts:
            return
        graphs, target = context.graphs(), context.target.name
        idle = housekeeping(graphs)
        named: set[tuple[Node, str]] = set()
        for node in (node for graph in graphs for node in _converted(graph) if node not in idle):
            obstacle = context.obstacle(node)
            if obstacle is None or node.op_def is None or (users_node(node), node.op) in named:
                continue
            named.add((users_node(node), node.op))
            if obstacle.code == FAULT:
                context.note(obstacle.reason)
                continue
            way_out = "use other ops here" if obstacle.numeric else "do this before the model"
            context.record(
                node,
                obstacle.code,
                Severity.CRASH if obstacle.crashes else Severity.HARMLESS,
                Action.LEFT,
                obstacle.reason,
                reasons=context.declines.get(node, ()),
                advice=f"{way_out}, or convert a signature without it"
                if obstacle.crashes
                else None,
            )
        if any(node.op == "Assert" for graph in graphs for node in live_nodes(graph)):
            context.note(f"the converter to {target} drops each Assert, so check the inputs first")


def _converted(graph: Graph) -> list[Node]:
    """The nodes that a converter keeps: not those that only feed a check, and not constant ones."""
    nodes = live_nodes(graph)
    needed = {value.node for result in graph.results for value in result.inputs}
    for node in reversed(nodes):
        is_root = node.has_effect if graph.is_function else not node.uses
        if node in needed or (is_root and not is_check(node)):
            needed.update([node, *(value.node for value in node.inputs)])
    constant: set[Node] = set()
    for node in nodes:
        is_source = node.op == ARG or node.stateful or (not node.inputs and node.op != "Const")
        is_list = tf.variant in node.output_dtypes
        if not is_source and not is_list and all(value.node in constant for value in node.inputs):
            constant.add(node)
    return [node for node in nodes if node in needed and node not in constant]
