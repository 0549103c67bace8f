"""With `chains=True`, XLA compiles only the runs of ops that it can fuse into one loop.

    unsorted_segment_sum(gather(x, senders) * weights, receivers, n)

then writes no row for each edge. Products, convolutions and updates keep TensorFlow's kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from graphfix.ext import Context, Declined, Graph, Node, Pass, Stage, Value
from graphfix.ext.analysis import live_nodes, on_host
from graphfix.ext.building import EMITTED
from graphfix.ext.gradients import GradientFlow
from graphfix.ext.ops import Family, facts, ops_of
from graphfix.ext.sizes import settle_shapes, shape_of
from graphfix.ext.targets import Quirk

from ..common.compile_time import constant_slots, have_static_shapes, sources_of
from . import findings
from .buckets import pad_region
from .devices import Devices
from .legality import Legality
from .outline import is_region, outline

_POINTWISE = ops_of(Family.ELEMENTWISE, Family.BROADCASTING) | {"BiasAdd"}
# Their result, or their input, is the larger, and fusing spares writing that.
_SPREADING = frozenset({"BroadcastTo", "GatherV2", "Tile"})
_GATHERING = frozenset({"Mean", "Sum", "UnsortedSegmentSum"})
_FUSABLE = _POINTWISE | _SPREADING | _GATHERING | {"ExpandDims", "Reshape", "Squeeze"}
_MEASURES = ops_of(Family.MEASURE)
_LEAST_ELEMENTS = 1 << 15  # Writing fewer takes less time than calling a region.
_LEAST_POINTWISE = 3  # Tensors that a pointwise chain has to spare, since padding copies some.
_MOST_CHAINS = 16  # In a function. Each is a compilation for each bucket.


class XlaChains(Pass):
    """With chains, has XLA compile the runs of gathers, pointwise ops and sums, and no more."""

    name = "xla_chains"
    stage = Stage.PLACE
    order = 91  # After pinning, which says what stays on the host.

    def run(self, context: Context) -> None:
        graphs = context.uncompiled_functions() if context.options.chains else []
        for graph in graphs:
            # One with a region was rewritten before.
            if "api_implements" not in graph.attrs and not any(map(is_region, graph.nodes)):
                _compile_chains(context.for_xla(), graph, context.target.is_host)


def _compile_chains(context: Context, graph: Graph, is_host: bool) -> None:
    with context.attempt():
        settle_shapes(graph)
        flow, legality, devices = GradientFlow(graph), Legality(context, False), Devices(context)
        read_by_name = flow.read_by_custom_gradients()
        graph.protected |= {node.name for node in read_by_name}
        fusable = {
            node
            for node in live_nodes(graph)
            if _is_fusable(context, node, flow)
            and (is_host or not on_host(node))
            and legality.obstacle(node, False, flow.reaches(node)) is None
            and devices.obstacle(node, node.device) is None
        }
        chains = [chain for chain in _chains(graph, fusable) if _is_worthwhile(chain)]
        best = sorted(chains, key=lambda chain: -len(_spared(chain)))[:_MOST_CHAINS]
        best.sort(key=chains.index)
        compiled = [_compile(context, chain, flow, i, len(best)) for i, chain in enumerate(best)]
        if not any(compiled):
            raise Declined("it has no chain")


def _is_fusable(context: Context, node: Node, flow: GradientFlow) -> bool:
    if node.op not in _FUSABLE or node.has_attr("_gradient_op_type"):
        return False
    if context.target.has(node.op, Quirk.IGNORES_NAN):
        return False
    # A rewrite for another target may count on what that one's gather does with a bad index.
    if node.op == "GatherV2" and node.has_attr(EMITTED):
        return False
    # A call would make an outer tape's IndexedSlices dense. And XLA rounds halves at other points.
    is_wide = node.output.dtype in (tf.float32, tf.float64)
    return is_wide and not flow.is_sliced(node.output) and shape_of(node.output).rank is not None


def _chains(graph: Graph, fusable: set[Node]) -> list[list[Node]]:
    """Connected nodes of one depth, producers first.

    A node's depth is the most edges that cannot be fused on any path from it to the end. So no
    path leaves a chain and comes back, and a node joins the first of its consumers.
    """
    import networkx as nx  # Slow to import, and needed for few graphs.

    def may_fuse(node: Node, user: Node) -> bool:
        return node in fusable and user in fusable and node.device == user.device

    nodes, depth = live_nodes(graph), dict[Node, int]()
    for node in reversed(nodes):
        after = [depth.get(user, 0) + (not may_fuse(node, user)) for user in node.users]
        depth[node] = max([0, *after, *(depth.get(user, 0) + 1 for user in node.control_users)])
    links = [
        (node, user)
        for node in fusable
        for user in node.users
        if may_fuse(node, user) and depth[node] == depth[user]
    ]
    places = {node: place for place, node in enumerate(nodes)}
    chains = []
    for members in nx.connected_components(nx.Graph(links)):
        # Outside, these would have a whole tensor written only to be measured.
        members |= {
            user
            for node in members
            for user in node.users
            if user.op in _MEASURES and user in places and user.predecessors == [node]
        }
        chains.append(sorted(members, key=places.__getitem__))
    return sorted(chains, key=lambda chain: (-depth[chain[0]], places[chain[0]]))


def _spared(chain: Sequence[Node]) -> list[Value]:
    """The large tensors that are no longer written."""
    inside = set(chain)

    def stays_inside(value: Value) -> bool:
        views = (user.output for user in value.users if facts(user.op).is_view)
        return inside.issuperset(value.users) and all(map(stays_inside, views))

    return [
        node.output
        for node in chain
        if node.op in _FUSABLE and not facts(node.op).is_view and stays_inside(node.output)
        if (shape_of(node.output).num_elements() or _LEAST_ELEMENTS) >= _LEAST_ELEMENTS
    ]


def _is_worthwhile(chain: Sequence[Node]) -> bool:
    resizes = any(node.op in _SPREADING | _GATHERING for node in chain)
    return len(_spared(chain)) >= (1 if resizes else _LEAST_POINTWISE)


def _compile(
    context: Context, chain: Sequence[Node], flow: GradientFlow, index: int, count: int
) -> bool:
    """A chain that would compile again for each batch is left as it is."""
    chain = [node for node in chain if node.alive]  # Padding another may have dropped a Shape.
    with context.attempt(chain[0]) as attempt:
        sizes = sources_of(node.inputs[slot] for node in chain for slot in constant_slots(node))
        read = [value for node in (*chain, *sizes.shapes) for value in node.inputs]
        varies = bool(sizes.data) or not have_static_shapes(read)
        findings.report_region(context, chain[0], index, count)
        call = outline(chain, chain[0].device, flow.reached)
        findings.report_dropped_checks(context, call.callee("f"))
        if varies:
            if context.options.buckets is False:
                raise Declined("buckets are turned off")
            pad_region(context, call)
    return attempt.failure is None
