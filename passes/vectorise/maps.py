"""Replaces a map over rows by the same work on all rows at once."""

from __future__ import annotations

from graphfix.ext import Action, Context, Declined, Node, Pass, Severity, Stage, replace
from graphfix.ext.analysis import called_graphs, live_nodes, reachable_graphs, source_line
from graphfix.ext.building import Spliced, is_traced_in_a_loop
from graphfix.ext.ir import LOOPS
from graphfix.ext.targets import Fallback

from ..checks.dropped import dropped_in
from ..lower.ragged.repeat import make_repeats_linear
from .advice import way_out
from .custom_gradients import drop_unusable_gradients
from .decompositions import decompose
from .flatten import FlatMap
from .groups.detours import Detours
from .idle import NeedsGuard
from .lifting.partition import Policy
from .lifting.pieces import STEPS_AT_ONCE
from .pairs import flatten_pairs
from .recognise import Differentiated, NotAMap, recognise
from .round_trips import cancel_round_trips
from .twins import separate_twins

_ONE_AT_A_TIME = "a loop works on one row at a time"


class Vectorise(Pass):
    """Runs the body of a map_fn, or of a loop written like one, on all rows at once."""

    name = "vectorise"
    stage = Stage.SPEED_UP
    order = 10
    while_tracing = True

    def run(self, context: Context) -> None:
        for graph in context.graphs():
            if any(node.op in LOOPS for node in graph.nodes):
                for node in live_nodes(graph):
                    if node.op in LOOPS and node.alive:
                        # So that it sees the rows of a map before it, and not their packing.
                        cancel_round_trips(context, graph)
                        _vectorise(context, node)
            cancel_round_trips(context, graph)


def _vectorise(context: Context, node: Node) -> None:
    with context.attempt(node) as attempt:
        _flatten(context, node)
    if attempt.failure is None:
        return
    reason = attempt.failure
    if isinstance(attempt.declined, Differentiated):
        with context.attempt(node) as pair:
            backward = separate_twins(context, attempt.declined.loop)
            _flatten(context, node)
            if backward is not None:
                _flatten(context, backward)
        if pair.failure is None:
            return
        reason += f", and {pair.failure}"
    else:
        # An op that has no form for all rows may be rewritten or lowered to ops that have one.
        for singly in (False, True):
            with context.attempt(node) as again:
                _simplify(context, node, singly, reason)
                _flatten(context, node, singly)
            if again.failure is None:
                return
    if not _is_reported(context, node):
        _report_loop(context, node, reason, way_out(attempt.declined))


def _simplify(context: Context, node: Node, singly: bool, reason: str) -> None:
    """Declines if another try would meet the same body as the first."""
    edited = flatten_pairs(context, node.callee("body"))
    edited |= decompose(context, reachable_graphs([node.callee("body")]))
    edited |= singly or context.lower(reachable_graphs(called_graphs(node)))
    edited |= drop_unusable_gradients(context, reachable_graphs(called_graphs(node)))
    if not edited:
        raise Declined(reason)


def _flatten(context: Context, node: Node, singly: bool = False) -> None:
    try:
        loop = recognise(node)
    except NotAMap:
        return
    for function in reachable_graphs(called_graphs(node)) if context.tracing else ():
        cancel_round_trips(context, function)
    make_repeats_linear(context, node.callee("body"))
    budget = context.options.memory_budget * 2**20 / STEPS_AT_ONCE
    detours = Detours(budget, node.callee("body") if singly else None)
    may_vary = _may_vary_in_size(context, node)
    policy = Policy(detour=detours if may_vary else None)
    policy.uses_host_ops = may_vary and context.target.is_host and not _is_nested(context, node)
    flat = FlatMap(context, loop, policy)
    if singly and context.target.compiles and not flat.has_variants:
        raise Declined("XLA may compile the loop whole, and no loop of varying pieces")
    built = _build(context, flat, node)
    outputs = list(node.inputs)
    for slot, value in zip(flat.slots, built.outputs, strict=True):
        outputs[slot] = value
    on_host = flat.has_variants and not context.target.is_host
    unchecked = [] if context.options.validate else dropped_in(context.target, node)
    context.record(
        node,
        "row-loop",
        Severity.HOST if on_host else Severity.SLOW,
        Action.REWRITTEN,
        _ONE_AT_A_TIME,
        dropped_checks=[*built.dropped_checks, *unchecked],
    )
    for looped, blocked in detours.looped.items():
        reason = f"{blocked}. The rest of the map's body is batched"
        _report_loop(context, looped, reason, way_out(blocked))
    replace(node, outputs, built.effects)


def _may_vary_in_size(context: Context, node: Node) -> bool:
    """Whether the steps of a new loop may differ in shape, which a compiled loop's cannot."""
    if context.target.compiles:
        return context.target.fallback is Fallback.AROUND_REGIONS and not context.in_compiled_trace
    compiled = reachable_graphs(graph for graph in context.graphs() if graph.is_compiled)
    return not context.in_compiled_trace and node.graph not in compiled


def _is_nested(context: Context, node: Node) -> bool:
    """Whether a loop around this one may be vectorised next, and with it all that is emitted."""
    if context.tracing:
        return is_traced_in_a_loop()
    loops = (n for graph in context.graphs() for n in graph.nodes if n.op in LOOPS)
    return node.graph in reachable_graphs(loop.callee("body") for loop in loops)


def _build(context: Context, flat: FlatMap, node: Node) -> Spliced:
    while True:
        try:
            return context.build(flat.code, flat.inputs, like=node)
        except NeedsGuard as needed:
            flat.policy.guards.add(needed.function)


def _report_loop(context: Context, node: Node, reason: str, advice: str | None) -> None:
    context.record(
        node,
        "row-loop",
        Severity.SLOW,
        Action.LEFT,
        _ONE_AT_A_TIME,
        reasons=[reason],
        advice=advice,
    )


def _is_reported(context: Context, node: Node) -> bool:
    """The trace hook has met this loop before, when the real reason could still be seen."""
    place = node.name, source_line(node)
    return any(
        (finding.node, finding.source) == place and finding.code == "row-loop" and finding.reasons
        for finding in context.report.findings
    )
