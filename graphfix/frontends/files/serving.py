"""What TensorFlow Serving needs of a model: plain tensors in a signature, and a flag for XLA."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from graphfix import _tf_private
from graphfix.analysis.reachability import device_graphs
from graphfix.engine.context import Context
from graphfix.frontends.files.signatures import Leaf, inputs_of, outputs_of
from graphfix.ir import functions, ops
from graphfix.ir.graph import Graph, Module

_SUFFIX = "_plain"
_NEEDS_A_FLAG = (
    'TF Serving would fail with "XLA compilation disabled": start it with '
    "--xla_cpu_compilation_enabled=true, or on a GPU with --xla_gpu_compilation_enabled=true"
)


class Unservable(NamedTuple):
    key: str
    inputs: list[Leaf]
    outputs: list[Leaf]


def unservable(meta_graph: Any, module: Module) -> list[Unservable]:
    """The signatures with a composite and no plain twin. Ask before the module is rewritten."""
    found, signatures = [], meta_graph.signature_def
    done = {key for key in signatures if key + _SUFFIX in signatures}
    for key in sorted(set(signatures) - done - {key + _SUFFIX for key in done}):
        inputs = inputs_of(signatures[key], module, meta_graph.object_graph_def)
        outputs = outputs_of(signatures[key])
        if any(leaf.whole for leaf in (*inputs, *outputs)):
            found.append(Unservable(key, inputs, outputs))
    return found


def prepare(context: Context, meta_graph: Any, signatures: Sequence[Unservable]) -> bool:
    """Adds the plain twins if they were asked for, and notes what is left. Says if it added any."""
    added = False
    for signature in signatures:
        sides = signature.inputs, signature.outputs
        is_distinct = all(len({_keyword(x.name) for x in side}) == len(side) for side in sides)
        if not is_distinct:
            context.note(f"{_complaint(signature)}, and plain names for the parts are taken")
        elif context.options.plain_signatures:
            _add_plain(meta_graph, context.module, signature)
            takes, gives = (", ".join(leaf.name for leaf in side) for side in sides)
            context.note(f"signature {signature.key}{_SUFFIX} takes {takes}, and gives {gives}")
            added = True
        else:
            context.note(
                f"{_complaint(signature)}. Pass plain_signatures (--plain-signatures) to add "
                f"{signature.key}{_SUFFIX}, which it can serve"
            )
    has_signatures = any(not key.startswith("__") for key in meta_graph.signature_def)
    if has_signatures and any(map(_compiles, device_graphs(context.module))):
        context.note(_NEEDS_A_FLAG)
    return added


def _compiles(graph: Graph) -> bool:
    return graph.is_compiled or any(_tf_private.asks_for_xla(n.proto.attr) for n in graph.nodes)


def _complaint(signature: Unservable) -> str:
    keys: dict[str, dict[str, None]] = {}
    for leaf in signature.inputs:
        if leaf.whole:
            keys.setdefault(leaf.whole, {})[leaf.key] = None
    faults = [
        f"takes {whole} only as {' + '.join(own)}" if len(own) > 1 else f"cannot take {whole}"
        for whole, own in keys.items()
    ]
    wholes = dict.fromkeys(leaf.whole for leaf in signature.outputs if leaf.whole)
    faults += [f"cannot return {whole}" for whole in wholes]
    return f"signature {signature.key} is ragged or sparse: TF Serving {', '.join(faults)}"


def _add_plain(meta_graph: Any, module: Module, signature: Unservable) -> None:
    """A server reads the SignatureDef, which names the same tensors as the original does."""
    original = meta_graph.signature_def[signature.key]
    plain = meta_graph.signature_def[signature.key + _SUFFIX]
    plain.method_name = original.method_name
    for leaves, infos in ((signature.inputs, plain.inputs), (signature.outputs, plain.outputs)):
        for leaf in leaves:
            infos[leaf.name].CopyFrom(leaf.info)
    for leaf in signature.inputs:
        if leaf.key in original.defaults:
            plain.defaults[leaf.name].CopyFrom(original.defaults[leaf.key])
    objects = meta_graph.object_graph_def
    for table in [n for n in objects.nodes if n.user_object.identifier == "signature_map"]:
        for child in [c for c in table.children if c.local_name == signature.key]:
            table.children.add(node_id=len(objects.nodes), local_name=signature.key + _SUFFIX)
            saved = objects.nodes.add()
            saved.CopyFrom(objects.nodes[child.node_id])
            _rename(saved.bare_concrete_function, objects, module, signature)


def _rename(saved: Any, objects: Any, module: Module, signature: Unservable) -> None:
    """Python's loader, and so the converters, need a function whose tensors are sorted by name."""
    inputs = sorted(signature.inputs, key=lambda leaf: _keyword(leaf.name))
    outputs = sorted(signature.outputs, key=lambda leaf: leaf.name)
    slots = [list(saved.argument_keywords).index(leaf.key) for leaf in inputs]
    original = module.functions[saved.concrete_function_name]
    function = _caller(original, dict(zip(slots, inputs, strict=True)), signature.outputs, outputs)

    trace = objects.concrete_functions[function.name]
    trace.bound_inputs.extend(objects.concrete_functions[original.name].bound_inputs)
    args, kwargs = (trace.canonicalized_input_signature.tuple_value.values.add() for _ in range(2))
    args.tuple_value.SetInParent()
    kwargs.dict_value.SetInParent()
    for leaf in inputs:
        _describe(kwargs.dict_value.fields[_keyword(leaf.name)], leaf)
    for leaf in outputs:
        _describe(trace.output_signature.dict_value.fields[leaf.name], leaf)

    saved.concrete_function_name = function.name
    saved.argument_keywords[:] = [leaf.name for leaf in inputs]
    for field in saved.function_spec.fullargspec.named_tuple_value.values:
        if field.key == "kwonlyargs":
            del field.value.list_value.values[:]
            for leaf in inputs:
                field.value.list_value.values.add(string_value=_keyword(leaf.name))


def _caller(
    original: Graph, inputs: dict[int, Leaf], returned: list[Leaf], outputs: list[Leaf]
) -> Graph:
    """Calls `original`. `inputs` are by their slots there, and captures stay last."""
    # TensorFlow cannot make a fingerprint unless the name ends in a number, as the original's does.
    function, passed = functions.new_function(original.module, f"__plain{original.name}"), {}
    for slot in (*inputs, *range(len(inputs), len(original.args))):
        arg = original.args[slot]
        name = inputs[slot].name if slot in inputs else arg.name
        passed[slot] = function.add_arg(name, arg.output.dtype, arg.shapes and arg.shapes[0])
        passed[slot].node.arg_def.handle_data.extend(arg.arg_def.handle_data)
        if slot in inputs:
            function.update(passed[slot].node, attrs={"_user_specified_name": name})
    attrs = {
        "Tin": [arg.output.dtype for arg in original.args],
        "Tout": [result.inputs[0].dtype for result in original.results],
        "f": ops.func_attr(original.name),
        "_output_shapes": [tf.TensorShape(leaf.info.tensor_shape) for leaf in returned],
    }
    values = [passed[slot] for slot in sorted(passed)]
    call = function.add("StatefulPartitionedCall", "call", values, attrs=attrs)
    function.add_effect(call)
    for leaf in outputs:
        function.add_result(call.outputs[returned.index(leaf)], leaf.name)
    function.signature.name = function.name
    original.module.add_function(function)
    original.module.entry_points.append(function.name)
    return function


def _describe(structure: Any, leaf: Leaf) -> None:
    spec = structure.tensor_spec_value
    spec.name, spec.dtype = leaf.name, leaf.info.dtype
    spec.shape.CopyFrom(leaf.info.tensor_shape)


def _keyword(name: str) -> str:
    """The name as `tf.function` makes a Python parameter of it."""
    plain = re.sub(r"\W", "_", name)
    return plain if plain[:1].isalpha() else f"arg_{plain}"
