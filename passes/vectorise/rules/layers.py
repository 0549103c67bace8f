"""Fused ops of neural networks, and linear algebra that already works on batches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from graphfix.ext import Declined, check_values
from graphfix.ext.building import current_target, is_traced_in_a_loop
from graphfix.ext.ops import for_ops, misstates_shapes
from graphfix.ext.targets import Quirk

from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import TWO_RAGGED_AXES, flat, per_row, stacked_if_uniform, together
from ..lifting.values import Dense, Flat, PerRow, Same, rank_of
from .indexing import gather_rows
from .pointwise import broadcast, like, on_one_partition
from .reductions import reduce, softmax
from .reshaping import expanded

# How many of their first inputs are batches of matrices. Any further ones are settings.
_MATRIX_OPS = {
    **dict.fromkeys("Cholesky MatrixDeterminant MatrixInverse LogMatrixDeterminant".split(), 1),
    **dict.fromkeys("MatrixBandPart MatrixDiagPart MatrixDiagPartV3".split(), 1),
    **dict.fromkeys("Qr SelfAdjointEigV2 Svd".split(), 1),
    **dict.fromkeys("MatrixSolve MatrixTriangularSolve".split(), 2),
}


def _cross_entropy(call: Call) -> Result:
    logits, labels = call.values
    if isinstance(logits, Flat) and logits.axis == 1:
        return _over_ragged_classes(call, logits, labels)
    pair = [flat(call.rows, logits), flat(call.rows, labels)]
    if call.op == "SoftmaxCrossEntropyWithLogits":
        # This form broadcasts its operands, so first give them one length.
        partition, (logits, labels) = on_one_partition(list(pair))
    else:
        logits, labels = pair
        partition = pair[0].partition.require_equal(pair[1].partition, f"{call.op}: lengths differ")
    tensors = call.emit(logits.tensor, labels.tensor)
    return [stacked_if_uniform(Flat(tensor, partition)) for tensor in tensors]


def _over_ragged_classes(call: Call, logits: Flat, labels: Dense) -> Result:
    """A choice among the row's own values, as in ranking."""
    if call.op == "SoftmaxCrossEntropyWithLogits":
        raise Declined("its gradient takes the labels to add up to 1, and a lifted form would not")
    if isinstance(labels, Flat):
        raise Declined("both of its axes differ in length by row")
    wanted, partition = per_row(call.rows, labels).tensor, logits.partition
    if wanted.shape[1] != 1:
        raise Declined("it has several rows of logits over the ragged axis")
    wanted, spoilt = tf.cast(wanted, tf.int64), None
    if current_target().has("GatherV2", Quirk.SKIPS_CHECK):
        # The gather would give a loss of 0 for a bad label. The op gives NaN, and NaN gradients.
        lengths = partition.lengths[:, None]
        valid = (wanted >= 0) & (wanted < lengths)
        check_values(lambda: valid, f"{call.op}: labels are in range")
        spoilt = tf.cast(tf.where(valid, 0.0, np.nan), logits.tensor.dtype)
        logits = logits.with_tensor(logits.tensor + tf.gather(spoilt, partition.ids))
    surprise = softmax(logits, logarithm=True)
    assert isinstance(surprise, Flat)
    loss = -gather_rows(surprise, PerRow(wanted))[:, 0]
    return [PerRow(loss if spoilt is None else loss + spoilt), None]


def _batch_norm(call: Call) -> Result:
    """tf_keras's LayerNormalization is this op, with the row's values as its channels."""
    value, scale, offset, mean, variance = call.values
    channel = {"NHWC": 3, "NCHW": 1}.get(call.attr("data_format"))
    if channel is None or rank_of(value) != 4:
        raise Declined("its input does not have four axes")

    def along_channels(vector: Dense) -> Dense:
        return vector if channel == 3 else expanded(expanded(vector, 1), 1)

    def apply(function: Callable[..., tf.Tensor], *operands: Dense) -> Dense:
        return broadcast(call.rows, function, operands)

    numbers = like(value, tf.cast(value.tensor, scale.tensor.dtype))
    if call.attr("is_training"):
        others = [axis for axis in range(4) if axis != channel]
        centred = apply(tf.subtract, numbers, reduce("Mean", numbers, others, keep_dims=True))
        variance = reduce("Mean", like(centred, tf.square(centred.tensor)), others, keep_dims=True)
    else:
        mean, variance = (like(v, tf.stop_gradient(v.tensor)) for v in (mean, variance))
        centred, variance = (
            apply(tf.subtract, numbers, along_channels(mean)),
            along_channels(variance),
        )
    inverse = like(variance, tf.math.rsqrt(variance.tensor + np.float32(call.attr("epsilon"))))
    scaled = apply(tf.multiply, centred, apply(tf.multiply, inverse, along_channels(scale)))
    result = apply(tf.add, scaled, along_channels(offset))
    return [like(result, tf.cast(result.tensor, value.tensor.dtype))]


def _on_matrices(call: Call) -> Result:
    count = _MATRIX_OPS[call.op]
    matrices = call.values[:count]
    if any(isinstance(m, Flat) and m.axis >= rank_of(m) - 2 for m in matrices):
        raise Declined("its matrices differ in size by row")
    if len({rank_of(matrix) for matrix in matrices}) > 1:
        raise Declined("its batch axes are broadcast")
    if any(isinstance(matrix, Same) for matrix in matrices):
        raise Declined("it would solve one shared matrix again for each row")
    operands = together(call.rows, matrices, f"{call.op}: the operands differ in length")
    settings = [call.same(index) for index in range(count, len(call.inputs))]
    if misstates_shapes(call.node) and is_traced_in_a_loop():
        raise Declined(
            "TensorFlow misstates the shapes of its results, which a new loop would keep"
        )
    tensors = call.emit(*(o.tensor for o in operands), *settings)
    return [like(operands[0], t) for t in tensors[: 1 if misstates_shapes(call.node) else None]]


def _on_vectors(call: Call) -> Result:
    """An op along the last axis, with any axes before it."""
    value = call.value(0)
    if not rank_of(value) or (isinstance(value, Flat) and value.axis == rank_of(value) - 1):
        raise Declined("its vectors differ in length by row")
    return like(value, call.emit(value.tensor, *map(call.same, range(1, len(call.inputs))))[0])


def _diagonal_matrix(call: Call) -> Result:
    diagonal = call.value(0)
    if isinstance(diagonal, Flat) and diagonal.axis == rank_of(diagonal) - 1:
        raise Declined(TWO_RAGGED_AXES)
    if call.constant(1).any():
        raise Declined("only the main diagonal is lifted")
    return like(diagonal, call.emit(diagonal.tensor, *map(call.same, range(1, 5)))[0])


RULES: dict[str, LiftingRule] = {
    **for_ops("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", _cross_entropy),
    **for_ops("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _batch_norm),
    **for_ops(" ".join(_MATRIX_OPS), _on_matrices),
    **for_ops("FFT IFFT IRFFT NthElement RFFT", _on_vectors),
    "MatrixDiagV3": _diagonal_matrix,
}
