"""Without `validate`, tells the user which of their ops' checks no longer run."""

from __future__ import annotations

from collections.abc import Iterable

from graphfix.ext import Action, Context, Node, Severity
from graphfix.ext.analysis import called_graphs, live_nodes, reachable_graphs, users_node
from graphfix.ext.building import EMITTED
from graphfix.ext.targets import Quirk, Target

from ..common.compile_time import sources_of
from .kernels import CHECKS, lacks_check


def report_replaced(context: Context, nodes: Iterable[Node]) -> None:
    """`nodes` skip a check. That is graphfix's doing where they stand for another node."""

    def was_checked(node: Node) -> bool:
        target = context.target
        skips = target.has(node.op, Quirk.SKIPS_CHECK)
        return target.compiles or not skips or bool(target.obstacle(node))

    # A rule that leaves a check out by itself has said so.
    named = {(f.node, f.op) for f in context.report.findings if f.dropped_checks}
    replaced = (users_node(node) for node in nodes if node.has_attr(EMITTED))
    unnamed = (node for node in replaced if (node.name, node.op) not in named)
    _report(context, filter(was_checked, unnamed), "the ops that replace {} do not check its input")


def report_compiled(context: Context, nodes: Iterable[Node]) -> None:
    own = (n for n in nodes if lacks_check(context.target, n) and not n.has_attr(EMITTED))
    _report(context, map(users_node, own), "compiled, {} does not check its input")


def dropped_in(target: Target, loop: Node) -> list[str]:
    """The checks in a loop that are lost when the target's kernels do its work in another way."""
    nodes = (node for graph in reachable_graphs(called_graphs(loop)) for node in live_nodes(graph))
    # The loop's own lists are gone with it.
    skipping = (n for n in nodes if target.has(n.op, Quirk.SKIPS_CHECK) and "List" not in n.op)
    return list(dict.fromkeys(filter(None, map(_described, skipping))))


def _report(context: Context, written: Iterable[Node], message: str) -> None:
    for node in dict.fromkeys(written):
        if check := _described(node):
            text = message.format(node.op)
            context.record(
                node,
                "dropped-check",
                Severity.HARMLESS,
                Action.LEFT,
                text,
                dropped_checks=[check],
                cause=text,
            )


def _described(node: Node) -> str | None:
    """The node's check, unless a rewrite made the node or it only does arithmetic on sizes."""
    check = CHECKS.get(node.op)
    if check is None or node.has_attr(EMITTED):
        return None
    # A node that has been replaced no longer has its inputs.
    if node.inputs and not (check.applies(node) and _meets_data(node, check.slot)):
        return None
    return f"{node.op}: {check.requirement}"


def _meets_data(node: Node, slot: int) -> bool:
    if sources_of([node.inputs[slot]]).data:
        return True
    # Constant indices may be out of range too. Among integers, they are how gradients find shapes.
    is_constant = node.inputs[slot].node.op == "Const"
    return is_constant and not all(value.dtype.is_integer for value in node.inputs)
