"""Whether two traces of a function can stand in for each other from one call to the next."""

from __future__ import annotations

import hashlib

from graphfix.analysis.effects import CACHE
from graphfix.analysis.reachability import called_graphs, live_nodes, reachable_graphs
from graphfix.ir.graph import Graph, Module, Node

_SEEDED_BY_INPUT = ("Rng", "Stateful", "Stateless")
_RANDOM_DATASETS = ("RandomDataset", "SamplingDataset", "Shuffle")


def fingerprint(module: Module) -> bytes:
    """Equal for graphs with the same ops, constants and edges, whatever their names."""
    digests: dict[Graph, bytes] = {}
    for graph in reachable_graphs([module.main]):
        nodes = [*graph.args, *live_nodes(graph), *graph.results]
        places, digest = {node: place for place, node in enumerate(nodes)}, hashlib.sha256()
        digest.update(bytes([graph.is_compiled]))
        for node in nodes:
            inputs = [(places[value.node], value.index) for value in node.inputs]
            digest.update(repr((node.op, node.device, inputs)).encode())
            for name, attr in sorted(node.proto.attr.items()):
                if not (name.startswith("_") or attr.HasField("func") or attr.list.func):
                    digest.update(attr.SerializeToString(deterministic=True))
            for callee in sorted(digests[callee] for callee in called_graphs(node)):
                digest.update(callee)
        digests[graph] = digest.digest()
    return digests[module.main]


def bond(module: Module) -> str | None:
    """Why all calls have to run this very graph, and not an equal one."""
    for graph in reachable_graphs([module.main]):
        for node in live_nodes(graph):
            if node.op.startswith(("Collective", "Nccl")):
                return f"{node.op} needs the same form on every worker"
            if node.attr("seed", 0) or node.attr("seed2", 0):
                return (
                    f"{node.op} has a seed, and each form would start its numbers again. "
                    "A tf.random.Generator or a stateless op would not"
                )
            if _keeps_state(node):
                return f"{node.op} may have a state of its own in each form"
    return None


def _keeps_state(node: Node) -> bool:
    """In its kernel or in a Python closure, of which each trace has its own."""
    if "PyFunc" in node.op or node.has_attr(CACHE):
        return "PyFunc" in node.op
    if node.op.startswith(_RANDOM_DATASETS) or node.op.endswith("UnigramCandidateSampler"):
        return node.op != "FixedUnigramCandidateSampler"
    return node.stateful and (node.attr("shared_name", None) == "" or node.attr("first_n", 0) > 0)


def compiled_graphs(module: Module) -> set[Graph]:
    graphs = reachable_graphs([module.main])
    return set(reachable_graphs(graph for graph in graphs if graph.is_compiled))


def generators(module: Module) -> set[bool]:
    """For the random ops that are given their seeds: whether XLA draws the numbers, its own way."""
    compiled = compiled_graphs(module)
    return {
        graph in compiled
        for graph in reachable_graphs([module.main])
        for node in live_nodes(graph)
        if node.op.startswith(_SEEDED_BY_INPUT) and not node.callees
    }
