"""Decides which nodes of a function share a region.

Each node gets a time. Odd times are regions, and even times are the stretches around them. A node
takes the earliest time that it can, which makes the number of regions the least possible.

Padding works out all of a region's shapes before the region starts. A schedule that counts on that
leaves in a region the integer ops that need only those shapes, whatever they are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

import tensorflow as tf

from graphfix.ext import Graph, Node, Value, source_of
from graphfix.ext.analysis import called_graphs, changes_state, is_check, live_nodes
from graphfix.ext.building import GUARDS_SIZE, allocated_sizes
from graphfix.ext.gradients import GradientFlow, is_float
from graphfix.ext.ir import ARG, CALLS, CASES, CONDS, EFFECT, RESULT
from graphfix.ext.sizes import shape_of
from graphfix.ext.targets import UNCOMPILED, Obstacle

from ..common.compile_time import SHAPE_OPS, SIZED_BY_DATA, folds, have_static_shapes, sources_of
from ..common.exact import is_rounded_quotient
from ..masked.interpreter import suits_host
from ..masked.rules import RULES
from .collectives import peer_groups
from .legality import Legality

_PLUMBING = SHAPE_OPS | {"Const", "Identity", "IdentityN", "NoOp", "StopGradient"}
# These move or compare floats. Like integer arithmetic, they are not worth a region of their own.
_LIGHT = _PLUMBING | set(
    """AssignVariableOp BroadcastTo Cast ConcatV2 EnsureShape Equal ExpandDims Fill GatherNd
    GatherV2 Greater GreaterEqual Less LessEqual NotEqual OnesLike Pack PlaceholderWithDefault Range
    ReadVariableOp Reshape ResourceGather Select SelectV2 Slice Squeeze StridedSlice Tile Unpack
    ZerosLike""".split()
)


def computes(node: Node) -> bool:
    """Whether the node is one of those that regions exist for."""
    if node.callees:
        return any(computes(inner) for callee in called_graphs(node) for inner in callee.nodes)
    return node.op not in _LIGHT and any(map(is_float, (*node.inputs, *node.outputs)))


class Schedule:
    def __init__(
        self,
        graph: Graph,
        legality: Legality,
        on_device: Callable[[Node, str], Obstacle | None],
        asked: bool,
        padded: bool,
        must_pad: bool = False,
    ) -> None:
        self.graph = graph
        self.flow = GradientFlow(graph)
        self.obstacles: dict[Node, Obstacle] = {}  # What the user is told of.
        self.time: dict[Node, int] = {}
        self._must_pad = must_pad
        self._nodes = live_nodes(graph)
        self._checks = {node for node in self._nodes if is_check(node)}
        self._outside = set(self._checks)
        self._constants: dict[Node, list[Value]] = {}
        self._waits: dict[Node, list[Node]] = {}  # Control inputs, once the checks have moved.
        self._classify(legality, asked, padded)
        self.device = self._choose_device(asked, on_device)
        needed = [value for values in self._constants.values() for value in values]
        self.sizes = sources_of(needed)
        self._keep_quotients_outside()
        self._from_shapes = self._derived_from_shapes()
        self._heavy = {node for node in self._nodes if computes(node)} - self._outside
        is_root = graph.is_compiled or graph is graph.module.main
        if (
            is_root
            and not self._heavy
            and not any(node.callees and computes(node) for node in self._outside)
        ):
            self._heavy = self._light_work()
        self._settle(padded)

    @property
    def regions(self) -> list[list[Node]]:
        times = sorted({time for time in self.time.values() if time % 2})
        return [[node for node in self._nodes if self.time[node] == time] for time in times]

    def move_checks(self) -> None:
        """Makes the graph's control edges those that the schedule assumed."""
        for node, controls in self._waits.items():
            if set(controls) == set(node.controls):
                continue
            if node.op == RESULT:
                value = node.inputs[0]
                gate = self.graph.add("Identity", "checked", [value], controls, {"T": value.dtype})
                gate.shapes, gate.origin = [shape_of(value)], value.node
                self.graph.set_input(node, 0, gate.output)
            else:
                self.graph.set_inputs(node, node.inputs, controls)

    def _classify(self, legality: Legality, asked: bool, padded: bool) -> None:
        for node in self._nodes:
            if node in self._checks or node.op == "FakeParam":  # It fills up a branch's results.
                self._outside.add(node)
                continue
            reached = self.flow.reaches(node)
            obstacle = legality.obstacle(node, asked, reached)
            if obstacle is None and self.flow.has_custom_gradient(node):
                reason = "a custom gradient reads tensors of the function that it was traced in"
                obstacle = Obstacle("custom-gradient", reason, numeric=False)
            if obstacle is not None:
                self.obstacles[node] = obstacle
            # A tie between handles and results is part of the computation. A lone handle is not.
            is_handle = set(node.output_dtypes) == {tf.resource}
            # A call that could not be inlined is padded from within.
            pads_itself = padded and node.op in CALLS and not have_static_shapes(node.inputs)
            is_text = tf.string in node.output_dtypes  # XLA takes a message, but cannot return one.
            if obstacle is not None or is_handle or pads_itself or is_text:
                self._outside.add(node)
            else:
                self._constants[node] = legality.constant_inputs(node, asked, reached)

    def _choose_device(self, asked: bool, on_device: Callable[[Node, str], Obstacle | None]) -> str:
        """A region runs on one device. Under jit_compile, XLA was to ignore the others anyway."""
        legal = [node for node in self._nodes if node not in self._outside]
        counts = Counter(node.device for node in legal if computes(node))
        device = counts.most_common(1)[0][0] if counts else ""
        for node in legal:
            if not asked and node.device not in ("", device):
                self._outside.add(node)
                if computes(node):
                    reason = f"it asks for {node.device}, unlike the rest of the function"
                    self.obstacles[node] = Obstacle("other-device", reason, numeric=False)
            elif obstacle := on_device(node, device):
                self._outside.add(node)
                self.obstacles[node] = obstacle
        return device

    def _keep_quotients_outside(self) -> None:
        for node in self._nodes:
            # One of shapes alone is evaluated, exactly, before the region runs.
            if (
                node in self.sizes.nodes
                and is_rounded_quotient(node)
                and sources_of(node.inputs).data
            ):
                self._outside.add(node)
                reason = f"XLA may round the size from {node.op} another way"
                self.obstacles[node] = Obstacle("float-size", reason, numeric=False)

    def _derived_from_shapes(self) -> set[Node]:
        found: set[Node] = set()
        for node in self._nodes:
            if node.op in SHAPE_OPS or (folds(node) and all(v.node in found for v in node.inputs)):
                found.add(node)
        return found

    def _light_work(self) -> set[Node]:
        """What to compile in a function without float arithmetic: all that can come last."""
        late: set[Node] = set()
        for node in reversed(self._nodes):
            free = node not in self._outside and node not in self.sizes.nodes
            if free and all(user in late or user.op == RESULT for user in node.users):
                late.add(node)
        return {node for node in late if node.op not in _PLUMBING}

    def _settle(self, padded: bool) -> None:
        """Assigns times until no list, and no sparse gradient, crosses the edge of a region.

        Nor may a region lie between collectives that wait for each other.
        """
        groups, peers = self._list_groups(), peer_groups(self._nodes)
        floors: dict[Node, int] = {}
        raises = Counter[int]()
        while True:
            self._assign(floors)
            self._adjust(padded)
            torn = [i for i, group in enumerate(groups) if len(set(map(self._at, group))) > 1]
            torn = [i for i in torn if not self._outside.issuperset(groups[i])]
            sliced = [node for node in self._nodes if self._loses_slices(node)]
            apart = [group for group in peers if len(set(map(self._at, group))) > 1]
            if not torn and not sliced and not apart:
                return
            for group in apart[:1]:
                latest = max(map(self._at, group))
                floors.update(dict.fromkeys(group, latest))
                if latest > 2 * len(self._nodes):  # One follows the other, so they are no peers.
                    peers.remove(group)
                    floors.clear()
            self._outside.update(sliced)
            for index in torn[:1]:
                group = groups[index]
                raises[index] += 1
                if raises[index] > 2:  # Something outside lies between its members.
                    self._outside.update(group)
                    floors.clear()
                else:
                    floors.update(dict.fromkeys(group, max(map(self._at, group))))

    def _list_groups(self) -> list[list[Node]]:
        """The nodes that share lists or the like. A group is in one region, or in none."""
        nodes = (*self._nodes, *self.graph.results)
        links = [(node, v.node) for node in nodes for v in node.inputs if _stays_inside(v)]
        if not links:
            return []
        import networkx as nx  # Slow to import, and needed for few graphs.

        groups, body = [], set(self._nodes)
        for members in nx.connected_components(nx.Graph(links)):
            if members <= body and not members & self._outside:
                self._heavy |= members
                groups.append([node for node in self._nodes if node in members])
            else:
                self._outside |= members
        return groups

    def _at(self, node: Node) -> int:
        return self.time.get(node, 0)

    def _assign(self, floors: dict[Node, int]) -> None:
        self.time, self._waits = {}, {}
        known: dict[Node, int] = {}  # From when a region may take the node's outputs as constants.
        pending: dict[Node, dict[Node, None]] = {}  # Checks that the node did not wait for.
        ahead: set[Node] = set()  # What padding will take out of its region, to run before it.
        for node in (*self._nodes, *self.graph.results, *self.graph.effects):
            checks = self._checks_before(node, pending)
            controls = [control for control in node.controls if not self._is_verdict(control)]
            before = [*(value.node for value in node.inputs), *controls]
            time = max([floors.get(node, 0), *map(self._at, before)])
            later = [check for check in checks if self.time[check] > time]
            time = max([time, *map(self._at, self._awaited(node, later, time))])
            if self._runs_ahead(node, time, ahead):
                ahead.add(node)
            elif node in self._outside or node.op in (RESULT, EFFECT):
                time += time % 2
            else:
                sized = max((known.get(v.node, 0) for v in self._constants[node]), default=0)
                time = max(time, sized) | 1 if node in self._heavy else max(time, sized)
            self.time[node] = time
            if node in self._from_shapes or node in ahead:
                known[node] = time
            elif folds(node) and node not in self._heavy and not any(map(is_float, node.inputs)):
                known[node] = max([time, *(known.get(value.node, 0) for value in node.inputs)])
            else:
                known[node] = time + time % 2
            done = [check for check in checks if self.time[check] <= time]
            pending[node] = dict.fromkeys(check for check in checks if check not in done)
            self._waits[node] = [*controls, *done]

    def _awaited(self, node: Node, checks: list[Node], time: int) -> list[Node]:
        """Those of the later checks that the node may not run ahead of.

        XLA computes on bad input without harm. So only effects and results have to wait, and
        whatever allocates for a size that comes from the data.
        """
        if node.op in (RESULT, EFFECT) or (changes_state(node) and node not in self._checks):
            return checks
        sizes = allocated_sizes(node)
        if not checks or not sources_of(sizes).data:
            return []
        sources = _behind(size.node for size in sizes)

        def guards(check: Node) -> bool:
            read = _behind([check])
            # One that measures the results of the node's own region would cut that region in two.
            if any(n.op in SHAPE_OPS and self._at(n) >= time | 1 for n in read):
                return False
            if check.has_attr(GUARDS_SIZE):
                return bool(check.attr(GUARDS_SIZE)) and check in node.controls
            return all(n in sources for n in read if n.op == ARG)

        return list(filter(guards, checks))

    def _runs_ahead(self, node: Node, time: int, ahead: set[Node]) -> bool:
        if not self._must_pad or not time % 2 or node in self._heavy or node.op in (RESULT, EFFECT):
            return False
        is_index_work = node.op in SIZED_BY_DATA or node.has_attr(UNCOMPILED)
        if (node in self._outside and not is_index_work) or not suits_host(node):
            return False
        given = (value.node in ahead or self._at(value.node) < time for value in node.inputs)
        return node.op in SHAPE_OPS or all(given)

    def _is_verdict(self, node: Node) -> bool:
        """Whether waiting for the node means only waiting for checks."""
        if node in self._checks:
            return True
        passes_on = node.op == "NoOp" or (node.op == "Identity" and not node.uses)
        return passes_on and all(map(self._is_verdict, node.predecessors))

    def _checks_before(self, node: Node, pending: dict[Node, dict[Node, None]]) -> list[Node]:
        found = dict.fromkeys(control for control in node.controls if self._is_verdict(control))
        for before in node.predecessors:
            found.update(pending.get(before, {}))
        return list(found)

    def _adjust(self, padded: bool) -> None:
        """Moves light nodes into the region that reads them, or out of one that cannot pad them.

        What only waits for a read does not hold it back: outside, it may copy a whole table.
        """
        followers: dict[Node, list[Node]] = {node: list(node.users) for node in self._nodes}
        for node, controls in self._waits.items():
            for control in controls:
                if node.op != EFFECT or control.op != "ReadVariableOp":
                    followers.get(control, []).append(node)
        for node in reversed(self._nodes):
            if node in self._outside or node in self._heavy:
                continue
            time = self.time[node]
            needed = min(map(self._at, followers[node]), default=time)
            values = [*node.inputs, *node.outputs]
            varies = padded and not have_static_shapes(values)
            # Sizes, indices and seeds are best known before a padded region starts.
            early = varies or (padded and not any(map(is_float, values)))
            if node.op == "NoOp" and any(c.op == "ReadVariableOp" for c in node.controls):
                self.time[node] = max(time, needed)
            elif needed > time and time % 2 and varies and node.op not in RULES.keys() | SHAPE_OPS:
                self.time[node] = time + 1
            elif needed % 2 and not time % 2 and not early and self._can_sink(node):
                self.time[node] = needed

    def _can_sink(self, node: Node) -> bool:
        """Whether the node adds no constant to the region, for whose values it would compile."""
        if node.op == "Const":
            return all(self._at(user) == self._at(node.users[0]) for user in node.users)
        sized = all(value.node in self._from_shapes for value in self._constants[node])
        return sized and node not in self.sizes.nodes and not node.callees

    def _loses_slices(self, node: Node) -> bool:
        """Whether IndexedSlices on their way to a variable or an input would enter a region."""
        time = self.time[node]
        if not time % 2 or node in self._heavy or node.op.startswith(("Gather", "ResourceGather")):
            return False
        return any(
            self.flow.is_sliced(value) and any(self._at(user) != time for user in value.users)
            for value in node.outputs
        )


def _behind(nodes: Iterable[Node]) -> set[Node]:
    """All that the nodes' values are computed from."""
    seen = set(nodes)
    pending = list(seen)
    while pending:
        node = pending.pop()
        fresh = {*(node.controls if node.op == "NoOp" else (v.node for v in node.inputs))} - seen
        seen |= fresh
        pending += fresh
    return seen


def _stays_inside(value: Value) -> bool:
    """A list cannot leave XLA. Nor can what a cond keeps for the gradient of one branch.

    The other branches give an empty stand-in, for which XLA would then compile that gradient.
    """
    if value.dtype == tf.variant:
        return True
    value = source_of(value)
    branches = called_graphs(value.node) if value.node.op in CASES | CONDS else ()
    returned = [source_of(branch.results[value.index].inputs[0]) for branch in branches]
    return any(inner.node.op == "FakeParam" or _stays_inside(inner) for inner in returned)
