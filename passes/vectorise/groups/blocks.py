"""Runs a span on blocks: groups of rows, each padded to its own longest.

    flat values -> [rows, width, ...] for each group -> the padded span -> flat values

One loop goes over the groups, so the graph does not grow with their number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix.ext import Node, Value
from graphfix.ext.analysis import live_nodes, topological
from graphfix.ext.building import current_target, tagging
from graphfix.ext.sizes import constant_of, shape_of
from graphfix.ext.targets import UNCOMPILED

from ...common.compile_time import have_static_shapes
from ...masked import sizes as masked
from ...masked.costs import Costs
from ...masked.rows import WIDEST
from ...masked.rules import is_product, windows
from ..idle import NeedsGuard
from ..interpreter import run_node, run_nodes
from ..lifting.partition import Partition, Policy, Rows, Size, wide
from ..lifting.pieces import run_steps
from ..lifting.recurrence import needed_for
from ..lifting.values import Dense, Lifted, Same, Sizes, as_sizes, materialised, move_axis
from .channels import move_channels_first
from .layout import Layout, Shape, as_axis, piece_of
from .masks import drop_needless_masks
from .padding import PaddedSpan
from .planning import Work, plan
from .singly import copy_nodes, own_copy
from .spans import Span, leaving

_FEW = 8
# In plain ops: the lists and counters of a step, and setting up a batch of products.
_STEP_COST, _PRODUCT_COST = 60, 120


def run_in_blocks(
    span: Span,
    rows: Rows,
    inputs: Sequence[Lifted],
    budget: float,
    detour: Callable[..., list[Node]],
) -> list[Lifted]:
    padded = PaddedSpan(span, inputs)
    function = padded.function
    drop_needless_masks(function)
    is_relaid = current_target().is_host and move_channels_first(function)
    results = [result.inputs[0] for result in function.results]
    count = len(results) - len(padded.sizes)
    results, true_sizes = results[:count], results[count:]
    values = _before_the_loop(padded, true_sizes, rows)
    found = (as_sizes(rows, values[value]) for value in true_sizes)
    sizes = dict(zip(padded.sizes, (own.items[0] for own in found if own), strict=True))

    def of_all_rows(dims: Sequence[masked.Dim]) -> list[Size]:
        return [dim if isinstance(dim, int) else sizes[dim] for dim in dims]

    shapes = [
        Shape(of_all_rows(output.dims), [as_axis(rows, s) for s in of_all_rows(output.unjoined)])
        for output in padded.outputs
        if not output.is_shape
    ]
    # A loop of no steps cannot tell such a size of its result.
    has_open_sizes = any(tf.is_tensor(size) for shape in shapes for size in shape.sizes)
    if rows.unguarded and has_open_sizes:
        raise NeedsGuard(rows.unguarded)
    done = {value.node for value in values if constant_of(value) is None}
    nodes = needed_for(
        results, [n for n in live_nodes(function) if not _is_early_check(n, values)], done
    )
    # The span's own nodes would lose more by their layout than they gain without masks.
    may_unmask = not (has_open_sizes or is_relaid or current_target().compiles)
    work = _work(padded, sizes, rows, nodes)
    with tagging(UNCOMPILED):
        slices = plan(work, rows.count, budget, may_unmask)
    layout = Layout(rows, slices.order, slices.slice_ids)
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *results])
    readers = {v: layout.reader(materialised(rows, values[v])) for v in read if v.node in done}

    def step(number: tf.Tensor, _: object) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        count = tf.gather(layout.narrow_counts, number)
        block = Rows(count, policy=Policy(detour=detour, is_block=True))
        own: dict[Value, Lifted] = {
            value: reader(number, count) for value, reader in readers.items()
        }
        run_nodes(nodes, block, own)
        return [], [
            piece_of(block, own[v], shape) for v, shape in zip(results, shapes, strict=True)
        ]

    dtypes = [value.dtype for value in results]
    large = slices.large_rows
    block_count = layout.slice_count if large is None else layout.slice_count - large
    _, pieces = run_steps(lambda number, _: number < block_count, step, [], dtypes)
    joined = [tensor for tensor, _ in pieces]
    if large is not None:
        outputs = [v for v, o in zip(span.outputs, padded.outputs, strict=True) if not o.is_shape]
        dense = [materialised(rows, value) for value in inputs]
        alone = _unmasked(span, dense, dict(zip(outputs, shapes, strict=True)), layout, block_count)
        joined = [tf.concat(pair, axis=0) for pair in zip(joined, alone, strict=True)]
    rows.indexes_values = True
    tensors = (layout.restored(t, shape) for t, shape in zip(joined, shapes, strict=True))
    return [
        Sizes(of_all_rows(output.dims), value.dtype, is_scalar=shape_of(value).rank == 0)
        if output.is_shape
        else next(tensors)
        for output, value in zip(padded.outputs, span.outputs, strict=True)
    ]


def _unmasked(
    span: Span, inputs: list[Dense], outputs: dict[Value, Shape], layout: Layout, first: tf.Tensor
) -> list[tf.Tensor]:
    """The slices from `first` on have one row each, so the span's own nodes will do."""
    readers = list(map(layout.reader, inputs))

    def step(number: tf.Tensor, _: object) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        own = [
            own_copy(value)
            if isinstance(value, Same)
            else tf.squeeze(reader(first + number, 1).tensor, 0)
            for value, reader in zip(inputs, readers, strict=True)
        ]
        tensors = dict(zip(span.inputs, own, strict=True))
        copy_nodes(span.nodes, tensors)
        for value, shape in outputs.items():
            tensors[value].set_shape([s if isinstance(s, int) else None for s in shape.sizes])
            tensors[value] = leaving(value, tensors[value])
        return [], [
            tensors[value][None] if shape.axis is None else move_axis(tensors[value], shape.axis, 0)
            for value, shape in outputs.items()
        ]

    dtypes = [value.dtype for value in outputs]
    _, pieces = run_steps(lambda number, _: first + number < layout.slice_count, step, [], dtypes)
    return [tensor for tensor, _ in pieces]


def _before_the_loop(padded: PaddedSpan, sizes: list[Value], rows: Rows) -> dict[Value, Lifted]:
    """Sizes, their checks and all else that is small and unpadded are worked out for all rows."""
    function = padded.function
    scalars = [Sizes([size], tf.int64, is_scalar=True) for size in padded.given_sizes]
    arguments: list[Lifted] = [*padded.tensors, *scalars]
    values = {arg.output: value for arg, value in zip(function.args, arguments, strict=True)}
    early = {arg for arg in function.args if have_static_shapes(arg.outputs)}
    needed = {node for node in topological(value.node for value in sizes) if node.op != "Assert"}
    nodes = []
    for node in live_nodes(function):
        is_pure = node.op == "Assert" or not (node.stateful or node.has_attr(WIDEST))
        counts = (shape_of(value).num_elements() for value in node.outputs)
        is_small = all(count is not None and count <= _FEW for count in counts)
        if is_pure and (is_small or node in needed) and early >= {v.node for v in node.inputs}:
            early.add(node)
            nodes.append(node)
    for node in nodes:  # With no detour, which would lead back here.
        run_node(node, rows, values)
    return values


def _is_early_check(node: Node, values: dict[Value, Lifted]) -> bool:
    return node.op == "Assert" and values.keys() >= set(node.inputs)


def _work(
    padded: PaddedSpan, sizes: dict[masked.Size, Size], rows: Rows, nodes: list[Node]
) -> Work:
    terms = sorted(padded.bytes, key=lambda term: (-len(term), -padded.bytes[term]))
    results = (o.dims for o in padded.outputs if not o.is_shape)
    dims = dict.fromkeys(dim for dims in (*terms, *results) for dim in dims)
    used = [dim for dim in dims if isinstance(dim, masked.Size)]
    keys: list[int] = []
    roots: set[masked.Size] = set()
    for index, size in enumerate(used):
        if isinstance(sizes[size], Partition) and not size.roots <= roots:
            keys.append(index)
            roots |= size.roots
    ones = rows.uniform(1).lengths  # Also as a last size, so that there is one at all.
    return Work(
        [*(wide(sizes[size]) * ones for size in used), ones],
        Costs(padded.bytes, [*used, None]),
        keys,
        _STEP_COST + sum(map(_start_up, nodes)),
    )


def _start_up(node: Node) -> int:
    is_batch = node.op in windows.RULES or not any(have_static_shapes([v]) for v in node.inputs)
    return _PRODUCT_COST if is_product(node) and is_batch else 1
