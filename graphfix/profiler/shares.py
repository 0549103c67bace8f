"""Which finding each op of a stock step belongs to."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from graphfix.analysis.derivatives import is_gradient_of
from graphfix.analysis.reachability import called_graphs, device_graphs, live_nodes
from graphfix.ir.functions import LOOPS
from graphfix.ir.graph import Graph, Module, Node
from graphfix.profiler.op_times import Op
from graphfix.report.findings import Action, Finding

_INLINED = re.compile(r"^(body|cond|then|else|branch\d+)/_\d+/")
_OPS_NAMED = 3
NOTABLE = 0.05  # A smaller share of a step is not worth anyone's work.


def shares(
    findings: Sequence[Finding], stock: Module, rewritten: Module | None, times: Counter[Op]
) -> tuple[dict[Finding, float], dict[str, float]]:
    """Each finding's share of the time, and those of the costliest ops that belong to none.

    A finding has its own nodes and, if `rewritten` is given, the nearest of those that it lacks.
    """
    owners = _named(findings, stock)
    if rewritten is not None:
        _spread(owners, rewritten)
    total, own, rest = sum(times.values()) or 1, Counter[Finding](), Counter[str]()
    for op, duration in times.items():
        owner = next((owners[n] for n in _path(stock.main, op.name) if n in owners), None)
        if owner is None:
            rest[op.kind.removeprefix("_Mkl").removeprefix("Native").lstrip("_")] += duration
        else:
            own[owner] += duration
    costliest = {op: n / total for op, n in rest.most_common(_OPS_NAMED) if n / total >= NOTABLE}
    return {finding: own[finding] / total for finding in findings}, costliest


def _nodes(module: Module) -> list[Node]:
    return [node for graph in device_graphs(module) for node in live_nodes(graph)]


def _named(findings: Sequence[Finding], stock: Module) -> dict[Node, Finding]:
    """By name alone, because functions are numbered anew in each trace and by each load."""
    nodes, by_name = _nodes(stock), dict[str, list[Node]]()
    for node in nodes:
        by_name.setdefault(node.name, []).append(node)
    loops, owners = [node for node in nodes if node.op in LOOPS], dict[Node, Finding]()
    for finding in findings:
        is_loop = finding.op in LOOPS  # A tape may make it stateful.
        first = [
            node
            for node in by_name.get(finding.node, ())
            if node.op == finding.op or (is_loop and node.op in LOOPS)
        ]
        twins = [b for b in loops for node in first if is_loop and is_gradient_of(b, node)]
        others = [node for name in finding.others for node in by_name.get(name, ())]
        for node in (*first, *twins, *others):
            owners.setdefault(node, finding)
    return owners


def _spread(owners: dict[Node, Finding], rewritten: Module) -> None:
    """From each rewritten node, breadth first, over the nodes that went with it."""
    kept = {(tail, node.op) for node in _nodes(rewritten) for tail in _tails(node.name)}
    queue = deque(node for node, found in owners.items() if found.action == Action.REWRITTEN)
    while queue:
        node = queue.popleft()
        for other in (*(value.node for value in node.inputs), *node.users):
            is_gone = other.inputs and other.outputs and (other.name, other.op) not in kept
            if is_gone and other not in owners:
                owners[other] = owners[node]
                queue.append(other)


def _tails(name: str) -> Iterator[str]:
    """A node that was inlined has its caller's name before its own."""
    while name:
        yield name
        name = name.partition("/")[2]


def _path(graph: Graph, name: str) -> list[Node]:
    """The node that the runtime calls `name`, and then the loops and calls that it is in."""
    prefix = name
    while prefix:
        node = graph.get(prefix)
        if node is not None and prefix == name:
            return [node]
        if node is not None and node.callees:
            inner = _INLINED.sub("", name[len(prefix) + 1 :])
            paths = (_path(callee, inner) for callee in called_graphs(node))
            return [*next(filter(None, paths), []), node]
        prefix = prefix.rpartition("/")[0]
    return []
