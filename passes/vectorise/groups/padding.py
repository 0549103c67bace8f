"""A span as a function on one padded row, which `passes/masked` writes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix.ext import Declined, Graph, Node, Value
from graphfix.ext.analysis import live_nodes
from graphfix.ext.building import trace_function
from graphfix.ext.gradients import has_custom_gradient, is_float
from graphfix.ext.ir import CALLS, LOOPS
from graphfix.ext.ops import facts
from graphfix.ext.sizes import FOLDED_TYPES, FOLDS, MAX_ELEMENTS

from ...common.compile_time import have_static_shapes
from ...masked import sizes as masked
from ...masked.interpreter import MEASURES, Tracer, has_static_sizes, hoisting, unchanged
from ...masked.operands import Operand, Site
from ...masked.padded import Padded
from ...masked.rows import DRAWS, ROW_RULES, RowSizes
from ...masked.rules import loops
from ...masked.sizes import Dim, TrueSizes, is_static
from ..interpreter import RULES
from ..lifting.partition import Partition, Size, is_dimension, key_of
from ..lifting.values import Dense, Flat, Lifted, PerRow, Same, Sizes, shape_of_row
from ..rules.control import is_assert_guard
from .spans import Span, cannot_be_flat, leaving

_WITHOUT_RULE = {*MEASURES, *CALLS, *FOLDS, "Assert", "BroadcastGradientArgs", "NoOp"}


def can_pad(node: Node) -> bool:
    if has_custom_gradient(node) or tf.variant in node.output_dtypes:
        return False
    if node.op in LOOPS | DRAWS:  # Unless they meet pairs, they do better on flat values.
        return any(cannot_be_flat(value, math.inf) for value in node.outputs if is_float(value))
    if node.op in ROW_RULES or node.op in _WITHOUT_RULE or is_assert_guard(node):
        return True
    is_plain = node.op in RULES and not node.callees
    return is_plain and have_static_shapes([*node.inputs, *node.outputs])


@dataclass
class Output:
    dims: list[Dim]  # Its true shape, or if it is itself a shape, its elements.
    is_shape: bool = False
    # The tensor has two padded axes in the place of its first. Unpadding joins them for nothing.
    unjoined: Sequence[Dim] = ()


class PaddedSpan:
    """`function` takes `tensors`, padded with zeros, and then `given_sizes`.

    It returns a padded tensor for each output that is no shape, and then the true `sizes`.
    """

    def __init__(self, span: Span, inputs: Sequence[Lifted]) -> None:
        self._span, self._inputs = span, inputs
        given = {
            value: lifted
            for value, lifted in zip(span.inputs, inputs, strict=True)
            if not isinstance(lifted, Sizes) and _constant(lifted) is None
        }
        self.tensors = list(map(_dense, given.values()))
        self._shapes = [v.items if isinstance(v, Sizes) else _row_shape(_dense(v)) for v in inputs]
        found = (size for shape in self._shapes for size in shape if not isinstance(size, int))
        self.given_sizes = list({_key(size): size for size in found}.values())
        self.outputs: list[Output] = []
        self.sizes: list[masked.Size] = []  # They start with those that were given.
        self._row_sizes = RowSizes()
        self.bytes = self._row_sizes.bytes  # Those of one row.
        specs = [_spec(value, _dense(lifted)) for value, lifted in given.items()]
        scalars = [tf.TensorSpec([], tf.int64)] * len(self.given_sizes)
        self.function: Graph = trace_function(self._code, [*specs, *scalars])

    def _code(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        sizes = self._row_sizes
        tracer, tensors = _RowTracer(sizes), iter(arguments)
        given = {
            _key(size): masked.Size(sizes, lambda true=true: true, _may_be_negative(size))  # type: ignore[misc]
            for size, true in zip(self.given_sizes, arguments[len(self.tensors) :], strict=True)
        }
        for value, lifted, own in zip(self._span.inputs, self._inputs, self._shapes, strict=True):
            shape = [size if isinstance(size, int) else given[_key(size)] for size in own]
            if isinstance(lifted, Sizes):
                operand = tracer.holding_sizes(shape[0] if lifted.is_scalar else shape, value.dtype)
            elif (known := _constant(lifted)) is not None:
                operand = Operand(sizes, tf.constant(known, value.dtype))
            elif is_static(shape):
                operand = Operand(sizes, next(tensors))
            else:
                for size in shape:
                    if isinstance(size, masked.Size):
                        size.signed = False
                zeroed = next(tensors)
                operand = Operand(sizes, padded=Padded(zeroed, shape, zeroed))
                sizes.count(shape, value.dtype)
            tracer.operands[value] = operand
        tracer.trace(self._span.nodes)

        results = []
        used: list[Dim] = [*given.values(), *(size for term in self.bytes for size in term)]
        for value in self._span.outputs:
            operand = tracer.operands[value]
            known = operand.elements if operand.is_followed and value.dtype.is_integer else None
            if known is not None and known.ndim <= 1:
                output = Output(list(known.flat), is_shape=True)
            else:
                output = Output(operand.dims)
                source = (
                    tracer.operands[value.node.inputs[0]] if value.node.op == "Reshape" else None
                )
                if source and _joins_padded_axes(source.dims, operand.dims):
                    operand, output.unjoined = source, source.dims[:2]
                results.append(leaving(value, operand.padded.tensor))
            self.outputs.append(output)
            used += [*output.dims, *output.unjoined]
        self.sizes = [size for size in dict.fromkeys(used) if isinstance(size, masked.Size)]
        return [*results, *(size.true for size in self.sizes)]


class _RowTracer(Tracer):
    """Values of static shape need no padding, so they take the part of the host's."""

    def __init__(self, sizes: TrueSizes) -> None:
        super().__init__(sizes, {}, self._has_static_result)

    def _has_static_result(self, node: Node) -> bool:
        if node.stateful or node.callees or node.has_attr("_gradient_op_type"):
            return False
        if node.op == "BroadcastGradientArgs" or have_static_shapes(node.outputs):
            return True
        sizes = [self.operands[node.inputs[slot]].elements for slot in facts(node.op).settings]
        is_folded = node.op in FOLDS and node.outputs[0].dtype in FOLDED_TYPES
        return is_folded and all(s is not None and is_static(list(s.flat)) for s in sizes)

    def _outputs(self, node: Node, operands: list[Operand]) -> Sequence[Operand | None]:
        if not can_pad(node) and node.op not in ("Const", "ReadVariableOp"):
            raise Declined("it has no padded form")
        if node.op in CALLS:
            return self._inlined(node.callee("f"), operands)
        if node.op in LOOPS:
            return loops.loop(Site(node, operands, self._sizes, self._effects), self._step)
        if node.callees:
            return self._inlined(node.callee("else_branch"), operands[1:])
        if node.op == "Assert":
            data = [x.host for x in operands[1:] if x.host is not None]
            holds = operands[0].padded.tensor
            tf.raw_ops.Assert(
                condition=holds, data=data or [holds], summarize=node.attr("summarize")
            )
            return []
        return super()._outputs(node, operands)

    def _step(
        self, function: Graph, operands: Sequence[Operand], _: tf.Tensor | None
    ) -> list[Operand | None]:
        """A loop may take no step, so only sizes are worked out before it."""
        if any(node.has_effect for node in live_nodes(function)):
            raise Declined("its steps have checks or effects")
        tracer = _RowTracer(self._sizes)
        is_size = hoisting(function, tracer.operands)
        tracer._is_early = lambda node: is_size(node) and tracer._has_static_result(node)
        return [*tracer._inlined(function, list(operands))]

    def _inlined(self, function: Graph, operands: list[Operand]) -> list[Operand]:
        self.operands.update(zip((arg.output for arg in function.args), operands, strict=True))
        self.trace(live_nodes(function))
        return [self.operands[result.inputs[0]] for result in function.results]

    def _on_host(self, node: Node, operands: list[Operand]) -> list[Operand]:
        """Sizes are packed anew, since the op that moved them may have no form for all rows."""
        results = super()._on_host(node, operands)
        if node.op == "Const":
            return results
        return [
            self.holding_sizes(x.elements, value.dtype)
            if x.is_followed and value.dtype.is_integer and x.elements.size
            else x
            for x, value in zip(results, node.outputs, strict=True)
        ]

    def _padded(self, site: Site) -> Sequence[Operand | None]:
        node = site.node
        if node.op != "IdentityN" and has_static_sizes(site):
            results: Padded | list[Padded] = unchanged(site)
        elif node.op in ROW_RULES and all(value.dtype != tf.string for value in node.outputs):
            results = ROW_RULES[node.op](site)
        else:
            site.decline("it has no padded form")
        return [Operand(site.sizes, padded=x) for x in tf.nest.flatten(results)]


def _joins_padded_axes(old: list[Dim], new: list[Dim]) -> bool:
    is_padded = [isinstance(dim, masked.Size) for dim in (*old[:2], *new[:1])]
    return is_padded == [True] * 3 and old[2:] == new[1:] and is_static(old[2:])


def _dense(value: Lifted) -> Dense:
    if not isinstance(value, (Same, PerRow, Flat)) or value.tensor.dtype == tf.variant:
        raise Declined("it takes a variant")
    return value


def _constant(value: Lifted) -> Any:
    is_small = isinstance(value, Same) and (value.tensor.shape.num_elements() or 0) <= MAX_ELEMENTS
    if isinstance(value, Same) and is_small and value.tensor.op.type == "Const":
        return tf.get_static_value(value.tensor)
    return None


def _row_shape(value: Dense) -> list[Size]:
    return [] if value.tensor.dtype == tf.resource else shape_of_row(value)


def _spec(value: Value, lifted: Dense) -> Value | tf.TensorSpec:
    if value.dtype == tf.resource:
        return value
    return tf.TensorSpec(
        [s if isinstance(s, int) else None for s in _row_shape(lifted)], value.dtype
    )


def _key(size: Size) -> Hashable:
    return size.canonical if isinstance(size, Partition) else key_of(size)


def _may_be_negative(size: Size) -> bool:
    if isinstance(size, Partition):
        return size.minimum is None or size.minimum < 0
    return not is_dimension(size)
