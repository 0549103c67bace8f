"""The pass. All of it was measured on a CPU alone, so it leaves other targets as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from graphfix.ext import Action, Context, Declined, Graph, Node, Pass, Severity, Stage, source_of
from graphfix.ext.analysis import live_nodes
from graphfix.ext.building import has_fused_kernels
from graphfix.ext.ops import Family, facts, for_ops, ops_of
from graphfix.ext.sizes import shape_of, width_of

from ..common.choice import SETTLED
from ..sparse_gradients.marks import mark_of
from ..sparse_gradients.sites import snapshot
from . import kernels, layers, per_example, slow_ops, sparse_ops, sums
from .editing import Editor
from .views import FLOATS


class _Rewrite(NamedTuple):
    apply: Callable[[Editor, Node], bool]
    code: str
    message: str


_SUM = "UnsortedSegmentSum"
_ON_EDGES = "work is done for each edge that could be done for each node"
_SLOW_KERNEL = "this sparse op has a slow CPU kernel"
_ROW_PER_EDGE = "a segment op is slow on unsorted rows, and needs a row for each edge"
_USE_KERNELS = 'pass strategy="custom" for a fused gather and sum, which is faster still'


def _slow(apply: Callable[[Editor, Node], bool], message: str) -> _Rewrite:
    return _Rewrite(apply, "slow-op", message)


def _rounds(fused: bool) -> Iterator[Mapping[str, _Rewrite]]:
    """Each goes through the graph once. A later one takes what the earlier ones have made."""
    tiny = "this einsum is a great many tiny products"
    yield for_ops("Einsum Sum", _slow(slow_ops.narrow_einsum, tiny))
    stacked = "each example's gradient is made as large as the table"
    yield {
        "ScatterNd": _Rewrite(sums.scatter_as_sum, "edge-rows", _ROW_PER_EDGE),
        "Sum": _Rewrite(per_example.sum_of_stacked_tables, "densification", stacked),
        "SparseReduceSum": _slow(sparse_ops.sparse_sum, _SLOW_KERNEL),
        **for_ops(sparse_ops.POINTWISE, _slow(sparse_ops.sparse_pointwise, _SLOW_KERNEL)),
        _SUM: _slow(slow_ops.wide_count, "each row's length is counted once for every column"),
        **for_ops(
            ops_of(Family.BROADCASTING),
            _slow(slow_ops.tile_before_broadcast, "a tile copies what this op could broadcast"),
        ),
    }
    pointwise = ops_of(Family.ELEMENTWISE, Family.BROADCASTING) | {"BiasAdd"}
    yield {
        **for_ops(pointwise, _Rewrite(layers.row_wise_work, "edge-work", _ON_EDGES)),
        "MatMul": _Rewrite(layers.product_of_gathers, "edge-work", _ON_EDGES),
        _SUM: _Rewrite(layers.sum_of_product, "edge-work", _ON_EDGES),
    }

    def fusing(apply: Callable[..., bool]) -> _Rewrite:
        return _Rewrite(apply, "edge-rows", _ROW_PER_EDGE)

    if fused:
        yield {
            "RealDiv": fusing(kernels.segment_softmax),
            **for_ops("Reshape Sum", fusing(kernels.edge_dot)),
        }
        yield {
            "UnsortedSegmentMax": fusing(kernels.segment_max),
            "SegmentMean": fusing(kernels.segment_mean),
        }
    wide = "the sparse product is slow on wide rows"
    yield {"SparseTensorDenseMatMul": _slow(partial(sums.wide_product, kernels=fused), wide)}
    yield {_SUM: fusing(partial(sums.fused_sum, kernels=fused))}
    guard = "the gradient of a segment op masks each of its rows"
    yield {"SelectV2": _slow(slow_ops.guarded_gather, guard)}


class Fuse(Pass):
    """On a CPU: moves layers from edges to nodes, and fuses gathers, scales and segment sums."""

    name = "fuse"
    stage = Stage.SPEED_UP
    order = 60  # After `sparse_rows` has taken the gathers from large tables.

    def run(self, context: Context) -> None:
        if not context.target.is_host:
            return
        for graph in context.uncompiled_functions():
            if any(_may_gain(node) and not node.has_attr(SETTLED) for node in graph.nodes):
                with context.attempt():
                    _fuse(context, graph)


def _may_gain(node: Node) -> bool:
    """A glance that spares most functions the analysis of their sizes."""
    if len(node.outputs) != 1 or node.output.dtype not in FLOATS:
        return False
    if node.op == "MatMul":
        before = [value.node for value in node.inputs]
        before += [v.node for other in before if other.op == "ConcatV2" for v in other.inputs]
        return any(other.op == "GatherV2" for other in before)
    if _is_segment_op(node):
        if mark_of(node) or any(source_of(v).node.op == "Unique" for v in node.inputs[1:2]):
            return False  # It merges the rows of an embedding's gradient, and few are repeated.
        shape = shape_of(node.output)
        return bool(shape.rank) and (width_of(shape.as_list()) or 0) >= sums.LEAST_WIDTH
    broadcast = (facts(user.op).family is Family.BROADCASTING for user in node.users)
    return node.op in ("Einsum", "SparseReduceSum", *sparse_ops.POINTWISE) or (
        node.op == "Tile" and any(broadcast) and slow_ops.is_users_tile(node)
    )


def _is_segment_op(node: Node) -> bool:
    others = ("ScatterNd", "SegmentMean", "SparseTensorDenseMatMul")
    return node.op in others or node.op.startswith("UnsortedSegment")


def _fuse(context: Context, graph: Graph) -> None:
    editor = Editor(context, graph)
    has_segments = any(_is_segment_op(node) for node in graph.nodes)
    has_kernels, is_changed = has_segments and context.once(has_fused_kernels), False
    for rewrites in _rounds(has_kernels):
        editor.start_round()
        for node in live_nodes(graph):
            if node.op not in rewrites or not node.alive or not _may_replace(node):
                continue
            (apply, code, message), before, applied = rewrites[node.op], snapshot(node), False
            with context.attempt(node) as attempt:
                applied = apply(editor, node)
            if applied and attempt.failure is None:
                is_changed = True
                may_fuse = code == "edge-rows" and context.options.strategy != "custom"
                context.record(
                    before,
                    code,
                    Severity.SLOW,
                    Action.REWRITTEN,
                    message,
                    advice=_USE_KERNELS if may_fuse else None,
                    dropped_checks=editor.dropped_checks,
                    cause=message,
                )
            editor.dropped_checks = []
    if not is_changed:
        raise Declined("nothing is gained")
    editor.release_shapes()


def _may_replace(node: Node) -> bool:
    on_cpu = not node.device or "CPU" in node.device.upper()
    return on_cpu and not node.has_attr("_gradient_op_type") and not node.has_attr(SETTLED)
