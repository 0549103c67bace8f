"""Ops on a batch of images, logits or sorted lines. The rows' batches are joined into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.ops import for_ops

from ...common.seeds import is_seeded
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import flat, stacked_if_uniform
from ..lifting.partition import Partition, narrow, wide
from ..lifting.values import Dense, Flat, Same, rank_of, shape_of_row
from .pointwise import broadcast, like
from .reductions import reduce
from .windows import SLIDING, along_row

_ON_EACH_IMAGE = """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative
    ExtractImagePatches MaxPool MaxPool3D ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor SpaceToDepth"""


def _on_joined(call: Call, batches: Sequence[Dense], op: Callable[..., list[tf.Tensor]]) -> Result:
    if any(isinstance(value, Flat) and value.axis for value in batches):
        raise Declined("the items of its batch differ in size by row")
    parts = [flat(call.rows, value) for value in batches]
    for part in parts:
        parts[0].partition.require_equal(part.partition, f"{call.op}: the batches differ in size")
    return stacked_if_uniform(parts[0].with_tensor(op(*(part.tensor for part in parts))[0]))


def _on_each_image(call: Call) -> Result:
    if call.attr("ksize", [1])[0] != 1 or call.attr("strides", [1])[0] != 1:
        raise Declined("its window spans several images")
    image = call.value(0)
    if call.op in SLIDING and isinstance(image, Flat) and image.axis:
        return along_row(call, image)
    settings = [call.same(index) for index in range(1, len(call.inputs))]
    return _on_joined(call, [image], lambda images: call.emit(images, *settings))


def _transposed_convolution(call: Call) -> Result:
    (count, *image), spots = call.sizes(0), flat(call.rows, call.value(2))
    if len(image) != 3 or any(isinstance(size, Partition) for size in image):
        raise Declined("its images differ in size by row")
    call.rows.require(tf.equal(spots.partition.lengths, wide(count)), f"{call.op}: batches differ")
    sizes = [narrow(size) for size in image if not isinstance(size, Partition)]
    (result,) = call.emit([tf.shape(spots.tensor)[0], *sizes], call.same(1), spots.tensor)
    return stacked_if_uniform(spots.with_tensor(result))


def _transform(call: Call) -> Result:
    images, transforms = call.value(0), call.value(1)
    settings = [call.same(index) for index in range(2, len(call.inputs))]
    if isinstance(transforms, Same) and transforms.tensor.shape[0] == 1:
        return _on_joined(call, [images], lambda x: call.emit(x, transforms.tensor, *settings))
    counts = [shape_of_row(value)[0] for value in (images, transforms)]
    if not all(isinstance(count, int) and count == counts[0] for count in counts):
        raise Declined("one transform may be meant for several images")
    return _on_joined(call, [images, transforms], lambda *pair: call.emit(*pair, *settings))


def _sample(call: Call) -> Result:
    if is_seeded(call.node):
        raise Declined("a seeded random op has to keep its values")
    return _on_joined(call, [call.value(0)], lambda logits: call.emit(logits, call.same(1)))


def _contrast(call: Call) -> Result:
    images, factor = call.values
    rank = rank_of(images)
    if rank < 3 or rank_of(factor) or images.tensor.dtype != tf.float32:
        raise Declined("only images of float32 are lifted")
    mean = reduce("Mean", images, [rank - 3, rank - 2], keep_dims=True)
    result = broadcast(call.rows, lambda x, m, f: (x - m) * f + m, [images, mean, factor])
    # The op has no gradient, and asking for one raises.
    return like(result, tf.raw_ops.PreventGradient(input=result.tensor, message=call.op))


RULES: dict[str, LiftingRule] = {
    **for_ops(_ON_EACH_IMAGE, _on_each_image),
    **for_ops("ImageProjectiveTransformV2 ImageProjectiveTransformV3", _transform),
    **for_ops("Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", _transposed_convolution),
    **for_ops("LowerBound UpperBound", lambda call: _on_joined(call, call.values, call.emit)),
    "AdjustContrastv2": _contrast,
    "Multinomial": _sample,
}
