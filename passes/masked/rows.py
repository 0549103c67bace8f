"""Padding for one row of a map, which the vectoriser then runs on a group of rows at once.

The padded code still speaks of one row, so its true sizes are scalars. Only a bucket is common to
the group: it is the largest of the rows' sizes, which `WIDEST` marks for the vectoriser.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from graphfix.ext import check_values, require
from graphfix.ext.building import current_target, tagged
from graphfix.ext.ops import Fails, Family, facts, for_ops, ops_of
from graphfix.ext.targets import Quirk

from ..common.gradients import take
from .operands import PaddingRule, Site
from .padded import Padded, along, as_index, buckets, keep, pad_axis, positions, spread, valid
from .rules import RULES
from .rules.indexing import index_tuples
from .sizes import Dim, TrueSizes, bucket, maximum, outside, product, true_size

WIDEST = "_graphfix_widest"


class RowSizes(TrueSizes):
    per_row = True

    def __init__(self) -> None:
        super().__init__(ratio=2, has_effects=False)

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        with outside():  # It becomes work on vectors, which stays on the device.
            yield

    def bucket_of(self, true: tf.Tensor) -> tf.Tensor:
        """Never 0, so that an index in the padding always has something to read."""
        return tf.maximum(tf.cast(tagged(tf.identity(true), WIDEST), tf.int32), 1)

    def check_indices(self, op: str, hold: Callable[[], tf.Tensor]) -> None:
        if current_target().has(op, Quirk.SKIPS_CHECK):
            check_values(hold, f"{op}: indices are in range")
        else:
            require(hold(), f"{op}: an index is out of range")


def _range(site: Site) -> Padded:
    if not site.node.output.dtype.is_integer:
        site.decline("a range of floats is rounded in the kernel's own way")
    (start,), (limit,), (step,) = site.shape(0), site.shape(1), site.ints(2)
    span = limit - start if step > 0 else start - limit
    site.sizes.check(lambda distance, stride: (distance >= 0) & (stride > 0), span, abs(step))
    count = maximum(span + (abs(step) - 1), 0) // abs(step) if start != 0 or step != 1 else span
    first = site.data(0).tensor
    return Padded(first + tf.cast(positions(count), first.dtype) * step, [count])


def _cells(site: Site, slot: int, shape: list[Dim]) -> tuple[tf.Tensor, list[Dim], int]:
    """Tuples of indices as places in the padded tensor, flattened, with -1 for the padding.

    Also the shape of what they select, and their length.
    """
    indices, fits, dims = index_tuples(site, slot, shape)
    columns = tf.unstack(tf.cast(indices.tensor, tf.int64), axis=-1)
    cells = columns[0]
    for column, dim in zip(columns[1:], shape[1:], strict=False):
        cells = cells * tf.cast(bucket(dim), tf.int64) + column
    return keep(fits[..., 0], cells, -1), dims, len(columns)


def _lines(x: Padded, depth: int) -> tf.Tensor:
    """With its first axes joined, so that `_cells` index it."""
    count = tf.reduce_prod(buckets(x.dims[:depth]))
    return tf.reshape(x.tensor, [count, *map(bucket, x.dims[depth:])])


def _gather_nd(site: Site) -> Padded:
    x = site.data(0)
    cells, dims, depth = _cells(site, 1, x.dims)
    lines = _lines(x, depth)
    found = along(cells >= 0, cells.shape.rank - 1, len(dims))
    return Padded(keep(found, take(lines, tf.maximum(cells, 0))), dims)


def _scatter(site: Site) -> Padded:
    """As a segment sum, the one scatter that drops an index of -1 on every device."""
    is_fresh = site.node.op == "ScatterNd"
    shape = site.shape(2) if is_fresh else site.data(0).dims
    cells, dims, depth = _cells(site, 0 if is_fresh else 1, shape)
    updates = site.data(1 if is_fresh else 2)
    if updates.rank != len(dims) or not cells.shape.rank or updates.tensor.dtype.is_bool:
        site.decline("its updates are not a list of numbers or of slices")
    count = tf.reduce_prod(buckets(shape[:depth]))
    sums = tf.math.unsorted_segment_sum(site.led_by(updates, dims).tensor, cells, count)
    sums = tf.reshape(sums, buckets(shape))
    return Padded(sums if is_fresh else site.data(0).tensor + sums, shape)


def _overwrite(site: Site) -> Padded:
    """The padding goes to one more line, which is then cut off."""
    x = site.data(0)
    cells, dims, depth = _cells(site, 1, x.dims)
    if site.data(2).rank != len(dims) or cells.shape.rank != 1:
        site.decline("its updates are not a list of numbers or of slices")
    longer = pad_axis(_lines(Padded(x.masked(), x.dims), depth), 0, 1, 0)
    places = tf.cast(cells + 1, site.node.attr("Tindices"))[:, None]
    (updated,) = site.emit(longer, places, site.led_by(site.data(2), dims).masked())
    return spread(tf.reshape(updated[1:], buckets(x.dims)), x.dims)


def _draw(site: Site) -> Padded:
    """Seeded numbers depend only on their place in the flattened tensor, without its padding."""
    dims, dtype = site.shape(0), site.node.inputs[0].dtype
    count = tf.maximum(true_size(product(dims)), 1)
    (numbers,) = site.emit(tf.cast(tf.stack([count]), dtype), ...)
    numbers.set_shape([None])
    places = tf.constant(0)
    for axis, dim in enumerate(dims):
        places = places * as_index(dim) + along(positions(dim), axis, len(dims))
    return Padded(tf.gather(numbers, keep(valid(dims), places)), dims)


# No batched op gives their numbers, so each row still draws its own.
DRAWS = frozenset(f"StatelessRandom{kind}{v}" for kind in ("Normal", "Uniform") for v in ("", "V2"))
# Their rules count on XLA, whose kernels raise for nothing that the padding holds.
_RAISE_ON_PADDING = {
    *(op for op in ops_of(Family.ELEMENTWISE) if facts(op).fails is Fails.ON_VALUES),
    *(op for op in RULES if "Scatter" in op or op.startswith("Assign")),
    "SparseToDense",
}
ROW_RULES: dict[str, PaddingRule] = {
    **{op: rule for op, rule in RULES.items() if op not in _RAISE_ON_PADDING},
    **for_ops("ScatterNd TensorScatterAdd", _scatter),
    **for_ops(DRAWS, _draw),
    "GatherNd": _gather_nd,
    "Range": _range,
    "TensorScatterUpdate": _overwrite,
}
