"""Values that are known before the graph runs."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.analysis.folding import FOLDED_TYPES, FOLDS, MAX_ELEMENTS, elements, fold, measure
from graphfix.analysis.shapes import shape_of
from graphfix.ir.graph import ARG, Value

_MAX_DEPTH = 12
_MAX_REMEMBERED_BYTES = 64


def source_of(value: Value) -> Value:
    """The value behind any plain identities. One that waits, or has its own gradient, is kept."""
    while (
        value.node.op in ("Identity", "IdentityN")
        and not value.node.controls
        and "_gradient_op_type" not in value.node.proto.attr
    ):
        value = value.node.inputs[value.index]
    return value


def constant_of(value: Value, limit: int = MAX_ELEMENTS) -> Any | None:
    """The value as an array, if it is known and has at most `limit` elements."""
    return _fold(value, limit, _MAX_DEPTH, {})


def _fold(value: Value, limit: int, depth: int, seen: dict[Value, Any]) -> Any | None:
    while value.node.op in ("Identity", "IdentityN", "StopGradient", "EnsureShape"):
        value = value.node.inputs[value.index]
    if value not in seen:
        folded = _evaluate(value, limit, depth, seen)
        if folded is not None:
            folded = np.asarray(folded, value.dtype.as_numpy_dtype)
        seen[value] = folded if folded is not None and folded.size <= limit else None
    return seen[value]


def _evaluate(value: Value, limit: int, depth: int, seen: dict[Value, Any]) -> Any | None:
    node = value.node
    if node.op == ARG:
        return node.constant
    if node.op == "Const":
        tensor = node.proto.attr["value"].tensor if "value" in node.proto.attr else None
        if tensor is None or node.output.dtype in (None, tf.variant, tf.resource):
            return None
        small = math.prod(dim.size for dim in tensor.tensor_shape.dim) <= limit
        return _decoded(tensor) if small else None
    if node.op in ("Shape", "Size", "Rank"):
        shape = shape_of(node.inputs[0])
        is_known = shape.rank is not None if node.op == "Rank" else shape.is_fully_defined()
        return measure(node, shape.as_list()) if is_known else None
    # Floats are not folded, so that no rounding differs from the kernel's.
    if node.op not in FOLDS or not depth or value.dtype not in FOLDED_TYPES:
        return None
    inputs = []
    for operand in node.inputs:
        array = _fold(operand, limit, depth - 1, seen)
        if array is None or array.dtype.kind not in "bi":
            return None
        inputs.append(elements(array))
    outputs = fold(node, inputs)
    return outputs and outputs[value.index]


def _decoded(tensor: Any) -> Any:
    """Graphs repeat a few small constants, such as axes, and decoding one is slow."""
    if tensor.ByteSize() > _MAX_REMEMBERED_BYTES:
        return tf.make_ndarray(tensor)
    kind: Any = type(tensor)
    return _remembered(kind, tensor.SerializeToString()).copy()


@lru_cache(maxsize=256)
def _remembered(kind: Any, serialized: bytes) -> Any:
    return tf.make_ndarray(kind.FromString(serialized))
