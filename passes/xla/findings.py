"""What the report says about regions."""

from __future__ import annotations

from collections.abc import Sequence

from graphfix.ext import Action, Context, Graph, Node, Severity
from graphfix.ext.analysis import live_nodes, reachable_graphs, source_line, users_node
from graphfix.ext.ir import ARG
from graphfix.ext.targets import Obstacle

from ..checks.dropped import report_compiled
from ..common.compile_time import constant_slots, sources_of
from .legality import DROPPED_BY_XLA


def report_outside(context: Context, node: Node, obstacle: Obstacle, failed: bool) -> None:
    """A node that runs between the regions. `failed`: stock XLA was asked, and could not."""
    if obstacle.code in ("compiled", "unknown-op") or node.op in (
        "Const",
        "Identity",
        "Placeholder",
    ):
        return
    if not obstacle.numeric:
        message = f"{obstacle.reason}, so it runs outside the compiled regions"
        context.record(
            node, obstacle.code, Severity.HARMLESS, Action.PINNED, message, cause=message
        )
        return
    reasons, advice = list(context.declines.get(node, ())), None
    if obstacle.code == "no-kernel" and not node.callees:
        reasons = reasons or [f"no rule in use rewrites {node.op}"]
        advice = f'write the op another way, or add a rule with @graphfix.rule("{node.op}")'
    elif node.callees:
        advice = "pass tune=True, in case XLA does not pay with a loop or cond outside it"
    # Finding a size is no work that a region could have done instead.
    action = Action.REWRITTEN if obstacle.code == "data-dependent-size" else Action.PINNED
    severity = Severity.CRASH if failed or action == Action.PINNED else Severity.HARMLESS
    message = f"{obstacle.reason}, so {node.op} runs outside the compiled regions"
    found = obstacle.code, severity, action, message
    cause = source_line(node), obstacle.reason
    context.record(node, *found, reasons=reasons, advice=advice, cause=cause)


def report_left(context: Context, node: Node, obstacle: Obstacle) -> None:
    """A node of a TF1 graph, in which graphfix makes no regions."""
    if obstacle.numeric:
        severity = Severity.HOST
        reasons = context.declines.get(node) or [f"no rule in use rewrites {node.op}"]
        context.record(node, obstacle.code, severity, Action.LEFT, obstacle.reason, reasons=reasons)


def report_region(context: Context, node: Node, index: int, count: int) -> None:
    message = f"compiled region {index + 1} of {count} starts here"
    context.record(node, "region", Severity.HARMLESS, Action.REWRITTEN, message)


def report_dropped_checks(context: Context, compiled: Graph) -> None:
    for graph in reachable_graphs([compiled]):
        report_compiled(context, live_nodes(graph))
        for node in live_nodes(graph):
            if node.op in DROPPED_BY_XLA:
                advice = "pass validate to run it outside the compiled regions"
                message = f"XLA drops this {node.op}"
                context.record(
                    node, "dropped-assert", Severity.HARMLESS, Action.LEFT, message, advice=advice
                )


def report_padded(context: Context, call: Node) -> None:
    message = "XLA would compile this region for each new shape, so it is padded to buckets"
    context.record(call, "recompiles-per-shape", Severity.RECOMPILE, Action.REWRITTEN, message)


def report_per_shape(context: Context, node: Node, unpadded: str) -> None:
    """`unpadded` says why there are no buckets."""
    _per_shape(context, node, "XLA compiles this region again for each new shape", unpadded)


def report_uncompiled(context: Context, node: Node, reason: str) -> None:
    message = "XLA would compile this part of a loop again for each shape, so it is not used"
    _per_shape(context, node, message, reason)


def _per_shape(context: Context, node: Node, message: str, reason: str) -> None:
    code, advice = "recompiles-per-shape", "pad the inputs to a few fixed shapes"
    context.record(
        node, code, Severity.RECOMPILE, Action.LEFT, message, reasons=[reason], advice=advice
    )


def report_per_value(context: Context, graph: Graph, call: Node | None = None) -> None:
    """Names the sizes in a compiled function that come from data, rather than from shapes."""
    reported: set[Node] = set()
    for node in live_nodes(graph):
        data = sources_of(node.inputs[slot] for slot in constant_slots(node)).data
        for arg in (value.node for value in data if value.node.op == ARG):
            given = arg.output if call is None else call.inputs[graph.args.index(arg)]
            if arg not in reported and sources_of([given]).data:
                reported.add(arg)
                _per_value(context, node, [f"that size comes from {users_node(given.node).name}"])


def _per_value(context: Context, node: Node, reasons: Sequence[str]) -> None:
    context.record(
        node,
        "recompiles-per-value",
        Severity.RECOMPILE,
        Action.LEFT,
        f"XLA compiles again for each value of a size that {node.op} needs constant",
        reasons=reasons,
        advice="take the size from a shape, or round it up to a few fixed values",
    )
