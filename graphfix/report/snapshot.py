"""A module at one moment, and small pictures cut from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from graphfix import _tf_private
from graphfix.analysis.provenance import users_node
from graphfix.ir import ops
from graphfix.ir.graph import ARG, RESULT, Graph, Module, Node, Value
from graphfix.report.sketches import Box, Edge, Sketch, Where
from graphfix.targets.target import Fallback, Target

_MAX_SUBJECTS = 12  # The middle of a longer replacement is folded into a box for each device.
_FEW_SUBJECTS = 3  # Among more, the work on indices and sizes is folded too.
_MAX_NEIGHBOURS = 8
_MAX_DEGREE = 100  # Edges looked at for one node, which may be next to thousands of findings.
_ROLES = {ARG: "argument", RESULT: "result"}

Key = tuple[str | None, str]  # A finding's function and node.


class _Wiring(NamedTuple):
    proto: Any
    inputs: tuple[Value, ...]
    controls: tuple[Node, ...]


def _is_plumbing(node: Node) -> bool:
    """Whether the node gives only indices, sizes or masks, or checks them."""
    is_index = (d is not None and (d.is_integer or d.is_bool) for d in node.output_dtypes)
    return node.op in ("Assert", "NoOp") or (bool(node.outputs) and all(is_index))


class Snapshot:
    """The graphs at one moment. Edits replace these fields of a node, so references will do."""

    def __init__(self, module: Module, graphs: Iterable[Graph], target: Target) -> None:
        self._main, self._target = module.main, target
        self._attrs = {graph: graph.attrs for graph in graphs}
        self._known_places: dict[Node, Where] = {}
        self._known_sources: dict[Node, dict[Node, bool]] = {}
        self.wiring = {
            node: _Wiring(node.proto, node.inputs, node.controls)
            for graph in self._attrs
            for node in (*graph.args, *graph.nodes, *graph.results)
        }

    def key(self, node: Node) -> Key:
        return None if node.graph is self._main else node.graph.name, node.name

    def by_origin(self, wanted: Iterable[Key]) -> dict[Key, list[Node]]:
        """The nodes that stand for each of these nodes of the user's."""
        nodes: dict[Key, list[Node]] = {key: [] for key in wanted}
        for node, wiring in self.wiring.items():
            own = nodes.get(self.key(users_node(node)))
            is_detail = node.origin is not None and wiring.proto.op in ("Const", ARG)
            if own is not None and wiring.proto.op != RESULT and not is_detail:
                own.append(node)
        return nodes

    def named_after(self, scope: str) -> list[Node]:
        """The forward nodes of a replacement that went through a trace, and so has no origin."""
        return [
            node
            for node, wiring in self.wiring.items()
            if scope in node.name and "gradient" not in node.name.partition(scope)[0]
            if wiring.proto.op != "Const"
        ]

    def where(self, node: Node) -> Where:
        if node not in self._known_places:
            self._known_places[node] = Where.DEVICE if self._is_on_device(node) else Where.HOST
        return self._known_places[node]

    def _is_on_device(self, node: Node) -> bool:
        proto, way = self.wiring[node].proto, self._target.fallback
        if way is Fallback.AROUND_REGIONS:
            return _tf_private.asks_for_xla(proto.attr) or node.graph in self._compiled
        if way is Fallback.HOST_BLOCKS:
            in_cluster = "_tpu_replicate" in proto.attr or node.graph not in self._with_clusters
            return in_cluster and "_xla_outside_compilation" not in proto.attr
        if way is Fallback.NONE or "CPU" in proto.device.upper():
            return False
        has_kernels = proto.op not in _ROLES and ops.registered_op(proto.op) is not None
        return not has_kernels or self._target.kernel_obstacle(proto) is None

    def around(self, nodes: Sequence[Node]) -> list[Node]:
        """The neighbours by data, producers and consumers in turn. Constants are left out."""
        inputs = [v.node for node in nodes for v in self.wiring[node].inputs[:_MAX_DEGREE]]
        users = [user for node in nodes for user in self._users.get(node, ())[:_MAX_DEGREE]]
        inside = set(nodes)
        sides = [
            [n for n in dict.fromkeys(side) if n not in inside and self._is_drawn(n)]
            for side in (inputs, users)
        ]
        turns = [pair for side in sides for pair in enumerate(side)]
        turns.sort(key=lambda pair: (self.wiring[pair[1]].proto.op in _ROLES, pair[0]))
        return list(dict.fromkeys(node for _, node in turns))

    def sketch(
        self, subjects: Sequence[Node], where: Callable[[Node], Where], others: Sequence[Node] = ()
    ) -> Sketch:
        near = list(others or self.around(subjects))
        shown = near[:_MAX_NEIGHBOURS]
        if len(subjects) == 1:
            further = (n for n in self.around([*subjects, *shown]) if n not in near)
            shown = [*shown, *further][:_MAX_NEIGHBOURS]
        folds: dict[tuple[Where, bool], list[Node]] = {}
        own = []
        for node in subjects:
            if len(subjects) > _FEW_SUBJECTS and _is_plumbing(node):
                folds.setdefault((where(node), True), []).append(node)
            else:
                own.append(node)
        half = _MAX_SUBJECTS // 2
        if len(own) > _MAX_SUBJECTS + 1:
            for node in own[half:-half]:
                folds.setdefault((where(node), False), []).append(node)
            own = [*own[:half], *own[-half:]]
        groups = [*([node] for node in own), *folds.values(), *([node] for node in shown)]
        boxes = [
            Box(*self._label(group), where(group[0]), index < len(groups) - len(shown))
            for index, group in enumerate(groups)
        ]
        return Sketch(tuple(boxes), self._edges(groups), len(near) > _MAX_NEIGHBOURS)

    def _label(self, group: Sequence[Node]) -> tuple[str, str]:
        names = [self.wiring[node].proto.op for node in group]
        if len(group) > 1:
            kind = "index ops" if all(map(_is_plumbing, group)) else "more nodes"
            return f"{len(group)} {kind}", ", ".join(op for op, _ in Counter(names).most_common(2))
        return _ROLES.get(names[0], names[0]), group[0].name

    def _edges(self, groups: Sequence[Sequence[Node]]) -> tuple[Edge, ...]:
        positions = {node: index for index, group in enumerate(groups) for node in group}
        is_control: dict[tuple[int, int], bool] = {}
        for node, target in positions.items():
            sources = self._sources(node)
            for source in sources.keys() & positions.keys():
                if positions[source] != target:
                    pair = positions[source], target
                    is_control[pair] = is_control.get(pair, True) and sources[source]
        return tuple(Edge(*pair, waits) for pair, waits in sorted(is_control.items()))

    def _sources(self, node: Node) -> dict[Node, bool]:
        """Each predecessor, and whether the node only waits for it."""
        if node not in self._known_sources:
            _, inputs, controls = self.wiring[node]
            read = {value.node: False for value in inputs}
            self._known_sources[node] = {**dict.fromkeys(controls, True), **read}
        return self._known_sources[node]

    def _is_drawn(self, node: Node) -> bool:
        return node in self.wiring and self.wiring[node].proto.op != "Const"

    @cached_property
    def _with_clusters(self) -> set[Graph]:
        return {n.graph for n, w in self.wiring.items() if "_tpu_replicate" in w.proto.attr}

    @cached_property
    def _users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {}
        for node, wiring in self.wiring.items():
            for value in wiring.inputs:
                users.setdefault(value.node, []).append(node)
        return users

    @cached_property
    def _compiled(self) -> set[Graph]:
        """The functions that XLA compiles, and those that they call."""
        names = {graph.name: graph for graph in self._attrs}
        callees: dict[Graph, list[Graph]] = {}
        for node, wiring in self.wiring.items():
            called = (reference.name for reference in ops.function_references(wiring.proto))
            callees.setdefault(node.graph, []).extend(names[n] for n in called if n in names)
        found = [graph for graph, attrs in self._attrs.items() if _tf_private.asks_for_xla(attrs)]
        for graph in found:
            found += callees.pop(graph, ())
        return set(found)
