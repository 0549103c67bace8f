"""Runs the stages over a module: speed up, legalise, place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphfix import _tf_private
from graphfix.analysis.reachability import (
    ancestors,
    device_graphs,
    entry_graphs,
    live_nodes,
    reachable_graphs,
)
from graphfix.engine import progress
from graphfix.engine.context import Context, Mend
from graphfix.engine.lowering import Lowering
from graphfix.engine.options import Options
from graphfix.engine.passes import Pass, Stage
from graphfix.engine.registry import select
from graphfix.errors import StrictError
from graphfix.ir.functions import LOOPS
from graphfix.ir.graph import Graph, Module
from graphfix.report.findings import Action
from graphfix.report.recorder import Sketcher
from graphfix.report.report import Report
from graphfix.targets.names import resolve_target
from graphfix.targets.target import Fallback
from graphfix.targets.xla import live_device_type


class Driver:
    """One rewrite: its options, its target and its report."""

    def __init__(self, options: Options, jit_compile: bool = False) -> None:
        self.options = options
        self.target = resolve_target(options.target, jit_compile, options.deterministic)
        self.row_length = 0.0  # A hint for passes that weigh costs; see Context.
        self.turning_lengths: set[float] = set()
        self.in_compiled_trace = self.under_tape = False  # See Context.
        self.debug_info: Any = None  # Of a SavedModel, which keeps it beside its graph.
        self.selection = select(options)
        self.report = Report(self.target.name, notes=list(self.target.notes))
        self._mends: list[Mend] = []
        self._replaced_scopes: list[str] = []
        self._sketcher = Sketcher(self.report, self.target)

    @property
    def tracing_passes(self) -> list[Pass]:
        return [item for item in self.selection.passes if item.while_tracing]

    @_tf_private.v2_semantics()
    def run(self, module: Module) -> None:
        context = self._start(module)
        passes = self.selection.passes
        context.replaced_scopes = self._replaced_scopes
        with self._sketcher.sketching(module):
            _run_passes(context, (item for item in passes if item.stage < Stage.PLACE))
            progress.step("applying rules")
            # Not earlier: a body that is lowered in order to be vectorised needs plain ops.
            self.target.gaps_run_on_host = self._gaps_run_on_host(module)
            Lowering(context, self.selection.rules).run()
            _run_passes(context, (item for item in passes if item.stage == Stage.PLACE))
            context.name_followers()
        _drop_unused_functions(module)

    @_tf_private.v2_semantics()
    def run_tracing_passes(self, module: Module, on_one_loop: bool) -> None:
        context = self._start(module, on_one_loop)
        known = len(self.report.findings)
        with self._sketcher.sketching(module, is_final=False):
            _run_passes(context, self.tracing_passes)
        found = (f for f in self.report.findings[known:] if f.action == Action.REWRITTEN)
        self._replaced_scopes += [f"{f.node}/" for f in found if f.op in LOOPS]

    def enforce_strict(self) -> None:
        pinned = [finding for finding in self.report.problems if finding.action == Action.PINNED]
        if self.options.strict and pinned:
            first = pinned[0]
            more = f", and so do {len(pinned) - 1} more" if len(pinned) > 1 else ""
            message = f"strict: {first.node} has to stay on the host ({first.message}){more}"
            raise StrictError(message, self.report)

    def _gaps_run_on_host(self, module: Module) -> bool:
        if self.target.fallback is not Fallback.AROUND_REGIONS or self.in_compiled_trace:
            return False
        return live_device_type(module) == "CPU"

    def _start(self, module: Module, on_one_loop: bool = False) -> Context:
        context = Context(module, self.target, self.options, self.report, on_one_loop)
        context.row_length, context.mends = self.row_length, self._mends
        context.turning_lengths = self.turning_lengths
        context.in_compiled_trace, context.under_tape = self.in_compiled_trace, self.under_tape
        context.lower = lambda graphs: Lowering(context, self.selection.rules).run_early(graphs)
        if self.debug_info is not None:
            module.debug_info = self.debug_info
        for graph in [] if on_one_loop else device_graphs(module):
            _forget_dead_nodes(graph)
        return context


def _run_passes(context: Context, passes: Iterable[Pass]) -> None:
    for item in passes:
        context.acting = item.name
        progress.step(f"pass {item.name}")
        with context.attempt():
            item.run(context)


def _forget_dead_nodes(graph: Graph) -> None:
    """Spares passes the consumers that never run. It is no reason to write the graph anew."""
    kept = [node for node in graph.nodes if graph.must_keep(node)]
    needed = ancestors([*live_nodes(graph), *kept])
    changed = graph.changed
    graph.remove_all([node for node in graph.nodes if node not in needed])
    graph.changed = changed


def _drop_unused_functions(module: Module) -> None:
    """Only new ones go: something outside the graph may name any of the others."""
    if any(graph.source is None for graph in module.functions.values()):
        stored = [graph for graph in module.functions.values() if graph.source is not None]
        used = set(reachable_graphs([*entry_graphs(module), *(g for g in stored if g.changed)]))
        for graph in list(module.functions.values()):
            if graph.source is None and graph not in used:
                module.remove_function(graph)
