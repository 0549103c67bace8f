"""Notes the neighbourhood of each finding, as it was and as the rewrite left it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphfix.analysis.reachability import device_graphs
from graphfix.ir.graph import Module, Node
from graphfix.report.findings import Action, Finding, Findings, Severity
from graphfix.report.sketches import Change, Where
from graphfix.report.snapshot import Key, Snapshot
from graphfix.targets.target import Target


class Sketcher:
    def __init__(self, report: Findings, target: Target) -> None:
        self._report, self._target = report, target
        self._provisional: list[Finding] = []  # Of rewrites in a trace that has yet to end.

    @contextmanager
    def sketching(self, module: Module, is_final: bool = True) -> Iterator[None]:
        """Gives the report a Change for each finding that the block adds."""
        start = len(self._report.findings)
        graphs = dict.fromkeys([module.main, *module.functions.values()])
        before = Snapshot(module, graphs, self._target)
        yield
        findings = self._report.findings[start:]
        if not findings and not (is_final and self._provisional):
            return
        after = Snapshot(module, device_graphs(module), self._target)
        self._report.changes.update(_changes(findings, before, after))
        if is_final:
            self._finish(after)
        else:
            self._provisional += [f for f in findings if f.action == Action.REWRITTEN]

    def _finish(self, final: Snapshot) -> None:
        """Later passes take away the packing that a loop's replacement has at first."""
        changes = self._report.changes
        while self._provisional:
            finding = self._provisional.pop()
            nodes = final.named_after(f"{finding.node}/{finding.rule}/")
            # Loops in two functions may have one name, and then neither can be told apart.
            if len({node.graph for node in nodes}) == 1:
                changes[finding] = Change(changes[finding].before, final.sketch(nodes, final.where))


def _changes(
    findings: Sequence[Finding], before: Snapshot, after: Snapshot
) -> dict[Finding, Change]:
    found: dict[Key, list[Finding]] = {}
    for finding in findings:
        found.setdefault((finding.function, finding.node), []).append(finding)

    def where_before(node: Node) -> Where:
        severities = {finding.severity for finding in found.get(before.key(node), ())}
        if Severity.CRASH in severities:
            return Where.NOWHERE
        return Where.HOST if Severity.HOST in severities else before.where(node)

    def where_after(node: Node) -> Where:
        own = found.get(after.key(node), ())
        fails = any((f.severity, f.action) == (Severity.CRASH, Action.LEFT) for f in own)
        return Where.NOWHERE if fails else after.where(node)

    old, new = before.by_origin(found), after.by_origin(found)
    changes = {}
    for key, own in found.items():
        # Where nothing took a node's place, its neighbours show the gap.
        gap = [] if new[key] else [n for n in before.around(old[key]) if n in after.wiring]
        change = Change(
            before.sketch(old[key], where_before), after.sketch(new[key], where_after, gap)
        )
        changes.update(dict.fromkeys(own, change))
    return changes
