"""Segment ops, scatters and sparse matmul, whose ids are local to a row: message passing."""

from __future__ import annotations

import itertools

import tensorflow as tf

from graphfix.ext import Declined, check_values
from graphfix.ext.building import current_target
from graphfix.ext.ops import for_ops, ignores_bad_indices
from graphfix.ext.targets import Quirk

from ...common.choice import choose
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import flat, per_row, stacked, stacked_if_uniform, together
from ..lifting.partition import Partition, Rows, Size, is_one, known_equal, wide
from ..lifting.values import Dense, Flat, Same, leading, rank_of, shape_of_row
from .indexing import flat_indices, partition_of_ids
from .pointwise import broadcast, like
from .reductions import reduce
from .reshaping import transposed

_STRIPS = 16  # Of the columns of a sparse product that is too large for its kernel.
_UNSORTED = {
    "Sum": tf.math.unsorted_segment_sum,
    "Prod": tf.math.unsorted_segment_prod,
    "Max": tf.math.unsorted_segment_max,
    "Min": tf.math.unsorted_segment_min,
    "Mean": tf.math.unsorted_segment_mean,
}


def _segments(rows: Rows, count: Size, op: str) -> Partition:
    return count.as_axis(op) if isinstance(count, Partition) else rows.uniform(count)


def _as_result(tensor: tf.Tensor, segments: Partition) -> Dense:
    result = Flat(tensor, segments)
    return result if segments.uniform is None else stacked(result, segments.uniform, "")


def _data_and_ids(call: Call) -> tuple[Flat, Flat]:
    data, ids = call.value(0), call.value(1)
    ragged = [value.axis for value in (data, ids) if isinstance(value, Flat)]
    if rank_of(ids) < 1 or any(axis >= rank_of(ids) for axis in ragged):
        raise Declined("its ragged axis is not one that its ids run over")
    data, ids = (flat(call.rows, value, ragged[0] if ragged else 0) for value in (data, ids))
    partition = data.partition.require_equal(
        ids.partition, f"{call.op}: data and ids differ in length"
    )
    return Flat(data.tensor, partition, data.axis), Flat(ids.tensor, partition, ids.axis)


def _unsorted(call: Call) -> Result:
    data, ids = _data_and_ids(call)
    segments = _segments(call.rows, call.sizes(2)[0], call.op)
    # A negative id drops its data. With the row's offset added it would reach the row before.
    targets = flat_indices(ids, segments, negative=-1)
    combine = _UNSORTED[call.op.removeprefix("UnsortedSegment")]
    return _as_result(combine(data.tensor, targets, segments.total), segments)


def _sorted(call: Call) -> Result:
    data, ids = _data_and_ids(call)
    if not data.tensor.dtype.is_floating:
        raise Declined("only floats are lifted")
    partition, local = ids.partition, tf.cast(ids.tensor, tf.int64)
    previous = tf.concat([tf.zeros([1], tf.int64), local], 0)
    check_values(
        lambda: local >= previous[:-1] * tf.cast(partition.positions > 0, tf.int64),
        f"{call.op}: ids are sorted and not negative",
    )
    last = tf.where(partition.lengths > 0, tf.gather(previous, partition.splits[1:]), -1)
    segments = Partition(call.rows, last + 1).as_axis(call.op)
    targets, kind = flat_indices(ids, segments), call.op.removeprefix("Segment")
    if kind not in ("Max", "Min"):
        return Flat(_UNSORTED[kind](data.tensor, targets, segments.total), segments)
    # Each segment is a row of its own.
    members = partition_of_ids(Rows(segments.total), targets)
    reduced = reduce(kind, Flat(data.tensor, members), [0]).tensor
    has_members = leading(members.lengths > 0, reduced.shape.rank)
    return Flat(tf.where(has_members, reduced, tf.zeros_like(reduced)), segments)


def _bincount(call: Call) -> Result:
    values, weights = call.value(0), call.value(2)
    if rank_of(values) != 1 or call.attr("binary_output", False):
        raise Declined("only a plain count of a vector is lifted")
    values, bins = flat(call.rows, values), _segments(call.rows, call.sizes(1)[0], call.op)
    if isinstance(weights, Same) and weights.tensor.shape.num_elements() == 0:
        terms = tf.ones_like(values.tensor, call.attr("T"))
    elif isinstance(weights, Flat) and weights.partition.equals(values.partition):
        terms = tf.stop_gradient(weights.tensor)
    else:
        raise Declined("its weights may be empty in one row and not in another")
    call.rows.require(values.tensor >= 0, f"{call.op}: a value is negative")
    # A value past the last bin counts for nothing. It lands in a spare bin here.
    counts = tf.math.unsorted_segment_sum(terms, flat_indices(values, bins), bins.total + 1)
    return _as_result(counts[:-1], bins)


def _scattered(call: Call, indices: Dense, updates: Dense, shape: list[Size]) -> Dense:
    """Zeros of this shape, with the updates added along the first axis."""
    if rank_of(indices) != 2 or not is_one(shape_of_row(indices)[1]):
        raise Declined("its indices reach into more than the first axis")
    if any(isinstance(size, Partition) for size in shape[1:]) or rank_of(updates) != len(shape):
        raise Declined("its ragged axis is not the one that its indices run over")
    if not updates.tensor.dtype.is_floating and updates.tensor.dtype not in (tf.int32, tf.int64):
        raise Declined("only floats, int32 and int64 are lifted")
    message = f"{call.op}: the updates do not fit the indices and the result"
    indices, updates = flat(call.rows, indices), flat(call.rows, updates)
    indices.partition.require_equal(updates.partition, message)
    for size, wanted in zip(shape_of_row(updates)[1:], shape[1:], strict=True):
        call.rows.require(known_equal(size, wanted) or tf.equal(wide(size), wide(wanted)), message)
    segments = _segments(call.rows, shape[0], call.op)
    targets = flat_indices(indices.with_tensor(indices.tensor[:, 0]), segments)
    call.rows.require(targets < segments.splits[-1], f"{call.op}: an index is out of range")
    sums = tf.math.unsorted_segment_sum(updates.tensor, targets, segments.total)
    return _as_result(sums, segments)


def _require_strict(call: Call) -> None:
    if ignores_bad_indices(call.node):
        raise Declined("it ignores indices that are out of range")


def _scatter_nd(call: Call) -> Result:
    _require_strict(call)
    if call.op == "ScatterNd":
        return _scattered(call, call.value(0), call.value(1), call.sizes(2))
    start, indices, updates = call.values
    if isinstance(start, Same):
        start = per_row(call.rows, start)
    sums = _scattered(call, indices, updates, shape_of_row(start))
    return broadcast(call.rows, tf.add, [start, sums])


def _overwrite(call: Call) -> Result:
    _require_strict(call)
    start, indices, updates = (flat(call.rows, value) for value in call.values)
    if rank_of(indices) != 2 or not is_one(shape_of_row(indices)[1]):
        raise Declined("its indices reach into more than the first axis")
    message = f"{call.op}: the updates do not fit the indices"
    indices.partition.require_equal(updates.partition, message)
    targets = flat_indices(indices.with_tensor(indices.tensor[:, 0]), start.partition)
    call.rows.require(targets < start.partition.splits[-1], f"{call.op}: an index is out of range")
    (updated,) = call.emit(start.tensor, targets[:, None], updates.tensor, Tindices=tf.int64)
    return stacked_if_uniform(start.with_tensor(updated))


def _stitch(call: Call) -> Result:
    count, rows = call.attr("N"), call.rows
    if any(rank_of(value) != 1 for value in call.values[:count]):
        raise Declined("its indices are not vectors")
    parts = [flat(rows, value) for value in call.values]
    lasts = []
    for indices, data in zip(parts[:count], parts[count:], strict=True):
        indices.partition.require_equal(data.partition, f"{call.op}: the lengths differ")
        rows.require(indices.tensor >= 0, f"{call.op}: an index is negative")
        lasts.append(tf.cast(reduce("Max", indices, [0]).tensor, tf.int64))
    joined = Partition(rows, tf.maximum(tf.reduce_max(lasts, 0), -1) + 1, minimum=0)
    targets = [tf.cast(flat_indices(indices, joined), tf.int32) for indices in parts[:count]]
    return Flat(call.emit(*targets, *(data.tensor for data in parts[count:]))[0], joined)


def _checked_indices(indices: Flat, partition: Partition) -> tf.Tensor:
    """As `flat_indices`. Where all rows have one size, two reductions are the cheaper guard."""
    if partition.uniform is None:
        return flat_indices(indices, partition)
    local, size = tf.cast(indices.tensor, tf.int64), wide(partition.uniform)
    numbers = tf.cast(local, tf.float64)  # A CPU compares these several times faster.
    inside = (tf.reduce_min(numbers) >= 0) & (tf.reduce_max(numbers) < tf.cast(size, tf.float64))
    partition.rows.require(inside, "SparseTensorDenseMatMul: an index is out of range")
    return local + indices.partition.ids * size


def _index_pairs(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Two vectors of int64 that fit int32, as the columns of a matrix."""
    if not current_target().is_host:
        return tf.stack([first, second], axis=1)
    # A CPU stacks columns one element at a time, which takes longer than the product itself.
    low, high = (tf.bitcast(tf.constant(halves), tf.int64) for halves in ([1, 0], [0, 1]))
    return tf.bitcast(first * low + second * high, tf.int32)


def _sparse_matmul(call: Call) -> Result:
    rows, shape, dense = call.rows, call.sizes(2), call.value(3)
    indices, values = together(
        rows, [flat(rows, call.value(index)) for index in (0, 1)], f"{call.op}: lengths differ"
    )
    assert isinstance(indices, Flat)
    outer, inner = (1, 0) if call.attr("adjoint_a") else (0, 1)
    weights = tf.math.conj(values.tensor) if call.attr("adjoint_a") else values.tensor
    if call.attr("adjoint_b"):
        dense = transposed(like(dense, tf.math.conj(dense.tensor)), [1, 0])
    length = shape_of_row(dense)[0]
    if not known_equal(length, shape[inner]):
        rows.require(tf.equal(wide(length), wide(shape[inner])), f"{call.op}: sizes do not match")
    segments = _segments(rows, shape[outer], call.op)
    columns = flat(rows, call.value(0)).columns or tf.unstack(indices.tensor, 2, 1)
    targets = _checked_indices(indices.with_tensor(columns[outer]), segments)
    if isinstance(dense, Same):
        matrix, pairs = dense.tensor, tf.stack([targets, tf.cast(columns[inner], tf.int64)], 1)
    else:
        dense = flat(rows, dense)
        matrix = dense.tensor
        sources = _checked_indices(indices.with_tensor(columns[inner]), dense.partition)
        pairs = _index_pairs(targets, sources)
    if isinstance(dense, Same) and current_target().has(call.op, Quirk.SKIPS_CHECK):
        check_values(
            lambda: (pairs[:, 1] >= 0) & (pairs[:, 1] < wide(length)),
            f"{call.op}: indices are in range",
        )
    product = _joint_product(pairs, weights, segments.total, matrix)
    product.set_shape([None, matrix.shape[1]])
    return _as_result(product, segments)


def _joint_product(
    pairs: tf.Tensor, weights: tf.Tensor, height: tf.Tensor, matrix: tf.Tensor
) -> tf.Tensor:
    """The product of all rows as one. It may pass a limit that each row by itself was within."""
    depth, width = tf.unstack(tf.shape(matrix), 2)
    shape = tf.stack([wide(height), wide(depth)])

    def product(columns: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=pairs, a_values=weights, a_shape=shape, b=columns
        )

    def in_strips() -> tf.Tensor:
        strips = min(matrix.shape[1] or _STRIPS, _STRIPS)
        ends = [width * strip // strips for strip in range(strips + 1)]
        return tf.concat([product(matrix[:, a:b]) for a, b in itertools.pairwise(ends)], axis=1)

    target, op = current_target(), "SparseTensorDenseMatMul"
    is_lowered = not target.runs(op, T=weights.dtype, Tindices=pairs.dtype)
    if is_lowered or not target.has(op, Quirk.NARROW_WORK) or matrix.shape[1] == 1:
        return product(matrix)
    # In int32, which a GPU keeps on the host, so that the choice does not wait for the device.
    longest = tf.maximum(tf.maximum(tf.size(weights), depth), height)
    fits = longest <= (2**31 - 1) // tf.maximum(width, 1)
    return choose(fits, [lambda: product(matrix), in_strips])


RULES: dict[str, LiftingRule] = {
    **{f"UnsortedSegment{kind}": _unsorted for kind in _UNSORTED if kind != "Mean"},
    **for_ops("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", _sorted),
    **for_ops("Bincount DenseBincount", _bincount),
    **for_ops("ScatterNd TensorScatterAdd", _scatter_nd),
    **for_ops("TensorScatterMax TensorScatterMin TensorScatterUpdate", _overwrite),
    "DynamicStitch": _stitch,
    "SparseTensorDenseMatMul": _sparse_matmul,
}
