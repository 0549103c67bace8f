"""The pass that gives each function its compiled regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix.ext import Context, Declined, Graph, Node, Pass, Severity, Stage
from graphfix.ext.analysis import (
    CACHE,
    called_graphs,
    is_check,
    live_nodes,
    nodes_within,
    reachable_graphs,
    users_node,
)
from graphfix.ext.gradients import is_float, is_gradient
from graphfix.ext.ir import ARG, CALLS, CASES, CONDS, LOOPS
from graphfix.ext.sizes import constant_of, settle_shapes, shape_of
from graphfix.ext.targets import UNCOMPILED, Fallback, Obstacle

from ..common.compile_time import SIZED_BY_DATA, SPANS_DEVICES, have_static_shapes, sources_of
from ..masked.interpreter import sizing_of
from ..masked.rules import is_product
from ..workarounds.cond_shapes import restate_shapes
from . import findings
from .buckets import pad_region
from .devices import Devices
from .inlining import inline_calls
from .legality import OPTIONALS, Legality, has_open_sizes
from .outline import is_region, outline, set_compiled
from .repeats import merge_repeats
from .schedule import Schedule, computes

_RAGGED_FAMILIES = ("Ragged", "Segment", "Sparse")
_FEW_OPS = 48
_BUCKETS_OFF = "buckets are turned off"
_CALLED_BY_XLA = "another compiled function calls it"


class XlaRegions(Pass):
    """Splits each function into compiled regions, and pads their ragged sizes to buckets."""

    name = "xla_regions"
    stage = Stage.PLACE
    order = 60

    def run(self, context: Context) -> None:
        if context.target.fallback is Fallback.AROUND_REGIONS:
            _Placer(context).run()


@dataclass
class _Task:
    """What a function takes over from the callers that run it outside XLA."""

    asked: bool = False  # For `jit_compile=True`.
    failed: bool = False  # Stock XLA was asked to compile it, and cannot.
    ragged: bool = False
    in_loop: bool = False
    sees_one_item: bool = False  # It is a step along a sequence, and so has little data.
    is_body: bool = False  # It can hold regions, but cannot be one.
    device: str = ""  # Where its nodes run, unless they ask for another device.


class _Placer:
    def __init__(self, context: Context) -> None:
        self._context = context
        module = context.module
        entries = [module.main, *(module.functions[name] for name in module.entry_points)]
        self._tasks = {graph: _Task() for graph in entries}
        self._inside_xla: set[Graph] = set()
        self._devices = Devices(context)

    def run(self) -> None:
        context = self._context
        # Callers come first, so that they inline functions that are not yet split.
        for graph in reversed(context.graphs()):
            if not graph.is_function:
                self._leave(graph)
            elif graph in self._tasks:
                with context.attempt():
                    self._place(graph, self._tasks[graph])

    def _leave(self, graph: Graph) -> None:
        """In a TF1 graph any name may be fed, so only what it calls with jit_compile is split."""
        for node in live_nodes(graph):
            if obstacle := self._context.obstacle(node):
                findings.report_left(self._context, node, obstacle)
            for callee in (g for g in called_graphs(node) if g.is_compiled):
                self._tasks.setdefault(callee, _Task())

    def _place(self, graph: Graph, task: _Task) -> None:
        nodes = live_nodes(graph)
        if any(map(is_region, nodes)) and not graph.is_compiled:
            return  # Rewritten before.
        task.asked |= graph.is_compiled
        task.ragged |= _is_ragged(graph)
        work = [node for node in nodes if computes(node)]
        if len(work) == 1 and work[0].op in CALLS and not task.asked:
            self._descend(graph, task)  # A wrapper, such as that of a signature.
            return
        if not work and not task.asked and graph is not graph.module.main:
            return
        stock_compiles = self._stock_compiles(graph)
        task.failed |= graph.is_compiled and not stock_compiles
        legality = Legality(self._context, stock_compiles)
        whole = not task.is_body and self._compiles_whole(graph, task.asked, legality)
        # XLA gives a wrong size in silence if a cond's branches turn out to differ.
        whole &= not _open_control(nodes) - (LOOPS if stock_compiles else set())
        whole = whole and not any(self._devices.obstacle(node, task.device) for node in nodes)
        varies = _has_unknown_sizes(graph) or bool(sizing_of(graph).data)
        unpadded = _BUCKETS_OFF
        if graph in self._inside_xla or (self._context.in_compiled_trace and not self._pads(task)):
            unpadded = _CALLED_BY_XLA
        if graph not in self._inside_xla and (not whole or (varies and self._pads(task))):
            with self._context.attempt() as attempt:
                self._split(graph, task, legality, must_pad=whole)
            if attempt.failure is None:
                return
            unpadded = attempt.failure
        if whole and nodes:
            self._compile_whole(graph, (work or nodes)[0], unpadded)

    def _on_device(self, task: _Task) -> Callable[[Node, str], Obstacle | None]:
        return lambda node, device: self._devices.obstacle(node, device or task.device)

    def _pads(self, task: _Task) -> bool:
        may_pad = task.ragged or not self._context.in_compiled_trace
        return may_pad and self._context.options.buckets is not False

    def _mended(self, graph: Graph) -> list[Severity]:
        """What the earlier stages rewrote in the function and in those that it calls."""
        names = {None if g is graph.module.main else g.name for g in reachable_graphs([graph])}
        return [mend.severity for mend in self._context.mends if mend.function in names]

    def _stock_compiles(self, graph: Graph) -> bool:
        if not graph.is_compiled or Severity.CRASH in self._mended(graph):
            return False
        legality = Legality(self._context, xla_numbers=True, as_stock=True)
        return legality.verdict(graph, True).obstacle is None

    def _compiles_whole(self, graph: Graph, asked: bool, legality: Legality) -> bool:
        if legality.verdict(graph, asked).obstacle is not None:
            return False
        results = [result.inputs[0] for result in graph.results]
        if any(value.dtype == tf.variant for value in (*(a.output for a in graph.args), *results)):
            return False
        nodes = [node for callee in reachable_graphs([graph]) for node in live_nodes(callee)]
        if not asked and any(node.device for node in nodes if computes(node)):
            return False
        # Stock XLA drops the user's asserts, but the checks of a rewrite have to run.
        drops_asserts = graph.is_compiled and not self._mended(graph)
        return drops_asserts or not any(node.op == "Assert" for node in nodes)

    def _compile_whole(self, graph: Graph, first: Node, unpadded: str) -> None:
        context = self._context
        if not graph.is_compiled:
            findings.report_region(context, first, 0, 1)
            set_compiled(graph, True)
        self._inside_xla.update(reachable_graphs([graph])[:-1])
        findings.report_dropped_checks(context, graph)
        findings.report_per_value(context, graph)
        if _has_unknown_sizes(graph):
            findings.report_per_shape(context, first, unpadded)

    def _split(self, graph: Graph, task: _Task, legality: Legality, must_pad: bool) -> None:
        """With `must_pad` the split is only for the buckets, and declines if it gets none."""
        context = self._context
        for function in reachable_graphs([graph]):
            settle_shapes(function)
            for cond in (node for node in live_nodes(function) if node.op in CASES | CONDS):
                restate_shapes(cond)
        inline_calls(context, graph, task.asked)
        _state_shapes_of_terms(graph)
        merge_repeats(graph)
        task.ragged |= any(node.op in SIZED_BY_DATA for node in live_nodes(graph))
        task.ragged |= any(value.node.op != ARG for value in sizing_of(graph).data)
        schedule = Schedule(graph, legality, self._on_device(task), task.asked, self._pads(task))
        held = {op for nodes in schedule.regions for op in _open_control(nodes)}
        if held and not must_pad:
            schedule = self._arrange_control(graph, task, legality, held)
        else:
            self._arrange(schedule, task, legality, must_pad)
        # A loop that XLA cannot take is, as a rule, one whose shapes vary.
        task.ragged |= any(o.crashes for node, o in schedule.obstacles.items() if node.op in LOOPS)
        self._descend(graph, task)

    def _arrange_control(
        self, graph: Graph, task: _Task, legality: Legality, ops: set[str]
    ) -> Schedule:
        """Conds and loops of open sizes are padded, or else stay outside with padded bodies."""
        task.ragged |= not ops <= LOOPS
        barred, reason = CASES | CONDS, _BUCKETS_OFF
        if self._pads(task):
            with self._context.attempt() as attempt:
                schedule = Schedule(graph, legality, self._on_device(task), task.asked, padded=True)
                self._arrange(schedule, task, legality, must_pad=True)
            if attempt.failure is None:
                return schedule
            barred, reason = barred | LOOPS, attempt.failure
        legality = legality.barring(barred, reason)
        schedule = Schedule(graph, legality, self._on_device(task), task.asked, self._pads(task))
        self._arrange(schedule, task, legality, must_pad=False)
        return schedule

    def _arrange(self, schedule: Schedule, task: _Task, legality: Legality, must_pad: bool) -> None:
        has_loop = any(node.op in LOOPS for node in live_nodes(schedule.graph))
        for node, obstacle in schedule.obstacles.items():
            # What a loop or a cond keeps for its gradient stays outside with it, which says why.
            is_kept = node.op in OPTIONALS or (obstacle.code == "tensor-list" and has_loop)
            if node.callees or not is_kept:
                findings.report_outside(self._context, node, obstacle, task.failed)
        set_compiled(schedule.graph, False)
        if not self._outline_fewer(schedule, task, legality):
            self._outline(schedule, task, must_pad)

    def _outline_fewer(self, schedule: Schedule, task: _Task, legality: Legality) -> bool:
        """Tries for fewer regions, which is possible only if all of them can be padded."""
        if len(schedule.regions) < 2 or not self._pads(task):
            return False
        fewer = Schedule(
            schedule.graph, legality, self._on_device(task), task.asked, padded=True, must_pad=True
        )
        if len(fewer.regions) >= len(schedule.regions):
            return False
        with self._context.attempt() as attempt:
            self._outline(fewer, task, must_pad=True)
        return attempt.failure is None

    def _outline(self, schedule: Schedule, task: _Task, must_pad: bool) -> None:
        context, graph, regions = self._context, schedule.graph, schedule.regions
        if task.sees_one_item:
            regions = list(filter(_repays_a_call, regions))
        if regions:
            schedule.move_checks()
            graph.protected |= {node.name for node in schedule.flow.read_by_custom_gradients()}
        compiled: list[Graph] = []
        for index, nodes in enumerate(regions):
            first = next(filter(computes, nodes), nodes[0])
            with context.attempt() as attempt:
                findings.report_region(context, first, index, len(regions))
                call = outline(nodes, schedule.device, schedule.flow.reached)
                call.origin = first
                findings.report_dropped_checks(context, call.callee("f"))
                compiled += reachable_graphs([self._pad(call, task, must_pad).callee("f")])
            if attempt.failure is not None and must_pad:
                raise Declined(attempt.failure)
            if attempt.failure is not None:
                findings.report_uncompiled(context, first, attempt.failure)
        self._inside_xla.update(compiled)

    def _pad(self, call: Node, task: _Task, must_pad: bool) -> Node:
        """Returns the call, or a padded one. Declines if the region is better not compiled."""
        context, region = self._context, call.callee("f")
        if not (_has_unknown_sizes(region) or _is_sized_by_data(call) or _open_control([call])):
            return call
        unpadded = _CALLED_BY_XLA if context.options.buckets else _BUCKETS_OFF
        if self._pads(task):
            with context.attempt(call) as attempt:
                findings.report_padded(context, call)
                padded = pad_region(context, call, task.ragged, task.in_loop)
            if attempt.failure is None:
                return padded
            unpadded = attempt.failure
        if must_pad or (task.in_loop and (task.ragged or self._pads(task))):
            raise Declined(unpadded)
        findings.report_per_value(context, region, call)
        if _has_unknown_sizes(region):
            findings.report_per_shape(context, call, unpadded)
        return call

    def _descend(self, graph: Graph, task: _Task) -> None:
        """Passes the task on to the functions that `graph` still calls outside XLA."""
        for node in live_nodes(graph):
            is_control = node.op in CASES | CONDS | LOOPS and not node.has_attr(CACHE)
            if task.asked and is_control and not node.attr(SPANS_DEVICES, False):
                graph.update(node, attrs={SPANS_DEVICES: True})
            is_done = is_region(node) or is_check(node) or node.has_attr(UNCOMPILED)
            for callee in () if is_done else called_graphs(node):
                inner = self._tasks.setdefault(callee, _Task())
                inner.asked |= task.asked
                inner.failed |= task.failed
                inner.device = node.device or task.device
                inner.ragged |= task.ragged
                inner.in_loop |= task.in_loop or node.op in LOOPS
                inner.sees_one_item |= task.sees_one_item or _walks_items(node)
                inner.is_body |= node.op not in CALLS or "api_implements" in callee.attrs


def _state_shapes_of_terms(graph: Graph) -> None:
    """A loop's gradient for a variable starts as zeros of unknown rank, which cannot be padded."""
    for total in (node for node in live_nodes(graph) if node.op == "AddN"):
        shape = shape_of(total.output)
        for term in total.inputs if shape.rank is not None else ():
            while term.node.op in ("Identity", ARG) and shape_of(term).rank is None:
                graph.set_shapes(term.node, [shape])
                term = (*term.node.inputs, term)[0]


def _walks_items(loop: Node) -> bool:
    """As a scan or a map does, unlike a loop that refines a whole batch."""
    nodes = loop.callee("body").nodes if loop.op in LOOPS else ()
    picks = (n for n in nodes if n.op.startswith("StridedSlice") and n.attr("shrink_axis_mask"))
    if any(is_float(node.output) and constant_of(node.inputs[1]) is None for node in picks):
        return True
    return any(node.op in ("TensorListGetItem", "TensorListSetItem") for node in nodes)


def _repays_a_call(nodes: Sequence[Node]) -> bool:
    """In each step of a loop, padding and starting a region take as long as dozens of small ops."""
    work = [inner for node in nodes for inner in nodes_within(node) if computes(inner)]
    return len(work) >= _FEW_OPS or any(map(is_product, work))


def _open_control(nodes: Sequence[Node]) -> set[str]:
    """The ops of the conds and loops, here or in what these nodes call, whose sizes may vary."""
    callees = reachable_graphs([callee for node in nodes for callee in called_graphs(node)])
    inner = (node for callee in callees for node in live_nodes(callee))
    return {node.op for node in (*nodes, *inner) if has_open_sizes(node)}


def _is_ragged(graph: Graph) -> bool:
    """Whether the function takes ragged or sparse tensors, or works on rows as they do."""
    signature = getattr(graph.traced, "structured_input_signature", None)
    composites = (tf.RaggedTensorSpec, tf.SparseTensorSpec)
    if any(isinstance(spec, composites) for spec in tf.nest.flatten(signature)):
        return True
    if graph.name in graph.module.composite_entry_points:
        return True
    pools = [node for node in graph.nodes if node.op.startswith("UnsortedSegment")]
    if sources_of(node.inputs[2] for node in pools).data:
        return True
    # Message passing over graphs of any size. The gradient of a gather uses the op too.
    own = (value for n in pools if not is_gradient(n) for value in (n.inputs[0], n.output))
    if any(not shape_of(value)[:1].is_fully_defined() for value in own):
        return True
    written = (users_node(node) for callee in reachable_graphs([graph]) for node in callee.nodes)
    return any(n.op.startswith(_RAGGED_FAMILIES) and "Entropy" not in n.op for n in written)


def _has_unknown_sizes(graph: Graph) -> bool:
    return not have_static_shapes(arg.output for arg in graph.args if arg.uses)


def _is_sized_by_data(call: Node) -> bool:
    region = call.callee("f")
    data = [value.node for value in sizing_of(region).data]
    if any(node.op != ARG for node in data) or any(n.op in SIZED_BY_DATA for n in region.nodes):
        return True
    return bool(sources_of(call.inputs[region.args.index(arg)] for arg in data).data)
