"""Follows a row's length through the arithmetic that builds shapes.

`tf.reshape(row, [tf.shape(row)[0], -1])` has to be seen to keep the row's partition. Each function
here returns None where it has nothing to add, and the op is then lifted as any other.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from graphfix.ext import Node
from graphfix.ext.ops import for_ops
from graphfix.ext.sizes import elements, fold

from ..lifting.call import Call, Result
from ..lifting.partition import Partition, Size, is_dimension, is_one, known_equal, product
from ..lifting.values import Encoded, Listed, PerRow, Same, Sizes, as_sizes, rank_of, shape_of_row


def follow(call: Call) -> Result | None:
    follower = _FOLLOWERS.get(call.op)
    if follower is None or any(isinstance(value, (Encoded, Listed)) for value in call.inputs):
        return None
    return follower(call)


def size_product(sizes: list[Size]) -> Size | None:
    ragged = [size for size in sizes if isinstance(size, Partition)]
    fixed = [size for size in sizes if not isinstance(size, Partition)]
    if len(ragged) > 1:
        return None
    return ragged[0].times(product(fixed)) if ragged else product(fixed)


def _shape(call: Call) -> Result | None:
    if any(value.tensor.shape.rank is None for value in call.values):
        return None
    return [Sizes(shape_of_row(value), call.attr("out_type")) for value in call.values]


def _size(call: Call) -> Result | None:
    if call.value(0).tensor.shape.rank is None:
        return None
    size = size_product(shape_of_row(call.value(0)))
    return None if size is None else Sizes([size], call.attr("out_type"), is_scalar=True)


def _rank(call: Call) -> Result | None:
    known = call.value(0).tensor.shape.rank is not None
    return Sizes([rank_of(call.value(0))], tf.int32, is_scalar=True) if known else None


def _vector(call: Call) -> Sizes | None:
    first = call.inputs[0]
    return first if isinstance(first, Sizes) and not first.is_scalar else None


def _moved(call: Call) -> Result | None:
    """For an op that only picks or joins elements. Those that it joins need not be followed yet."""
    count = {"Pack": len(call.inputs), "ConcatV2": len(call.inputs) - 1}.get(call.op, 1)
    if call.op not in ("Pack", "ConcatV2") and not isinstance(call.inputs[0], Sizes):
        return None
    parts = [as_sizes(call.rows, value) for value in call.inputs[:count]]
    arrays = [p and elements(p.items[0] if p.is_scalar else list(p.items)) for p in parts]
    settings = map(call.known, range(count, len(call.inputs)))
    outputs = fold(call.node, [*arrays, *(None if s is None else elements(s) for s in settings)])
    if outputs is None or any(array.ndim > 1 for array in outputs):
        return None
    dtype = call.node.output_dtypes[0]
    return [Sizes(list(array.flat), dtype, is_scalar=not array.ndim) for array in outputs]


def _stitched(call: Call) -> Result | None:
    """The gradient of a reduction puts 1 in the place of each reduced size."""
    parts = [as_sizes(call.rows, value) for value in call.inputs]
    if not any(isinstance(value, Sizes) for value in call.inputs):
        return None
    arrays = [p and elements(p.items[0] if p.is_scalar else list(p.items)) for p in parts]
    outputs = fold(call.node, arrays)
    return None if outputs is None else Sizes(list(outputs[0].flat), call.node.output.dtype)


def _aligned_shapes(call: Call) -> list[tuple[Size, Size]] | None:
    """The sizes of two shapes, axis by axis, if it is known which of them are broadcast."""
    first, second = (as_sizes(call.rows, value) for value in call.inputs)
    if first is None or second is None or not any(isinstance(v, Sizes) for v in call.inputs):
        return None
    rank = max(len(first.items), len(second.items))
    shapes: list[list[Size]] = [[*[1] * (rank - len(s.items)), *s.items] for s in (first, second)]
    pairs = list(zip(*shapes, strict=True))
    return pairs if all(is_one(a) or is_one(b) or known_equal(a, b) for a, b in pairs) else None


def _broadcast_shape(call: Call) -> Result | None:
    pairs = _aligned_shapes(call)
    if pairs is None:
        return None
    return Sizes([b if is_one(a) else a for a, b in pairs], call.attr("T"))


def _broadcast_axes(call: Call) -> Result | None:
    """The op also names an axis whose size happens to be 1. A sum along it changes nothing."""
    pairs, sums = _aligned_shapes(call), call.node.users
    if pairs is None or not all(map(_keeps_or_restores_axes, sums)):
        return None
    axes = ([axis for axis, pair in enumerate(pairs) if is_one(pair[side])] for side in (0, 1))
    return [Same(tf.constant(own, call.attr("T"))) for own in axes]


def _keeps_or_restores_axes(node: Node) -> bool:
    is_reshaped = all(user.op == "Reshape" for user in node.users)
    return node.op == "Sum" and (is_reshaped or node.attr("keep_dims"))


def _cast(call: Call) -> Result | None:
    sizes, dtype = call.inputs[0], call.attr("DstT")
    if not isinstance(sizes, Sizes):
        return None
    if dtype in (tf.float32, tf.float64) and sizes.is_scalar:
        return _length_as_float(call, sizes.items[0], dtype)
    if dtype not in (tf.int32, tf.int64):
        return None
    if dtype == tf.int32 and not all(map(_fits_int32, sizes.items)):
        return None
    return Sizes(sizes.items, dtype, sizes.is_scalar)


def _length_as_float(call: Call, size: Size, dtype: tf.DType) -> Result | None:
    """Remembered, so that `tf.range(n, dtype=tf.float32)` is seen to have the length n."""
    if not isinstance(size, Partition) or not _fits_int32(size):
        return None
    return PerRow(tf.cast(size.lengths, dtype), length_of=size)


def _fits_int32(size: Size) -> bool:
    if isinstance(size, Partition):
        return size.base.source is None and size.minimum is not None
    return abs(size) < 2**31 if isinstance(size, int) else bool(size.dtype == tf.int32)


def _prod(call: Call) -> Result | None:
    sizes = _vector(call)
    if sizes is None or call.attr("keep_dims") or not all(map(_is_real_size, sizes.items)):
        return None
    axes = call.known(1)
    size = size_product(sizes.items) if axes is not None and axes.size == 1 else None
    return None if size is None else Sizes([size], sizes.dtype, is_scalar=True)


def _is_real_size(size: Size) -> bool:
    """A length or dimension, as opposed to integer data, whose arithmetic may overflow."""
    if isinstance(size, int):
        return 0 <= size < 2**31
    if isinstance(size, Partition):
        return _fits_int32(size) and (size.minimum or 0) >= 0
    return is_dimension(size)


def _arithmetic(call: Call) -> Result | None:
    if not any(isinstance(value, Sizes) for value in call.inputs):
        return None
    left, right = (as_sizes(call.rows, value) for value in call.inputs)
    if left is None or right is None or not (left.is_scalar and right.is_scalar):
        return None
    a, b = left.items[0], right.items[0]
    if isinstance(a, int) and call.op != "Sub":
        a, b = b, a
    if not isinstance(a, Partition) or not _fits_int32(a):
        return None
    if call.op == "Mul" and not isinstance(b, Partition) and _is_real_size(a) and _is_real_size(b):
        is_small = not isinstance(b, int) or b <= 4096
        return Sizes([a.times(b)], left.dtype, is_scalar=True) if is_small else None
    if call.op != "Mul" and isinstance(b, int) and abs(b) < 2**24:
        return Sizes([a.plus(-b if call.op == "Sub" else b)], left.dtype, is_scalar=True)
    return None


def _extreme(call: Call) -> Result | None:
    """`tf.eye(n)` takes the smaller of n and n."""
    a, b = call.inputs
    if not (isinstance(a, Sizes) and isinstance(b, Sizes) and a.is_scalar and b.is_scalar):
        return None
    return a if known_equal(a.items[0], b.items[0]) else None


_FOLLOWERS: dict[str, Callable[[Call], Result | None]] = {
    "Shape": _shape,
    "ShapeN": _shape,
    "Size": _size,
    "Rank": _rank,
    **for_ops("ConcatV2 ExpandDims GatherV2 Pack Reshape Slice SplitV StridedSlice Unpack", _moved),
    "BroadcastArgs": _broadcast_shape,
    "BroadcastGradientArgs": _broadcast_axes,
    "DynamicStitch": _stitched,
    "Cast": _cast,
    "Prod": _prod,
    **for_ops("Add AddV2 Mul Sub", _arithmetic),
    **for_ops("Maximum Minimum", _extreme),
}
