"""Turns a region into one on padded tensors, with the pads before it and the cuts after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from graphfix.ext import Context, Declined, Graph, Node, Value, replace
from graphfix.ext.analysis import (
    CACHE,
    changes_state,
    is_check,
    live_nodes,
    reachable_graphs,
    topological,
)
from graphfix.ext.building import allocated_sizes, tagging
from graphfix.ext.gradients import GradientFlow
from graphfix.ext.ir import CASES, CONDS
from graphfix.ext.ops import Family, may_fail, ops_of
from graphfix.ext.sizes import FOLDED_TYPES, FOLDS, shape_of, sizes_of
from graphfix.ext.targets import UNCOMPILED, live_device_type

from ..common.compile_time import (
    SPANS_DEVICES,
    constant_slots,
    folds,
    have_static_shapes,
    is_small,
    sources_of,
)
from ..masked.costs import Costs
from ..masked.interpreter import MEASURES, Tracer, sizing_of, suits_host
from ..masked.operands import Operand
from ..masked.rules import RULES, loops
from ..masked.sizes import HOST, INSIDE, TrueSizes
from .layouts import chosen_layout
from .outline import outline

_RATIO, _FINE_RATIO = 2.0, 1.25
_RAGGED_STEADY_AFTER = 4
_FUSED = ops_of(Family.ELEMENTWISE, Family.BROADCASTING) | {"ExpandDims", "Fill"}


class _Bucketing(NamedTuple):
    ratio: float = _RATIO  # Between the rungs of a ladder, on which each size finds its own bucket.
    # If not 0, the buckets are chosen together instead, and the sizes of so many equal first calls
    # are not padded. See `layouts.py`.
    steady_after: int = 0


def _bucketing(context: Context, ragged: bool, in_loop: bool) -> _Bucketing:
    if context.options.buckets is not True:
        return _Bucketing(context.options.buckets)
    # The steps of a loop differ more than batches do, and compiled code remembers nothing.
    if in_loop or context.in_compiled_trace:
        return _Bucketing()
    if not ragged and live_device_type(context.module) is None:
        return _Bucketing(_FINE_RATIO)  # Whoever loads it may still compile it into a caller.
    # Dense sizes seldom vary, and ragged ones seldom stay, except for one graph or one mesh.
    return _Bucketing(steady_after=_RAGGED_STEADY_AFTER if ragged else 1)


def pad_region(context: Context, call: Node, ragged: bool = False, in_loop: bool = False) -> Node:
    """Replaces the call of a region, and returns the new call. Declines if it cannot."""
    region = call.callee("f")
    ratio, steady_after = _bucketing(context, ragged, in_loop)
    if _has_pruned_case(call):
        raise Declined("sizes choose the branch of a switch_case, and the others may not fit them")
    upstream = _size_arithmetic(call)
    read = [*call.inputs, *(value for node in upstream for value in node.inputs)]
    inputs = [value for value in dict.fromkeys(read) if value.node not in upstream]
    flow, early = GradientFlow(region), _scalar_sizing(live_nodes(region), upstream)
    fused = _fused_index_work(region)
    nodes = (node for graph in reachable_graphs([region]) for node in graph.nodes)
    has_effects = any(
        changes_state(node) and not node.callees and not is_check(node) for node in nodes
    )

    sizes, symbolic = TrueSizes(ratio, has_effects), sizes_of(call.graph)

    def code(*tensors: tf.Tensor) -> list[tf.Tensor]:
        if steady_after:
            sizes.exactness = tf.compat.v1.placeholder_with_default(tf.zeros([0], tf.bool), [None])
        given = zip(inputs, tensors, strict=True)
        operands = {v: Operand(sizes, t, symbols=symbolic.dims(v)) for v, t in given}
        tracer = Tracer(sizes, operands, lambda n: (suits_host(n) and n not in fused) or n in early)
        tracer.trace(upstream)
        for arg, value in zip(region.args, call.inputs, strict=True):
            operand = tracer.operands[arg.output] = tracer.operands[value]
            operand.sliced = flow.is_sliced(arg.output)
        tracer.trace(live_nodes(region))
        results = [tracer.unpadded(result.inputs[0]) for result in region.results]
        if not steady_after:
            return results
        pairs = [tensor for size in sizes.bucketed for tensor in (size.true, size.bucket)]
        return [*results, *pairs, sizes.exactness]

    spliced = context.build(code, inputs, like=call, after=[])
    outputs, ladder = spliced.outputs[: len(call.outputs)], spliced.outputs[len(call.outputs) :]
    loops.mark_loops(
        [*spliced.nodes, *(node for graph in spliced.functions for node in graph.nodes)]
    )
    compiled = {node for node in spliced.nodes if node.has_attr(INSIDE)}
    if not compiled:
        raise Declined("the host could do all of its work")
    ordered = [node for node in topological(spliced.nodes) if node in compiled]
    # The checks come first, as does all that the region's sizes waited for.
    late = _release_from_late_checks(spliced.nodes, compiled)
    checks = [node for node in spliced.effects if node not in compiled and node not in late]
    gates = [control for node in upstream for control in node.controls]
    call.graph.add_controls(ordered[0], [*call.controls, *checks, *gates])
    # What the host took over from the region may not allocate any sooner than the region would.
    for node in spliced.nodes:
        if node not in compiled and allocated_sizes(node):
            call.graph.add_controls(node, [*call.controls, *gates])
    if steady_after and sizes.bucketed:
        # Where the code has checks, each of its results is an identity that waits for them.
        bare = [v.node.inputs[0] if v.node.op == "Identity" else v for v in ladder]
        _remember_layouts(context, call, sizes, bare, steady_after)
    device = call.device
    replace(call, outputs, spliced.effects)
    call.graph.prune(value.node for value in ladder)
    padded = outline([node for node in ordered if node.alive], device)
    if padded.stateful and not padded.control_users:
        padded.graph.add_effect(padded)
    return padded


def _remember_layouts(
    context: Context, call: Node, sizes: TrueSizes, ladder: list[Value], steady_after: int
) -> None:
    """`ladder` has each true size and then its bucket, and at the end `sizes.exactness`."""
    trues, replaced = ladder[:-1:2], [*ladder[1::2], ladder[-1]]
    if not {value.node for value in replaced}.isdisjoint(topological(v.node for v in trues)):
        return  # Some size waits for a padded tensor, so the buckets cannot be chosen together.
    costs = Costs(sizes.bytes, sizes.bucketed)
    numbers: dict[int, int] = {}
    families = [numbers.setdefault(id(size.family), len(numbers)) for size in sizes.bucketed]

    def code(*true: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(HOST), tagging(CACHE), tagging(UNCOMPILED):
            layout, is_exact = chosen_layout(tf.stack(true), families, costs, steady_after)
            buckets = tf.unstack(tf.cast(layout, tf.int32))
            return [*buckets, tf.zeros([tf.cast(is_exact, tf.int32)], tf.bool)]

    built = context.build(code, trues, like=call, after=[])
    for cond in (node for node in built.nodes if node.op in CONDS):
        # As Switch and Merge, the branch that is not taken would still cost time in each call.
        call.graph.update(cond, attrs={SPANS_DEVICES: None})
    for old, new in zip(replaced, built.outputs, strict=True):
        call.graph.redirect(old, new)


def _release_from_late_checks(nodes: Sequence[Node], compiled: set[Node]) -> set[Node]:
    """Returns the checks that read the region's results. Only the final results wait for them."""
    after: set[Node] = set()
    for node in topological(nodes):
        if node in compiled or any(value.node in after for value in node.inputs):
            after.add(node)
    late = {node for node in after if node.op == "Assert"}
    for node in {user for check in late for user in check.control_users}:
        if node.callees or allocated_sizes(node):
            node.graph.set_inputs(node, node.inputs, [c for c in node.controls if c not in late])
    return late


def _has_pruned_case(call: Node) -> bool:
    """Of a switch whose index it knows as it compiles, XLA compiles only one branch."""
    region = call.callee("f")
    given = dict(zip(region.args, call.inputs, strict=True))
    constants = sources_of(given[node] for node in sizing_of(region).nodes if node in given).data
    cases = (n for graph in reachable_graphs([region]) for n in live_nodes(graph) if n.op in CASES)
    for case in cases:
        data = sources_of(case.inputs[:1]).data
        if set(sources_of(given.get(value.node, value) for value in data).data) <= set(constants):
            return True
    return False


def _size_arithmetic(call: Node) -> list[Node]:
    """The nodes before the call that compute its sizes. Following them shows the static ones."""
    found: set[Node] = set()
    pending = [value for value in call.inputs if value.dtype != tf.bool]
    while pending:
        value = pending.pop()
        node = value.node
        if node in found or value.dtype not in FOLDED_TYPES:
            continue
        if node.op in MEASURES or (node.op == "Const" and is_small(value)):
            found.add(node)
        elif (node.op in FOLDS or node.op == "BroadcastGradientArgs") and all(
            is_small(other) or not sources_of([other]).data for other in node.inputs
        ):
            found.add(node)
            pending += node.inputs
    return [node for node in topological(sorted(found, key=lambda n: n.serial)) if node in found]


def _fused_index_work(region: Graph) -> set[Node]:
    """Pointwise work on indices and masks that only compiled ops read.

    XLA fuses it into them. The host would write each result out, and pad it.
    """
    found: set[Node] = set()

    def compiles(user: Node, slot: int) -> bool:
        is_float_work = user.op in RULES and not suits_host(user)
        return (user in found or is_float_work) and slot not in constant_slots(user)

    for node in reversed(live_nodes(region)):
        is_plain = node.op in _FUSED and node.op in RULES and not may_fail(node)
        varies = is_plain and shape_of(node.output).rank and not have_static_shapes(node.outputs)
        if varies and all(compiles(*use) for use in node.uses):
            found.add(node)
    return found


def _scalar_sizing(nodes: Sequence[Node], upstream: Sequence[Node]) -> set[Node]:
    """The arithmetic on scalars that sizes come from, as in `ceil(ratio * n)`."""
    sizes = sources_of(node.inputs[slot] for node in nodes for slot in constant_slots(node))
    return {
        node
        for node in (*sizes.nodes, *upstream)
        if folds(node) and all(shape_of(v).rank == 0 for v in (*node.inputs, *node.outputs))
    }
