"""Which tensors of a saved signature are the parts of a ragged or a sparse one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from graphfix.analysis.constants import constant_of
from graphfix.ir.functions import CALLS
from graphfix.ir.graph import Module, Node, Value

_SPARSE_PARTS = ("indices", "values", "dense_shape")


class Leaf(NamedTuple):
    """One plain tensor of a signature."""

    name: str  # Such as "tokens.row_splits".
    key: str  # What the signature calls it, or the composite that it is a part of.
    info: Any  # A TensorInfo with a name, a dtype and a shape.
    whole: str | None = None  # The name of that composite.


def outputs_of(signature: Any) -> list[Leaf]:
    """In the order of the results of the signature's function."""
    return _leaves(signature.outputs)


def inputs_of(signature: Any, module: Module, objects: Any) -> list[Leaf]:
    """TensorFlow 2 saves a ragged `tokens` as plain inputs: `tokens`, `tokens_1` and so on."""
    leaves = _leaves(signature.inputs)
    keys = {_value(module, leaf.info.name): leaf.key for leaf in leaves if not leaf.whole}
    wrappers = {user for value in keys if value for user in value.users if user.op in CALLS}
    outer = wrappers.pop() if len(wrappers) == 1 else None
    calls = [n for n in outer.callee("f").nodes if n.op in CALLS] if outer else []
    if outer is None or len(calls) != 1:
        return leaves
    fed = dict(zip((arg.output for arg in outer.callee("f").args), outer.inputs, strict=False))
    function = calls[0].callee("f")
    passed = zip(function.args, calls[0].inputs, strict=False)
    args = {arg: keys[fed[v]] for arg, v in passed if v in fed and fed[v] in keys}
    if function.name in objects.concrete_functions:
        structure = objects.concrete_functions[function.name].canonicalized_input_signature
        names = _declared(structure, args)
    else:
        splits = [leaf for leaf in outputs_of(signature) if ".row_splits" in leaf.name]
        returned = {_value(module, leaf.info.name) for leaf in splits}
        is_splits = {key: _splits_rows(value, returned) for value, key in keys.items() if value}
        names = _inferred(args, signature.inputs, is_splits)
    return [leaf._replace(**names.get(leaf.key, {})) for leaf in leaves]


def specs_in(structure: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The specs in a StructuredValue, as `tf.nest` orders them, each with the way to it."""
    if structure.WhichOneof("kind") in ("tensor_spec_value", "type_spec_value"):
        yield path, structure
    items = [*structure.list_value.values, *structure.tuple_value.values]
    children = [(str(index), item) for index, item in enumerate(items)]
    children += sorted(structure.dict_value.fields.items())
    children += [(pair.key, pair.value) for pair in structure.named_tuple_value.values]
    for key, child in children:
        yield from specs_in(child, (*path, key))


def has_composites(structure: Any) -> bool:
    """Whether a StructuredValue holds the spec of a ragged or sparse tensor."""
    return any(
        spec.type_spec_class in (spec.RAGGED_TENSOR_SPEC, spec.SPARSE_TENSOR_SPEC)
        or has_composites(spec.type_state)
        for spec in (found.type_spec_value for _, found in specs_in(structure))
    )


def _leaves(infos: Any) -> list[Leaf]:
    leaves = []
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            tensors = list(_sparse_parts(info))
            parts: Sequence[str] = _SPARSE_PARTS
        elif info.HasField("composite_tensor"):
            tensors = list(info.composite_tensor.components)
            parts = _part_names(info.composite_tensor.type_spec, len(tensors))
        else:
            leaves.append(Leaf(key, key, info))
            continue
        leaves += [Leaf(f"{key}.{p}", key, t, key) for p, t in zip(parts, tensors, strict=True)]
    return leaves


def _sparse_parts(info: Any) -> Iterator[Any]:
    rank = tf.TensorShape(info.tensor_shape).rank
    for part, shape in zip(_SPARSE_PARTS, ([None, rank], [None], [rank]), strict=True):
        yield type(info)(
            name=getattr(info.coo_sparse, f"{part}_tensor_name"),
            dtype=info.dtype if part == "values" else "DT_INT64",
            tensor_shape=tf.TensorShape(shape).as_proto(),
        )


def _part_names(spec: Any, count: int) -> Sequence[str]:
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        return _ragged_parts(count)
    is_sparse = spec.type_spec_class == spec.SPARSE_TENSOR_SPEC and count == len(_SPARSE_PARTS)
    return _SPARSE_PARTS if is_sparse else [str(index) for index in range(count)]


def _ragged_parts(count: int) -> Sequence[str]:
    """The outermost row splits come first."""
    splits = ["row_splits"] if count == 2 else [f"row_splits_{i}" for i in range(count - 1)]
    return ["values", *splits]


def _named(whole: str, parts: Sequence[str], keys: Sequence[str]) -> dict[str, dict[str, Any]]:
    pairs = zip(keys, parts, strict=True)
    return {key: {"name": f"{whole}.{part}", "whole": whole} for key, part in pairs}


def _given_name(arg: Node) -> str:
    """Every tensor within one Python argument has that argument's name, unless it has its own."""
    return str(arg.attr("_user_specified_name", ""))


def _declared(structure: Any, args: dict[Node, str]) -> dict[str, dict[str, Any]]:
    """From the specs of a function that is also an attribute of the saved object."""
    specs = [(path[2:], spec) for path, spec in specs_in(structure)]  # Below (args, kwargs)[i].
    counts = [s.type_spec_value.num_flat_components or 1 for _, s in specs]
    if sum(counts) != len(args):
        return {}
    names: dict[str, dict[str, Any]] = {}
    remaining = iter(args)
    for (path, spec), count in zip(specs, counts, strict=True):
        own = list(itertools.islice(remaining, count))
        keys, root = [args[arg] for arg in own], _given_name(own[0])
        name = ".".join((root or keys[0], *path))
        if count > 1:
            names |= _named(name, _part_names(spec.type_spec_value, count), keys)
        elif path and sum(_given_name(arg) == root for arg in args) > 1:
            names[keys[0]] = {"name": name}
    return names


def _inferred(
    args: dict[Node, str], infos: Any, is_splits: dict[str, bool]
) -> dict[str, dict[str, Any]]:
    """Any other function is saved without its specs, so only types and uses tell."""
    names: dict[str, dict[str, Any]] = {}
    for _, group in itertools.groupby(args, _given_name):
        keys = [args[arg] for arg in group]
        while keys:
            specs = [tf.TensorSpec(infos[key].tensor_shape, infos[key].dtype) for key in keys]
            levels = itertools.takewhile(is_splits.__getitem__, keys[1:])
            count = 1 + len(list(levels))
            if _look_sparse(specs[:3]):
                count = len(_SPARSE_PARTS)
                names |= _named(keys[0], _SPARSE_PARTS, keys[:count])
            elif count > 1:
                names |= _named(keys[0], _ragged_parts(count), keys[:count])
            keys = keys[count:]
    return names


def _look_sparse(specs: Sequence[tf.TensorSpec]) -> bool:
    if [spec.shape.rank for spec in specs] != [2, 1, 1]:
        return False
    indices, _, shape = specs
    is_sized = indices.shape[1] is not None and indices.shape[1] == shape.shape[0]
    return is_sized and indices.dtype == shape.dtype == tf.int64


def _splits_rows(value: Value, returned: set[Value | None]) -> bool:
    aliases = _aliases(value) if value.dtype.is_integer else []
    uses = (use for alias in aliases for use in alias.uses)
    return any(itertools.starmap(_reads_splits, uses)) or not returned.isdisjoint(aliases)


def _reads_splits(node: Node, slot: int) -> bool:
    if node.op == "StridedSlice":  # As in `splits[1:] - splits[:-1]`.
        begin = constant_of(node.inputs[1])
        is_tail = begin is not None and begin.tolist() == [1] and node.attr("end_mask") == 1
        return slot == 0 and is_tail
    if node.op == "RaggedTensorToTensor":
        return slot >= 3 and b"ROW_SPLITS" in node.proto.attr["row_partition_types"].list.s
    first = node.op_def.input_arg[0] if node.op_def else None
    if first is None or not first.name.endswith("splits"):
        return False
    return bool(slot < (node.attr(first.number_attr) if first.number_attr else 1))


def _aliases(value: Value) -> list[Value]:
    """The value itself, as identities, casts and calls pass it on."""
    found, inside = [value], []
    for alias in found:
        for user, slot in alias.uses:
            if user.op in ("Identity", "Cast"):
                found.append(user.output)
            elif user.op in CALLS and slot < len(user.callee("f").args):
                inside += _aliases(user.callee("f").args[slot].output)
                results = zip(user.callee("f").results, user.outputs, strict=False)
                found += [out for result, out in results if result.inputs[0] in inside]
    return found + inside


def _value(module: Module, name: str) -> Value | None:
    plain, _, index = name.partition(":")
    node = module.main.get(plain)
    outputs = {str(value.index): value for value in node.outputs} if node else {}
    return outputs.get(index or "0")
