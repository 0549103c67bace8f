"""Padding rules for slices and their gradients."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from ...common import gradients
from ..operands import PaddingRule, Site
from ..padded import Padded, along, as_index, buckets, keep, positions, spread, take, valid, window
from ..sizes import Dim, Size, bucket, derive, maximum, may_be_negative, minimum


@dataclass(frozen=True)
class _Cut:
    """What a strided slice takes of one axis."""

    start: Dim
    size: Dim
    step: int = 1
    index: tf.Tensor | None = None  # In the place of `start`, if only the region knows it.

    @property
    def first(self) -> tf.Tensor:
        return as_index(self.start) if self.index is None else self.index

    @property
    def is_window(self) -> bool:
        return self.step == 1 and self.index is None


def _slice(site: Site) -> Padded:
    x = site.data(0)
    for axis, (start, size) in enumerate(zip(site.shape(1), site.shape(2), strict=True)):
        rest = x.dims[axis] - start
        if may_be_negative(size):
            size = rest if size == -1 else derive(_or_rest, size, rest)
        if start != 0 or size != x.dims[axis]:
            site.sizes.check(
                lambda a, n, left: (a >= 0) & (n >= 0) & (n <= left), start, size, rest
            )
        x = window(x, axis, start, size)
    return x


def _or_rest(size: tf.Tensor, rest: tf.Tensor) -> tf.Tensor:
    return tf.where(size == -1, rest, size)


def _split(site: Site) -> list[Padded]:
    count = site.node.attr("num_split")
    x = site.data(1 if site.node.op == "Split" else 0)
    (axis,) = site.axes(0 if site.node.op == "Split" else 2, x.rank)
    total = x.dims[axis]
    sizes = [total // count] * count if site.node.op == "Split" else site.shape(1)
    if -1 in sizes:
        missing = total - sum((size for size in sizes if size != -1), 0)
        sizes = [missing if size == -1 else size for size in sizes]
    elif site.node.op == "SplitV" and any(map(may_be_negative, sizes)):
        missing = total - sum((maximum(size, 0) for size in sizes), 0)
        sizes = [derive(_or_rest, s, missing) if isinstance(s, Size) else s for s in sizes]
    site.sizes.match(sum(sizes, 0), total)
    return [window(x, axis, sum(sizes[:index], 0), size) for index, size in enumerate(sizes)]


def _strided_slice(site: Site) -> Padded:
    x = site.data(0)
    cuts, dims = _cuts(site, x.dims)
    is_patch = site.sizes.per_row and [isinstance(c.start, Size) for c in cuts[:2]] == [True] * 2
    x = _patch(x, cuts[:2]) if is_patch else x
    for axis, cut in list(enumerate(cuts))[2 * is_patch :]:
        if cut.is_window:
            x = window(x, axis, cut.start, cut.size)
        else:
            x = take(x, axis, cut.first + positions(cut.size) * cut.step, cut.size)
    if dims == [1, *x.dims]:  # As `row[None]`. The next mask is then seen to cover the last.
        return Padded(tf.expand_dims(x.tensor, 0), dims)
    return x if x.dims == dims else Padded(tf.reshape(x.tensor, buckets(dims)), dims)


def _patch(x: Padded, cuts: list[_Cut]) -> Padded:
    """Two cuts in one gather, so that no row takes a whole band of an image."""
    lines, columns = (keep(valid([c.size]), c.first + positions(c.size) * c.step) for c in cuts)
    pixels = tf.reshape(x.tensor, [bucket(x.dims[0]) * bucket(x.dims[1]), *map(bucket, x.dims[2:])])
    cells = tf.cast(lines, tf.int64)[:, None] * tf.cast(bucket(x.dims[1]), tf.int64)
    taken = gradients.take(pixels, cells + tf.cast(columns, tf.int64))
    return spread(taken, [cuts[0].size, cuts[1].size, *x.dims[2:]])


def _strided_slice_grad(site: Site) -> Padded:
    whole = site.shape(0)
    cuts, dims = _cuts(site, whole)
    if site.data(4).rank != len(dims):
        site.decline("the rank of its input does not fit the slice")
    sizes = [cut.size for cut in cuts]
    x = Padded(tf.reshape(site.led_by(site.data(4), dims).tensor, buckets(sizes)), sizes)
    for axis, (cut, size) in enumerate(zip(cuts, whole, strict=True)):
        if cut.is_window:
            x = window(x, axis, 0 - cut.start, size, zeros=True)
        else:
            offsets = positions(size) - cut.first
            x = take(x, axis, offsets // cut.step, size)
            x = Padded(keep(along(offsets % cut.step == 0, axis, x.rank), x.tensor), x.dims)
    return x


def _cuts(site: Site, shape: list[Dim]) -> tuple[list[_Cut], list[Dim]]:
    """What is taken of each axis of `shape`, and the shape of the result."""
    steps = site.ints(3)

    def flagged(mask: str, index: int) -> bool:
        return bool(site.node.attr(f"{mask}_mask") >> index & 1)

    entries = range(len(steps))
    explicit = sum(not flagged("new_axis", i) and not flagged("ellipsis", i) for i in entries)
    if explicit > len(shape) or 0 in steps:
        site.decline("it does not fit its input")
    cuts: list[_Cut] = []
    dims: list[Dim] = []
    for index in entries:
        if flagged("ellipsis", index):
            spanned = shape[len(cuts) :][: len(shape) - explicit]
            cuts, dims = cuts + [_Cut(0, size) for size in spanned], dims + spanned
        elif flagged("new_axis", index):
            dims.append(1)
        elif flagged("shrink_axis", index) and site.operands[1].elements is None:
            at = tf.cast(site.data(1).tensor[index], tf.int32)
            size = shape[len(cuts)]
            cuts.append(_Cut(0, 1, index=_checked_index(site, at, as_index(size))))
        elif flagged("shrink_axis", index):
            size = shape[len(cuts)]
            cuts.append(_Cut(_from_end(site.shape(1)[index], size), 1))
            site.sizes.check(lambda at, n: (at >= 0) & (at < n), cuts[-1].start, size)
        else:
            begin = None if flagged("begin", index) else site.shape(1)[index]
            end = None if flagged("end", index) else site.shape(2)[index]
            cuts.append(_range(begin, end, steps[index], shape[len(cuts)]))
            dims.append(cuts[-1].size)
    rest = shape[len(cuts) :]
    return cuts + [_Cut(0, size) for size in rest], dims + rest


def _checked_index(site: Site, at: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    site.sizes.check_indices(site.node.op, lambda: (at >= -size) & (at < size))
    return _wrapped(at, size)


def _range(begin: Dim | None, end: Dim | None, step: int, size: Dim) -> _Cut:
    """As Python slices: negative ends count from the back, and both are clipped."""
    low: Dim = 0 if step > 0 else -1
    high = size + low

    def clipped(at: Dim) -> Dim:
        return 0 if at == 0 and step > 0 else minimum(maximum(_from_end(at, size), low), high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = first if begin is None else clipped(begin), last if end is None else clipped(end)
    span = stop - start if step > 0 else start - stop
    count = (maximum(span, 0) if may_be_negative(span) else span) + (abs(step) - 1)
    count //= abs(step)
    # Clipping matters only to an empty slice, and a static start is cheaper.
    if step > 0 and isinstance(begin, int) and begin >= 0:
        start = begin
    return _Cut(start, count, step)


def _from_end(at: Dim, size: Dim) -> Dim:
    if isinstance(at, Size):
        return derive(_wrapped, at, size) if at.signed else at
    return size + at if at < 0 else at


def _wrapped(at: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.where(at < 0, at + size, at)


RULES: dict[str, PaddingRule] = {
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_grad,
}
