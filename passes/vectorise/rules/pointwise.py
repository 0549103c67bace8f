"""Ops that work element by element, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.building import current_target
from graphfix.ext.ops import Family, for_ops, ops_of

from ...common.choice import choose
from ...common.gradients import take
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import TWO_RAGGED_AXES, flat, spread, together
from ..lifting.partition import Partition, Rows, is_one, known_equal, wide
from ..lifting.values import Dense, Flat, PerRow, Same, position_of, rank_of, shape_of_row

NARROW = 16  # A CPU is slow to broadcast along a last axis of up to this size.


def like(value: Dense, tensor: tf.Tensor) -> Dense:
    """`tensor`, in the form of `value`."""
    return value.with_tensor(tensor) if isinstance(value, Flat) else type(value)(tensor)


def broadcast(rows: Rows, function: Callable[..., tf.Tensor], values: Sequence[Dense]) -> Dense:
    """`function` of each row's operands, which broadcast against each other as usual."""
    if all(isinstance(value, Same) for value in values):
        return Same(function(*(value.tensor for value in values)))
    rank = max(map(rank_of, values))
    axes = {value.axis + rank - rank_of(value) for value in values if isinstance(value, Flat)}
    if len(axes) > 1:
        raise Declined(TWO_RAGGED_AXES)
    if not axes:
        tensors = [v.tensor if isinstance(v, Same) else _with_rank(v, rank).tensor for v in values]
        return PerRow(function(*(_one_stretched(tensors) if rows.policy.is_block else tensors)))
    (axis,) = axes
    operands = [_against_ragged_axis(rows, value, rank, axis) for value in values]
    partition, operands = on_one_partition(operands)
    tensors = [spread(v, partition) if isinstance(v, PerRow) else v.tensor for v in operands]
    return Flat(function(*tensors), partition, axis)


def _one_stretched(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """A CPU is slow to broadcast both of [n, 1, 3] and [1, m, 3], and quick to copy one first."""
    if len(tensors) != 2 or not current_target().is_host:
        return tensors
    axes = list(zip_longest(*(t.shape.as_list()[::-1] for t in tensors), fillvalue=1))
    # From the last axis on, the operand that is stretched along it.
    stretched = [pair.index(1) for pair in axes if pair.count(1) == 1]
    if len(set(stretched)) < 2 or None in axes[0] or not 1 < max(axes[0]) <= NARROW:
        return tensors
    shape = tf.broadcast_dynamic_shape(*map(tf.shape, tensors))
    return [tf.broadcast_to(t, shape) if i == stretched[0] else t for i, t in enumerate(tensors)]


def _with_rank(value: Dense, rank: int) -> Dense:
    missing = rank - rank_of(value)
    if not missing:
        return value
    kept = () if isinstance(value, Same) else (slice(None),)
    tensor = value.tensor[(*kept, *[None] * missing)]
    if isinstance(value, Flat):
        return value.with_tensor(tensor, value.axis + missing)
    return type(value)(tensor)


def _against_ragged_axis(rows: Rows, value: Dense, rank: int, axis: int) -> Dense:
    """Flat along `axis`, or without that axis if it has the length 1 there."""
    if isinstance(value, Flat):
        return _with_rank(value, rank)
    own_axis = axis - (rank - rank_of(value))
    if own_axis < 0:
        return value if isinstance(value, Same) else _with_rank(value, rank - 1)
    if not is_one(shape_of_row(value)[own_axis]):
        return flat(rows, _with_rank(value, rank), axis)
    squeezed = type(value)(tf.squeeze(value.tensor, position_of(value, own_axis)))
    return squeezed if isinstance(value, Same) else _with_rank(squeezed, rank - 1)


def on_one_partition(operands: list[Dense]) -> tuple[Partition, list[Dense]]:
    """Two ragged operands agree in length, or a row of length 1 is stretched, as in the loop."""
    flats = [value for value in operands if isinstance(value, Flat)]
    first, message = flats[0].partition.canonical, "the operands of a pointwise op differ in length"
    others = list({v.partition.canonical: None for v in flats if not first.equals(v.partition)})
    if current_target().compiles:
        # Stretching makes the result's size depend on values, which would compile for each batch.
        for other in others:
            first.require_equal(other, f"{message} (under XLA, a row of length 1 is not stretched)")
    elif others:
        return _stretched(operands, [first, *others], message)
    return first, operands


def _stretched(
    operands: list[Dense], partitions: list[Partition], message: str
) -> tuple[Partition, list[Dense]]:
    rows, flats = partitions[0].rows, [value for value in operands if isinstance(value, Flat)]

    def join() -> tuple[Partition, tf.Tensor]:
        lengths = partitions[0].lengths
        for other in partitions[1:]:
            lengths = tf.where(tf.equal(lengths, 1), other.lengths, lengths)
        for other in partitions:
            rows.require(tf.equal(other.lengths, lengths) | tf.equal(other.lengths, 1), message)
        agree = tf.reduce_all([tf.equal(other.lengths, lengths) for other in partitions])
        return Partition(rows, lengths, minimum=0), agree

    joint, agree = rows.once(("stretched", *partitions), join)
    sources = [(v.tensor, v.partition.starts, v.partition.lengths) for v in flats]

    def stretch() -> list[tf.Tensor]:
        inside = Partition(Rows(rows.count), joint.lengths, minimum=0)  # Its tensors stay in here.
        steps = [tf.cast(tf.not_equal(lengths, 1), tf.int64) for _, _, lengths in sources]
        return [
            take(tensor, inside.spread(starts) + inside.positions * inside.spread(step))
            for (tensor, starts, _), step in zip(sources, steps, strict=True)
        ]

    tensors = tf.nest.flatten(choose(agree, [lambda: [source[0] for source in sources], stretch]))
    stretched = {v: Flat(t, joint, v.axis) for v, t in zip(flats, tensors, strict=True)}
    return joint, [stretched[v] if isinstance(v, Flat) else v for v in operands]


def _bitcast(call: Call) -> Result:
    """Between types of two sizes it adds or removes the last axis."""
    value = call.value(0)
    is_last = isinstance(value, Flat) and value.axis == rank_of(value) - 1
    if call.attr("T").size < call.attr("type").size and (is_last or not rank_of(value)):
        raise Declined("it joins values along the ragged axis")
    return _same_shape(call)


def _broadcasting(call: Call) -> Result:
    # `==` gives a scalar False for shapes that do not broadcast. No map means that, so it fails.
    attrs = {"incompatible_shape_error": True} if call.op in ("Equal", "NotEqual") else {}
    return broadcast(call.rows, lambda *tensors: call.emit(*tensors, **attrs)[0], call.values)


def _same_shape(call: Call) -> Result:
    operands = together(call.rows, call.values, f"{call.op}: the operands differ in length")
    return like(operands[0], call.emit(*(value.tensor for value in operands))[0])


def _select(call: Call) -> Result:
    """The old form of `where`, whose condition may also choose along the first axis alone."""
    operands, message = call.values, "Select: the operands differ in length"
    ragged = next((value for value in operands if isinstance(value, Flat)), None)
    if ragged is not None:
        first = 0 if ragged.axis < rank_of(operands[0]) else 1
        operands[first:] = together(call.rows, operands[first:], message)
    condition, *choices = operands
    for other in (choices[1], condition):
        for a, b in zip(shape_of_row(choices[0]), shape_of_row(other), strict=False):
            call.rows.require(known_equal(a, b) or tf.equal(wide(a), wide(b)), message)
    missing = rank_of(choices[0]) - rank_of(condition)
    if rank_of(condition) and missing:
        condition = like(condition, condition.tensor[(..., *[None] * missing)])
    return broadcast(call.rows, tf.where, [condition, *choices])


def _clip(call: Call) -> Result:
    bounds = [call.same(1), call.same(2)]
    if any(bound.shape.rank != 0 for bound in bounds):
        raise Declined("its bounds are not scalars")
    return like(call.value(0), call.emit(call.value(0).tensor, *bounds)[0])


def _bias_add(call: Call) -> Result:
    value, bias = call.values
    last = rank_of(value) - 1
    if call.attr("data_format", "NHWC") != "NHWC" and last != 1:
        raise Declined("its channels do not come last")
    if isinstance(bias, Same) and not (isinstance(value, Flat) and value.axis == last):
        return like(value, tf.nn.bias_add(value.tensor, bias.tensor))
    if isinstance(bias, Flat) or (isinstance(value, Flat) and value.axis == last):
        raise Declined("the number of its channels differs by row")
    widths = [shape_of_row(operand)[-1] for operand in (value, bias)]
    call.rows.require(tf.equal(*widths), "BiasAdd: the bias does not match the last axis")
    return broadcast(call.rows, tf.add, [value, bias])


def _ensure_shape(call: Call) -> Result:
    value, shape = call.value(0), call.attr("shape")
    if shape.rank is None:
        return call.inputs[0]
    dims = shape.as_list()
    if isinstance(value, Flat):
        if len(dims) != rank_of(value):
            raise Declined("it fails for every row")
        length = dims.pop(value.axis)
        if length is not None:
            lengths = value.partition.lengths
            call.rows.require(tf.equal(lengths, length), f"EnsureShape: a row is not {shape}")
    if value.tensor.shape[1:].is_subtype_of(tf.TensorShape(dims)):
        return call.inputs[0]
    return like(value, tf.ensure_shape(value.tensor, [None, *dims]))


RULES: dict[str, LiftingRule] = {
    **for_ops(ops_of(Family.ELEMENTWISE), _same_shape),
    **for_ops(ops_of(Family.BROADCASTING), _broadcasting),
    **for_ops("BiasAdd BiasAddV1", _bias_add),
    "Bitcast": _bitcast,
    "ClipByValue": _clip,
    "EnsureShape": _ensure_shape,
    "Select": _select,
}
