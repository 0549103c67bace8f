"""Integer arithmetic. TFLite cannot divide int64, and tf2onnx rounds and sorts integers wrongly."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Match
from graphfix.ext.building import tagged
from graphfix.ext.targets import GUARDED

from .rules import again, constant, converter_rule, rank_of, sizes_of

_LONGEST_PRODUCT = 64


def _signed(node: Match, x: tf.Tensor) -> None:
    if x.dtype not in (tf.int32, tf.int64):
        node.decline(f"it takes int32 and int64, and these are {x.dtype.name}")


@converter_rule("Div", "TruncateDiv", "FloorDiv", limits="int32 and int64 only")
def integer_quotient(node: Match, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Divides towards zero, if need be by refining a float32 estimate, and then rounds down."""
    _signed(node, x)
    if node.target.runs("TruncateDiv", T=x.dtype):
        quotient = tf.raw_ops.TruncateDiv(x=x, y=y)
    elif node.target.runs("FloorMod", T=x.dtype):
        quotient = _refined_quotient(x, y)
    else:
        node.decline(f"{node.target.name} has no exact remainder either")
    if node.op != "FloorDiv":
        return quotient
    return quotient - tf.cast((quotient * y != x) & tf.not_equal(x < 0, y < 0), x.dtype)


def _refined_quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    # The least integer modulo -1 traps, and modulo 1 is the same.
    rest = tf.math.floormod(x, y + 2 * tf.cast(y == -1, y.dtype))
    rest -= y * tf.cast((rest != 0) & tf.not_equal(x < 0, y < 0), y.dtype)
    # What is left is a multiple of y. Each step finds 19 or more bits of the quotient, and the
    # first aims low so that it cannot overflow.
    left, divisor, steps = x - rest, tf.cast(y, tf.float32), []
    for scale in (1 - 2.0**-20, 1.0, 1.0, 1.0):
        steps.append(tf.cast(tf.round(tf.cast(left, tf.float32) / divisor * scale), x.dtype))
        left -= steps[-1] * y
    return sum(steps[1:], steps[0])


@converter_rule("Abs", "Sign", "Invert", limits="int32 and int64 only")
def integer_signs(node: Match, x: tf.Tensor) -> tf.Tensor:
    """Compares with zero, and subtracts."""
    _signed(node, x)
    if node.op == "Invert":
        return -1 - x
    sign = tf.cast(x > 0, x.dtype) - tf.cast(x < 0, x.dtype)
    return sign if node.op == "Sign" else sign * x


@converter_rule("LeftShift", "RightShift", "BitwiseAnd", limits="by a constant, or a low mask")
def bits_by_arithmetic(node: Match, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Multiplies by a power of two, divides by it, or takes the remainder."""
    _signed(node, x)
    known, bits = constant(node, y, "the second operand"), 8 * x.dtype.size - 1
    if node.op == "BitwiseAnd":
        if ((known < 0) | (known == x.dtype.max)).any() or (known & (known + 1)).any():
            node.decline("the mask is not a run of low bits")
        return tf.math.floormod(x, known + 1)
    if ((known < 0) | (known >= bits)).any():
        node.decline("the shift reaches the sign")
    power = tf.constant(2**known, x.dtype)
    return x * power if node.op == "LeftShift" else x // power


@converter_rule(
    "Cumprod", limits=f"a vector of integers, or a static axis of up to {_LONGEST_PRODUCT}"
)
def running_product(node: Match, x: tf.Tensor, axis: tf.Tensor) -> tf.Tensor:
    """Multiplies slice by slice."""
    along = int(constant(node, axis, "the axis")) % rank_of(node, x)
    step = -1 if node.attr("reverse") else 1
    if node.target.runs(node.op, T=x.dtype):
        # It only goes wrong for an empty axis, so that gets a last factor of 1.
        sizes = [1 if i == along else size for i, size in enumerate(sizes_of(node, x))]
        longer = tf.concat([x, tf.ones(sizes, x.dtype)], along)
        return tagged(again(node, [longer, axis]), GUARDED)[(*[slice(None)] * along, slice(-1))]
    if x.shape.as_list() == [None] and x.dtype.is_integer:
        # Such a vector holds a shape, so it is short enough for a row of factors for each result.
        positions = tf.range(tf.size(x)) * step
        taken = positions + int(node.attr("exclusive")) <= tf.expand_dims(positions, 1)
        return tf.reduce_prod(1 + tf.cast(taken, x.dtype) * (x - 1), 1)
    if not 0 < (x.shape[along] or 0) <= _LONGEST_PRODUCT:
        node.decline(f"the axis has no static size from 1 to {_LONGEST_PRODUCT}")
    factors = [x[(slice(None),) * along + (slice(i, i + 1),)] for i in range(x.shape[along])]
    products = [tf.ones_like(factors[0])]
    for factor in factors[::step]:
        products.append(products[-1] * factor)
    return tf.concat((products[:-1] if node.attr("exclusive") else products[1:])[::step], along)


@converter_rule("TopKV2", limits="int32 and int64 only")
def integer_top_k(node: Match, x: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Sorts by the lower and then by the upper half, each of which float64 holds exactly."""
    _signed(node, x)
    batch = rank_of(node, x) - 1

    def picked(values: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
        return take_along_last(node, values, order) if batch else tf.gather(values, order)

    if x.dtype == tf.int32:
        order = tf.math.top_k(tf.cast(x, tf.float64), k).indices
    else:
        upper = tf.truncatediv(x, tf.constant(2**32, tf.int64))
        first = tf.math.top_k(tf.cast(x - upper * 2**32, tf.float64), tf.shape(x)[-1]).indices
        order = picked(first, tf.math.top_k(tf.cast(picked(upper, first), tf.float64), k).indices)
    return picked(x, order), tf.cast(order, node.attr("index_type", tf.int32))


def take_along_last(node: Match, values: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """A gather with all but the last axis for its batch, for columns that are in range."""
    shape = tf.shape(values)
    starts = tf.range(tf.reduce_prod(shape[:-1])) * shape[-1]
    if rank_of(node, values) > 2:
        starts = tf.reshape(starts, shape[:-1])
    return tf.gather(tf.reshape(values, [-1]), tf.expand_dims(starts, -1) + columns)
