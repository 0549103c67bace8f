"""Which nodes do more than compute their outputs."""

from __future__ import annotations

from graphfix.analysis.reachability import called_graphs, live_nodes, reachable_graphs
from graphfix.ir.functions import CONDS
from graphfix.ir.graph import Node
from graphfix.ops.record import Family
from graphfix.ops.table import facts

CACHE = "_graphfix_cache"  # On a stateful op whose state changes no result, only the speed.


def changes_state(node: Node) -> bool:
    """An effect other than drawing random numbers, whose order nobody can see."""
    is_sampler = node.op.startswith("Random") and "Queue" not in node.op
    is_unseen = is_sampler or facts(node.op).family is Family.RANDOM or node.has_attr(CACHE)
    return node.has_effect and not is_unseen


def nodes_within(node: Node) -> list[Node]:
    """The node, and all that runs in the functions that it calls."""
    return [
        node,
        *(n for graph in reachable_graphs(called_graphs(node)) for n in live_nodes(graph)),
    ]


def effects_within(node: Node) -> list[Node]:
    """A call, cond or loop is stateful if it only reads a variable. These are the real effects."""
    return [inner for inner in nodes_within(node) if inner.has_effect and not inner.callees]


def is_check(node: Node) -> bool:
    """An Assert, or the cond that `tf.debugging` puts around one."""
    if node.op not in CONDS:
        return node.op == "Assert"
    ops = {inner.op for branch in called_graphs(node) for inner in branch.nodes}
    is_guard = "Assert" in ops and ops <= {"Assert", "Const", "Identity", "NoOp"}
    return is_guard and all(user.op == "Identity" and not user.uses for user in node.users)
