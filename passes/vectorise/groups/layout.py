"""Where each row lies in the blocks, on the way into them and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.building import tagged

from ...common.gradients import take
from ...common.partitions import DISTINCT, count_ids
from ...common.sorting import inverse_permutation, position_dtype
from ..lifting.forms import TWO_RAGGED_AXES, per_row
from ..lifting.partition import Partition, Rows, Size, narrow, product
from ..lifting.pieces import in_pieces
from ..lifting.values import (
    Dense,
    Flat,
    Lifted,
    PerRow,
    Same,
    dims_of,
    materialised,
    move_axis,
    reshape,
)

_Reader = Callable[[tf.Tensor, tf.Tensor], Dense]  # Takes a slice's number, and its row count.


def as_axis(rows: Rows, size: Size) -> Partition:
    return size.as_axis("a map's body") if isinstance(size, Partition) else rows.uniform(size)


class Shape:
    """A row's result. If it has `unjoined` sizes, their product is its first."""

    def __init__(self, sizes: list[Size], unjoined: list[Partition]) -> None:
        axes = [axis for axis, size in enumerate(sizes) if isinstance(size, Partition)]
        if len(axes) > 1:
            raise Declined(TWO_RAGGED_AXES)
        self.sizes, self.unjoined = sizes, unjoined
        self.axis = 0 if unjoined else axes[0] if axes else None


def piece_of(block: Rows, value: Lifted, shape: Shape) -> tf.Tensor:
    """A block's result, with its rows joined along the axis that has padding."""
    dense = materialised(block, value)
    if isinstance(dense, Flat):
        raise Declined("a size of it is not padded")
    tensor, sizes = per_row(block, dense).tensor, shape.sizes
    if shape.unjoined:
        return reshape(tensor, [product(dims_of(tensor)[:3]), *dims_of(tensor)[3:]])
    if any(map(tf.is_tensor, sizes)):  # A size of 0 was padded to 1.
        ends = (slice(None if isinstance(size, Partition) else narrow(size)) for size in sizes)
        tensor = tensor[(slice(None), *ends)]
    tensor.set_shape([None, *(size if isinstance(size, int) else None for size in sizes)])
    if shape.axis is None:
        return tensor
    tensor = move_axis(tensor, shape.axis + 1, 1)
    _, width, *inner = dims_of(tensor)
    return reshape(tensor, [block.count * width, *inner])


class Layout:
    """The rows in the order that they run in, cut into slices."""

    def __init__(self, rows: Rows, order: tf.Tensor, slice_ids: tf.Tensor) -> None:
        self._rows, self._order, self._slice_ids = rows, order, slice_ids
        self.slice_count = tf.cast(tf.reduce_max(tf.concat([slice_ids, [-1]], 0)), tf.int32) + 1
        self._counts = count_ids(slice_ids, self.slice_count)
        self.narrow_counts = tf.cast(self._counts, tf.int32)
        self._padded: dict[Partition, tuple[tf.Tensor, Partition]] = {}
        self._sources: dict[Partition, tf.Tensor] = {}

    @cached_property
    def _places(self) -> tf.Tensor:
        return tagged(inverse_permutation(self._order), DISTINCT)

    def _widened(self, partition: Partition) -> tuple[tf.Tensor, Partition]:
        """The width of each slice, and the padded lengths of the rows in their order."""
        if partition not in self._padded:
            lengths = tf.gather(partition.lengths, self._order)
            lengths = tf.cast(lengths, position_dtype("UnsortedSegmentMax"))
            widths = tf.math.unsorted_segment_max(lengths, self._slice_ids, self.slice_count)
            widths = tf.maximum(tf.cast(widths, tf.int64), 1)
            padded = Partition(self._rows, tf.gather(widths, self._slice_ids), minimum=1)
            self._padded[partition] = widths, padded
        return self._padded[partition]

    def reader(self, value: Dense) -> _Reader:
        return self._rows.once((self, value), lambda: self._reader(value))

    def _reader(self, value: Dense) -> _Reader:
        if isinstance(value, Same):
            shared = (
                value if value.tensor.dtype == tf.resource else Same(_not_empty(value.tensor, 0))
            )
            return lambda number, count: shared
        tensor = _not_empty(value.tensor, 1)
        if isinstance(value, PerRow):
            items = in_pieces(take(tensor, self._order), self._counts)
            return lambda number, count: PerRow(items(number))
        partition = value.partition.canonical
        widths, padded = self._widened(partition)
        if partition not in self._sources:
            places = padded.counting_from(tf.gather(partition.starts, self._order))
            ends = padded.spread(tf.gather(partition.splits[1:], self._order))
            sources = tf.where(places < ends, places, partition.splits[-1])
            self._sources[partition] = tagged(sources, DISTINCT)
        # The padding reads one more value, whose gradient is dropped.
        longer = tf.concat([tensor, tf.zeros([1, *dims_of(tensor)[1:]], tensor.dtype)], axis=0)
        piece = in_pieces(take(longer, self._sources[partition]), widths * self._counts)

        def block(number: tf.Tensor, count: tf.Tensor) -> PerRow:
            values = piece(number)
            total, *inner = dims_of(values)
            return PerRow(
                move_axis(reshape(values, [count, total // count, *inner]), 1, value.axis + 1)
            )

        return block

    def restored(self, tensor: tf.Tensor, shape: Shape) -> Lifted:
        """The joined pieces, without padding and in the rows' own order."""
        if shape.axis is None:
            return PerRow(take(tensor, self._places))
        partition = as_axis(self._rows, shape.sizes[shape.axis])
        axes = tuple(own.canonical for own in shape.unjoined or [partition])
        places = self._rows.once((self, *axes), lambda: self._true_places(axes, partition))
        return Flat(take(tensor, tagged(places, DISTINCT)), partition, shape.axis)

    def _true_places(self, axes: Sequence[Partition], joined: Partition) -> tf.Tensor:
        """Where each flat value lies in the joined pieces, which were padded along `axes`."""
        widths = [self._widened(own)[1].lengths for own in axes]
        starts = tf.gather(tf.cumsum(math.prod(widths), exclusive=True), self._places)
        if len(axes) == 1:
            return joined.counting_from(starts)
        lines, columns = axes  # Line by line, since each is followed by its own padding.
        steps = lines.positions * lines.spread(tf.gather(widths[1], self._places))
        cells = Partition(
            Rows(lines.total, policy=self._rows.policy),
            lines.spread(columns.lengths),
            joined.total,
            0,
        )
        return cells.counting_from(lines.spread(starts) + steps)


def _not_empty(tensor: tf.Tensor, first_axis: int) -> tf.Tensor:
    """No bucket is 0. This copies nothing unless a size is."""
    dims = dims_of(tensor)
    if all(isinstance(size, int) for size in dims[first_axis:]):
        return tensor
    paddings = [
        [0, 0 if axis < first_axis or isinstance(size, int) else tf.maximum(1 - size, 0)]
        for axis, size in enumerate(dims)
    ]
    padded = tf.pad(tensor, paddings, constant_values=tf.zeros([], tensor.dtype))
    padded.set_shape([None if a < first_axis else size for a, size in enumerate(tensor.shape)])
    return padded
