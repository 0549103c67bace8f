"""Decides whether a region is worth rewriting. The unit is one element of one row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import tensorflow as tf

from graphfix.ext import Context, Graph, Node, Value
from graphfix.ext.analysis import per_graph
from graphfix.ext.gradients import may_be_slices
from graphfix.ext.ir import CALLS
from graphfix.ext.ops import facts
from graphfix.ext.sizes import PRODUCTS, Symbol, demanded_sizes_of, has_layout, shape_of

from .planning import Plan, Region
from .scatters import takes_scatter
from .sites import site_of

# Below this much work, the handful of small ops that select the rows costs as much as it saves.
LEAST_WORK = 1 << 14
_MULTIPLY_ADDS_PER_UNIT = 8
# How much a rewrite must save, relative to what it adds if every row turns out to be gathered.
_MARGIN_FOR_ACTIVATIONS = 4
_MAY_OPEN = CALLS | {"FusedBatchNormV3", "IdentityN"}


@dataclass
class _Balance:
    work: float = 0  # Per row, in the region.
    kept: float = 0  # Per row of the whole table, afterwards.
    added: float = 0  # Per selected row, on top of `work`.


def may_pay_to_hoist(table: Value) -> bool:
    """A glance that spares most graphs the planning, which takes a third as long as their trace."""
    is_static, chain = shape_of(table).is_fully_defined(), [table.node]
    for node in chain:
        if node.op in _MAY_OPEN or node.op in PRODUCTS:
            return True
        if has_layout(node):
            # A table of unknown size is taken for an activation, most of whose rows may be
            # gathered. `objection` lets that pass only after a long chain of ops.
            if is_static or len(chain) >= 2 * _MARGIN_FOR_ACTIVATIONS:
                return True
            tables = dict.fromkeys(v.node for v in node.inputs if shape_of(v).rank != 0)
            chain += [other for other in tables if other not in chain]
    return False


def holds_nodes(context: Context, table: Value, axis: int = 0) -> bool:
    """Whether the rows are the nodes of a graph network, whose work is best kept off the edges.

    They are if the user sums something for each of them. All rows are then needed anyway.
    """
    graph = table.node.graph
    if not graph.is_function or shape_of(table).is_fully_defined():
        return False
    users = [node for node in _sums_of_rows(graph) if site_of(context, node) is None]
    if not users:
        return False
    sizes = demanded_sizes_of(graph)
    counts = {dims[0] for node in users if (dims := sizes.dims(node.output))}
    return not counts.isdisjoint((sizes.dims(table) or ())[axis : axis + 1])


@per_graph
def _sums_of_rows(graph: Graph) -> list[Node]:
    sums = (node for node in graph.nodes if node.op == "UnsortedSegmentSum")
    floats = (node for node in sums if node.output.dtype in (tf.float32, tf.float64))
    return [node for node in floats if (shape_of(node.output).rank or 0) > 1]


def objection(context: Context, plan: Plan, region: Region) -> str | None:
    """Why the region is better left alone."""
    if any(leaves_as_slices(context, plan, node) for node in region.nodes):
        return None
    if isinstance(region.rows, Symbol) and holds_nodes(
        context, region.rows.value, region.rows.axis
    ):
        return "a segment sum needs all of its rows anyway"
    balance, rows = _balance(plan, region), region.rows
    saved = balance.work - balance.kept
    if saved <= 0:
        return ""
    count = _count(plan, region)
    if isinstance(rows, int) and count is not None:
        wins = saved * rows > (balance.work + balance.added) * count
        return None if wins else f"the {count} ids cover too many of the {rows} rows"
    if region.per_id and not (isinstance(rows, int) and rows >= LEAST_WORK):
        return "it would be slower when there are more ids than rows"
    if isinstance(rows, int) and saved * rows < LEAST_WORK:
        return "the table is too small to gain from it"
    if isinstance(rows, int) and _is_embedding(plan, region, rows):
        return None
    if not isinstance(rows, int) and context.target.compiles:
        return "the number of rows is not static"
    wins = saved >= _MARGIN_FOR_ACTIVATIONS * balance.added
    return None if wins else "it would be slower when most rows are gathered"


def leaves_as_slices(context: Context, plan: Plan, node: Node) -> bool:
    """Whether the node's output is one that `sparse_outputs` turns into IndexedSlices."""
    wanted = context.options.sparse_outputs and plan.sparse.get(node) == 0
    return wanted and any(may_be_slices(user) for user in node.users)


def only_scattered(plan: Plan, node: Node) -> bool:
    """Whether all that needs the node's output dense could take it as a scatter."""
    uses = plan.dense_uses(node)
    if plan.sparse[node] != 0 or not uses or node.name in plan.graph.protected:
        return False
    return all(takes_scatter(user, slot, plan.dims(node.output)) for user, slot in uses)


def is_needed_dense(plan: Plan, node: Node) -> bool:
    fetched = node.name in plan.graph.protected or (not node.uses and plan.graph.must_keep(node))
    return fetched or bool(plan.dense_uses(node))


def _balance(plan: Plan, region: Region) -> _Balance:
    balance = _Balance()
    for node in region.nodes:
        axis = plan.axis_of(node)
        widths = [_width(plan, node.inputs[s], a) for s, a in plan.operands[node].items()]
        width = max(widths if axis is None else [*widths, _width(plan, node.output, axis)])
        if node in plan.gathers or node in plan.sources:
            balance.added += width
        is_view = facts(node.op).is_view or (node.op == "Pack" and len(node.inputs) == 1)
        if node not in plan.gathers and node not in plan.parts and not is_view:
            balance.work += width + _multiply_adds(plan, node) / _MULTIPLY_ADDS_PER_UNIT
        if node in plan.sparse and is_needed_dense(plan, node):
            width = _width(plan, node.output, plan.sparse[node])
            balance.added += width
            if not only_scattered(plan, node):
                balance.kept += width * (2 if axis else 1)  # Another axis takes a transpose.
    leaves = {(node.inputs[slot], plan.operands[node][slot]) for node, slot in plan.leaves(region)}
    balance.added += sum(_width(plan, *leaf) for leaf in leaves)
    return balance


def _width(plan: Plan, value: Value, axis: int) -> int:
    others = (size for other, size in enumerate(plan.dims(value)) if other != axis)
    return math.prod(size for size in others if isinstance(size, int))


def _multiply_adds(plan: Plan, node: Node) -> int:
    if node.op not in PRODUCTS:
        return 0
    rows = plan.operands[node]
    sizes = {
        label: plan.dims(node.inputs[slot])[axis]
        for slot, labels in plan.sizes.layouts[node].labels.items()
        for axis, label in enumerate(labels)
        if rows.get(slot) != axis
    }
    return math.prod(size for size in sizes.values() if isinstance(size, int))


def _count(plan: Plan, region: Region) -> int | None:
    """How many ids the region has, if that is static."""
    total = 0
    for lookup in {item for items in plan.lookups(region).values() for item in items}:
        dims = plan.sizes.dims(lookup.value)
        dims = dims[:-1] if dims and lookup.first_column else dims
        known = [size for size in dims or () if isinstance(size, int)]
        if dims is None or len(known) < len(dims):
            return None
        total += math.prod(known)
    return total


def _is_embedding(plan: Plan, region: Region, rows: int) -> bool:
    """Whether a step is likely to gather few of the rows, as it does not of an activation."""
    joins_tables = any(node in plan.stacks or node in plan.parts for node in region.nodes)
    return rows >= LEAST_WORK or joins_tables or rows in plan.variable_sizes
