"""Why a node has to stay outside XLA, beyond what the kernel registry says."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from graphfix.ext import Context, Graph, Node, Value
from graphfix.ext.analysis import called_graphs, is_check, live_nodes, users_node
from graphfix.ext.building import GUARDS_SIZE
from graphfix.ext.gradients import GradientFlow
from graphfix.ext.ir import ARG, CALLS, CASES, CONDS, LOOPS
from graphfix.ext.sizes import constant_of, shape_of
from graphfix.ext.targets import UNCOMPILED, Obstacle, Quirk

from ..checks.kernels import lacks_check
from ..common.compile_time import (
    SIZED_BY_DATA,
    constant_slots,
    have_static_shapes,
    is_invariant,
    is_small,
    sources_of,
)
from ..common.seeds import is_seeded
from .collectives import is_collective
from .float_sizes import may_differ_in_length
from .outline import is_region

DROPPED_BY_XLA = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
# Outside XLA, a cond's branches pass values to its gradient in these.
OPTIONALS = frozenset({"OptionalFromValue", "OptionalGetValue", "OptionalNone"})
_GROWING = frozenset({"ConcatV2", "Pad", "PadV2", "Slice", "StridedSlice", "Tile"})
# XLA's lists hold elements of one shape.
_RAGGED_LISTS = frozenset({"TensorListResize", "TensorListSplit"})
# Their gradients use ops that XLA lacks, or lists that would have to leave the region.
_UNCOMPILED_GRADIENT = LOOPS | CONDS | CASES | {"ExtractImagePatches", "ExtractVolumePatches"}
# The op that a tape outside a region would have XLA compile, where determinism may bar it.
_GRADIENT_OPS = {
    "MaxPool": "MaxPoolGrad",
    "MaxPoolV2": "MaxPoolGradV2",
    "MaxPool3D": "MaxPool3DGrad",
    "MaxPoolGradGrad": "MaxPoolGrad",
    "MaxPoolGradGradV2": "MaxPoolGradV2",
    "MaxPool3DGradGrad": "MaxPool3DGrad",
}


def has_open_sizes(node: Node) -> bool:
    """XLA fails on such a cond or loop, or gives a wrong shape, if the sizes turn out to differ."""
    if node.op not in CASES | CONDS | LOOPS or is_check(node):
        return False
    return not have_static_shapes([*node.inputs, *node.outputs])


def _is_message(node: Node) -> bool:
    return node.op == "Const" and all(is_check(user) for user in node.users)


def _is_seeded(node: Node) -> bool:
    if node.op.startswith(("Rng", "Stateful", "Stateless")) and not node.callees:
        return True
    return node.stateful and is_seeded(node)


@dataclass
class Verdict:
    """What would happen if XLA compiled a whole function."""

    obstacle: Obstacle | None = None
    constant_args: list[Node] = field(default_factory=list)  # It compiles for each value of these.


class Legality:
    """With `asked`, the user chose XLA, with its limits on gradients and its dropped asserts."""

    def __init__(self, context: Context, xla_numbers: bool, as_stock: bool = False) -> None:
        self._context = context
        self._as_stock = as_stock  # To ask only whether XLA compiles, and not what is lost by it.
        self._validates = context.options.validate and not as_stock
        self._xla_numbers = xla_numbers  # Whether seeded numbers were XLA's before the rewrite.
        self._barred: dict[str, str] = {}  # Ops that may not have open sizes, and the reason.
        self._verdicts: dict[tuple[Graph, bool, bool], Verdict] = {}

    def barring(self, ops: Iterable[str], reason: str) -> Legality:
        """The same, but these conds or loops stay outside if their sizes are not static."""
        stricter = Legality(self._context, self._xla_numbers)
        stricter._barred = dict.fromkeys(ops, reason)
        return stricter

    def obstacle(self, node: Node, asked: bool, differentiated: bool) -> Obstacle | None:
        """Why the node cannot be in a region, even if the region is given its constant inputs."""
        found = self._context.obstacle(node)
        if found is not None and node.op in OPTIONALS:
            return _obstacle(found.code, "a cond was differentiated without jit_compile")
        if found is not None:
            return found
        if node.op in SIZED_BY_DATA or _compiles_for_its_data(node):
            return _obstacle("data-dependent-size", f"the size of {node.op} depends on the data")
        if node.op in _RAGGED_LISTS or _is_unbounded_list(node):
            return _obstacle("tensor-list", "XLA needs a TensorList of fixed length and shape")
        if is_region(node) or node.has_attr(UNCOMPILED):
            return _harmless("compiled", "it is a compiled region already, or not worth compiling")
        if not (asked and self._xla_numbers) and _is_seeded(node):
            return _harmless("seeded-random", f"XLA would give {node.op} other numbers")
        if not (asked and self._xla_numbers) and may_differ_in_length(node):
            return _harmless("float-size", f"XLA may round the size from {node.op} another way")
        if node.op in DROPPED_BY_XLA and not self._may_drop(node, asked):
            return _harmless("assert", f"XLA would drop {node.op}")
        if self._validates and lacks_check(self._context.target, node):
            return _harmless("assert", f"XLA would not check the input of {node.op}")
        if not self._as_stock and is_collective(node):
            return _harmless("collective", f"{node.op} waits for other devices")
        if not self._as_stock and differentiated and self._refuses_gradient(node):
            return _harmless("gradient", f"under determinism, XLA has no gradient for {node.op}")
        if not asked and node.op == "VarHandleOp":
            return _harmless("variable", "XLA takes variables only as arguments")
        if node.callees:
            found = self._obstacle_inside(node, asked, differentiated)
        if found is None and node.op in self._barred and has_open_sizes(node):
            return _harmless(
                "varying-shape", f"{node.op} has sizes that vary, and {self._barred[node.op]}"
            )
        is_taped = not asked or (
            self._context.under_tape and node.op in LOOPS and not self._as_stock
        )
        if found is None and is_taped and differentiated and node.op in _UNCOMPILED_GRADIENT:
            return _harmless("gradient", f"a tape could not differentiate {node.op} in a region")
        if found is None and not asked and node.op in LOOPS and _carries_unknown_shape(node):
            return _harmless("varying-shape", f"the shape of a result of {node.op} may vary")
        return found

    def _may_drop(self, check: Node, asked: bool) -> bool:
        """Not one that keeps a rewrite from allocating for a size that it has to refuse."""
        if not asked or self._validates:
            return False
        return not (check.attr(GUARDS_SIZE, False) and sources_of(check.inputs[:1]).data)

    def _refuses_gradient(self, node: Node) -> bool:
        target, gradient = self._context.target, _GRADIENT_OPS.get(node.op, "")
        return target.deterministic and target.has(gradient, Quirk.REFUSES_DETERMINISM)

    def constant_inputs(self, node: Node, asked: bool, differentiated: bool) -> list[Value]:
        """The inputs that XLA needs at compile time, for the node or for what it calls."""
        slots = constant_slots(node)
        for callee in called_graphs(node):
            verdict = self.verdict(callee, asked or callee.is_compiled, differentiated)
            first = len(node.inputs) - len(callee.args)
            slots += [first + callee.args.index(arg) for arg in verdict.constant_args]
        return [node.inputs[slot] for slot in dict.fromkeys(slots)]

    def verdict(self, graph: Graph, asked: bool, differentiated: bool = True) -> Verdict:
        key = graph, asked, differentiated
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(*key)
        return self._verdicts[key]

    def _judge(self, graph: Graph, asked: bool, differentiated: bool) -> Verdict:
        flow, needed, sized_by_data = GradientFlow(graph), [], []
        for node in live_nodes(graph):
            if (is_check(node) or _is_message(node)) and self._may_drop(node, asked):
                continue
            reached = differentiated and flow.reaches(node)
            obstacle = self.obstacle(node, asked, reached)
            if obstacle and asked and node.op in SIZED_BY_DATA and obstacle.code != "no-kernel":
                sized_by_data.append((node, obstacle))
            elif obstacle is not None:
                return Verdict(obstacle)
            needed += self.constant_inputs(node, asked, reached)
        sources = sources_of(needed)
        for node, obstacle in sized_by_data:
            if graph.changed or not _has_harmless_size(node, sources.nodes):
                return Verdict(obstacle)
        for value in sources.data:
            if value.node.op != ARG or not is_small(value):
                origin = users_node(value.node)  # A gradient's arguments have endless names.
                name = "an argument's values" if origin.op == ARG else origin.name
                return Verdict(_obstacle("needs-constant", f"a size is computed from {name}"))
        return Verdict(None, [value.node for value in sources.data])

    def _obstacle_inside(self, node: Node, asked: bool, differentiated: bool) -> Obstacle | None:
        if node.op not in CALLS | CASES | CONDS | LOOPS:
            return _harmless("function", f"{node.op} runs its function itself")
        for callee in called_graphs(node):
            if not asked and "api_implements" in callee.attrs:
                return _harmless("function", "TensorFlow picks an implementation for each device")
            verdict = self.verdict(callee, asked or callee.is_compiled, differentiated)
            if verdict.obstacle is not None:
                return verdict.obstacle
            indices = [callee.args.index(arg) for arg in verdict.constant_args]
            if node.op in LOOPS and not all(is_invariant(node, index) for index in indices):
                return _obstacle("needs-constant", "a size differs from one iteration to the next")
        if _changes_shape(node):
            return _obstacle("varying-shape", f"the shape of a result of {node.op} may vary")
        return None


def _obstacle(code: str, reason: str) -> Obstacle:
    return Obstacle(code, reason, crashes=True)


def _harmless(code: str, reason: str) -> Obstacle:
    return Obstacle(code, reason, numeric=False)


def _compiles_for_its_data(node: Node) -> bool:
    """XLA takes the op only with whole tensors as constants, and these come from the data."""
    if node.op not in ("DynamicStitch", "ListDiff", "ParallelDynamicStitch"):
        return False
    return bool(sources_of(node.inputs[slot] for slot in constant_slots(node)).data)


def _is_unbounded_list(node: Node) -> bool:
    size = {"EmptyTensorList": -1, "TensorListReserve": 0}.get(node.op)
    return size is not None and bool(constant_of(node.inputs[1]) == size)


def _changes_shape(node: Node) -> bool:
    """Whether the branches, or the iterations, show signs of giving different shapes."""
    if node.op in CONDS | CASES:
        results = zip(*(branch.results for branch in called_graphs(node)), strict=True)
        shapes = [list(map(_returned_shape, group)) for group in results]
        return not all(shape.is_compatible_with(group[0]) for group in shapes for shape in group)
    if node.op not in LOOPS:
        return False
    body = node.callee("body")
    for first, arg, result in zip(node.inputs, body.args, body.results, strict=True):
        shape, last = shape_of(arg.output), result.inputs[0]
        if shape.is_fully_defined() or first.dtype in (tf.variant, tf.resource):
            continue
        while last.node.op == "Identity":
            last = last.node.inputs[0]
        grows = last.node.op in _GROWING and arg.output in last.node.inputs
        if grows or (last != arg.output and shape_of(first).is_fully_defined()):
            return True
    return False


def _returned_shape(result: Node) -> tf.TensorShape:
    """Looks behind the node with which an earlier rewrite hid the shape."""
    (value,) = result.inputs
    return shape_of(value.node.inputs[0] if value.node.op == "PlaceholderWithDefault" else value)


def _carries_unknown_shape(loop: Node) -> bool:
    """Nothing then shows that each iteration keeps the shape, which XLA requires."""
    return any(
        arg.output.dtype not in (tf.variant, tf.resource)
        and not shape_of(arg.output).is_fully_defined()
        and not is_invariant(loop, index)
        for index, arg in enumerate(loop.callee("body").args)
    )


def _has_harmless_size(node: Node, constant: set[Node]) -> bool:
    """Whether XLA copes with the node's size: nothing needs it constant, or equal to another."""
    affected = {node}
    for user in live_nodes(node.graph):
        sized = [value for value in user.inputs if value.node in affected]
        if not sized:
            continue
        rank = shape_of(sized[0]).rank or 0
        others = [shape_of(value) for value in user.inputs if value not in sized]
        meets_other = any(s.rank is None or (s.rank >= max(rank, 1) and s[0] != 1) for s in others)
        takes_any = user.op.startswith(("Gather", "MatMul", "Reshape", "StridedSlice"))
        if user in constant or user.callees or (meets_other and not takes_any):
            return False
        if not all(shape_of(value).is_fully_defined() for value in user.outputs):
            affected.add(user)
    return True
