"""The pass: a sweep runs on its gradient's rows, and on the others by a shorter way or never."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from graphfix.ext import Action, Context, Declined, Graph, Node, Pass, Severity, Stage, Value
from graphfix.ext.analysis import ancestors
from graphfix.ext.building import tagging
from graphfix.ext.gradients import is_gradient
from graphfix.ext.ir import ARG

from ..common.choice import SETTLED, choose
from ..sparse_gradients.building import move_control_users, require_runnable
from ..sparse_gradients.optimizers import LAZY_OFFER, optimizer_of
from .idle_rows import in_chunks, table_by_table
from .idle_terms import idle_terms
from .sweeps import DENSIFY, Sweep, find_sweeps, handle_of, rows_of
from .touched_rows import Touched, as_written, new_rows, touched_by

_LEAST_BYTES = 1 << 22  # For a smaller table, picking out the rows costs what is saved.
_ROWS_PER_TOUCHED_ROW = 8  # With fewer, the same.
# Chunks take twice as long as whole tables. That is still no slower than stock for three tables
# with wide rows, and worth it where one more table may not fit in memory.
_HUGE_BYTES, _WIDE_ROW_BYTES = 1 << 29, 256


class TableUpdates(Pass):
    """Shortens Adam, RMSprop, momentum and weight decay on a large table, or makes them lazy."""

    name = "table_updates"
    stage = Stage.SPEED_UP
    order = 42

    def run(self, context: Context) -> None:
        graphs = [graph for graph in context.graphs() if graph.is_function]
        uncompiled = context.uncompiled_functions()
        for graph in graphs:
            if any(
                node.op.startswith(("ResourceScatter", "TensorScatter", DENSIFY))
                for node in graph.nodes
            ):
                _update_tables(context, graph, graph in uncompiled)


def _update_tables(context: Context, graph: Graph, is_uncompiled: bool) -> None:
    least, seen = 0 if context.options.lazy_updates else _LEAST_BYTES, set[Node]()
    while sweeps := [s for s in find_sweeps(graph, least) if s.writes[-1] not in seen]:
        sweep, last = sweeps[0], sweeps[0].writes[-1]
        seen.add(last)
        is_training = _is_training(sweep)
        lazy = context.options.lazy_updates and is_training
        if sweep.size < _LEAST_BYTES and not lazy:
            continue
        who = optimizer_of(last) if is_training else "this update"
        message = f"{who} changes every row of a table of {sweep.size / (1 << 20):.1f} MiB"
        advice = LAZY_OFFER if is_training and not lazy else None
        with context.attempt(last) as attempt:
            if not is_uncompiled and not lazy:
                raise Declined("XLA fuses the update by itself")
            fixed = Severity.SLOW, Action.REWRITTEN
            for write in reversed(sweep.writes):
                if lazy:
                    text = f"{message}; as lazy_updates asks, only the rows looked up now change"
                    context.record(write, "lazy-update", *fixed, text, cause=last)
                else:
                    text = f"{message}; the rows with no gradient now take a shorter way"
                    context.record(write, "table-sweep", *fixed, text, advice=advice, cause=last)
            _replace(context, sweep, lazy, is_uncompiled)
        # A densification that stays has a finding of its own.
        if attempt.failure and is_training and all(node.stateful for node in sweep.sparse):
            left = Severity.HARMLESS, Action.LEFT, message
            context.record(last, "table-sweep", *left, reasons=[attempt.failure], advice=advice)


def _is_training(sweep: Sweep) -> bool:
    """Not if it only reads a table: that may hold gradients of other rows, from earlier steps."""
    if set(map(handle_of, sweep.writes)) != set(sweep.handles):
        return False
    return any(map(is_gradient, ancestors(rows_of(node)[1].node for node in sweep.sparse)))


def _replace(context: Context, sweep: Sweep, lazy: bool, is_uncompiled: bool) -> None:
    last, inputs = sweep.writes[-1], sweep.inputs

    def code(*tensors: tf.Tensor) -> None:
        given = dict(zip(inputs, tensors, strict=True))
        with tagging(SETTLED):
            touched = touched_by(sweep, given)
            forms = (
                partial(_by_rows, context, sweep, given, touched, lazy),
                partial(as_written, sweep, given),
            )
            are_few = lazy or tf.size(touched.ids) <= sweep.spec.shape[0] // _ROWS_PER_TOUCHED_ROW
            with tf.control_dependencies([choose(are_few, [partial(_settled, f) for f in forms])]):
                for handle in sweep.handles if is_uncompiled else ():
                    tf.raw_ops.DisableCopyOnRead(resource=given[handle])

    after = [c for node in sweep.nodes for c in node.controls if c not in sweep.members]
    # Until the gradient is there, a lookup may hold the table, and a gather would then copy it.
    after += [rows_of(node)[1].node for node in sweep.sparse if rows_of(node)[1].node.op != ARG]
    spliced = context.build(code, inputs, last, list(dict.fromkeys(after)))
    if not lazy:
        require_runnable(context, [*spliced.nodes, *(n for f in spliced.functions for n in f)])
    graph = last.graph
    done = graph.add("NoOp", f"{last.name}/done", (), spliced.effects, device=last.device)
    done.origin = last
    graph.add_effect(done)
    for node in sweep.nodes:
        if node.stateful:
            move_control_users(node, [done])
    for node in sweep.writes:
        feeding = node.predecessors
        graph.remove(node)
        graph.prune(feeding)


def _settled(form: Callable[[], tf.Operation]) -> tf.Operation:
    with tagging(SETTLED):  # A branch of a cond does not inherit the tag.
        return form()


def _by_rows(
    context: Context, sweep: Sweep, given: dict[Value, tf.Tensor], touched: Touched, lazy: bool
) -> tf.Operation:
    rows = new_rows(sweep, given, touched)
    with tf.control_dependencies(rows.values()):
        done = tf.no_op() if lazy else _idle_rows(context, sweep, given)
    with tf.control_dependencies([done]):
        scatter = partial(tf.raw_ops.ResourceScatterUpdate, indices=touched.ids)
        return tf.group([scatter(resource=given[h], updates=new) for h, new in rows.items()])


def _idle_rows(context: Context, sweep: Sweep, given: dict[Value, tf.Tensor]) -> tf.Operation:
    terms, handles = idle_terms(sweep, given), {handle: given[handle] for handle in sweep.handles}
    is_wide = sweep.size >= _WIDE_ROW_BYTES * sweep.spec.shape[0]
    if context.target.is_host and sweep.size >= _HUGE_BYTES and is_wide and len(terms) >= 3:
        return in_chunks(sweep.spec, terms, handles)
    return table_by_table(sweep.spec, terms, handles)
