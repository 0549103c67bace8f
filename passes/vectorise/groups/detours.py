"""What the interpreter does with the nodes that have no flat form."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

from graphfix.ext import Declined, Graph, Node, Value
from graphfix.ext.analysis import live_nodes, nodes_within
from graphfix.ext.sizes import shape_of

from ...masked.rows import DRAWS
from ...masked.rules import windows
from ..growth import Grows, heavy_weight
from ..interpreter import Blocked, note_shape
from ..lifting.call import read
from ..lifting.partition import Rows
from ..lifting.values import Lifted
from .blocks import run_in_blocks
from .padding import can_pad
from .singly import run_singly
from .spans import Span, cannot_be_flat, span_of

_FREE = ("Const", "Identity", "NoOp")


class Detours:
    """Runs a span in blocks. Failing that, and if `body` is given, row by row while that pays."""

    def __init__(self, budget: float, body: Graph | None = None) -> None:
        self._budget = budget
        # A loop of more than half of the body would gain too little over the map's own.
        self._allowance = _work(live_nodes(body)) / 2 if body else 0
        self.looped: dict[Node, Blocked] = {}  # The nodes that still see one row at a time.
        self._spent: dict[Node, int] = {}

    def __call__(
        self, waiting: dict[Node, Blocked | None], rows: Rows, values: dict[Value, Lifted]
    ) -> list[Node]:
        # What cannot be padded goes first, or it would cut a padded span that reads it in two.
        first = min((node for node in waiting if waiting[node]), key=can_pad)
        blocked = waiting[first]
        assert blocked is not None
        if can_pad(first):
            try:
                span = _padded_span(waiting, values)
                inputs = [read(values, value) for value in span.inputs]
                outputs = run_in_blocks(span, rows, inputs, self._budget, _draw_singly)
                return _done(span, outputs, values)
            except Declined as declined:
                if str(declined) not in str(blocked):
                    blocked = Blocked(first, f"{blocked.reason}; and in padded rows, {declined}")
        with suppress(Declined):
            span = _looped_span(waiting, first)
            self._spent[first] = _work(span.nodes) + len(span.outputs)
            if sum(self._spent.values()) <= self._allowance:
                inputs = [read(values, value) for value in span.inputs]
                self.looped[first] = blocked
                return _done(span, run_singly(span, rows, inputs), values)
        raise blocked


def _draw_singly(
    waiting: dict[Node, Blocked | None], rows: Rows, values: dict[Value, Lifted]
) -> list[Node]:
    """The one detour within a block."""
    first, blocked = next(iter(waiting.items()))
    if first.op not in DRAWS and blocked is not None:
        raise blocked
    span = _looped_span(waiting, first)
    return _done(span, run_singly(span, rows, [read(values, v) for v in span.inputs]), values)


def _done(span: Span, outputs: list[Lifted], values: dict[Value, Lifted]) -> list[Node]:
    for value, lifted in zip(span.outputs, outputs, strict=True):
        note_shape(lifted, shape_of(value))
        values[value] = lifted
    return span.nodes


def _padded_span(waiting: dict[Node, Blocked | None], values: dict[Value, Lifted]) -> Span:
    """All that needs padding goes into one span, so that the rows are grouped once."""
    reachable: dict[Node, None] = {}
    for node in waiting:
        before = (value.node for value in node.inputs if value.node in waiting)
        if can_pad(node) and all(other in reachable for other in before):
            reachable[node] = None
    declined = [node for node in reachable if waiting[node]]
    growing = (n for n in declined if isinstance(getattr(waiting[n], "reason", None), Grows))
    weights = (heavy_weight(n, [read(values, v) for v in n.inputs]) for n in growing)
    heavy = max(weights, default=math.inf)

    def is_seed(node: Node) -> bool:
        own = (value for value in node.inputs if value.node in reachable)
        needs_padding = node in declined or node.op in windows.RULES
        return needs_padding or any(cannot_be_flat(value, heavy) for value in own)

    return span_of(reachable, is_seed)


def _looped_span(waiting: dict[Node, Blocked | None], first: Node) -> Span:
    seeds = {first}
    for node in waiting:
        if any(v.node in seeds and cannot_be_flat(v, math.inf) for v in node.inputs):
            seeds.add(node)
    return span_of(waiting, seeds.__contains__)


def _work(nodes: Iterable[Node]) -> int:
    return sum(inner.op not in _FREE for node in nodes for inner in nodes_within(node))
