"""Walks the nodes of a region, and has the host or a padding rule compute each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ext import Declined, Graph, Node, Value
from graphfix.ext.analysis import called_graphs, is_check, live_nodes, users_node
from graphfix.ext.building import emit, tagging
from graphfix.ext.gradients import CARRIERS, has_custom_gradient, is_float, is_gradient
from graphfix.ext.ir import CALLS, CASES, CONDS, LOOPS
from graphfix.ext.ops import Fails, Family, facts, ops_of
from graphfix.ext.sizes import FOLDED_TYPES, fold, measure, shape_of, variable_spec

from ..common.compile_time import Sources, constant_slots, folds, is_small, sources_of
from .operands import Operand, Run, Site
from .padded import Padded
from .rules import RULES, conds, lists, loops
from .sizes import INSIDE, Dim, TrueSizes, is_static, outside, product, true_size

MEASURES = ops_of(Family.MEASURE) - {"VariableShape"}
# Even where nothing varies: shape inference misses a result, or the op has no second derivative.
_ALWAYS_BY_RULE = frozenset({"FusedBatchNormV3", "IdentityN", "Slice"})
_CONTROL_RULES: dict[str, Callable[[Site, Run], Sequence[Padded | Operand | None]]] = {
    **dict.fromkeys(CALLS, conds.call),
    **dict.fromkeys(CASES | CONDS, conds.cond),
    **dict.fromkeys(LOOPS, loops.loop),
}


def sizing_of(function: Graph) -> Sources:
    """All that XLA would evaluate as it compiles a branch or a body."""
    needed: list[Value] = []
    for node in live_nodes(function):
        needed += [node.inputs[slot] for slot in constant_slots(node)]
        for callee in called_graphs(node):
            inner = sizing_of(callee).nodes
            given = node.inputs[len(node.inputs) - len(callee.args) :]
            needed += [value for arg, value in zip(callee.args, given, strict=True) if arg in inner]
    return sources_of(needed)


def hoisting(function: Graph, operands: dict[Value, Operand]) -> Callable[[Node], bool]:
    """Which nodes of a branch or a body the host runs beforehand."""
    sizing = sizing_of(function).nodes

    def is_early(node: Node) -> bool:
        is_needed = node in sizing or node.op in ("Const", "Range")
        is_able = suits_host(node) or (node in sizing and folds(node))
        return is_needed and is_able and not _may_fail(node, operands)

    return is_early


def _without_checks(function: Graph) -> list[Node]:
    """XLA drops the asserts of a branch or a body, and so what only they read."""
    nodes = live_nodes(function)
    kept = {result.inputs[0].node for result in function.results}
    for node in reversed(nodes):
        if node in kept or (node.stateful and not is_check(node)):
            kept.update([node, *(value.node for value in node.inputs)])
    return [node for node in nodes if node in kept]


class Tracer:
    def __init__(
        self, sizes: TrueSizes, operands: dict[Value, Operand], is_early: Callable[[Node], bool]
    ) -> None:
        self._sizes = sizes
        self._is_early = is_early  # Whether the host runs a node whose inputs it has.
        self.operands = operands
        self._graph = tf.compat.v1.get_default_graph()
        self._effects: list[tf.Operation] = []
        self._taken: tf.Tensor | None = None  # In a branch: whether its results are selected.

    def trace(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._sizes.subject = subject = f"{node.op} ({users_node(node).name})"
            try:
                if not self.operands.keys() >= set(node.inputs):
                    raise Declined("it reads what stands in for the result of another branch")
                outputs = self._outputs(node, [self.operands[value] for value in node.inputs])
            except Declined as declined:
                raise Declined(f"{subject} cannot be padded: {declined}") from None
            pairs = zip(node.outputs, outputs, strict=True)
            for value, x in ((value, x) for value, x in pairs if x is not None):
                self.operands[value] = x
                is_free = facts(node.op).is_view or node.op == "Const" or node.callees
                if not is_free and (x.host is None or x.host.shape.is_fully_defined()):
                    self._sizes.count(x.dims, value.dtype)

    def unpadded(self, value: Value) -> tf.Tensor:
        operand = self.operands[value]
        if operand.host is not None:
            return operand.host
        x = operand.padded
        if is_static(x.dims):
            return x.tensor
        with outside():
            size = tf.stack([true_size(dim) for dim in x.dims])
            # Under jit_compile, the gradient of a Slice is an op that XLA compiles for each shape.
            cut = tf.strided_slice(x.tensor, tf.zeros([x.rank], tf.int64), size)
        cut.set_shape(x.tensor.shape)
        return cut

    def _outputs(self, node: Node, operands: list[Operand]) -> Sequence[Operand | None]:
        for operand in operands:
            operand.unify()
        site = Site(node, operands, self._sizes, self._effects)
        if node.op in MEASURES and all(operand.has_rank for operand in operands):
            sizes = [_measured(node, operand.dims) for operand in operands]
            return [self.holding_sizes(own, node.output.dtype) for own in sizes]
        if node.op in lists.MEASURES:
            return [self.holding_sizes(lists.MEASURES[node.op](site), node.output.dtype)]
        held = variable_spec(node.inputs[0]) if node.op == "VariableShape" else None
        if held is not None and held.shape.is_fully_defined():
            return [self.holding_sizes(held.shape.as_list(), node.output.dtype)]
        if node.op == "FakeParam":
            return [None]
        if node.op == "NoOp":
            return []
        if node.op == "Identity" and not is_float(node.output):
            return operands
        if self._is_early(node) and all(operand.host is not None for operand in operands):
            return self._on_host(node, operands)
        return self._padded(site)

    def _padded(self, site: Site) -> Sequence[Operand | None]:
        node, operands = site.node, site.operands
        with tagging(INSIDE):
            results = _compiled(site, self._run, in_branch=self._taken is not None)
            # Unlike a tensor, a variable or a list is not guarded as it enters a branch.
            reads = node.stateful or any(value.dtype == tf.variant for value in node.inputs)
            if reads and self._taken is not None:
                guard = partial(conds.only_if, self._taken)
                results = [guard(x) if isinstance(x, Padded) else x for x in results]
        outputs = [Operand(self._sizes, padded=x) if isinstance(x, Padded) else x for x in results]
        if node.op in CARRIERS and outputs[0] is not None:
            outputs[0].sliced = any(operand.passes_slices for operand in operands)
        return outputs

    def _run(
        self, function: Graph, inputs: Sequence[Operand], taken: tf.Tensor | None
    ) -> list[Operand | None]:
        """Traces a branch or a body. As it may not run, the host takes only what it has to."""
        nodes, subject = _without_checks(function), self._sizes.subject
        if any(map(has_custom_gradient, nodes)):
            raise Declined("it holds a custom gradient")
        operands = {arg.output: x for arg, x in zip(function.args, inputs, strict=True)}
        tracer = Tracer(self._sizes, operands, hoisting(function, operands))
        if tf.compat.v1.get_default_graph() is self._graph:
            tracer._effects = self._effects
            guards = [guard for guard in (self._taken, taken) if guard is not None]
            tracer._taken = reduce(tf.logical_and, guards) if guards else None
        tracer.trace(nodes)
        self._sizes.subject = subject
        return [tracer.operands.get(result.inputs[0]) for result in function.results]

    def holding_sizes(self, sizes: Dim | list[Dim], dtype: tf.DType) -> Operand:
        elements = np.array(sizes, object)

        def stacked() -> tf.Tensor:
            with self._sizes.arithmetic():
                trues = [true_size(dim) for dim in elements.flat]
                joined = tf.cast(tf.stack(trues) if elements.ndim else trues[0], dtype)
                return tf.reshape(joined, elements.shape) if elements.ndim > 1 else joined

        if is_static(list(elements.flat)):
            return self._static_operand(elements, dtype)
        host = self._sizes.once(("sizes", dtype, elements.shape, *elements.flat), stacked)
        return self._host_operand(host, elements)

    def _on_host(self, node: Node, operands: list[Operand]) -> list[Operand]:
        with outside():
            tensors = emit(node, [operand.host for operand in operands])
        folded = None
        if all(value.dtype in FOLDED_TYPES for value in node.outputs):
            folded = fold(node, [operand.elements for operand in operands])
        if folded and any(size is None for array in folded for size in array.flat):
            folded = None
        results = []
        for index, tensor in enumerate(tensors):
            tensor.set_shape(shape_of(Value(node, index)))
            results.append(self._host_operand(tensor, folded[index] if folded else None))
        if node.op in ("Add", "AddV2"):
            results[0].reduces_to = _shifted(*operands) or _shifted(*operands[::-1])
        elif node.op == "BroadcastGradientArgs":
            return self._broadcast_axes(node, [x.elements for x in operands], results)
        return results

    def _broadcast_axes(self, node: Node, given: list[Any], axes: list[Operand]) -> list[Operand]:
        """The op also names an axis whose size happens to be 1. A sum along it changes nothing."""
        if any(shape is None for shape in given):
            return axes
        shapes = [[*[1] * (max(map(len, given)) - len(shape)), *shape] for shape in given]
        for side, (own, other) in enumerate((shapes, shapes[::-1])):
            is_known = all(map(_is_surely_kept_or_summed, own, other)) and is_gradient(node)
            if is_known:
                ones = np.array([axis for axis, size in enumerate(own) if size == 1], object)
                axes[side] = self._host_operand(axes[side].host, ones)
            axes[side].reduces_to = own
        return axes

    def _host_operand(self, tensor: tf.Tensor, elements: Any) -> Operand:
        if elements is not None:
            if is_static(list(elements.flat)):
                return self._static_operand(elements, tensor.dtype)
            tensor.set_shape(elements.shape)
        return Operand(self._sizes, tensor, elements=elements)

    def _static_operand(self, elements: Any, dtype: tf.DType) -> Operand:
        with outside():
            tensor = tf.constant(elements.astype(dtype.as_numpy_dtype))
        return Operand(self._sizes, tensor, elements=elements)


def _is_surely_kept_or_summed(own: Dim, other: Dim) -> bool:
    return isinstance(own, int) or other == 1 or own.covers(other)


def _shifted(offset: Operand, axes: Operand) -> list[Dim | None] | None:
    """The gradient of an einsum counts the axes of its ellipsis from where that starts."""
    count = offset.elements if axes.reduces_to is not None else None
    if count is None or count.ndim or not isinstance(count.item(), int) or count.item() < 0:
        return None
    return [*[None] * count.item(), *(axes.reduces_to or ())]


def _may_fail(node: Node, operands: dict[Value, Operand]) -> bool:
    """As `size // n` does, which a branch or a loop may guard with `n > 0`."""
    if node.callees:
        return True
    op, is_index = facts(node.op), node.op == "StridedSlice" and node.attr("shrink_axis_mask")
    if not (is_index or op.fails is Fails.ON_INTEGERS or op.family is Family.GATHER):
        return False
    elements = operands[node.inputs[1]].elements
    return elements is None or not is_static(list(elements.flat))


def _compiled(site: Site, run: Run, in_branch: bool) -> Sequence[Padded | Operand | None]:
    node, op = site.node, site.node.op
    has_lists = any(value.dtype == tf.variant for value in (*node.inputs, *node.outputs))
    # In a branch, each read of a variable has to be found and guarded.
    hides_reads = in_branch and node.stateful and node.callees
    if not (op in _ALWAYS_BY_RULE or has_lists or hides_reads) and has_static_sizes(site):
        return unchanged(site)
    if op in _CONTROL_RULES:
        return _CONTROL_RULES[op](site, run)
    rules = lists.RULES if has_lists else RULES
    if op not in rules:
        site.decline("graphfix has no padding rule for this op")
    returned = rules[op](site)
    return returned if isinstance(returned, list) else [returned]


def suits_host(node: Node) -> bool:
    """Sizes and indices are worked out before the region. So are the constants that it copies."""
    if node.op == "Const":
        return is_small(node.output) or shape_of(node.output).rank == 0
    integers = all(v.dtype.is_integer or v.dtype.is_bool for v in (*node.inputs, *node.outputs))
    # With no handle to act on, a cond is stateful only for the checks in it.
    is_plain = not node.stateful or node.op in CONDS
    return is_plain and (integers or node.op in MEASURES or node.op == "Range")


def has_static_sizes(site: Site) -> bool:
    sizes = [site.operands[slot].elements for slot in constant_slots(site.node)]
    if any(array is None or not is_static(list(array.flat)) for array in sizes):
        return False
    return all(is_static(operand.dims) for operand in site.operands)


def unchanged(site: Site) -> list[Padded]:
    results = []
    for value, tensor in zip(site.node.outputs, site.emit(...), strict=True):
        tensor.set_shape(shape_of(value))
        if not tensor.shape.is_fully_defined():
            site.decline("the shape of its result is not known")
        results.append(Padded(tensor, tensor.shape.as_list()))
    return results


def _measured(node: Node, dims: list[Dim]) -> Any:
    return product(dims) if node.op == "Size" else measure(node, dims)
