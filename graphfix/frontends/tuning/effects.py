"""What a call changes, so that one whose form fails halfway can be taken back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from graphfix.analysis.effects import changes_state, nodes_within
from graphfix.analysis.reachability import ancestors, called_graphs, live_nodes
from graphfix.analysis.shapes import variable_spec
from graphfix.errors import Declined
from graphfix.ir.functions import CALLS, CASES, CONDS, LOOPS
from graphfix.ir.graph import ARG, Graph, Module, Node, Value

# TensorFlow calls these stateful, but running one twice changes nothing.
_REPEATABLE = frozenset(
    """Assert CheckNumerics CheckNumericsV2 DisableCopyOnRead Empty LookupTableExportV2
    LookupTableFindV2 LookupTableSizeV2 ReadFile Timestamp VarIsInitializedOp""".split()
)
_UPDATES = ("Assign", "Resource", "Rng", "Stateful")  # A table's handle may look like a variable's.
_FETCHES = ("IteratorGetNext", "IteratorGetNextAsOptional")


@dataclass
class Fetch:
    """A call's use of one iterator."""

    types: list[tf.DType]
    shapes: list[tf.TensorShape]
    count: int | None  # Of batches. None if it takes one in each step of a loop.


@dataclass
class Effects:
    """The keys are positions among the function's inputs and captures."""

    variables: dict[int, tf.DType] = field(default_factory=dict)
    iterators: dict[int, Fetch] = field(default_factory=dict)
    lasting: dict[Node, str] = field(default_factory=dict)  # Nodes of the main graph, and the op.


class _Effect(NamedTuple):
    node: Node
    handles: list[int | None]  # The arguments that its resources are. None for another resource.
    is_once: bool  # Whether it is in no loop or branch.


def effects_of(module: Module, stepped: range = range(0)) -> Effects:
    """The iterators at the positions `stepped` are known to give one batch for each step."""
    found, fetches = Effects(), []
    for top in live_nodes(module.main):
        for effect in _within(top):
            node, places = effect.node, [p for p in effect.handles if p is not None]
            held = {place: module.main.args[place].output for place in places}
            is_known = bool(places) and places == effect.handles
            if is_known and node.op in _FETCHES:
                fetches.append((top, effect, places[0]))
            elif (
                is_known
                and node.op.startswith(_UPDATES)
                and all(map(_holds_variable, held.values()))
            ):
                specs = {place: variable_spec(handle) for place, handle in held.items()}
                found.variables |= {place: spec.dtype for place, spec in specs.items() if spec}
            else:
                found.lasting[top] = node.op
    for top, (node, _, _), place in fetches:
        once = [effect.is_once for _, effect, other in fetches if other == place]
        if all(once) or place in stepped:
            types, shapes = node.attr("output_types"), node.attr("output_shapes")
            found.iterators[place] = Fetch(types, shapes, len(once) if all(once) else None)
        else:
            found.lasting[top] = node.op
    return found


def _holds_variable(value: Value) -> bool:
    held = variable_spec(value) if value.dtype == tf.resource else None
    return held is not None and held.dtype not in (tf.variant, tf.resource)


def _within(node: Node) -> Iterator[_Effect]:
    if node.op in CALLS | CASES | CONDS | LOOPS:
        for callee in called_graphs(node):
            given = node.inputs[len(node.inputs) - len(callee.args) :]
            for inner in live_nodes(callee):
                for effect, handles, is_once in _within(inner):
                    outer = [None if p is None else _argument(given[p]) for p in handles]
                    yield _Effect(effect, outer, is_once and node.op in CALLS)
    # An op with a `seed` only draws numbers.
    elif changes_state(node) and node.op not in _REPEATABLE and node.attr("seed", None) is None:
        yield _Effect(node, [_argument(v) for v in node.inputs if v.dtype == tf.resource], True)


def _argument(handle: Value) -> int | None:
    while handle.node.op in LOOPS | {"Identity", "IdentityN"}:
        handle = handle.node.inputs[handle.index]
    return handle.node.graph.args.index(handle.node) if handle.node.op == ARG else None


def hold_back(graph: Graph, lasting: dict[Node, str]) -> None:
    """Makes what cannot be taken back wait until XLA has compiled everything, or declines."""
    compiling = [
        node
        for node in live_nodes(graph)
        if any(g.is_compiled for inner in nodes_within(node) for g in called_graphs(inner))
    ]
    # A region cannot see a print or the like. It waits for one only on behalf of the results.
    unseen = {n for n in lasting if not n.callees and not any(map(_holds_variable, n.inputs))}
    for call in compiling:
        direct = _past_no_ops(call.controls)
        awaited = [node for node in direct if node in unseen]
        if awaited and call.op in CALLS and call.callee("f").is_compiled:
            controls = dict.fromkeys([*direct, *(c for node in awaited for c in node.controls)])
            graph.set_inputs(call, call.inputs, [c for c in controls if c not in unseen])
            for node in awaited:
                graph.add_effect(node)
    earlier = ancestors(compiling)
    for node, op in lasting.items():
        if node in earlier:
            raise Declined(f"{op} would run before XLA has compiled, and cannot be taken back")
        if compiling:
            graph.add_controls(node, compiling)


def _past_no_ops(controls: Sequence[Node]) -> list[Node]:
    return [c for n in controls for c in (_past_no_ops(n.controls) if n.op == "NoOp" else [n])]
