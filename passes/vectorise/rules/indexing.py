"""Gathers and masks. An index that was out of its row's range stays out of range."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Declined, check_values
from graphfix.ext.building import current_target
from graphfix.ext.ops import for_ops
from graphfix.ext.sizes import shape_of

from ...common.gradients import dense_gradient, take, tie
from ...common.lookups import each_row_once, look_up
from ...common.partitions import count_ids
from ...common.sorting import position_dtype
from ...common.widening import HALVES
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import TWO_RAGGED_AXES, flat, spread, stacked_if_uniform, together, varying
from ..lifting.partition import Partition, Rows, known_equal, product, wide
from ..lifting.values import (
    Dense,
    Flat,
    PerRow,
    Same,
    Sizes,
    Varying,
    dims_of,
    leading,
    move_axis,
    normal_axis,
    rank_of,
    reshape,
)
from .pointwise import like
from .reshaping import transposed

_BATCHES_DIFFER = "GatherV2: the batch axes differ in length"


def flat_indices(indices: Varying, partition: Partition, negative: int | None = None) -> tf.Tensor:
    """Row-local indices as indices into flat values with this partition.

    One past its row becomes the number of flat values. A negative one does too, or `negative`.
    """

    def make() -> tf.Tensor:
        local = tf.cast(indices.tensor, tf.int64)
        if isinstance(indices, Flat) and partition.uniform is not None:
            lengths = wide(partition.uniform)
            starts = leading(indices.partition.ids * lengths, local.shape.rank)
        else:
            of_each = indices.partition.spread if isinstance(indices, Flat) else lambda t: t
            starts, lengths = (
                leading(of_each(t), local.shape.rank) for t in (partition.starts, partition.lengths)
            )
        beyond = partition.splits[-1]
        inside = tf.where(local < lengths, local + starts, beyond)
        return tf.where(local >= 0, inside, beyond if negative is None else wide(negative))

    if indices.tensor.op.type == "Squeeze" and indices.tensor.shape.rank == 1 and negative is None:
        column = indices.tensor.op.inputs[0]
        return partition.rows.once(("found at", column.ref(), partition.canonical), make)
    return partition.rows.once(("flat indices", indices.tensor.ref(), partition, negative), make)


def gather_rows(params: Flat, indices: Varying) -> tf.Tensor:
    """Each row's own values at its indices."""
    tensor, places = params.tensor, flat_indices(indices, params.partition)
    if current_target().compiles:
        # XLA moves an index that is out of range to the last value, which is another row's.
        check_values(lambda: places < params.partition.splits[-1], "GatherV2: indices are in range")
        tensor = tf.pad(tensor, [[0, 1], *[[0, 0]] * (tensor.shape.rank - 1)])
    return take(tensor, places)


def gathered(rows: Rows, params: Dense, indices: Dense, axis: int) -> Dense:
    if isinstance(params, Flat) and params.axis != axis:
        if isinstance(indices, Flat):
            raise Declined(TWO_RAGGED_AXES)
        # Each flat value is a row of its own.
        own = indices if isinstance(indices, Same) else PerRow(spread(indices, params.partition))
        values = Rows(params.partition.total)
        found = gathered(values, PerRow(params.tensor), own, params.position(axis) - 1)
        shift = (rank_of(indices) - 1) * (axis < params.axis)
        return params.with_tensor(found.tensor, params.axis + shift)
    count, rank = rank_of(indices), rank_of(indices) + rank_of(params) - 1
    # Always along the first axis: on any other, stock's gradient fails when there are no values.
    if isinstance(params, PerRow) and isinstance(indices, Same):
        ids = tf.cast(indices.tensor, tf.int64)  # All rows together may pass 2**31 elements.
        found = PerRow(move_axis(take(move_axis(params.tensor, axis + 1, 0), ids), count, 0))
    elif isinstance(params, Same):
        table = dense_gradient(move_axis(params.tensor, axis, 0))
        found = like(indices, look_up(table, indices.tensor))
    else:
        indices = varying(rows, indices)
        found = like(indices, gather_rows(flat(rows, params, axis), indices))
    # The axes of the indices came first. They belong where the gathered axis was.
    return transposed(
        found, [*range(count, count + axis), *range(count), *range(count + axis, rank)]
    )


def _gathered_by_column(rows: Rows, params: Flat, indices: Dense) -> Dense:
    """Along the ragged axis of [columns, n, ...], with other indices for each column."""
    places = flat(rows, indices, axis=1)
    _, columns, *inner = dims_of(params.tensor)
    fits = known_equal(columns, dims_of(places.tensor)[1])
    rows.require(fits or tf.equal(columns, dims_of(places.tensor)[1]), _BATCHES_DIFFER)
    cells = params.partition.times(columns)
    local = tf.clip_by_value(tf.cast(places.tensor, tf.int64), -1, 2**31) * wide(columns)
    found = gather_rows(
        Flat(reshape(params.tensor, [cells.total, *inner]), cells),
        places.with_tensor(local + tf.range(wide(columns))),
    )
    return stacked_if_uniform(places.with_tensor(found))


def _gather(call: Call) -> Result:
    params, indices = call.value(0), call.value(1)
    axis = normal_axis(int(call.constant(2)) if call.op == "GatherV2" else 0, rank_of(params))
    batch_dims = call.attr("batch_dims", 0)
    batch_dims += rank_of(indices) * (batch_dims < 0)
    if not batch_dims:
        chosen = call.inputs[1]
        if isinstance(chosen, Sizes) and any(item is call.rows.counter for item in chosen.items):
            call.rows.reads_own_rows = True
        return gathered(call.rows, params, indices, axis)
    if isinstance(params, Flat) and params.axis == axis == batch_dims == rank_of(indices) - 1 == 1:
        return _gathered_by_column(call.rows, params, indices)
    if any(isinstance(value, Flat) and value.axis >= batch_dims for value in (params, indices)):
        raise Declined("its ragged axis is not one of its batch axes")
    operands = together(call.rows, [params, indices], _BATCHES_DIFFER)
    # Each item of the batch is a row of its own.
    depth = batch_dims + isinstance(operands[0], PerRow)
    outer, other = (dims_of(operand.tensor)[:depth] for operand in operands)
    for a, b in zip(outer[1:], other[1:], strict=True):
        call.rows.require(known_equal(a, b) or tf.equal(a, b), _BATCHES_DIFFER)
    items = Rows(tf.convert_to_tensor(product(outer)))
    params, indices = (
        PerRow(reshape(o.tensor, [items.count, *dims_of(o.tensor)[depth:]])) for o in operands
    )
    found = gathered(items, params, indices, axis - batch_dims).tensor
    return like(operands[0], reshape(found, [*outer, *dims_of(found)[1:]]))


def _resource_gather(call: Call) -> Result:
    if call.attr("batch_dims", 0):
        raise Declined("it has batch axes")
    handle, indices = call.same(0), call.value(1)
    is_half = call.attr("dtype") in HALVES
    if call.op == "ResourceGatherNd":
        _require_fixed_depth(indices)
        if is_half:
            raise Declined("the gradients of all rows would be summed in half precision")

    def gather(ids: tf.Tensor) -> tf.Tensor:
        # The loop handed the variable a dense gradient, and an optimizer can tell the difference.
        return tie(call.emit(handle, ids), [handle])[0]

    return like(
        indices, each_row_once(gather, indices.tensor) if is_half else gather(indices.tensor)
    )


def _require_fixed_depth(indices: Dense) -> int:
    depth = indices.tensor.shape[-1] if rank_of(indices) else None
    if not depth or (isinstance(indices, Flat) and indices.axis == rank_of(indices) - 1):
        raise Declined("the length of its indices is not known")
    return int(depth)


def _gather_nd(call: Call) -> Result:
    params, indices = call.value(0), varying(call.rows, call.value(1))
    depth = _require_fixed_depth(indices)
    if isinstance(params, Same):
        return like(indices, call.emit(params.tensor, indices.tensor)[0])
    params = params if isinstance(params, Flat) else flat(call.rows, params)
    if params.axis >= depth:
        raise Declined(TWO_RAGGED_AXES)
    columns = tf.unstack(tf.cast(indices.tensor, tf.int64), depth, axis=-1)
    local = like(indices, columns.pop(params.axis))
    assert not isinstance(local, Same)
    places = tf.stack([flat_indices(local, params.partition), *columns], axis=-1)
    if current_target().compiles:
        raise Declined("XLA would move an index that is out of range into another row")
    return like(indices, tf.gather_nd(params.tensor, places))


def _where(call: Call) -> Result:
    mask = call.value(0)
    if rank_of(mask) < 1 or (isinstance(mask, Flat) and mask.axis):
        raise Declined("its ragged axis does not come first")
    mask = flat(call.rows, mask)
    found = tf.where(mask.tensor)
    places = found[:, 0]
    if call.rows.policy.uses_host_ops:  # One search for each row, and no pass over the values.
        splits = tf.raw_ops.LowerBound(
            sorted_inputs=places[None], values=mask.partition.splits[None], out_type=tf.int64
        )
        partition = Partition.from_splits(call.rows, splits[0], tf.shape(places)[0])
    else:
        partition = partition_of_ids(call.rows, tf.gather(mask.partition.ids, places))
    local = (places - partition.spread(mask.partition.starts))[:, None]
    result = tf.concat([local, found[:, 1:]], axis=1)
    # `boolean_mask` gathers at these next, and need not work out again where they lie.
    call.rows.once(("found at", result.ref(), mask.partition.canonical), lambda: places)
    return Flat(result, partition)


def _unique(call: Call) -> Result:
    if rank_of(call.value(0)) != 1:
        raise Declined("its input is no vector")
    value = flat(call.rows, call.value(0))
    old, dtype = value.partition, call.attr("out_idx")
    # Equal values of different rows get different keys.
    keys = tf.unique(value.tensor, tf.int64).idx + old.ids * wide(old.total)
    distinct, found = tf.unique(keys, tf.int64)
    count = tf.shape(distinct)[0]
    places = tf.cast(old.flat_indices, position_dtype("UnsortedSegmentMin"))
    firsts = tf.cast(tf.math.unsorted_segment_min(places, found, count), tf.int64)
    new = partition_of_ids(call.rows, tf.gather(old.ids, firsts))
    return [
        Flat(tf.stop_gradient(tf.gather(value.tensor, firsts)), new),
        stacked_if_uniform(Flat(tf.cast(found - old.spread(new.starts), dtype), old)),
        Flat(count_ids(found, count, dtype), new),
    ]


def _look_up(call: Call) -> Result:
    """The body has no effects, so the table is the same for all rows."""
    keys, default = call.value(1), call.same(2)
    if default.shape.rank != 0 or shape_of(call.node.output).rank != rank_of(keys):
        raise Declined("the table's keys or values are not scalars")
    found = call.emit(call.same(0), keys.tensor, default)[0]
    found.set_shape(keys.tensor.shape)
    return like(keys, found)


def partition_of_ids(rows: Rows, ids: tf.Tensor) -> Partition:
    """The partition of flat values whose sorted row ids are known."""
    partition = Partition(rows, count_ids(ids, rows.count), tf.shape(ids)[0], minimum=0)
    partition.ids = ids
    return partition


RULES: dict[str, LiftingRule] = {
    **for_ops("Gather GatherV2", _gather),
    **for_ops("ResourceGather ResourceGatherNd", _resource_gather),
    **for_ops("Unique UniqueWithCounts", _unique),
    "GatherNd": _gather_nd,
    "LookupTableFindV2": _look_up,
    "Where": _where,
}
