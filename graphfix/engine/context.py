"""What a pass works with: the graph, the target, and ways to edit the one and to report."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from graphfix.analysis.provenance import place_of, users_node
from graphfix.analysis.reachability import (
    device_graphs,
    live_nodes,
    on_host,
    per_graph,
    reachable_graphs,
)
from graphfix.engine.checks import Settings
from graphfix.engine.fragments import Fragment, identity_of, signature_of, trace_fragment
from graphfix.engine.options import Options
from graphfix.engine.splicing import Spliced, splice
from graphfix.errors import Declined
from graphfix.ir.graph import Graph, Module, Node, Value
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.report import Report
from graphfix.targets.names import resolve_target
from graphfix.targets.target import Fallback, Obstacle, Target

_Result = TypeVar("_Result")

_COSTS = (Severity.MEMORY, Severity.SLOW)

# Entered around each attempt, and may decline it. `verify` bisects the rewrites with it.
supervisor: ContextVar[Callable[[Context, Node | None], AbstractContextManager[None]]] = ContextVar(
    "supervisor", default=lambda context, node: nullcontext()
)


@per_graph
def _ops_in(graph: Graph) -> set[str]:
    return {node.op for node in graph.nodes}


@dataclass
class Attempt:
    failure: str | None = None  # Why the block was rolled back, for the user.
    declined: Declined | None = None  # The same, for a pass that reacts to one kind of decline.


class Mend(NamedTuple):
    """A rewrite that has been made, for the passes after it."""

    function: str | None  # None for the main graph.
    severity: Severity


class _Cause(NamedTuple):
    finding: Finding
    followers: list[tuple[str, Sequence[str]]]  # Each node's name, and its dropped checks.


class Context:
    def __init__(
        self,
        module: Module,
        target: Target,
        options: Options,
        report: Report,
        tracing: bool = False,
    ) -> None:
        self.module = module
        self.target = target
        self.options = options
        self.report = report
        # In the trace hook, `module.main` is one loop, and the tape has yet to see it.
        self.tracing = tracing
        # The mean length of the ragged rows in the call that caused the trace, or 0 if unknown.
        self.row_length = 0.0
        self.turning_lengths: set[float] = set()  # Those from which a pass would choose otherwise.
        self.in_compiled_trace = False  # Whether XLA compiles a caller that graphfix does not see.
        self.under_tape = False  # Whether a tape outside will differentiate this compiled function.
        # Applies the rules to these functions ahead of their turn, and says whether any fired.
        self.lower: Callable[[Sequence[Graph]], bool] = lambda graphs: False
        self.acting = ""  # The name of the rule or pass at work.
        self.declines: dict[Node, list[str]] = {}  # For the finding of a node that stays illegal.
        self.mends: list[Mend] = []  # Those in the trace hook included.
        self.replaced_scopes: list[str] = []  # Of the loops that the trace hook rewrote.
        self._causes: dict[Hashable, _Cause] = {}
        self._fragments: dict[object, Fragment] = {}
        self._first_answers: dict[object, Any] = {}

    def once(self, analyse: Callable[[Context], _Result]) -> _Result:
        """`analyse(self)`, as it came out when this was first asked, whatever changed since."""
        if analyse not in self._first_answers:
            self._first_answers[analyse] = analyse(self)
        answer: _Result = self._first_answers[analyse]
        return answer

    def for_xla(self) -> Context:
        """The same rewrite with XLA as its target, for a pass that compiles a few parts."""
        compiling = copy.copy(self)
        compiling.target = resolve_target("xla", deterministic=self.target.deterministic)
        compiling._fragments, compiling._first_answers = {}, {}
        return compiling

    def graphs(self) -> list[Graph]:
        """The graphs to rewrite, callees first."""
        return [self.module.main] if self.tracing else device_graphs(self.module)

    def uncompiled_functions(self) -> list[Graph]:
        """Those of `graphs` that are functions, and may take ops that XLA does not compile."""
        graphs = [] if self.target.compiles or self.in_compiled_trace else self.graphs()
        compiled = set(reachable_graphs(graph for graph in graphs if graph.is_compiled))
        return [graph for graph in graphs if graph.is_function and graph not in compiled]

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The live nodes of these ops, or of any, producers first. Edits on the way are safe."""
        for graph in self.graphs():
            if not ops or not _ops_in(graph).isdisjoint(ops):
                for node in live_nodes(graph):
                    if (not ops or node.op in ops) and node.alive:
                        yield node

    def obstacle(self, node: Node) -> Obstacle | None:
        """Why the node cannot run where it would be placed."""
        obstacle = self.target.obstacle(node)
        if obstacle and self.target.fallback is Fallback.PINNING and on_host(node):
            return obstacle if obstacle.code in ("unknown-op", "missing-op") else None
        return obstacle

    def build(
        self,
        code: Callable[..., Any],
        inputs: Sequence[Value],
        like: Node,
        after: Sequence[Node] | None = None,
        reuse: bool = False,
    ) -> Spliced:
        """Traces `code(*tensors)` and adds it beside `like`, on the same device.

        The new nodes start after the control inputs of `like`, or after `after` if it is given.
        With `reuse`, an equal closure on inputs of equal shapes is not traced again.
        """
        settings = Settings(self.target, self.options.validate)
        key = (identity_of(code), *map(signature_of, inputs)) if reuse else None
        fragment = self._fragments.get(key) or trace_fragment(code, inputs, settings)
        if reuse:
            self._fragments[key] = fragment
        return splice(
            fragment, inputs, like, like.controls if after is None else after, self.acting
        )

    @contextmanager
    def attempt(self, node: Node | None = None) -> Iterator[Attempt]:
        """Rolls the block back, findings included, if it raises. `failure` then says why.

        An exception other than Declined is a bug in the rewrite, and is reported as one.
        """
        attempt, acting = Attempt(), self.acting
        try:
            with self.module.journal.transaction(), supervisor.get()(self, node):
                yield attempt
        except Declined as declined:
            attempt.failure, attempt.declined = str(declined), declined
        except Exception as error:
            if os.environ.get("GRAPHFIX_RAISE"):
                raise
            cause = str(error).strip().partition("\n")[0]
            attempt.failure = f"it raised {type(error).__name__}: {cause}"
            place = f" on {users_node(node).name}" if node else ""
            self.note(f"{acting} was rolled back{place}, because {attempt.failure}")
        finally:
            self.acting = acting

    def record(
        self,
        node: Node,
        code: str,
        severity: Severity,
        action: Action,
        message: str,
        *,
        reasons: Sequence[str] = (),
        advice: str | None = None,
        dropped_checks: Sequence[str] = (),
        cause: Hashable = None,
    ) -> None:
        """Adds a finding at the user's node behind `node`. Call it before that node is replaced.

        In each function, the nodes that share a code and a `cause` get one finding, at the first.
        """
        origin, journal = users_node(node), self.module.journal
        key = self.acting, origin.graph, code, severity, action, cause
        if key in self._causes:
            self._causes[key].followers.append((origin.name, dropped_checks))
            journal.on_rollback(self._causes[key].followers.pop)
            return
        place = place_of(origin)
        is_polish = action == Action.REWRITTEN and severity in _COSTS and self.is_generated(origin)
        finding = Finding(
            code,
            Severity.HARMLESS if is_polish else severity,
            action,
            message,
            node=origin.name,
            op=origin.op,
            function=None if origin.graph is self.module.main else origin.graph.name,
            source=place.source,
            rule=self.acting,
            reasons=tuple(reasons),
            advice=None if is_polish else advice,
            dropped_checks=tuple(dropped_checks),
            layer=place.layer,
            library_source=place.library_source,
        )
        if cause is not None:
            self._causes[key] = _Cause(finding, [])
            journal.on_rollback(lambda: self._causes.pop(key))
        self.report.findings.append(finding)
        journal.on_rollback(self.report.findings.pop)
        if action == Action.REWRITTEN:
            self.mends.append(Mend(finding.function, severity))
            journal.on_rollback(self.mends.pop)

    def is_generated(self, node: Node) -> bool:
        """Whether the trace hook put the node in a loop's place, or it is such a node's gradient.

        The trace has lost its origin, and stock never runs it.
        """
        name = users_node(node).name.rpartition("gradient_tape/")[2]
        return any(map(name.startswith, self.replaced_scopes))

    def name_followers(self) -> None:
        """Once all passes have run, gives each finding the other nodes of its cause."""
        revised = {}
        for finding, followers in self._causes.values():
            names = dict.fromkeys(name for name, _ in followers if name != finding.node)
            checks = (*finding.dropped_checks, *(check for _, own in followers for check in own))
            revised[finding] = dataclasses.replace(
                finding, others=tuple(names), dropped_checks=tuple(dict.fromkeys(checks))
            )
        self.report.revise(revised)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
