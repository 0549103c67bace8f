"""Lifts a `tf.custom_gradient`. Its gradient function is traced for one row, and lifted as well."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphfix.ext import Context, Declined, Graph, replace
from graphfix.ext.analysis import live_nodes
from graphfix.ext.building import trace_function
from graphfix.ext.gradients import call_gradient, is_float, with_gradient
from graphfix.ext.sizes import shape_of

from ..common.gradients import dense_gradient
from .idle import NeedsGuard
from .lifting.bundles import Bundle
from .lifting.call import Call
from .lifting.forms import flat, varying
from .lifting.partition import Rows
from .lifting.values import Flat, Lifted, PerRow, materialised
from .rules.pointwise import like


def lift_custom_gradient(call: Call) -> list[Lifted]:
    node, rows = call.node, call.rows
    if (
        node.op != "IdentityN"
        or tf.resource in node.output_dtypes
        or tf.variant in node.output_dtypes
    ):
        raise Declined("a custom gradient of this kind has to see one row at a time")
    function, slots = _for_one_row(call)
    # Even a value that all rows share gets a gradient from each, which need not be linear.
    bundle = Bundle(
        [*(varying(rows, value) for value in call.values), PerRow(rows.counter.lengths)]
    )
    start, has_rows, evaluate = bundle.first_value, rows.unguarded is None, call.evaluate

    def for_all_rows(tensors: Sequence[tf.Tensor], upstream: Sequence[Any]) -> list[Any]:
        tensors = list(map(tf.identity, tensors))  # So that they are in the gradient's own graph.
        own = Rows(tf.shape(tensors[-1])[0], None if has_rows else function)
        inputs = [varying(own, materialised(own, v)) for v in bundle.rebuilt(own, tensors)[:-1]]
        given = [
            like(x, tf.zeros_like(x.tensor) if g is None else _shaped(g, x.tensor))
            for x, g, value in zip(inputs, upstream[start:-1], node.inputs, strict=True)
            if is_float(value)
        ]
        results = Call(node, own, [], evaluate).run(function, own, [*inputs, *given])
        gradients: list[Any] = [None] * len(tensors)
        for slot, result in zip(slots, results, strict=True):
            x, gradient = inputs[slot], varying(own, materialised(own, result))
            if isinstance(gradient, Flat) and not isinstance(x, Flat):
                raise Declined(
                    "its custom gradient differs in shape by row, and its input does not"
                )
            gradient = flat(own, gradient, x.axis) if isinstance(x, Flat) else gradient
            gradients[start + slot] = gradient.tensor
        return gradients

    def trial(*tensors: tf.Tensor) -> None:
        for_all_rows(tensors, [None] * len(tensors))

    try:  # When the tape asks, it is too late to decline.
        trace_function(trial, list(map(tf.TensorSpec.from_tensor, bundle.tensors)))
    except NeedsGuard:
        if rows.unguarded is None:
            raise Declined("a branch of its custom gradient may have no rows") from None
        raise NeedsGuard(rows.unguarded) from None
    settings = contextvars.copy_context()
    tensors = with_gradient(
        list(map(dense_gradient, bundle.tensors)),
        lambda op, *upstream: settings.copy().run(for_all_rows, op.inputs, upstream),
    )
    forms = (varying(rows, value) for value in call.values)
    return [like(form, tensor) for form, tensor in zip(forms, tensors[start:], strict=False)]


def drop_unusable_gradients(context: Context, functions: Sequence[Graph]) -> bool:
    """A saved gradient that could only raise becomes an op that raises. Says if there was one."""
    unusable = context.module.unusable_gradients
    nodes = [
        node
        for function in functions
        for node in live_nodes(function)
        if node.op == "IdentityN"
        and node.attr("_gradient_op_type", "") in unusable
        and tf.variant not in node.output_dtypes
    ]
    for node in nodes:
        built = context.build(_refusing_gradients, node.inputs, like=node)
        replace(node, built.outputs, built.effects)
    return bool(nodes)


def _refusing_gradients(*tensors: tf.Tensor) -> list[tf.Tensor]:
    message = "a custom gradient that reads tensors of a loop does not survive saving"
    return [
        tf.raw_ops.PreventGradient(input=t, message=message)
        if t.dtype.is_floating or t.dtype.is_complex
        else t
        for t in tensors
    ]


def _for_one_row(call: Call) -> tuple[Graph, list[int]]:
    """A function of the inputs and the outputs' gradients, and whose gradients it returns."""
    node, slots = call.node, list[int]()

    def code(*tensors: tf.Tensor) -> list[tf.Tensor]:
        rest = iter(tensors[len(node.inputs) :])
        upstream = [next(rest) if is_float(value) else None for value in node.inputs]
        gradients = call_gradient(node, tensors[: len(node.inputs)], upstream)
        slots.extend(
            i for i, g in enumerate(gradients) if g is not None and is_float(node.inputs[i])
        )
        return [gradients[slot] for slot in slots]

    specs = [tf.TensorSpec(shape_of(value), value.dtype) for value in node.inputs]
    floats = [spec for spec, value in zip(specs, node.inputs, strict=True) if is_float(value)]
    return trace_function(code, [*specs, *floats]), slots


def _shaped(gradient: Any, like: tf.Tensor) -> tf.Tensor:
    dense = tf.identity(tf.convert_to_tensor(gradient))
    dense.set_shape(like.shape)
    return dense
