"""The inputs that XLA needs at compile time, and where their values come from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from graphfix.ext import Node, Value, source_of
from graphfix.ext.ir import ARG, CALLS, LOOPS
from graphfix.ext.ops import Family, ops_of
from graphfix.ext.sizes import shape_of

# A cond or loop that was traced for XLA lacks this, and then runs all of its body on one device.
SPANS_DEVICES = "_lower_using_switch_merge"
# XLA knows every shape when it compiles, whatever the tensor holds.
SHAPE_OPS = ops_of(Family.MEASURE) | {"TensorListElementShape", "TensorListLength"}
# The shape of what these return depends on the values that they are given.
SIZED_BY_DATA = frozenset("DynamicPartition NonMaxSuppressionV3 Unique UniqueV2 Where".split())

# TensorFlow does not expose which inputs an XLA kernel needs constant. Its ops name them alike.
_CONSTANT_ARGUMENTS = frozenset(
    """alg axis begin block_shape concat_dim crops depth dim dimension dims end fft_length
    filter_sizes input_shape input_sizes k ksize leading_dims lengths max_num_elements
    max_output_size multiples num num_cols num_elements num_rows num_samples num_segments
    orig_input_shape output_shape paddings perm reduction_indices s0 s1 shape size size_splits
    split_dim strides""".split()
)
_CONSTANT_ARGUMENTS_OF = {
    "DynamicStitch": {"indices"},
    "EmptyTensorList": {"element_shape"},
    "ListDiff": {"x", "y"},
    "ParallelDynamicStitch": {"indices"},
    "Range": {"start", "limit", "delta"},
    "TensorListFromTensor": {"element_shape"},
    "TensorListReserve": {"element_shape"},
}
# XLA does not evaluate scans, sorts, scatters and matrix products while it compiles.
_UNFOLDED = SIZED_BY_DATA | set(
    """BatchMatMulV2 BatchMatMulV3 Cumprod Cumsum DenseBincount Einsum LowerBound MatMul ScatterNd
    SparseToDense TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub
    TensorScatterUpdate TopKV2 UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd
    UnsortedSegmentSum UpperBound""".split()
)
_MAX_SIZES = 8


def constant_slots(node: Node) -> list[int]:
    """The positions of the inputs that the op's own XLA kernel needs constant."""
    if node.op_def is None or node.callees:
        return []
    names: list[str] = []
    for arg in node.op_def.input_arg:
        count = node.attr(arg.number_attr) if arg.number_attr else 1
        names += [arg.name] * (len(node.attr(arg.type_list_attr)) if arg.type_list_attr else count)
    own, exempt = _CONSTANT_ARGUMENTS_OF.get(node.op, ()), _offsets(node)
    return [
        slot
        for slot, (name, value) in enumerate(zip(names, node.inputs, strict=False))
        if name in own
        or (name in _CONSTANT_ARGUMENTS and name not in exempt and value.dtype.is_integer)
    ]


def _offsets(node: Node) -> tuple[str, ...]:
    """The arguments that say only where a slice lies, and not how large it is."""
    if node.op == "Slice":
        return ("begin",) if shape_of(node.output).is_fully_defined() else ()
    if node.op not in ("StridedSlice", "StridedSliceGrad"):
        return ()
    entries = shape_of(node.inputs[1]).num_elements()
    plain = node.attr("shrink_axis_mask") | node.attr("new_axis_mask") | node.attr("ellipsis_mask")
    plain |= node.attr("begin_mask") & node.attr("end_mask")
    return ("begin", "end") if entries is not None and plain == 2**entries - 1 else ()


def folds(node: Node) -> bool:
    """Whether XLA knows the node's outputs at compile time, if it knows the inputs."""
    return not (node.stateful or node.callees or node.op == ARG or node.op in _UNFOLDED)


def is_small(value: Value) -> bool:
    """Whether the value could be a shape, rather than data."""
    count = shape_of(value).num_elements()
    return count is not None and count <= _MAX_SIZES and bool(value.dtype.is_integer)


def have_static_shapes(values: Iterable[Value]) -> bool:
    return all(v.dtype == tf.resource or shape_of(v).is_fully_defined() for v in values)


def is_invariant(loop: Node, index: int) -> bool:
    body = loop.callee("body")
    return source_of(body.results[index].inputs[0]) == body.args[index].output


@dataclass
class Sources:
    """What some values are computed from."""

    data: list[Value] = field(default_factory=list)  # Neither constants nor shapes.
    shapes: list[Node] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)  # All on the way, those two included.


def sources_of(values: Iterable[Value]) -> Sources:
    found, pending = Sources(), list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        node = value.node
        found.nodes.add(node)
        inputs = [] if node.op in SHAPE_OPS else _folded_from(value)
        if node.op in SHAPE_OPS:
            found.shapes.append(node)
        elif inputs is None:
            found.data.append(value)
        fresh = [other for other in dict.fromkeys(inputs or ()) if other not in seen]
        seen.update(fresh)
        pending += fresh
    return found


def _folded_from(value: Value) -> list[Value] | None:
    node = value.node
    if node.op == ARG:
        return None if node.constant is None else []
    if node.op == "IdentityN" or (node.op in LOOPS and is_invariant(node, value.index)):
        return [node.inputs[value.index]]
    if node.op in CALLS:
        callee = node.callee("f")
        data = sources_of(callee.results[value.index].inputs).data
        if all(source.node.op == ARG for source in data):
            return [node.inputs[callee.args.index(source.node)] for source in data]
    return list(node.inputs) if folds(node) else None
