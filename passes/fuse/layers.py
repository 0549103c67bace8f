"""Moves products, and the row-wise work after them, from the edges to the nodes.

With G for a gather, whose transpose is a segment sum:

    (G x) W  ->  G (x W)          (G x)' d  ->  x' (G' d)          G' (m W)  ->  (G' m) W

A concat of gathers splits its weight. Only the distinct rows that the ids name take part, so the
work is never on more rows than before, and a NaN in a row that nobody reads reaches nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise

import tensorflow as tf

from graphfix.ext import Node, Value, require
from graphfix.ext.building import emit
from graphfix.ext.ops import Family, facts, may_fail

from ..common.gradients import dense_gradient
from ..common.partitions import DISTINCT
from .editing import Editor
from .sums import LEAST_WIDTH, is_large, segment_sum_of
from .views import FLOATS, Gathered, is_open


def product_of_gathers(editor: Editor, node: Node) -> bool:
    if node.attr("transpose_a"):
        return _contraction_over_edges(editor, node)
    parts = editor.columns(node.inputs[0])
    gathers = [_worth_moving(editor, part) for part in parts]
    if not any(gathers) or not all(map(editor.width, parts)) or not editor.width(node.output):
        return False
    flipped, ranges = node.attr("transpose_b"), tuple(_ranges(editor, parts))
    are_gathered = tuple(map(bool, gathers))
    inputs = [node.inputs[1]]
    for part, gather in zip(parts, gathers, strict=True):
        inputs += _compacted(editor, gather, node) if gather else [part]

    def code(weight: tf.Tensor, *tensors: tf.Tensor) -> tf.Tensor:
        given, terms = iter(tensors), []
        if weight.shape.rank is None or weight.shape[int(flipped)] is None:
            fits = tf.equal(tf.shape(weight)[int(flipped)], ranges[-1][1])
            require(fits, "MatMul: the inner sizes differ")
        for is_gathered, (start, stop) in zip(are_gathered, ranges, strict=True):
            own = _block(weight, int(flipped), start, stop)
            term = tf.matmul(_flat(next(given), stop - start), own, transpose_b=flipped)
            terms.append(tf.gather(term, next(given)) if is_gathered else term)
        return tf.add_n(terms) if terms[1:] else terms[0]

    editor.replace(node, code, inputs)
    return True


def _contraction_over_edges(editor: Editor, node: Node) -> bool:
    """The gradient of a weight."""
    for side in () if node.attr("transpose_b") else (0, 1):
        parts, other = editor.columns(node.inputs[side]), node.inputs[1 - side]
        gathers = [_worth_moving(editor, part) for part in parts]
        narrowest = min(map(editor.width, parts))
        if any(gathers) and 0 < editor.width(other) <= 2 * narrowest:
            break
    else:
        return False
    inputs = []
    for part, gather in zip(parts, gathers, strict=True):
        if gather:
            inputs += [
                _compacted(editor, gather, node)[0],
                _summed(editor, other, gather.ids, node),
            ]
        else:
            inputs += [part, other]
    widths = tuple((editor.width(part), editor.width(other)) for part in parts)

    def code(*tensors: tf.Tensor) -> tf.Tensor:
        blocks = []
        for own, rest, (width, other_width) in zip(
            tensors[::2], tensors[1::2], widths, strict=True
        ):
            pair = [_flat(own, width), _flat(rest, other_width)]
            blocks.append(tf.matmul(*(pair[::-1] if side else pair), transpose_a=True))
        return dense_gradient(tf.concat(blocks, side)) if blocks[1:] else blocks[0]

    editor.replace(node, code, inputs)
    return True


def sum_of_product(editor: Editor, node: Node) -> bool:
    if not _is_movable_sum(editor, node):
        return False
    found = _columns_of_product(editor, node.inputs[0])
    if found is None:
        return False
    product, start = found
    (rows, weight), flipped = product.inputs, product.attr("transpose_b")
    width, ids = editor.width(node.inputs[0]), editor.vector(node.inputs[1])
    inner = editor.width(rows)
    if not LEAST_WIDTH <= inner <= 2 * width or not _only_summed(editor, product.output):
        return False
    inputs = [_summed(editor, rows, ids, node), weight]
    if not _are_positions(editor, ids, node.output):
        inputs += editor.shared(_places, [_distinct(editor, ids, node)[0], node.inputs[2]], node)

    def code(sums: tf.Tensor, weight: tf.Tensor, *places: tf.Tensor) -> tf.Tensor:
        own = _block(weight, int(not flipped), start, start + width)
        result = tf.matmul(_flat(sums, inner), own, transpose_b=flipped)
        return tf.gather(tf.pad(result, [[1, 0], [0, 0]]), places[0]) if places else result

    editor.replace(node, code, inputs)
    return True


def row_wise_work(editor: Editor, node: Node) -> bool:
    """Follows a product to the nodes: a bias, an activation, a scale."""
    family = facts(node.op).family
    is_pointwise = (
        family in (Family.ELEMENTWISE, Family.BROADCASTING) and not facts(node.op).is_view
    )
    if not is_pointwise and (node.op != "BiasAdd" or node.attr("data_format") != "NHWC"):
        return False
    dims = editor.dims(node.output)
    edges = [
        v for v in node.inputs if editor.sizes.dims(v) is None or len(editor.dims(v)) >= len(dims)
    ]
    edges = [value for value in edges if editor.rows(value) != 1]
    if len(edges) != 1 or editor.dims(edges[0]) != dims or node.output.dtype not in FLOATS:
        return False
    gather = editor.gathered(edges[0]) if facts(node.op).has_gradient else None
    if not gather or gather.zeroed or not _are_positions(editor, gather.ids, gather.table):
        return False
    if (
        may_fail(node)
        or editor.plain(node.output) != node.output
        or not editor.is_read_once(edges[0])
    ):
        return False
    slot = node.inputs.index(edges[0])

    def code(positions: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:
        table = tf.reshape(operands[slot], [-1, *dims[1:]])
        result = emit(node, [*operands[:slot], table, *operands[slot + 1 :]])[0]
        return tf.gather(dense_gradient(result), positions)

    operands = [gather.table if value == edges[0] else value for value in node.inputs]
    editor.replace(node, code, [gather.ids, *operands])
    return True


def _worth_moving(editor: Editor, value: Value) -> Gathered | None:
    gather = editor.gathered(value)
    if gather is None or editor.width(value) < LEAST_WIDTH or _are_distinct(gather.ids):
        return None
    return gather if _may_repeat(editor, gather.ids, gather.table) else None


def _may_repeat(editor: Editor, ids: Value, table: Value) -> bool:
    """Not if static sizes say that there are too few ids for that to pay."""
    count, rows = editor.rows(ids), editor.rows(table)
    if isinstance(count, int):
        return count >= 1024 and not (isinstance(rows, int) and count < 2 * rows)
    return not is_large(rows)


def _is_movable_sum(editor: Editor, node: Node) -> bool:
    ids = node.inputs[1]
    if not segment_sum_of(editor, node) or _are_distinct(editor.vector(ids)):
        return False
    return _may_repeat(editor, ids, node.output)


def _columns_of_product(editor: Editor, value: Value) -> tuple[Node, int] | None:
    """The MatMul of which the value is all or some columns, and the first of those."""
    node, start = editor.plain(value).node, 0
    if node.op == "Slice" and is_open(node) and len(editor.dims(node.output)) == 2:
        begin = editor.sizes.contents(node.inputs[1]) or [None, None]
        whole = editor.rows(node.inputs[0]) == editor.rows(value)
        if not whole or begin[0] != 0 or not isinstance(begin[1], int):
            return None
        node, start = editor.plain(node.inputs[0]).node, begin[1]
    is_product = node.op == "MatMul" and is_open(node) and not node.attr("transpose_a")
    return (
        (node, start)
        if is_product and start + editor.width(value) <= editor.width(node.output)
        else None
    )


def _only_summed(editor: Editor, value: Value) -> bool:
    return all(
        _only_summed(editor, user.output)
        if user.op == "Slice"
        else user.op == "UnsortedSegmentSum" and _is_movable_sum(editor, user)
        for user, _ in editor.readers(value)
    )


def _are_distinct(ids: Value) -> bool:
    return ids.node.has_attr(DISTINCT) or (ids.node.op == "Unique" and ids.index == 0)


def _are_positions(editor: Editor, ids: Value, table: Value) -> bool:
    """Whether the ids name each row of the table, and no other."""
    is_unique = ids.node.op == "Unique" and ids.index == 1
    return is_unique and editor.rows(table) == editor.rows(Value(ids.node, 0))


def _distinct(editor: Editor, ids: Value, like: Node) -> list[Value]:
    """The distinct ids, and the position of each id among them."""
    return editor.shared(tf.unique, [ids], like)


def _compacted(editor: Editor, gather: Gathered, like: Node) -> list[Value]:
    """The rows that are read, each once, and the positions to gather them at."""
    if _are_positions(editor, gather.ids, gather.table):
        return [gather.table, gather.ids]
    distinct, positions = _distinct(editor, gather.ids, like)
    read = _zeroed_rows if gather.zeroed else tf.gather
    return [*editor.shared(read, [gather.table, distinct], like), positions]


def _summed(editor: Editor, rows: Value, ids: Value, like: Node) -> Value:
    """A sum for each distinct id."""
    is_unique = ids.node.op == "Unique" and ids.index == 1
    distinct, positions = ids.node.outputs if is_unique else _distinct(editor, ids, like)
    return editor.shared(_sum_by_position, [editor.plain(rows), positions, distinct], like)[0]


def _sum_by_position(rows: tf.Tensor, positions: tf.Tensor, distinct: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(rows, positions, tf.size(distinct))


def _zeroed_rows(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    rows = tf.gather(table, tf.maximum(ids, 0))
    return tf.raw_ops.Select(condition=ids < 0, x=tf.zeros_like(rows), y=rows)


def _places(distinct: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """For each segment its position among the distinct ids, counted from 1, or else 0."""
    return tf.math.unsorted_segment_sum(tf.range(1, tf.size(distinct) + 1), distinct, count)


def _ranges(editor: Editor, parts: list[Value]) -> Iterator[tuple[int, int]]:
    return pairwise(accumulate(map(editor.width, parts), initial=0))


def _block(weight: tf.Tensor, axis: int, start: int, stop: int) -> tf.Tensor:
    if (start, stop) == (0, weight.shape[axis]):
        return weight
    return weight[:, start:stop] if axis else weight[start:stop]


def _flat(rows: tf.Tensor, width: int) -> tf.Tensor:
    return rows if rows.shape[1:] == [width] else tf.reshape(rows, [-1, width])
