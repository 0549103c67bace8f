"""Applies rules to nodes, and again to the nodes that they emit, until all can run."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphfix.analysis.housekeeping import housekeeping
from graphfix.analysis.reachability import live_nodes
from graphfix.analysis.shapes import shapes_of
from graphfix.engine.checks import Settings
from graphfix.engine.context import Context
from graphfix.engine.fragments import Fragment, signature_of, trace_fragment
from graphfix.engine.registry import user_rules
from graphfix.engine.rules import Match, Rule
from graphfix.engine.splicing import replace, splice
from graphfix.engine.substitution import Substitution
from graphfix.errors import Declined
from graphfix.ir import ops
from graphfix.ir.graph import Graph, Node
from graphfix.report.findings import Action, Severity
from graphfix.targets.converter import FAULT, UNTRIED
from graphfix.targets.target import Obstacle

_MAX_CHAIN = 8


class Lowering:
    def __init__(self, context: Context, rules: dict[str, list[Rule]]) -> None:
        self._context = context
        self._rules = rules
        self._substitution = Substitution(context)
        self._traces: dict[Hashable, Fragment | Exception] = {}

    def run(self) -> None:
        self._substitution.check_kernels()
        wanted = [*self._substitution.stock_ops, *self._rules]
        for node in self._context.nodes(*wanted) if wanted else ():
            self._lower(node, ())
        self._substitution.name_libraries()

    def run_early(self, graphs: Sequence[Graph]) -> bool:
        """Whether any node was lowered. One that no rule takes is tried again in its turn."""
        context, declines = self._context, self._context.declines
        substituted = self._substitution.stock_ops
        nodes = (node for graph in graphs for node in live_nodes(graph))
        wanted = [node for node in nodes if node.op in self._rules and node.op not in substituted]
        context.declines = {}
        try:
            lowered = [self._lower(node, ()) is not None for node in wanted if node.alive]
        finally:
            context.declines = declines
        return any(lowered)

    @cached_property
    def _housekeeping(self) -> set[Node]:
        return housekeeping(self._context.graphs())

    def _lower(self, node: Node, chain: tuple[Rule, ...]) -> list[str] | None:
        """Returns the checks that were dropped, or None if no rule applied."""
        context = self._context
        if self._substitution.apply(node):
            return []
        obstacle = context.obstacle(node)
        for rule in self._rules.get(node.op, ()):
            if rule.for_converters and not context.target.converts:
                continue
            if not _applies(rule, obstacle, chain):
                continue
            acting, context.acting = context.acting, rule.name
            with context.attempt(node) as attempt:
                dropped = self._apply(rule, node, obstacle, chain)
            context.acting = acting
            if attempt.failure is None:
                return dropped
            context.declines.setdefault(node, []).append(f"{rule.name} declined: {attempt.failure}")
        return None

    def _apply(
        self, rule: Rule, node: Node, obstacle: Obstacle | None, chain: tuple[Rule, ...]
    ) -> list[str]:
        context = self._context
        if node.has_attr("_gradient_op_type"):
            raise Declined("the node has a custom gradient")
        if len(chain) == _MAX_CHAIN:
            raise Declined("the rules keep replacing each other's ops")
        runs_once = node in self._housekeeping
        spliced = splice(self._fragment(rule, node), node.inputs, node, node.controls, rule.name)
        dropped = list(spliced.dropped_checks)
        inner = [node for function in spliced.functions for node in live_nodes(function)]
        # Holds the outputs while their producers are lowered in turn.
        holder = node.graph.add("_Hold", f"{node.name}/hold", spliced.outputs, spliced.effects)
        for emitted in (*inner, *spliced.nodes):
            if emitted.alive:
                dropped += self._lower_emitted(emitted, (*chain, rule))
        outputs, effects = holder.inputs, holder.controls
        node.graph.remove(holder)
        if not chain:
            severity, code, message = _complaint(node, obstacle)
            if runs_once and severity != Severity.CRASH:
                severity = Severity.HARMLESS
            checks = list(dict.fromkeys(dropped))
            context.record(node, code, severity, Action.REWRITTEN, message, dropped_checks=checks)
        replace(node, outputs, effects)
        return dropped

    def _lower_emitted(self, node: Node, chain: tuple[Rule, ...]) -> list[str]:
        dropped = self._lower(node, chain)
        obstacle = self._context.obstacle(node) if dropped is None else None
        if obstacle is None or obstacle.code == FAULT:
            return dropped or []
        if obstacle.numeric or obstacle.code == "missing-op":
            declines = self._context.declines.pop(node, [])
            raise Declined("; ".join([f"it needs {node.op}, and {obstacle.reason}", *declines]))
        return []

    def _fragment(self, rule: Rule, node: Node) -> Fragment:
        attrs = tuple(
            (name, node.proto.attr[name].SerializeToString(deterministic=True))
            for name in sorted(node.proto.attr)
            if not name.startswith("_")
        )
        key = rule, node.op, attrs, tuple(map(signature_of, node.inputs)), str(shapes_of(node))
        if key not in self._traces:
            try:
                self._traces[key] = self._trace(rule, node)
            except Exception as error:
                self._traces[key] = error
        traced = self._traces[key]
        if isinstance(traced, Exception):
            raise traced
        return traced

    def _trace(self, rule: Rule, node: Node) -> Fragment:
        target, validate = self._context.target, self._context.options.validate

        def code(*inputs: tf.Tensor) -> list[tf.Tensor]:
            returned = rule.function(Match(node, target, validate), *_grouped(node, inputs))
            outputs = [] if returned is None else tf.nest.flatten(returned)
            return _as_outputs_of(node, [tf.convert_to_tensor(output) for output in outputs])

        return trace_fragment(code, node.inputs, Settings(target, validate))


def _applies(rule: Rule, obstacle: Obstacle | None, chain: tuple[Rule, ...]) -> bool:
    if obstacle is None:
        return rule.always and rule not in chain
    if obstacle.code == FAULT:
        return (rule.for_converters or rule.always) and rule not in chain
    # No lowering helps an op on strings, but the user's own rule may know better.
    return obstacle.numeric or obstacle.code == "unknown-op" or rule.name in user_rules


def _complaint(node: Node, obstacle: Obstacle | None) -> tuple[Severity, str, str]:
    if obstacle is None:
        return Severity.SLOW, "slow-op", f"{node.op} has a faster form"
    if obstacle.code in (FAULT, UNTRIED):
        return Severity.HARMLESS, obstacle.code, obstacle.reason
    return Severity.CRASH if obstacle.crashes else Severity.HOST, obstacle.code, obstacle.reason


def _grouped(node: Node, inputs: Sequence[tf.Tensor]) -> list[Any]:
    """One item per argument of the op: a tensor, or a list where the op takes a list."""
    if node.op_def is None:
        return list(inputs)
    pending, grouped = iter(inputs), []
    for arg in node.op_def.input_arg:
        tensors = [next(pending) for _ in ops.expand_args([arg], node.proto) or ()]
        grouped.append(tensors if arg.number_attr or arg.type_list_attr else tensors[0])
    return grouped


def _as_outputs_of(node: Node, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if node.op_def is None:
        if node.graph.is_function and len(outputs) > 1:
            raise Declined("the order of an unknown op's outputs is not recorded in a function")
        if any(user.inputs[slot].index >= len(outputs) for user, slot in node.uses):
            raise TypeError(f"the rule returned too few outputs for {node.op}")
        return outputs
    got = [output.dtype.name for output in outputs]
    wanted = [dtype.name for dtype in node.output_dtypes]
    if got != wanted:
        raise TypeError(f"the rule returned {got}, but {node.op} gives {wanted}")
    for output, shape in zip(outputs, shapes_of(node), strict=True):
        if output.shape.num_elements() == 0 and not output.shape.is_compatible_with(shape):
            raise Declined(f"the graph states the shape {shape} for an empty {output.shape}")
        output.set_shape(shape)
    return outputs
