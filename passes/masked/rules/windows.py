"""Padding rules for convolutions and pooling.

The border that an op adds depends on the true size of its image. So the rule adds that border
itself, and the op slides over the result without one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix.ext.building import emit
from graphfix.ext.ops import for_ops

from ...common.windows import Window, image_axes, windows_of
from ..operands import PaddingRule, Site
from ..padded import (
    Padded,
    as_index,
    buckets,
    fit,
    keep,
    pad_axis,
    picked,
    positions,
    replaced,
    spread,
    window,
)
from ..sizes import Dim, bucket, is_static, maximum
from .reshaping import bordered, reshaped


class _Sliding:
    """A window that moves along one axis."""

    def __init__(self, site: Site, window: Window, size: Dim) -> None:
        self.axis, self._size, self._extent = window.axis, size, window.extent
        self._stride, self._has_border = window.stride, window.has_border
        if window.border is not None:
            site.sizes.check(lambda a, b: a + b > 0, window.span(size), window.stride)
        self.steps: Dim = window.steps(size, maximum)
        self._before: Dim = window.before(size, maximum)

    @property
    def length(self) -> Any:
        """What a bucket of steps slides over. XLA cannot differentiate a window that takes none."""
        return (bucket(maximum(self.steps, 1)) - 1) * self._stride + self._extent

    def unframed(self, tensor: tf.Tensor) -> tf.Tensor:
        """Takes the border off again."""
        axis, before, size = self.axis, self._before, self._size
        if isinstance(before, int):
            return fit(tensor, axis, bucket(size), before)
        longer = fit(tensor, axis, bucket(size) + self._extent)
        return picked(longer, positions(size) + as_index(before), axis)

    def framed(self, tensor: tf.Tensor, repeats_edge: bool) -> tf.Tensor:
        """A masked tensor with its border, and as long as a bucket of steps needs it."""
        axis, before, length = self.axis, self._before, self.length
        if repeats_edge and self._has_border:
            at = tf.minimum(tf.range(length) - as_index(before), as_index(self._size) - 1)
            return picked(pad_axis(tensor, axis, 0, 1), tf.maximum(at, 0), axis)
        if isinstance(before, int):
            return fit(tensor, axis, length, -before)
        longer = fit(tensor, axis, length + self._extent, -self._extent)
        return picked(longer, tf.range(length) + self._extent - as_index(before), axis)


def _slide(site: Site, op: Callable[..., tf.Tensor], x: Padded, windows: list[Window]) -> Padded:
    """`op` on an image."""
    node, axes = site.node, image_axes(site.node)
    channels = 3 if axes == (1, 2) else 1
    if x.rank != 4 or not is_static([x.dims[channels]]):
        site.decline("the number of its channels varies")
    attrs = {name: node.attr(name) for name in ("strides", "padding", "data_format")}
    if is_static(x.dims[1:]):
        if node.attr("padding") == "EXPLICIT":
            attrs["explicit_paddings"] = node.attr("explicit_paddings")
        result = op(x.masked(), **attrs)
        return spread(result, [x.dims[0], *result.shape[1:]])
    if node.attr("strides")[channels] != 1 or node.attr("ksize", [1] * 4)[channels] != 1:
        site.decline("it pools channels")
    is_centred = node.attr("padding") == "SAME" and set(node.attr("strides")) == {1}
    if site.sizes.per_row and is_centred and "Pool" not in node.op:
        result = op(x.masked(), **attrs)  # The zeros of the padding are the border.
        return spread(result, replaced(x.dims, channels, result.shape[channels]))
    slidings = [_Sliding(site, own, x.dims[own.axis]) for own in windows]

    def slid(tensor: tf.Tensor) -> tf.Tensor:
        for sliding in slidings:
            # A copy of the edge changes no maximum, and hands its gradient to the original.
            tensor = sliding.framed(tensor, repeats_edge=node.op.startswith("MaxPool"))
        return op(tensor, **{**attrs, "padding": "VALID"})

    result = slid(x.masked())
    if node.op.startswith("AvgPool") and node.attr("padding") != "VALID":
        plane = [dim if axis in axes else 1 for axis, dim in enumerate(x.dims)]
        share = slid(Padded(tf.ones(buckets(plane), result.dtype), plane).masked())
        result /= keep(share > 0, share, 1)
    dims = replaced(x.dims, channels, result.shape[channels])
    for sliding in slidings:
        dims[sliding.axis] = sliding.steps
        result = fit(result, sliding.axis, bucket(sliding.steps))
    return spread(result, dims)


def _kernel_windows(site: Site, kernel: Padded) -> list[Window]:
    sizes = [dim for dim in kernel.dims if isinstance(dim, int)]
    if len(sizes) != 4:
        site.decline("the size of its kernel varies")
    return windows_of(site.node, sizes)


def _convolve(site: Site, image: Padded, kernel: Padded) -> Padded:
    depthwise, dilations = site.node.op.startswith("Depthwise"), site.node.attr("dilations")
    raw = tf.raw_ops.DepthwiseConv2dNative if depthwise else tf.raw_ops.Conv2D

    def op(tensor: tf.Tensor, **attrs: Any) -> tf.Tensor:
        return raw(input=tensor, filter=kernel.tensor, dilations=dilations, **attrs)

    return _slide(site, op, image, _kernel_windows(site, kernel))


def _pool(site: Site, image: Padded) -> Padded:
    sizes = site.node.attr("ksize")
    if sizes[0] != 1 or site.node.attr("strides")[0] != 1:
        site.decline("it pools examples")

    def op(tensor: tf.Tensor, **attrs: Any) -> tf.Tensor:
        if site.node.op.startswith("Max"):
            return tf.raw_ops.MaxPool(input=tensor, ksize=sizes, **attrs)
        return tf.raw_ops.AvgPool(value=tensor, ksize=sizes, **attrs)

    return _slide(site, op, image, windows_of(site.node))


def _input_gradient(site: Site) -> Padded:
    """Also the transposed convolution."""
    dims, kernel, spots, axes = site.shape(0), site.data(1), site.data(2), image_axes(site.node)
    if len(dims) != 4 or spots.rank != 4 or not is_static([dims[3 if axes == (1, 2) else 1]]):
        site.decline("the number of its channels varies")
    slidings = [_Sliding(site, own, dims[own.axis]) for own in _kernel_windows(site, kernel)]
    wanted, lengths = [dims[0], *spots.dims[1:]], list(map(bucket, dims))
    for sliding in slidings:
        wanted[sliding.axis], lengths[sliding.axis] = sliding.steps, sliding.length
    tensor = site.led_by(spots, wanted).masked()
    for sliding in slidings:
        tensor = fit(tensor, sliding.axis, bucket(maximum(sliding.steps, 1)))
    inputs = [tf.stack(lengths), kernel.tensor, tensor]
    (tensor,) = emit(site.node, inputs, padding="VALID", explicit_paddings=[])
    tensor.set_shape([n if isinstance(n, int) else None for n in lengths])
    for sliding in slidings:
        tensor = sliding.unframed(tensor)
    return spread(tensor, dims)


def _kernel_gradient(site: Site) -> Padded:
    image = site.data(0)
    return site.pulled_back(lambda kernel: _convolve(site, image, kernel), site.shape(1), 2)


def _pool_gradient(site: Site) -> Padded:
    at = site.data(0) if site.node.op == "MaxPoolGrad" else site.shape(0)
    return site.pulled_back(lambda image: _pool(site, image), at, -1)


def _space_to_batch(site: Site) -> Padded:
    """A dilated convolution is this op, a plain convolution, and the next op."""
    blocks = site.ints(1)
    x = bordered(site, site.data(0), [0, 0, *site.shape(2)])[0]
    tensor, dims, count = x.tensor, list(x.dims), math.prod(blocks)
    for axis, block in enumerate(blocks, 1):
        dims[axis] //= block
        site.sizes.match(dims[axis] * block, x.dims[axis])
        tensor = fit(tensor, axis, bucket(dims[axis]) * block)
    moved = site.emit(tensor, blocks, [[0, 0]] * len(blocks))[0]
    # The op copies the padding of the batch into each block.
    blocked = Padded(tf.reshape(moved, buckets([count, *dims])), [count, *dims])
    return reshaped(site, blocked, [count * dims[0], *dims[1:]])


def _batch_to_space(site: Site) -> Padded:
    x, blocks, crops = site.data(0), site.ints(1), site.shape(2)
    count = math.prod(blocks)
    dims = [x.dims[0] // count, *x.dims[1:]]
    tensor = reshaped(site, x, [count, *dims]).tensor
    tensor = tf.reshape(tensor, tf.concat([[count * bucket(dims[0])], buckets(dims[1:])], 0))
    tensor = site.emit(tensor, blocks, [[0, 0]] * len(blocks))[0]
    for axis, block in enumerate(blocks, 1):
        dims[axis] *= block
        tensor = fit(tensor, axis, bucket(dims[axis]))
    x = Padded(tensor, dims)
    for axis, (before, after) in enumerate(zip(crops[::2], crops[1::2], strict=True), 1):
        size = dims[axis] - before - after
        site.sizes.check(lambda a, b, n: (a >= 0) & (b >= 0) & (n >= 0), before, after, size)
        x = window(x, axis, before, size)
    return x


RULES: dict[str, PaddingRule] = {
    **for_ops("Conv2D DepthwiseConv2dNative", lambda site: _convolve(site, *site.all_data())),
    **for_ops("Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter", _kernel_gradient),
    **for_ops("Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", _input_gradient),
    **for_ops("AvgPool MaxPool", lambda site: _pool(site, site.data(0))),
    **for_ops("AvgPoolGrad MaxPoolGrad", _pool_gradient),
    "BatchToSpaceND": _batch_to_space,
    "SpaceToBatchND": _space_to_batch,
}
