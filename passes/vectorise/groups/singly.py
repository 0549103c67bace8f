"""Runs a span in a small loop of its own, one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix.ext import Declined, Node, Value
from graphfix.ext.analysis import changes_state, effects_within, is_check, live_nodes, nodes_within
from graphfix.ext.building import current_target, emit, tagging
from graphfix.ext.gradients import has_custom_gradient
from graphfix.ext.ir import CALLS
from graphfix.ext.ops import misstates_shapes
from graphfix.ext.sizes import shape_of
from graphfix.ext.targets import UNCOMPILED, Fallback

from ...common.seeds import is_seeded
from ..lifting.partition import Partition, Rows
from ..lifting.pieces import in_pieces, run_steps
from ..lifting.values import Dense, Flat, Lifted, PerRow, Same, materialised, move_axis
from .spans import Span, leaving


def run_singly(span: Span, rows: Rows, inputs: Sequence[Lifted]) -> list[Lifted]:
    for effect in (inner for node in span.nodes for inner in effects_within(node)):
        if is_seeded(effect) or (changes_state(effect) and not is_check(effect)):
            raise Declined("its effects have to keep their place among the others")
    axes = list(map(_ragged_axis, span.outputs))
    readers = [_reader(rows, materialised(rows, value)) for value in inputs]

    def step(row: tf.Tensor, _: object) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        tensors = {value: item(row) for value, item in zip(span.inputs, readers, strict=True)}
        copy_nodes(span.nodes, tensors)
        results = zip((leaving(v, tensors[v]) for v in span.outputs), axes, strict=True)
        return [], [t[None] if axis is None else move_axis(t, axis, 0) for t, axis in results]

    dtypes = [value.dtype for value in span.outputs]
    _, joined = run_steps(lambda row, _: row < rows.count, step, [], dtypes)
    rows.indexes_values = True
    return [
        PerRow(tensor)
        if axis is None
        else Flat(tensor, Partition(rows, lengths, tf.shape(tensor)[0], minimum=0), axis)
        for (tensor, lengths), axis in zip(joined, axes, strict=True)
    ]


def copy_nodes(nodes: Sequence[Node], tensors: dict[Value, tf.Tensor]) -> None:
    """Adds the nodes' outputs for one row to `tensors`."""
    target = current_target()
    for node in nodes:
        made = [tensors[value] for value in node.inputs]
        if has_custom_gradient(node):
            raise Declined("its custom gradient cannot be copied")
        if any(map(misstates_shapes, nodes_within(node))):
            raise Declined("TensorFlow misstates the shapes of its results")
        if node.op in CALLS:
            function = node.callee("f")
            inner = dict(zip((arg.output for arg in function.args), made, strict=True))
            copy_nodes(live_nodes(function), inner)
            made = [inner[result.inputs[0]] for result in function.results]
        elif node.op == "IdentityN":
            made = tf.identity_n(made)
        elif target.fallback is Fallback.AROUND_REGIONS and target.obstacle(node):
            with tagging(UNCOMPILED):  # For one row, its own kernel beats a lowering.
                made = emit(node, made)
        else:
            made = emit(node, made)
        for value, tensor in zip(node.outputs, made, strict=True):
            tensor.set_shape(shape_of(value))
            tensors[value] = tensor


def own_copy(value: Same) -> tf.Tensor:
    """Shape inference does not see the value of a constant that a loop's body captures."""
    known = tf.get_static_value(value.tensor) if value.tensor.op.type == "Const" else None
    return value.tensor if known is None else tf.constant(known, value.tensor.dtype)


def _ragged_axis(value: Value) -> int | None:
    shape = shape_of(value)
    if (
        shape.rank is None
        or shape.as_list().count(None) > 1
        or value.dtype in (tf.variant, tf.resource)
    ):
        raise Declined("the rows' results cannot be joined")
    return None if shape.is_fully_defined() else int(shape.as_list().index(None))


def _reader(rows: Rows, value: Dense) -> Callable[[tf.Tensor], tf.Tensor]:
    if isinstance(value, Same):
        return lambda _: own_copy(value)
    if isinstance(value, PerRow):
        item = in_pieces(value.tensor, rows.uniform(1).lengths)
        return lambda row: tf.squeeze(item(row), 0)
    piece = in_pieces(value.tensor, value.partition.lengths)
    return lambda row: move_axis(piece(row), 0, value.axis)
