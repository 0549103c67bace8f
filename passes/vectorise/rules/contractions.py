"""matmul and einsum, as one contraction over labelled axes."""

from __future__ import annotations

import string
from dataclasses import dataclass

import tensorflow as tf

from graphfix.ext import Declined
from graphfix.ext.building import current_target
from graphfix.ext.ops import Family, for_ops, ops_of, product_axes

from ...common.gradients import take
from ...common.widening import accumulating
from ..lifting.blocks import Blocks
from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import TWO_RAGGED_AXES, spread, stacked
from ..lifting.partition import Partition, Rows, Size, is_one, known_equal, product
from ..lifting.values import Dense, Flat, PerRow, Same, dims_of, rank_of, reshape, shape_of_row
from .pointwise import like
from .reductions import row_sums
from .reshaping import squeezed

_ROW = "Z"  # The axis of rows, or of blocks.


@dataclass
class _Operand:
    value: Dense
    labels: str  # One letter for each axis of a row's tensor.

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, shape_of_row(self.value), strict=True))

    @property
    def ragged(self) -> str:
        return self.labels[self.value.axis] if isinstance(self.value, Flat) else ""

    @property
    def inner(self) -> str:
        """The labels of the tensor's axes after the one that runs over rows or flat values."""
        return self.labels.replace(self.ragged, "") if self.ragged else self.labels

    @property
    def wide_labels(self) -> set[str]:
        return {label for label in self.inner if not is_one(self.sizes[label])}


def _contract(rows: Rows, operands: list[_Operand], output: str) -> Dense:
    operands = [_unragged_where_fixed(operand, operands) for operand in operands]
    ragged = {operand.ragged for operand in operands} - {""}
    if len(ragged) > 1:
        raise Declined(TWO_RAGGED_AXES)
    if not ragged:
        terms = [(o.value.tensor, _ROW * isinstance(o.value, PerRow) + o.labels) for o in operands]
        return PerRow(_einsum(terms, _ROW + output))
    (label,) = ragged
    flats = [operand.value for operand in operands if isinstance(operand.value, Flat)]
    partition = flats[0].partition.require_equal(
        flats[-1].partition, "the operands of a matrix product differ in length"
    )
    inner = output.replace(label, "")
    if _needs_blocks(operands, inner, label in output):
        return _in_blocks(operands, partition, label, output)
    terms = [
        (spread(o.value, partition), label + o.inner)
        if isinstance(o.value, PerRow)
        else (o.value.tensor, o.ragged + o.inner)
        for o in operands
    ]
    if label in output:
        return Flat(_per_value(rows, terms, label + inner), partition, output.index(label))
    if any(isinstance(operand.value, Same) for operand in operands) and not _fits_in_one(
        operands, inner
    ):
        raise Declined("it would build an outer product for each value")
    return PerRow(row_sums(_per_value(rows, terms, label + inner), partition))


def _unragged_where_fixed(operand: _Operand, operands: list[_Operand]) -> _Operand:
    """A ragged axis that meets an axis of fixed size has that size in every row, or fails."""
    for other in operands:
        size = other.sizes.get(operand.ragged)
        if size is not None and not isinstance(size, Partition) and isinstance(operand.value, Flat):
            message = "a row's length does not match the other operand of a matrix product"
            return _Operand(stacked(operand.value, size, message), operand.labels)
    return operand


def _fits_in_one(operands: list[_Operand], inner: str) -> bool:
    """Whether the result for one value is no larger than one operand's share for that value."""
    wide_outputs = {label for o in operands for label in o.wide_labels if label in inner}
    return any(wide_outputs <= o.wide_labels for o in operands if isinstance(o.value, Flat))


def _needs_blocks(operands: list[_Operand], inner: str, keeps_ragged_axis: bool) -> bool:
    """Whether going value by value would build a matrix for each value."""
    if len(operands) == 1 or any(isinstance(operand.value, Same) for operand in operands):
        return False
    per_row = [operand for operand in operands if isinstance(operand.value, PerRow)]
    if not per_row:
        return not keeps_ragged_axis and not _fits_in_one(operands, inner)
    own = next(operand for operand in operands if isinstance(operand.value, Flat)).wide_labels
    grows = not (per_row[0].wide_labels <= own or per_row[0].wide_labels <= set(inner))
    return grows or not (keeps_ragged_axis or _fits_in_one(operands, inner))


def _in_blocks(operands: list[_Operand], partition: Partition, label: str, output: str) -> Dense:
    blocks, inner = Blocks.of(partition), output.replace(label, "")
    terms = [
        (blocks.pad(o.value.tensor), _ROW + label + o.inner)
        if isinstance(o.value, Flat)
        else (take(o.value.tensor, blocks.row_ids), _ROW + o.inner)
        for o in operands
    ]
    if label in output:
        return Flat(
            blocks.unpad(_einsum(terms, _ROW + label + inner)), partition, output.index(label)
        )
    partial = _einsum(terms, _ROW + inner)
    sums = tf.math.unsorted_segment_sum(accumulating(partial), blocks.row_ids, partition.rows.count)
    return PerRow(tf.cast(sums, partial.dtype))


def _per_value(rows: Rows, terms: list[tuple[tf.Tensor, str]], output: str) -> tf.Tensor:
    """A batch of tiny matrix products is slow. Multiplying and summing is not, where it fits."""
    if len(terms) == 1 or not all(labels.startswith(output[0]) for _, labels in terms):
        return _einsum(terms, output)
    summed = "".join(sorted({c for _, labels in terms for c in labels} - set(output)))
    every = output + summed
    wide = [
        {c for c, size in zip(labels, t.shape, strict=True) if size != 1} for t, labels in terms
    ]
    if not (wide[0] <= wide[1] or wide[1] <= wide[0] or not (wide[0] | wide[1]) & set(summed)):
        return _einsum(terms, output)
    (left, left_labels), (right, right_labels) = terms
    for shared in sorted(set(left_labels[1:]) & set(right_labels[1:])):
        a, b = left_labels.index(shared), right_labels.index(shared)
        if left.shape[a] is None or left.shape[a] != right.shape[b]:
            matches = tf.equal(tf.shape(left)[a], tf.shape(right)[b])
            rows.require(matches, "the operands of a matrix product do not match")
    product = _aligned(left, left_labels, every) * _aligned(right, right_labels, every)
    return tf.reduce_sum(product, list(range(len(output), len(every)))) if summed else product


def _aligned(tensor: tf.Tensor, labels: str, order: str) -> tf.Tensor:
    permutation = [labels.index(label) for label in order if label in labels]
    if permutation != sorted(permutation):
        tensor = tf.transpose(tensor, permutation)
    for axis, label in enumerate(order):
        tensor = tensor if label in labels else tf.expand_dims(tensor, axis)
    return tensor


def _einsum(terms: list[tuple[tf.Tensor, str]], output: str) -> tf.Tensor:
    """Through matmul where that fits, which is faster and which older runtimes have."""
    for (a, left), (b, right) in (terms, terms[::-1]) if len(terms) == 2 else ():
        batch, summed = output[:-2], set(left) & set(right) - set(output)
        if len(summed) == 1 and len(output) >= 2 and len(left) == len(right) == len(output):
            i, j, k = output[-2], output[-1], summed.pop()
            if left in (batch + i + k, batch + k + i) and right in (batch + k + j, batch + j + k):
                return tf.matmul(a, b, transpose_a=left[-1] == i, transpose_b=right[-1] == k)
        fits = len(left) > 2 and summed == {left[-1]} and left[:-1] == output[:-1]
        if fits and right in (left[-1] + output[-1], output[-1] + left[-1]):
            return _times_shared_matrix(a, b, transposed=right[-1] == left[-1])
    if len(terms) == 2 and (order := _as_matrices(terms, output)):
        batch, (i, j, k) = order[:-3], list(order[-3:])
        # A transpose is quickest if the last axis stays the last.
        flip_a, flip_b = terms[0][1][-1] == i, terms[1][1][-1] != j
        a = _aligned(*terms[0], batch + (k + i if flip_a else i + k))
        b = _aligned(*terms[1], batch + (j + k if flip_b else k + j))
        return _aligned(tf.matmul(a, b, flip_a, flip_b), batch + i + j, output)
    equation = f"{','.join(labels for _, labels in terms)}->{output}"
    # Unlike a matmul, an einsum may add up bfloat16 in bfloat16.
    total = tf.einsum(equation, *(accumulating(tensor) for tensor, _ in terms))
    return tf.cast(total, terms[0][0].dtype)


def _as_matrices(terms: list[tuple[tf.Tensor, str]], output: str) -> str | None:
    """The labels of the batch, then each side's own one, then the summed one, if that is all.

    A CPU's einsum transposes its operands again for each gradient, so attention is faster this way.
    """
    (a, left), (b, right) = terms
    batch = "".join(label for label in output if label in left and label in right)
    sides = set(left) - set(right), set(right) - set(left), set(left) & set(right) - set(output)
    is_plain = all(len(set(labels)) == len(labels) for labels in (left, right, output))
    if not (current_target().is_host and is_plain and batch and len(output) == len(batch) + 2):
        return None
    # A matmul would stretch a size of 1, which an einsum refuses.
    sizes = ((a.shape[left.index(c)], b.shape[right.index(c)]) for c in batch if c != _ROW)
    if any(len(side) != 1 for side in sides) or any(n is None or n != m for n, m in sizes):
        return None
    return batch + "".join(side.pop() for side in sides)


def _times_shared_matrix(tensor: tf.Tensor, matrix: tf.Tensor, transposed: bool) -> tf.Tensor:
    *outer, inner = dims_of(tensor)
    lines = tf.matmul(reshape(tensor, [product(outer), inner]), matrix, transpose_b=transposed)
    return reshape(lines, [*outer, dims_of(lines)[1]])


def _product(call: Call) -> Result:
    values = call.values
    if len({value.tensor.dtype for value in values} | {call.node.output.dtype}) > 1:
        raise Declined("its operands and its result differ in type")
    terms, output, batch = product_axes(call.node, list(map(rank_of, values)))
    if any(len(set(term)) < len(term) for term in (*terms, output)):
        raise Declined("it takes a diagonal")
    spare = next(letter for letter in string.ascii_letters if letter not in "".join(terms))
    operands = []
    for value, term, adjoint in zip(values, terms, ("adj_x", "adj_y"), strict=False):
        value = like(value, tf.math.conj(value.tensor)) if call.attr(adjoint, False) else value
        operands.append(_Operand(value, term.replace(_ROW, spare)))
    for label in batch:
        sharing = [operand for operand in operands if label in operand.labels]
        if len(sharing) == 2:
            _resolve_broadcast(call.rows, sharing, label)
    return _contract(call.rows, operands, output.replace(_ROW, spare))


def _resolve_broadcast(rows: Rows, sharing: list[_Operand], label: str) -> None:
    a, b = (operand.sizes[label] for operand in sharing)
    if known_equal(a, b):
        return
    thin = next((operand for operand in sharing if is_one(operand.sizes[label])), None)
    if thin is None and rows.policy.is_block:
        return
    if thin is None:
        raise Declined("it cannot be told which of its batch axes are broadcast")
    thin.value = squeezed(thin.value, thin.labels.index(label))
    thin.labels = thin.labels.replace(label, "")


RULES: dict[str, LiftingRule] = for_ops(ops_of(Family.PRODUCT), _product)
