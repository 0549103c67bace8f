"""Moves nodes into a function of their own, which XLA compiles."""

from __future__ import annotations

from collections.abc import Container, Sequence

import tensorflow as tf

from graphfix.ext import Graph, Node, Value, replace
from graphfix.ext.analysis import callers
from graphfix.ext.gradients import is_float
from graphfix.ext.ir import CALLS, copy_nodes, func_attr, new_function, register
from graphfix.ext.sizes import shape_of, variable_spec

MUST_COMPILE = "_XlaMustCompile"
_STEM = "xla_region"
_MAX_COPIED_CONSTANT = 64


def is_region(node: Node) -> bool:
    """Whether the node calls a region that graphfix made. Loading a model keeps the name's stem."""
    return node.op in CALLS and f"graphfix_{_STEM}" in node.attr("f")


def set_compiled(graph: Graph, compiled: bool) -> None:
    """The runtime looks at the function or at the node that calls it, so both say it."""
    if graph.is_compiled != compiled:
        graph.set_attr(MUST_COMPILE, compiled or None)
        graph.set_attr("_noinline", compiled or None)
        for call in callers(graph.module).get(graph, ()):
            if call.op in CALLS:
                call.graph.update(call, attrs={MUST_COMPILE: compiled or None})


def outline(nodes: Sequence[Node], device: str, reached: Container[Value] | None = None) -> Node:
    """Replaces `nodes`, producers first, by a call. No path may leave them and come back.

    Only the outputs in `reached` pass a gradient back, if it is given.
    """
    graph, inside = nodes[0].graph, set(nodes)
    _bypass_handles(nodes, inside)
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in inside)
    constants = [value.node for value in read if _is_small_constant(value)]
    inputs = [value for value in read if value.node not in constants]
    kept = [node for node in nodes if graph.must_keep(node)]
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if node in kept or not inside.issuperset(value.users)
    ]
    function = _function(constants, nodes, inputs, outputs, reached)

    awaited = [c for node in (*constants, *nodes) for c in node.controls if c not in inside]
    stateful = any(node.stateful for node in nodes)
    shapes = [shape_of(value) for value in outputs]
    attrs = {
        "Tin": [value.dtype for value in inputs],
        "Tout": [value.dtype for value in outputs],
        "f": func_attr(function.name),
        "_output_shapes": shapes,
        MUST_COMPILE: True,
    }
    op = "StatefulPartitionedCall" if stateful else "PartitionedCall"
    call = graph.add(op, _STEM, inputs, awaited, attrs, device)
    call.shapes, call.origin = shapes, nodes[0]
    _hand_over(nodes, kept, dict(zip(outputs, call.outputs, strict=True)), call)
    graph.prune(constants)
    return call


def _is_small_constant(value: Value) -> bool:
    return value.node.op == "Const" and shape_of(value).num_elements() <= _MAX_COPIED_CONSTANT


def _bypass_handles(nodes: Sequence[Node], inside: set[Node]) -> None:
    """A handle that only passes through a loop or an identity does not come out of the region."""
    for node in reversed(nodes):
        for value in node.outputs if not node.callees or node.has_attr("body") else ():
            for user, slot in value.uses if value.dtype == tf.resource else ():
                if user not in inside:
                    node.graph.set_input(user, slot, node.inputs[value.index])
                    node.graph.add_controls(user, [node] if user.op_def else [])


def _function(
    constants: Sequence[Node],
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    reached: Container[Value] | None,
) -> Graph:
    function = new_function(nodes[0].graph.module, _STEM)
    function.set_attr(MUST_COMPILE, True)
    function.set_attr("_noinline", True)
    values = {value: function.add_arg("input", value.dtype, shape_of(value)) for value in inputs}
    for value, arg in values.items():
        held = variable_spec(value) if value.dtype == tf.resource else None
        if held is not None:
            dtype, shape = held.dtype.as_datatype_enum, held.shape.as_proto()
            arg.node.arg_def.handle_data.add(dtype=dtype, shape=shape)
    copies = copy_nodes([*constants, *nodes], function, values)
    for value in outputs:
        # The call would send zeros back where nothing was sent before.
        stops = reached is not None and is_float(value) and value not in reached
        op, attrs = "StopGradient" if stops else "Identity", {"T": value.dtype}
        result = function.add(op, "result", [values[value]], attrs=attrs)
        result.shapes = [shape_of(value)]
        function.add_result(result.output)
    for copy in copies.values():
        if copy.stateful:
            function.add_effect(copy)
    return register(function)


def _hand_over(
    nodes: Sequence[Node], kept: Sequence[Node], results: dict[Value, Value], call: Node
) -> None:
    graph, inside = call.graph, set(nodes)
    for node in nodes:
        graph.set_inputs(node, (), ())
    for node in nodes:
        if node in kept:
            replace(node, [results[value] for value in node.outputs], [call])
            continue
        for user in dict.fromkeys([*node.users, *node.control_users]):
            inputs = [results.get(value, value) for value in user.inputs]
            graph.set_inputs(user, inputs, [call if c in inside else c for c in user.controls])
        graph.remove(node)
