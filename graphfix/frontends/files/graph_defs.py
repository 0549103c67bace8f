"""Rewrites a GraphDef, alone or as the graph of a MetaGraphDef."""

from __future__ import annotations

from typing import Any

from graphfix import _tf_private
from graphfix.analysis.reachability import ancestors
from graphfix.engine.context import Context
from graphfix.engine.driver import Driver
from graphfix.engine.garbage import collector_paused
from graphfix.errors import InputError, suggestion
from graphfix.frontends.files import serving, soundness
from graphfix.frontends.files.legacy import report_legacy
from graphfix.frontends.files.signatures import has_composites
from graphfix.ir import ops
from graphfix.ir.functions import CASES, CONDS, LOOPS
from graphfix.ir.graph import Graph, Module
from graphfix.ir.reader import read_graph_def
from graphfix.ir.writer import write_graph_def


@collector_paused()
def rewrite_graph_def(graph_def: Any, driver: Driver) -> Any:
    return write_graph_def(_rewritten_module(graph_def, driver))


@collector_paused()
def rewrite_graph_def_in_place(graph_def: Any, driver: Driver) -> bool:
    """Says whether it changed."""
    module = _rewritten_module(graph_def, driver)
    if module.changed:
        graph_def.CopyFrom(write_graph_def(module))
    return module.changed


def _rewritten_module(graph_def: Any, driver: Driver) -> Module:
    if driver.options.plain_signatures:
        raise InputError("`plain_signatures` is for a SavedModel; a GraphDef has no signatures")
    module = _read(graph_def)
    if driver.options.outputs is not None:
        _keep_only(module.main, driver.options.outputs)
    soundness.check_structure(module)
    _run(module, driver)
    return module


@collector_paused()
def rewrite_meta_graph(meta_graph: Any, driver: Driver) -> bool:
    """Edits `meta_graph` in place, and says whether it changed."""
    if driver.options.outputs is not None:
        raise InputError("`outputs` is for a bare GraphDef; a saved model names its own outputs")
    module = _read(meta_graph.graph_def)
    objects = meta_graph.object_graph_def
    missing = sorted(set(objects.concrete_functions) - set(module.functions))
    if missing:
        raise InputError(f"a saved object has the function {missing[0]!r}, which is missing")
    named = [
        *sorted(objects.concrete_functions),
        *sorted(meta_graph.meta_info_def.function_aliases),
    ]
    module.entry_points += [name for name in named if name in module.functions]
    for name, trace in objects.concrete_functions.items():
        if has_composites(trace.canonicalized_input_signature):
            module.composite_entry_points.add(name)
    _note_custom_gradients(meta_graph, module)
    soundness.check_structure(module)
    unservable = serving.unservable(meta_graph, module)
    context = _run(module, driver)
    has_gained = serving.prepare(context, meta_graph, unservable)
    if not module.changed:
        return has_gained
    rewritten = write_graph_def(module)
    meta_graph.graph_def.CopyFrom(rewritten)
    _update_op_list(meta_graph)
    _stop_compiling_split_functions(objects, module)
    return True


def _note_custom_gradients(meta_graph: Any, module: Module) -> None:
    """A saved custom gradient reads tensors of the forward function by name.

    It cannot reach those of a loop's body or a branch, which a tape imports anew.
    """
    objects = meta_graph.object_graph_def
    owners: dict[int, Graph] = {}
    for index, saved in enumerate(objects.nodes):
        function = module.functions.get(saved.captured_tensor.concrete_function)
        if function is not None:
            function.protected.add(saved.captured_tensor.name.partition(":")[0])
            owners[index] = function
    nodes = (node for graph in module.functions.values() for node in graph.nodes) if owners else ()
    inner = {name for node in nodes if node.op in LOOPS | CONDS | CASES for name in node.callees}
    out_of_reach = {index for index, function in owners.items() if function.name in inner}
    for entry in meta_graph.graph_def.library.registered_gradients:
        trace = objects.concrete_functions.get(entry.gradient_func)
        if trace is not None and out_of_reach.intersection(trace.bound_inputs):
            module.unusable_gradients.add(entry.registered_op_type)


def _stop_compiling_split_functions(objects: Any, module: Module) -> None:
    """The loader would put one compiled function around the regions and the host's share."""
    for saved in objects.nodes:
        spec = saved.function.function_spec
        traces = [module.functions.get(name) for name in saved.function.concrete_functions]
        is_split = any(t and t.changed and not _tf_private.asks_for_xla(t.attrs) for t in traces)
        if is_split and spec.jit_compile == spec.ON:
            spec.jit_compile = spec.DEFAULT


def _read(graph_def: Any) -> Module:
    soundness.check_sizes(graph_def)
    module, library = read_graph_def(graph_def), graph_def.library
    names = [entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)]
    module.entry_points += [name for name in names if name in module.functions]
    return module


def _run(module: Module, driver: Driver) -> Context:
    driver.run(module)
    context = Context(module, driver.target, driver.options, driver.report)
    report_legacy(context)
    return context


def _keep_only(graph: Graph, outputs: tuple[str, ...]) -> None:
    """Frees the names that `outputs` need not keep. What they do not depend on stays as it is."""
    fetched = []
    for output in outputs:
        name = output.removeprefix("^").partition(":")[0]
        node = graph.get(name)
        if node is None:
            names = (node.name for node in graph.nodes)
            raise InputError(f"the graph has no output {output!r}{suggestion(name, names)}")
        fetched.append(node)
    needed = ancestors(fetched)
    feedable = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
    graph.keeps_names = False
    graph.protected = {node.name for node in fetched}
    graph.protected |= {n.name for n in graph.nodes if n not in needed or n.op in feedable}


def _update_op_list(meta_graph: Any) -> None:
    """Lists the ops now in use. Definitions already there stay, for unknown and older ops."""
    op_list = meta_graph.meta_info_def.stripped_op_list
    if not op_list.op:
        return
    graph_def = meta_graph.graph_def
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    listed = {definition.name: definition for definition in op_list.op}
    used = sorted({node.op for body in bodies for node in body})
    definitions = [listed.get(op) or ops.registered_op(op) for op in used]
    updated = type(op_list)(op=[definition for definition in definitions if definition is not None])
    op_list.CopyFrom(updated)
