"""Convolution and pooling along a row, on flat values: each step's window is gathered.

    [values, channels] -> [steps, taps, channels] -> one matmul, or one sum or maximum

Nothing is padded, and no kernel is set up anew for each width of a group of rows.
"""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from graphfix.ext import Declined

from ...common.gradients import take
from ...common.widening import accumulating
from ...common.windows import Window, windows_of
from ..lifting.call import Call
from ..lifting.partition import Partition
from ..lifting.values import Flat, move_axis, reshape

SLIDING = frozenset("AvgPool Conv2D DepthwiseConv2dNative MaxPool".split())
# Past these, the copies take too much memory, and groups of rows are about as fast.
_MOST_COPIES, _LARGEST_WINDOW = 8, 1024


def along_row(call: Call, image: Flat) -> Flat:
    """For a window that moves along the ragged axis, and covers the image's other axis."""
    kernel = None if "Pool" in call.op else call.same(1)
    window = _moving_window(call, image, kernel)
    steps, places, inside = call.rows.once(
        ("window", image.partition, window), lambda: _placed(image.partition, window, call.op)
    )
    tensor, batch = accumulating(image.tensor), image.tensor.shape[1]
    if inside is not None and call.op == "MaxPool":
        # A copy of the edge changes no maximum, and hands its gradient to the original.
        firsts, ends = (
            steps.spread(t)[:, None] for t in (image.partition.starts, image.partition.ends)
        )
        places = tf.minimum(tf.maximum(places, firsts), ends - 1)
    elif inside is not None:  # The border reads one more value, whose gradient is dropped.
        places = tf.where(inside, places, image.partition.splits[-1])
        tensor = tf.pad(tensor, [[0, 1], [0, 0], [0, 0], [0, 0]])
    # Each step of each image of the row's batch is now an image of its own.
    seen = move_axis(take(tensor, places), 1, window.axis + 1)
    seen = reshape(seen, [steps.total * batch, *seen.shape[2:]])
    if kernel is not None:
        result = _convolved(call.op, seen, accumulating(kernel))
    elif call.op == "MaxPool":
        result = tf.nn.max_pool2d(seen, [1, *seen.shape[1:3], 1], 1, "VALID")
    else:
        result = tf.reduce_mean(seen, [1, 2])
    result = reshape(result, [steps.total, batch, 1, result.shape[-1]])
    if inside is not None and call.op == "AvgPool":
        result /= tf.reduce_mean(tf.cast(inside, result.dtype), 1)[:, None, None, None]
    return Flat(tf.cast(result, image.tensor.dtype), steps, image.axis)


def _moving_window(call: Call, image: Flat, kernel: tf.Tensor | None) -> Window:
    inner, attrs = image.tensor.shape[1:], ("strides", "ksize", "dilations")
    is_static = inner.num_elements() and (kernel is None or kernel.shape.num_elements())
    if call.attr("data_format") != "NHWC" or image.axis not in (1, 2) or not is_static:
        raise Declined("the items of its batch differ in size by row")
    is_plain = all(call.attr(name, [1] * 4)[axis] == 1 for name in attrs for axis in (0, 3))
    is_plain &= not any(call.attr("explicit_paddings", [])) or kernel is not None
    if not (is_plain and image.tensor.dtype.is_floating) or (
        kernel is not None and kernel.shape[2] != inner[2]
    ):
        raise Declined("it takes channels in groups, or is otherwise no plain window on floats")
    windows = windows_of(call.node, None if kernel is None else kernel.shape)
    window, other = windows if image.axis == 1 else windows[::-1]
    if other.has_border or not other.taps == other.extent == inner[1]:
        raise Declined("its window moves along two axes")
    is_large = window.taps * math.prod(inner[1:]) > _LARGEST_WINDOW
    if is_large or window.taps > _MOST_COPIES * window.stride:
        raise Declined("its windows would be much larger than the rows")
    return window


def _placed(
    values: Partition, window: Window, op: str
) -> tuple[Partition, tf.Tensor, tf.Tensor | None]:
    """The steps of each row, the flat values that each step reads, and which are in its row."""
    steps = _steps(values, window, op)
    starts = values.starts - window.before(values.lengths, tf.maximum)
    if window.stride == 1:
        firsts = steps.counting_from(starts)
    else:
        firsts = steps.spread(starts) + steps.positions * window.stride
    places = firsts[:, None] + np.arange(0, window.extent, window.dilation)
    if not window.has_border:
        return steps, places, None
    starts, ends = (steps.spread(t)[:, None] for t in (values.starts, values.ends))
    return steps, places, (places >= starts) & (places < ends)


def _steps(values: Partition, window: Window, op: str) -> Partition:
    if window.stride == 1:
        return values.plus(window.span(0)).as_axis(op)

    def make() -> Partition:
        fits = window.span(values.lengths) > -window.stride
        values.rows.require(fits, f"{op}: a row is shorter than the window")
        return Partition(values.rows, window.steps(values.lengths, tf.maximum), minimum=0)

    return values.rows.once(("steps", values, window.stride, window.span(0)), make)


def _convolved(op: str, seen: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    height, width, channels, made = kernel.shape
    count = tf.shape(seen)[0]
    if op == "Conv2D":
        size = height * width * channels
        return tf.matmul(tf.reshape(seen, [count, size]), tf.reshape(kernel, [size, made]))
    products = tf.reshape(seen[..., None] * kernel, [count, height * width, channels * made])
    return tf.reduce_sum(products, 1)
