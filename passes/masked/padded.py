"""A padded tensor inside a region, and the few moves that all padding rules are made of.

Padding may hold anything, NaN included, and so may its gradient. So an op that combines elements
along a padded axis masks its input, and an op that spreads elements along one masks its output.
Each is the other's gradient, so TensorFlow derives masked gradients of any order by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from graphfix.ext.building import current_target, tagged

from ..common.gradients import dense_gradient, is_differentiable
from .sizes import Dim, Size, bucket, is_stale, is_static, may_differ, true_size

# On a mask of all of a tensor's padding. With only the first, it is there for the gradient's sake.
ZEROED, ZEROS_ARE_READ = "_graphfix_zeroed", "_graphfix_zeros_are_read"


@dataclass
class Padded:
    tensor: tf.Tensor
    dims: list[Dim]  # The true shape.
    _zeroed: tf.Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.tensor.set_shape([dim if isinstance(dim, int) else None for dim in self.dims])

    @property
    def rank(self) -> int:
        return len(self.dims)

    def holding(self, tensor: tf.Tensor) -> Padded:
        """Other values of the same true shape."""
        return replace(self, tensor=tensor, _zeroed=None)

    def masked(self, fill: Any = 0) -> tf.Tensor:
        """The tensor with `fill` in its padding, where no gradient passes back."""
        if is_static(self.dims):
            return self.tensor
        if fill != 0:
            return keep(valid(self.dims), self.tensor, fill)
        if self._zeroed is None or is_stale(self._zeroed):
            self._zeroed = _with_zeros(self.tensor, self.dims)
        return tagged(self._zeroed, ZEROS_ARE_READ)

    def conformed(self, dims: Sequence[Dim]) -> Padded:
        """The same values under `dims`, which are known to be the same sizes."""
        if list(dims) == self.dims:
            return self
        tensor = self.tensor
        for axis, (old, new) in enumerate(zip(self.dims, dims, strict=True)):
            if may_differ(old, new):
                tensor = fit(tensor, axis, bucket(new))
        return Padded(tensor, list(dims))


def masks_by_multiplying(dtype: tf.DType) -> bool:
    """A CPU's MulNoNan is vectorised, and its select is not."""
    return current_target().is_host and dtype in (tf.float32, tf.float64)


def _with_zeros(tensor: tf.Tensor, dims: list[Dim]) -> tf.Tensor:
    if dims[-1] == 1 or not masks_by_multiplying(tensor.dtype):
        return keep(valid(dims), tensor)

    def make_ones() -> tf.Tensor:
        ones = tf.cast(valid(dims), tensor.dtype)
        # A broadcast along a short last axis is slow too.
        return tf.broadcast_to(ones, buckets(dims)) if isinstance(dims[-1], int) else ones

    sizes = next(dim for dim in dims if isinstance(dim, Size)).sizes
    ones = sizes.once(("ones", tensor.dtype, *dims), make_ones)
    zeroed = tf.raw_ops.MulNoNan(x=tensor, y=ones)
    zeroed.set_shape(tensor.shape)
    return zeroed


def spread(tensor: tf.Tensor, dims: Sequence[Dim]) -> Padded:
    """The result of an op that may have copied true elements into the padding."""
    result = Padded(tensor, list(dims))
    if not is_differentiable(tensor) or is_static(dims):
        return result
    zeroed = tagged(_with_zeros(tensor, result.dims), ZEROED)
    return Padded(zeroed, list(dims), zeroed)


def keep(condition: tf.Tensor, tensor: tf.Tensor, fill: Any = 0) -> tf.Tensor:
    other = tf.zeros([], tensor.dtype) if fill == 0 else tf.constant(fill, tensor.dtype)
    kept = tf.raw_ops.SelectV2(condition=condition, t=tensor, e=other)
    kept.set_shape(tensor.shape)
    return kept


def positions(dim: Dim) -> tf.Tensor:
    """0, 1, 2, ... to the end of the padding."""
    if isinstance(dim, int):
        return tf.range(dim)
    indices: tf.Tensor = dim.sizes.once(("positions", dim), lambda: tf.range(dim.bucket))
    return indices


def as_index(dim: Dim) -> tf.Tensor:
    return tf.cast(true_size(dim), tf.int32)


def along(vector: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor."""
    for _ in range(axis + 1, rank):
        vector = tf.expand_dims(vector, -1)
    return vector


def valid(dims: Sequence[Dim]) -> tf.Tensor:
    """True outside the padding. It broadcasts to the padded shape."""
    padded = [(axis, dim) for axis, dim in enumerate(dims) if isinstance(dim, Size)]
    if not padded:
        return tf.constant(True)
    sizes = padded[0][1].sizes

    def make() -> tf.Tensor:
        rank = len(dims)
        first, *rest = (along(positions(d), a, rank) < as_index(d) for a, d in padded)
        for mask in rest:
            first &= mask
        return first if sizes.exactness is None else first | (tf.size(sizes.exactness) > 0)

    mask: tf.Tensor = sizes.once(("valid", len(dims), *padded), make)
    return mask


def buckets(dims: Sequence[Dim]) -> tf.Tensor:
    """The padded shape."""
    return tf.convert_to_tensor([bucket(dim) for dim in dims], tf.int32)


def pad_axis(tensor: tf.Tensor, axis: int, before: int, after: Any) -> tf.Tensor:
    shape = tensor.shape.as_list()
    if current_target().compiles:
        # The gradient of a Pad is a Slice, which TensorFlow differentiates only once under XLA.
        own = tf.shape(tensor)
        whole = own + [before + after if other == axis else 0 for other in range(len(shape))]
        part = _range_of(axis, before, before + own[axis])
        longer = tf.raw_ops.StridedSliceGrad(shape=whole, dy=tensor, **part)
    else:
        longer = tf.pad(
            tensor, [[before, after] if a == axis else [0, 0] for a in range(len(shape))]
        )
    shape[axis] = None
    longer.set_shape(shape)
    return longer


def _range_of(axis: int, start: int, stop: Any) -> dict[str, Any]:
    """The arguments of a strided slice along one axis."""
    begin, end = [0] * axis + [start], [0] * axis + [stop]
    masks = dict.fromkeys(("begin_mask", "end_mask"), 2**axis - 1)
    return {"begin": begin, "end": end, "strides": [1] * len(end), **masks}


def fit(tensor: tf.Tensor, axis: int, length: Any, start: int = 0) -> tf.Tensor:
    """`length` elements of an axis from `start` on, with zeros where it has none."""
    shape = tensor.shape.as_list()
    longer, first = tensor, max(start, 0)
    if not _lies_within(start, length, shape[axis]):
        short = tf.maximum(start + length - tf.shape(tensor)[axis], 0)
        longer = pad_axis(tensor, axis, max(-start, 0), short)
    fitted = tf.strided_slice(longer, **_range_of(axis, first, first + length))
    shape[axis] = length if isinstance(length, int) else None
    fitted.set_shape(shape)
    return fitted


def _lies_within(start: Any, length: Any, size: Any) -> bool:
    return is_static([start, length, size]) and bool(0 <= start <= size - length)


def picked(tensor: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    """A gather with a dense gradient. That of `tf.gather` fails on some empty inner axes."""
    rank, added = tensor.shape.rank, indices.shape.rank
    if not axis:
        return tf.gather(dense_gradient(tensor), indices)
    taken = tf.gather(tf.transpose(tensor, [axis, *range(axis), *range(axis + 1, rank)]), indices)
    outer, inner = range(added, added + axis), range(added + axis, added + rank - 1)
    return tf.transpose(taken, [*outer, *range(added), *inner])


def take(x: Padded, axis: int, indices: tf.Tensor, size: Dim) -> Padded:
    """Elements of an axis by position. One that lies outside the axis is zero."""
    # The extra element gives an empty axis something to read.
    source = pad_axis(x.tensor, axis, 0, 1) if _may_be_empty(x.dims[axis]) else x.tensor
    found = (indices >= 0) & (indices < as_index(x.dims[axis])) & valid([size])
    taken = picked(source, keep(found, indices), axis)
    return Padded(keep(along(found, axis, x.rank), taken), replaced(x.dims, axis, size))


def _may_be_empty(dim: Dim) -> bool:
    return not dim.sizes.per_row if isinstance(dim, Size) else not dim


def window(x: Padded, axis: int, start: Dim, size: Dim, zeros: bool = False) -> Padded:
    """`size` elements of an axis from `start` on. With `zeros` it may reach past either end."""
    if start == 0 and size == x.dims[axis]:
        return x
    if isinstance(start, Size):
        return take(x, axis, positions(size) + as_index(start), size)
    if _lies_within(start, size, x.dims[axis]):
        return Padded(fit(x.tensor, axis, size, start), replaced(x.dims, axis, size))
    tensor = fit(x.masked() if zeros else x.tensor, axis, bucket(size), start)
    # What was cut off may now lie in the padding.
    return spread(tensor, replaced(x.dims, axis, size))


def replaced(dims: Sequence[Dim], axis: int, *new: Dim) -> list[Dim]:
    return [*dims[:axis], *new, *dims[axis + 1 :]]
