"""Slices, one axis at a time. Bounds that differ by row make that axis the ragged one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.building import current_target

from ...common.gradients import take
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import flat, picked, stacked
from ..lifting.partition import Partition, Rows, Size, key_of, known_equal, narrow, wide
from ..lifting.values import (
    Dense,
    Flat,
    PerRow,
    Same,
    dims_of,
    move_axis,
    normal_axis,
    position_of,
    rank_of,
    shape_of_row,
)
from .creation import broadcast_from, broadcast_to
from .indexing import gathered
from .pointwise import like
from .reshaping import expanded

_OUT_OF_BOUNDS = "StridedSlice: an index is out of bounds"


@dataclass
class _Cut:
    start: Size | None = None
    stop: Size | None = None
    step: int = 1
    is_index: bool = False  # `x[start]`, which drops the axis.

    @property
    def is_whole(self) -> bool:
        return self.start is None and self.stop is None and self.step == 1

    @property
    def varies(self) -> bool:
        return isinstance(self.start, Partition) or isinstance(self.stop, Partition)


def _strided_slice(call: Call) -> Result:
    value = call.value(0)
    begins, ends, steps = call.sizes(1), call.sizes(2), call.sizes(3)
    cuts: list[_Cut] = []
    new_axes: list[int] = []

    def flagged(mask: str, index: int) -> bool:
        return bool(call.attr(f"{mask}_mask") >> index & 1)

    named = [
        i for i in range(len(begins)) if not flagged("ellipsis", i) and not flagged("new_axis", i)
    ]
    for index, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        if flagged("ellipsis", index):
            cuts += [_Cut() for _ in range(rank_of(value) - len(named))]
        elif flagged("new_axis", index):
            new_axes.append(sum(not cut.is_index for cut in cuts) + len(new_axes))
        elif not isinstance(step, int) or not step:
            raise Declined("its stride is not a constant")
        elif flagged("shrink_axis", index):
            cuts.append(_Cut(begin, is_index=True))
        else:
            start = None if flagged("begin", index) else begin
            cuts.append(_Cut(start, None if flagged("end", index) else end, step))
    value = _sliced_before_broadcast(call, value, cuts) or _sliced(call.rows, value, cuts)
    for axis in new_axes:
        value = expanded(value, axis)
    return value


def _sliced_before_broadcast(call: Call, value: Dense, cuts: list[_Cut]) -> Dense | None:
    """A CPU takes far longer to slice an inner axis than to broadcast the slice again."""
    origin = broadcast_from(call.rows, value) if current_target().is_host else None
    if origin is None or not len(cuts) <= rank_of(origin[0]) == rank_of(value):
        return None
    source, shape = origin
    made = {axis: cut for axis, cut in enumerate(cuts) if not cut.is_whole}
    wanted = list(shape)
    for axis, cut in sorted(made.items(), reverse=True):
        size, own = shape[axis], shape_of_row(source)[axis]
        if not (isinstance(size, int) and isinstance(own, int) and own == size):
            return None
        if not (isinstance(cut.start, int | None) and isinstance(cut.stop, int | None)):
            return None
        kept = range(size)[cut.start : cut.stop : cut.step]
        wanted[axis : axis + 1] = [] if cut.is_index else [len(kept)]
    return broadcast_to(call, _sliced(call.rows, source, cuts), wanted) if made and wanted else None


def _strided_slice_grad(call: Call) -> Result:
    """The same slice, with the axis of rows before it."""
    value = call.value(4)
    if isinstance(value, Flat):
        return _gradient_of_inner_slice(call, value)
    firsts = call.rows.count, 0, 0, 1
    settings = [
        tf.concat([[first], tf.cast(call.same(index), tf.int32)], axis=0)
        for index, first in enumerate(firsts)
    ]
    if (strides := call.known(3)) is not None:  # A loop's gradient keeps only constants as such.
        settings[3] = tf.constant([1, *strides], tf.int32)
    names = [f"{mask}_mask" for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")]
    masks = {name: 2 * call.attr(name) + (name in names[:2]) for name in names}
    return PerRow(call.emit(*settings, value.tensor, Index=tf.int32, **masks)[0])


def _gradient_of_inner_slice(call: Call, value: Flat) -> Flat:
    """For a slice that takes all of the first axis, which is the ragged one."""
    (length, *inner), steps = call.sizes(0), call.constant(3)
    masks = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    first = {mask for mask in masks if call.attr(f"{mask}_mask") & 1}
    named = len(steps) - 1 - call.attr("new_axis_mask").bit_count()
    is_whole = (first == {"begin", "end"} and steps[0] == 1) or (
        first == {"ellipsis"} and named <= len(inner)
    )
    fixed = [narrow(size) for size in inner if not isinstance(size, Partition)]
    if (
        value.axis
        or not is_whole
        or not known_equal(length, value.partition)
        or len(fixed) < len(inner)
    ):
        raise Declined("it places its values along the ragged axis")
    shape = tf.cast(tf.stack([value.partition.total, *fixed]), call.attr("Index"))
    return value.with_tensor(call.emit(shape, *map(call.same, (1, 2, 3)), value.tensor)[0])


def _sliced(rows: Rows, value: Dense, cuts: list[_Cut]) -> Dense:
    if len(cuts) > rank_of(value):
        raise Declined("it has more indices than its input has axes")
    remaining = dict(enumerate(cuts))
    # Indices come before ranges, and the ragged axis before others, which may then become ragged.
    ragged = value.axis if isinstance(value, Flat) else None
    order = sorted(remaining, key=lambda a: (not cuts[a].is_index, a != ragged, not cuts[a].varies))
    for original in order:
        axis = original - sum(cuts[a].is_index for a in range(original) if a not in remaining)
        cut = remaining.pop(original)
        if not cut.is_whole:
            value = _cut(rows, value, axis, cut)
    return value


def _cut(rows: Rows, value: Dense, axis: int, cut: _Cut) -> Dense:
    if not cut.varies and not (isinstance(value, Flat) and axis == value.axis):
        return _fixed_cut(value, axis, cut)
    if cut.is_index:
        assert cut.start is not None
        return element(rows, value, axis, cut.start)
    if isinstance(value, Same):
        return _window(rows, value, axis, cut)
    value = flat(rows, value, axis)
    first, partition = _span(rows, value.partition, cut)
    return picked(value, partition, first, cut.step)


def _fixed_cut(value: Dense, axis: int, cut: _Cut) -> Dense:
    start, stop = (b if b is None or isinstance(b, int) else wide(b) for b in (cut.start, cut.stop))
    if (
        tf.is_tensor(start)
        or tf.is_tensor(stop)
        or any(abs(b or 0) >= 2**31 for b in (start, stop))
    ):
        # One dtype for all bounds, and int32 so that they stay in host memory.
        start, stop = (
            b if b is None else tf.cast(tf.clip_by_value(wide(b), -(2**31), 2**31 - 1), tf.int32)
            for b in (start, stop)
        )
    chosen: Any = start if cut.is_index else slice(start, stop, cut.step)
    position = position_of(value, axis)
    if isinstance(chosen, int) and chosen in (0, -1) and value.tensor.shape[position] == 1:
        tensor = tf.squeeze(value.tensor, position)  # Unlike a slice, it copies nothing.
    else:
        tensor = value.tensor[(*[slice(None)] * position, chosen)]
    if isinstance(value, Flat):
        return value.with_tensor(tensor, value.axis - (cut.is_index and axis < value.axis))
    return like(value, tensor)


def element(rows: Rows, value: Dense, axis: int, index: Size) -> Dense:
    length = shape_of_row(value)[axis]
    if isinstance(value, Same) and isinstance(index, Partition) and _follows_counter(index):
        return _own_element(rows, value, axis, index.offset)
    place, size = wide(index), wide(length)
    rows.require((place >= -size) & (place < size), _OUT_OF_BOUNDS)
    # Clamped, so that a failing index does not read another row before the check stops the step.
    place = tf.maximum(tf.minimum(tf.where(place < 0, place + size, place), size - 1), 0)
    if isinstance(value, Same):
        return PerRow(take(move_axis(value.tensor, axis, 0), place))
    if isinstance(value, Flat) and axis != value.axis:
        return gathered(rows, value, PerRow(place), axis)
    value = flat(rows, value, axis)
    return PerRow(take(value.tensor, value.partition.starts + place))


def _follows_counter(index: Partition) -> bool:
    return index.base is index.rows.counter and index.offset >= 0


def _own_element(rows: Rows, value: Same, axis: int, offset: int) -> PerRow:
    """`x[i + offset]`, for the loop's index i."""
    tensor = move_axis(value.tensor, axis, 0)
    rows.require(rows.count + offset <= dims_of(tensor)[0], _OUT_OF_BOUNDS)
    origin = value.slice_of and (value.slice_of[0], value.slice_of[1] + offset)
    rows.reads_own_rows = True
    return PerRow(tensor[offset : offset + rows.count], origin)


def noting_slice(call: Call, tensor: tf.Tensor) -> Same:
    """The result of an op that is the same for all rows. `v[k:]` and `v[:-1]` remember `v`."""
    if call.op != "StridedSlice" or call.same(0).shape.rank != 1 or tensor.shape.rank != 1:
        return Same(tensor)
    begin, step = call.known(1), call.known(3)
    if begin is None or step is None or step.tolist() != [1] or call.attr("ellipsis_mask"):
        return Same(tensor)
    start = 0 if call.attr("begin_mask") else int(begin[0])
    return Same(tensor, (call.same(0), start) if start >= 0 else None)


def _window(rows: Rows, value: Same, axis: int, cut: _Cut) -> Flat:
    """A range of a tensor that all rows share."""
    tensor = move_axis(value.tensor, axis, 0)
    length = dims_of(tensor)[0]
    splits = _consecutive_splits(rows, cut)
    if splits is not None:

        def side_by_side() -> tuple[Partition, slice]:
            bounds = tf.where(splits < 0, splits + wide(length), splits)
            bounds = tf.clip_by_value(bounds, 0, wide(length))
            first, last = narrow(bounds[0]), narrow(bounds[-1])
            partition = Partition.from_splits(rows, bounds - bounds[0], tf.maximum(last - first, 0))
            rows.require(partition.lengths >= 0, "the row splits of a ragged tensor decrease")
            return partition, slice(first, last)

        partition, span = rows.once(("splits", splits.ref(), key_of(length)), side_by_side)
        rows.reads_ragged_rows = True
        return Flat(tensor[span], partition, axis)
    if any(isinstance(b, Partition) and b.base is rows.counter for b in (cut.start, cut.stop)):
        raise Declined("the rows' windows overlap, and all of them would be held at once")
    first, partition = _span(rows, rows.uniform(length), cut)
    indices = partition.spread(first) + cut.step * partition.positions
    return Flat(take(tensor, indices), partition, axis)


def _consecutive_splits(rows: Rows, cut: _Cut) -> tf.Tensor | None:
    """The vector s, if the cut is `s[:-1][i]:s[1:][i]`, as it is in `ragged[i]`."""
    bounds = [
        b.source.element_of for b in (cut.start, cut.stop) if isinstance(b, Partition) and b.source
    ]
    if cut.step != 1 or len(bounds) < 2 or any(bound is None for bound in bounds):
        return None
    (vector, first), (other, second) = bounds
    if vector is not other or second != first + 1 or vector.shape.rank != 1:
        return None

    def make() -> tf.Tensor:
        # With no rows the loop read nothing, and the vector may even be empty.
        padded = tf.concat([tf.cast(vector[first:], tf.int64), tf.zeros([1], tf.int64)], 0)
        return padded[: rows.count + 1]

    return rows.once(("consecutive", vector.ref(), first), make)


def _span(rows: Rows, old: Partition, cut: _Cut) -> tuple[tf.Tensor, Partition]:
    """Each row's first position and number of values, with bounds clamped as in Python."""
    lengths, forward = old.lengths, cut.step > 0

    def clamped(bound: Size | None, default: tf.Tensor) -> tf.Tensor:
        if bound is None:
            return default
        place = tf.where(wide(bound) < 0, wide(bound) + lengths, wide(bound))
        return (
            tf.clip_by_value(place, 0, lengths)
            if forward
            else tf.clip_by_value(place, -1, lengths - 1)
        )

    zeros = tf.zeros_like(lengths)
    first = clamped(cut.start, zeros if forward else lengths - 1)
    start, stop = 0 if cut.start is None else cut.start, cut.stop
    if cut.step == -1 and cut.start is None and stop is None:
        return first, old
    if cut.step == 1 and isinstance(start, int) and start >= 0:
        if stop is None or known_equal(stop, old):
            return first, old.shortened(start)
        if isinstance(stop, int) and stop < 0:
            return first, old.shortened(start - stop)

    def make() -> Partition:
        distance = clamped(stop, lengths if forward else zeros - 1) - first
        distance = tf.maximum(distance if forward else -distance, 0)
        counts = (distance + abs(cut.step) - 1) // abs(cut.step)
        return Partition(rows, counts, minimum=0)

    return first, rows.once(("span", old, cut.step, key_of(cut.start), key_of(stop)), make)


def exact_slice(rows: Rows, value: Dense, axis: int, start: Size, size: Size, op: str) -> Dense:
    """`size` elements from `start` on, or all if it is -1. It fails where they are not there."""
    length = shape_of_row(value)[axis]
    takes_rest = isinstance(size, int) and size == -1
    if isinstance(start, int) and start == 0 and (takes_rest or known_equal(size, length)):
        return value
    count = wide(length) - wide(start) if takes_rest else wide(size)
    if not takes_rest and not isinstance(size, int):
        count = tf.where(tf.equal(count, -1), wide(length) - wide(start), count)
    inside = (wide(start) >= 0) & (count >= 0) & (wide(start) + count <= wide(length))
    rows.require(inside, f"{op}: the slice does not fit in a row")
    if not any(isinstance(number, Partition) for number in (start, size, length)):
        both_known = isinstance(start, int) and isinstance(size, int)
        stop = None if takes_rest else start + size if both_known else wide(start) + count  # type: ignore[operator]
        return _fixed_cut(value, axis, _Cut(start, stop))
    if isinstance(value, Same):
        raise Declined("the rows' windows may overlap, and all of them would be held at once")
    value = flat(rows, value, axis)
    if isinstance(size, int) and not takes_rest:
        return stacked(picked(value, rows.uniform(size), wide(start)), size, op)
    if takes_rest and isinstance(start, int):
        return picked(value, value.partition.shortened(start), wide(start))
    return picked(
        value,
        Partition(rows, count + tf.zeros_like(value.partition.lengths), minimum=0),
        wide(start),
    )


def _slice(call: Call) -> Result:
    value = call.value(0)
    bounds = list(enumerate(zip(call.sizes(1), call.sizes(2), strict=True)))
    for axis, (start, size) in bounds:
        value = exact_slice(call.rows, value, axis, start, size, call.op)
    return value


def _split(call: Call) -> Result:
    value, count = call.value(1), call.attr("num_split")
    axis = normal_axis(int(call.constant(0)), rank_of(value))
    if not isinstance(value, Flat) or axis != value.axis:
        return [like(value, part) for part in call.emit(position_of(value, axis), value.tensor)]
    old = value.partition
    share = Partition(call.rows, old.lengths // count, old.total // count, minimum=0)
    call.rows.require(tf.equal(share.lengths * count, old.lengths), "Split: a row does not divide")
    return [picked(value, share, share.lengths * index) for index in range(count)]


def _split_v(call: Call) -> Result:
    value, sizes = call.value(0), call.sizes(1)
    axis = normal_axis(int(call.constant(2)), rank_of(value))
    length = shape_of_row(value)[axis]
    if not any(isinstance(size, Partition) for size in (*sizes, length)):
        parts = call.emit(value.tensor, call.same(1), position_of(value, axis))
        return [like(value, part) for part in parts]
    value = flat(call.rows, value, axis)
    counts = [wide(size) + tf.zeros_like(value.partition.lengths) for size in sizes]
    rest = wide(length) - tf.add_n([tf.maximum(count, 0) for count in counts])
    counts = [tf.where(tf.equal(count, -1), rest, count) for count in counts]
    call.rows.require(tf.equal(tf.add_n(counts), wide(length)), "SplitV: the sizes do not add up")
    results: list[Dense] = []
    start = tf.zeros_like(rest)
    for size, count in zip(sizes, counts, strict=True):
        is_known = isinstance(size, int) and size >= 0
        taken = size if is_known else Partition(call.rows, count)
        results.append(
            exact_slice(call.rows, value, axis, Partition(call.rows, start), taken, call.op)
        )
        start += count
    return results


def _unpack(call: Call) -> Result:
    value = call.value(0)
    axis = normal_axis(call.attr("axis"), rank_of(value))
    if isinstance(value, Flat) and axis == value.axis:
        value = stacked(value, call.attr("num"), "Unpack: a row's length is not `num`")
    parts = tf.unstack(value.tensor, call.attr("num"), position_of(value, axis))
    if isinstance(value, Flat):
        return [value.with_tensor(part, value.axis - (axis < value.axis)) for part in parts]
    return [like(value, part) for part in parts]


RULES: dict[str, LiftingRule] = {
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_v,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_grad,
    "Unpack": _unpack,
}
