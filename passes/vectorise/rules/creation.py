"""Ops that make a tensor from sizes, which may differ by row."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Declined, Value
from graphfix.ext.building import current_target
from graphfix.ext.ops import Family, for_ops, ops_of

from ...common.gradients import take
from ...common.seeds import is_seeded
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import filled, spread
from ..lifting.partition import Partition, Rows, Size, is_one, known_equal, wide
from ..lifting.values import (
    Dense,
    Flat,
    PerRow,
    Same,
    normal_axis,
    position_of,
    rank_of,
    shape_of_row,
)
from .pointwise import broadcast, like
from .reshaping import expanded

_WIDE_ONE_HOT = 1024
_REDUCERS = ("Any", "Einsum", "MatMul", "Max", "Mean", "Sum")


def _shaped(tensor: tf.Tensor, shape: list[Size], partition: Partition | None, axis: int) -> Dense:
    inner = [size for size in shape if not isinstance(size, Partition)]
    tensor.set_shape([None, *(size if isinstance(size, int) else None for size in inner)])
    return PerRow(tensor) if partition is None else Flat(tensor, partition, axis)


def broadcast_to(call: Call, value: Dense, shape: list[Size]) -> Dense:
    dims, partition, axis = filled(call.rows, shape, call.op)
    while not isinstance(value, Same) and rank_of(value) < len(shape):
        value = expanded(value, 0)
    source = value
    if isinstance(value, Flat) and not known_equal(value.partition, shape[value.axis]):
        source = value = _stretched_to(call, value, shape[value.axis])
    if partition is not None and not isinstance(value, Flat):
        own_axis = axis - len(shape) + rank_of(value)
        if own_axis >= 0 and not is_one(shape_of_row(value)[own_axis]):
            raise Declined("it needs all rows to have one length")
        if own_axis >= 0:
            value = like(value, tf.squeeze(value.tensor, position_of(value, own_axis)))
    needs_spreading = isinstance(value, PerRow) and partition is not None
    tensor = spread(value, partition) if needs_spreading else value.tensor  # type: ignore[arg-type]
    made = tf.fill(dims, tensor) if tensor.shape.rank == 0 else tf.broadcast_to(tensor, dims)
    result = _shaped(made, shape, partition, axis)
    call.rows.once(("broadcast from", result), lambda: (source, shape))
    return result


def _stretched_to(call: Call, value: Flat, length: Size) -> Flat:
    if not isinstance(length, Partition):
        raise Declined("it may stretch a row of length 1")
    old, new, message = value.partition, length.as_axis(call.op), f"{call.op}: a row does not fit"
    if current_target().compiles:  # As a pointwise op does there.
        return Flat(value.tensor, new.require_equal(old, message), value.axis)
    call.rows.require(tf.equal(old.lengths, new.lengths) | tf.equal(old.lengths, 1), message)
    steps = new.spread(tf.cast(tf.not_equal(old.lengths, 1), tf.int64))
    return Flat(take(value.tensor, new.spread(old.starts) + steps * new.positions), new, value.axis)


def broadcast_from(rows: Rows, value: Dense) -> tuple[Dense, list[Size]] | None:
    """What `broadcast_to` was given, if it made this value."""
    return rows.once(("broadcast from", value), lambda: None)


def _range(call: Call) -> Result:
    if not call.attr("Tidx").is_integer:
        return _float_range(call)
    (start,), (limit,), (delta,) = (call.sizes(index) for index in range(3))
    if isinstance(limit, Partition) and isinstance(start, int) and is_one(delta):
        partition = limit.plus(-start).as_axis(call.op)
    else:
        distance, step = wide(limit) - wide(start), wide(delta)
        is_valid = tf.not_equal(step, 0) & (distance * tf.sign(step) >= 0)
        call.rows.require(is_valid, "Range: the limit cannot be reached from the start")
        stride = tf.maximum(tf.abs(step), 1)
        partition = Partition(call.rows, (tf.abs(distance) + stride - 1) // stride, minimum=0)
    numbers: Dense = Flat(tf.cast(partition.positions, call.attr("Tidx")), partition)
    if not is_one(delta):
        numbers = broadcast(call.rows, tf.multiply, [numbers, call.value(2)])
    if isinstance(start, int) and start == 0:
        return numbers
    return broadcast(call.rows, tf.add, [numbers, call.value(0)])


def _float_range(call: Call) -> Result:
    start, limit = call.known(0), call.inputs[1]
    length = limit.length_of if isinstance(limit, PerRow) else None
    if start is None or start != 0 or call.known(2) != 1 or length is None:
        raise Declined("a range of floats is rounded in the kernel's own way")
    partition = length.as_axis(call.op)
    return Flat(tf.cast(partition.positions, call.attr("Tidx")), partition)


def _random(call: Call) -> Result:
    if is_seeded(call.node):
        raise Declined("a seeded random op has to keep its values")
    shape = call.sizes(0)
    dims, partition, axis = filled(call.rows, shape, call.op)
    bounds = [call.same(index) for index in range(1, len(call.inputs))]
    return _shaped(call.emit(dims, *bounds, T=tf.int32)[0], shape, partition, axis)


def _is_only_reduced(value: Value) -> bool:
    """As in a bag of words. Beside logits of its own size, a one-hot costs little more."""
    return all(
        _is_only_reduced(user.output) if user.op in ("Cast", "Identity") else user.op in _REDUCERS
        for user in value.users
    )


def _one_hot(call: Call) -> Result:
    indices = call.value(0)
    (depth,) = call.sizes(1)
    axis = normal_axis(call.attr("axis"), rank_of(indices) + 1)
    if not isinstance(depth, Partition):
        is_wide = not isinstance(depth, int) or depth > _WIDE_ONE_HOT
        if is_wide and isinstance(indices, Flat) and _is_only_reduced(call.node.output):
            raise Declined("it is wide and only reduced, and all rows' would be held at once")
        grown = expanded(indices, axis)
        tensors = (call.same(index) for index in (1, 2, 3))
        return like(grown, call.emit(indices.tensor, *tensors, axis=position_of(grown, axis))[0])
    partition = depth.as_axis(call.op)
    places: Dense = Flat(partition.positions, partition)
    for position in range(rank_of(indices)):
        places = expanded(places, position + (position >= axis))
    wanted = expanded(like(indices, tf.cast(indices.tensor, tf.int64)), axis)
    hits = broadcast(call.rows, tf.equal, [places, wanted])
    return like(hits, tf.stop_gradient(tf.where(hits.tensor, call.same(2), call.same(3))))


RULES: dict[str, LiftingRule] = {
    **for_ops(ops_of(Family.RANDOM), _random),
    "BroadcastTo": lambda call: broadcast_to(call, call.value(0), call.sizes(1)),
    "Fill": lambda call: broadcast_to(call, call.value(1), call.sizes(0)),
    "OneHot": _one_hot,
    "Range": _range,
}
