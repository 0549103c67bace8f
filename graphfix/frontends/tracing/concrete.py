"""A ConcreteFunction into the IR, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.garbage import collector_paused
from graphfix.frontends.tracing.importing import Importer, alternative_implementations
from graphfix.frontends.tracing.sparse_outputs import function_type_of, note_whole_outputs
from graphfix.ir.graph import Graph, Module, Node
from graphfix.ir.traced import read_traced_functions

# Marks a traced op whose results the trace hook has replaced, since a live graph cannot lose an op.
# It lists the checks that took the op's place.
SUPERSEDED = "_graphfix_superseded"


@collector_paused()
def transformed(concrete: Any, transform: Callable[[Module], None]) -> Any:
    """The function after `transform` has edited its IR, or the function itself if it did not."""
    module, originals = read_concrete(concrete)
    transform(module)
    if not module.changed:
        return concrete

    function_type = function_type_of(module.main, concrete)

    def prepare(graph: tf.Graph) -> None:
        _tf_private.adopt_interface(graph, concrete, function_type)
        for function in alternative_implementations(
            _tf_private.library_of(concrete.graph).values()
        ):
            _tf_private.add_to_library(graph, function)

    importer = Importer(originals)
    importer.import_callees(module.main)
    function = importer.import_graph(module.main, function_type, prepare)
    return _tf_private.concrete_like(concrete, function)


def copied(concrete: Any) -> Any:
    """An equal function, whose seeded ops draw from a state of their own."""

    def touch(module: Module) -> None:
        module.main.changed = True

    return transformed(concrete, touch)


def read_concrete(concrete: Any) -> tuple[Module, dict[str, Any]]:
    """The IR, and the AtomicFunction behind each of its functions."""
    name = tf.compat.as_str(concrete.name)
    library = {**_tf_private.library_of(concrete.graph), name: _tf_private.atomic_of(concrete)}
    module = Module()
    originals = read_traced_functions(module, [name], library)
    module.main = module.functions[name]
    note_whole_outputs(module.main, concrete)
    for graph in module.functions.values():
        drop_superseded(graph)
    return module, originals


def drop_superseded(graph: Graph) -> None:
    for node in graph.nodes:
        if SUPERSEDED in node.proto.attr and node.alive:
            checks = [check for check in map(graph.get, node.attr(SUPERSEDED)) if check is not None]
            inputs = node.predecessors
            graph.remove(node)
            graph.prune(inputs)
            _hold_effects_until(checks)


def _hold_effects_until(checks: list[Node]) -> None:
    """A loop that failed stopped its gradient, which a flat gradient need not wait for."""
    if checks:
        graph, last = checks[0].graph, max(check.serial for check in checks)
        for node in graph.nodes:
            is_effect = node.has_effect and node.op != "Assert"
            if node.serial > last and is_effect:
                graph.add_controls(node, checks)


def compiles(concrete: Any) -> bool:
    """Whether the function was made with `jit_compile=True`."""
    return _tf_private.asks_for_xla(concrete.function_def.attr)
