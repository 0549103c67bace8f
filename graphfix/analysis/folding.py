"""Shape arithmetic, done before the graph runs, on arrays whose elements may be symbols.

    Pack(n, 3) * 2   ->   [n * 2, 6]

An element is an int, None if nothing is known of it, or any object that stands for a size. Constant
folding, the analysis of sizes, the padder and the vectoriser all come here, each with its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ir.graph import Node

FOLDED_TYPES = (tf.int32, tf.int64, tf.bool)
MAX_ELEMENTS = 64

_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
    "Equal": operator.eq,
    "GreaterEqual": operator.ge,
}


class Symbolic:
    """A size that can follow arithmetic. Other objects can only be moved about."""

    def combine(self, node: Node, op: str, a: Any, b: Any) -> Any:
        """`op` of `a` and `b`, one of which is this size, or None if that cannot be told."""
        raise NotImplementedError


def fold(node: Node, inputs: Sequence[Any]) -> list[Any] | None:
    """The node's outputs as object arrays, if they can be told from these arrays for its inputs."""
    if node.op not in FOLDS or any(array is None for array in inputs):
        return None
    try:
        result = FOLDS[node.op](node, *inputs)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None  # An axis or an index is not static, or the kernel will say what is wrong.
    outputs = list(map(elements, result if isinstance(result, tuple) else [result]))
    dtype = node.output_dtypes[0]
    if dtype not in FOLDED_TYPES or any(array.size > MAX_ELEMENTS for array in outputs):
        return None
    # Python's integers do not wrap around as the kernel's do.
    ints = (n for array in outputs for n in array.flat if isinstance(n, int))
    return outputs if dtype.is_bool or all(dtype.min <= n <= dtype.max for n in ints) else None


def elements(sizes: Any) -> Any:
    """A size, a list of them or an array, as an object array. NumPy would look inside a tensor."""
    if isinstance(sizes, (np.ndarray, np.generic)):
        return np.asarray(sizes).astype(object)
    items = sizes if isinstance(sizes, list) else [sizes]
    return np.fromiter(items, object, len(items)).reshape([-1] if items is sizes else [])


def measure(node: Node, dims: Sequence[Any]) -> Any:
    """What a Shape, Size or Rank gives for a tensor of these sizes."""
    if node.op == "Size":
        return elements(_product(node, dims))
    return elements(len(dims) if node.op == "Rank" else list(dims))


def _combined(op: str, node: Node, a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return _ON_INTS[op](a, b)
    if op == "Mul" and any(isinstance(n, int) and n == 1 for n in (a, b)):
        return b if isinstance(a, int) else a
    symbols = [n for n in (a, b) if not isinstance(n, int)]
    follows = all(isinstance(n, Symbolic) for n in symbols)
    return symbols[0].combine(node, op, a, b) if follows else None


def _elementwise(node: Node, x: Any, y: Any) -> Any:
    return np.frompyfunc(partial(_combined, node.op, node), 2, 1)(x, y)


def _product(node: Node, sizes: Sequence[Any]) -> Any:
    static_first = sorted(sizes, key=lambda size: not isinstance(size, int))
    return reduce(lambda total, size: _combined("Mul", node, size, total), static_first, 1)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("not the plain arithmetic of shapes")


def _ints(array: Any, least: float = -math.inf) -> Any:
    _require(all(isinstance(n, int) and n >= least for n in array.flat))
    return array.astype(np.int64)


def _int(array: Any) -> int:
    return int(_ints(array).item())


def _cast(node: Node, array: Any) -> Any:
    _require(node.inputs[0].dtype.is_integer and node.output.dtype.is_integer)
    return array


def _strided_slice(node: Node, vector: Any, begin: Any, end: Any, strides: Any) -> Any:
    _require(not node.attr("ellipsis_mask") and begin.shape == (1,) and _int(strides))
    if node.attr("new_axis_mask"):
        return vector[None]
    if node.attr("shrink_axis_mask"):
        return vector[_int(begin), ...]
    start = None if node.attr("begin_mask") else _int(begin)
    return vector[start : None if node.attr("end_mask") else _int(end) : _int(strides)]


def _slice(_: Node, vector: Any, begin: Any, size: Any) -> Any:
    end = len(vector) if _int(size) == -1 else _int(begin) + _int(size)
    _require(vector.ndim == 1 and 0 <= _int(begin) <= end <= len(vector))
    return vector[_int(begin) : end]


def _stitch(_: Node, *arrays: Any) -> Any:
    half = len(arrays) // 2
    merged: dict[int, Any] = {}
    for indices, data in zip(arrays[:half], arrays[half:], strict=True):
        _require(indices.shape == data.shape)
        merged.update(zip(_ints(indices).flat, data.flat, strict=True))
    _require(sorted(merged) == list(range(len(merged))))
    return [merged[index] for index in range(len(merged))]


def _concat_offsets(node: Node, axis: Any, *shapes: Any) -> Any:
    at, offsets = _int(axis), tuple(np.zeros(len(shape), object) for shape in shapes)
    for before, shape, offset in zip(offsets, shapes, offsets[1:], strict=False):
        offset[at] = _combined("AddV2", node, before[at], shape[at])
    return offsets


def _prod(node: Node, vector: Any, axes: Any) -> Any:
    _require(vector.ndim == 1 and _int(axes) in (0, -1))
    return elements(_product(node, list(vector))).reshape([1] * node.attr("keep_dims"))


def _gather(node: Node, array: Any, indices: Any, axis: Any) -> Any:
    _require(not node.attr("batch_dims") and array.ndim)
    return array.take(_ints(indices, least=0), _int(axis))


def _difference(_: Node, x: Any, y: Any) -> Any:
    kept = np.flatnonzero(~np.isin(_ints(x), _ints(y)))
    return x[kept], kept


def _inverse(_: Node, order: Any) -> Any:
    _require(sorted(_ints(order)) == list(range(len(order))))
    return np.argsort(_ints(order))


def _range(_: Node, *bounds: Any) -> Any:
    start, stop, step = map(_int, bounds)
    _require((stop - start) * step >= 0)
    return list(range(start, stop, step)[: MAX_ELEMENTS + 1])


def _fill(_: Node, shape: Any, item: Any) -> Any:
    _require(math.prod(_ints(shape, least=0).tolist()) <= MAX_ELEMENTS)
    return np.broadcast_to(item.reshape([]), shape.tolist())


def _split(node: Node, x: Any, sizes: Any, axis: Any) -> Any:
    ends = np.cumsum(_ints(sizes, least=0))
    _require(ends[-1] == x.shape[_int(axis)])
    return tuple(np.split(x, ends[:-1], _int(axis)))


def _unpack(node: Node, array: Any) -> Any:
    moved = np.moveaxis(array, node.attr("axis"), 0)
    _require(len(moved) == node.attr("num"))
    return tuple(moved[index, ...] for index in range(len(moved)))


FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ON_INTS, _elementwise),
    **dict.fromkeys(("EnsureShape", "Identity", "StopGradient"), lambda _, x: x),
    "Cast": _cast,
    "ConcatOffset": _concat_offsets,
    "ConcatV2": lambda _, *xs: np.concatenate(xs[:-1], _int(xs[-1])),
    "DynamicStitch": _stitch,
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, _int(axis)),
    "Fill": _fill,
    "GatherV2": _gather,
    "InvertPermutation": _inverse,
    "ListDiff": _difference,
    "Neg": lambda _, x: -_ints(x).astype(object),
    "OnesLike": lambda _, x: np.ones(x.shape, object),
    "Pack": lambda node, *xs: np.stack(xs, node.attr("axis")),
    "Prod": _prod,
    "Range": _range,
    "Reshape": lambda _, x, shape: x.reshape(_ints(shape, least=-1)),
    "SelectV2": lambda _, condition, x, y: np.where(_ints(condition), x, y),
    "Slice": _slice,
    "SplitV": _split,
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attr("squeeze_dims")) or None),
    "StridedSlice": _strided_slice,
    "Transpose": lambda _, x, order: x.transpose(_ints(order)),
    "Unpack": _unpack,
    "ZerosLike": lambda _, x: np.zeros(x.shape, object),
}
