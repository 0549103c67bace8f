"""A loop inside the map becomes one loop, whose step is taken by all rows that have not ended.

Those rows' values are carried from step to step, and shrink. Nothing is padded, so an ended row
computes nothing. What a row reads at the loop's counter is gathered beforehand, step by step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix.ext import Declined, Node, Value
from graphfix.ext.analysis import live_nodes
from graphfix.ext.ir import LOOPS
from graphfix.ext.ops import for_ops
from graphfix.ext.sizes import constant_of, shape_of

from ...common.gradients import take
from ...common.partitions import row_ids, splits_from_lengths
from ...common.sorting import inverse_permutation
from ..lifting.bundles import Bundle
from ..lifting.call import Call, LiftingRule, Result, read
from ..lifting.forms import flat, per_row, varying
from ..lifting.partition import Rows
from ..lifting.pieces import in_pieces, run_steps
from ..lifting.recurrence import Limit, Recurrence, needed_for
from ..lifting.schedules import Counted, in_row_order, narrowed_by
from ..lifting.values import (
    Dense,
    Flat,
    Lifted,
    Listed,
    PerRow,
    Same,
    Varying,
    Writes,
    materialised,
    rank_of,
    shape_of_row,
)
from ..recognise import through_identities
from .lists import as_list, contents, item_of_each, written


class _InnerLoop:
    def __init__(self, call: Call) -> None:
        self._call, self._rows = call, call.rows
        self._loop = loop = Recurrence(call.node)
        limits = loop.limits()
        self._trips = None if limits is None else self._trips_within(limits)
        self._counted = None if self._trips is None else Counted(call.rows, self._trips)
        found = ((node, self._read_ahead(node)) for node in live_nodes(loop.body))
        self._reads = {node: piece for node, piece in found if piece}
        # The writes whose index is not known beforehand.
        self._indexed = [s for s, w in loop.writes.items() if self._places(w.inputs[1]) is None]
        wanted = [
            *(loop.body.results[slot].inputs[0] for slot in loop.states),
            *(write.inputs[2] for write in loop.writes.values()),
            *(loop.writes[slot].inputs[1] for slot in self._indexed),
        ]
        self._work = needed_for(wanted, live_nodes(loop.body), self._reads)
        self._test = [] if self._counted else live_nodes(loop.cond)
        used = {*wanted, *(value for node in (*self._work, *self._test) for value in node.inputs)}
        used.add(loop.cond.results[0].inputs[0])
        # What the steps carry: the states first, then what they read, and last the rows' numbers.
        self._slots = loop.states + [
            slot
            for slot in (*loop.captures, *loop.counters)
            if {loop.body.args[slot].output, loop.cond.args[slot].output} & used
        ]
        self._first = list(map(self._carried, self._slots))
        self._bundle = Bundle([*self._first, PerRow(call.rows.counter.lengths)])
        live = {*live_nodes(call.node.graph), *call.node.graph.results}
        self._kept = [s for s in loop.states if live.intersection(call.node.outputs[s].users)]

    def _carried(self, slot: int) -> Lifted:
        value = self._call.inputs[slot]
        if isinstance(value, Listed):
            return contents(self._rows, value)
        if slot not in self._loop.states:
            return self._call.value(slot) if slot in self._loop.counters else value
        state = varying(self._rows, self._call.value(slot))
        if not state.tensor.shape[1:].is_fully_defined() and not self._rows.policy.is_block:
            raise Declined("the shape of its state may change from step to step")
        return state

    def _start(self, slot: int) -> tf.Tensor:
        """A counter's first value: a scalar, or one for each row."""
        return tf.cast(self._call.value(slot).tensor, tf.int64)

    def _trips_within(self, limits: list[Limit]) -> tf.Tensor:
        loop, rows = self._loop, self._rows
        values = {loop.cond.args[slot].output: self._call.inputs[slot] for slot in loop.captures}
        bounds = needed_for((limit.bound for limit in limits), live_nodes(loop.cond))
        self._call.evaluate(bounds, rows, values)

        def trips(limit: Limit) -> tf.Tensor:
            stride = loop.counters[limit.slot]
            bound = tf.cast(materialised(rows, read(values, limit.bound)).tensor, tf.int64)
            start = self._start(limit.slot)
            distance = (bound - start if stride > 0 else start - bound) + limit.reach
            return distance if abs(stride) == 1 else (distance + abs(stride) - 1) // abs(stride)

        fewest = functools.reduce(tf.minimum, map(trips, limits))
        return tf.maximum(fewest, tf.zeros_like(rows.counter.lengths))

    def _places(self, index: Value) -> tf.Tensor | None:
        """The index in each entry, if it follows from a counter."""
        known, counted = self._loop.index(index), self._counted
        if known is None or counted is None:
            return None
        slot, offset = known

        def make() -> tf.Tensor:
            if slot is None:
                return tf.zeros_like(counted.entries.ids) + offset
            start = self._start(slot) + offset
            start = tf.gather(start, counted.entry_rows) if start.shape.rank else start
            return start + counted.entries.ids * self._loop.counters[slot]

        return self._rows.once(("places", counted, known), make)

    def _read_ahead(self, node: Node) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """For `items[counter]`: what gives each step its rows' items."""
        loop, rows, counted = self._loop, self._rows, self._counted
        if counted is None or not _reads_one_item(node):
            return None
        source = through_identities(node.inputs[0])
        slot = next((s for s in loop.captures if loop.body.args[s].output == source), None)
        value = None if slot is None else self._call.inputs[slot]
        items = contents(rows, value) if isinstance(value, Listed) else value
        is_own = isinstance(items, PerRow) or (isinstance(items, Flat) and not items.axis)
        places = self._places(node.inputs[1]) if is_own else None
        if places is None or not isinstance(items, (PerRow, Flat)) or not rank_of(items):
            return None
        items = flat(rows, items)
        lengths = tf.gather(items.partition.lengths, counted.entry_rows)
        if node.op == "StridedSlice":
            places = tf.where(places < 0, places + lengths, places)
        fits = (places >= 0) & (places < lengths)
        rows.require(fits, f"{node.op}: an index is out of bounds")
        sources = tf.gather(items.partition.starts, counted.entry_rows) + places
        return in_pieces(take(items.tensor, tf.where(fits, sources, 0)), counted.entries.lengths)

    def _arguments(self, carried: Sequence[Lifted], step: tf.Tensor) -> dict[int, Lifted]:
        loop, arguments = self._loop, dict(zip(self._slots, carried, strict=False))
        for slot, value in arguments.items():
            if isinstance(value, (Same, PerRow)) and slot in loop.counters:
                moved = tf.cast(step, value.tensor.dtype) * loop.counters[slot]
                arguments[slot] = type(value)(value.tensor + moved)
            elif isinstance(self._call.inputs[slot], Listed):
                assert isinstance(value, (Same, PerRow, Flat))
                arguments[slot] = Listed(shape_of_row(value)[0], value)
        return arguments

    def _goes_on(self, rows: Rows, carried: Sequence[Lifted], step: tf.Tensor) -> tf.Tensor:
        cond = self._loop.cond
        values = {cond.args[s].output: v for s, v in self._arguments(carried, step).items()}
        self._call.evaluate(self._test, rows, values)
        verdict = materialised(rows, read(values, cond.results[0].inputs[0]))
        if isinstance(verdict, Flat) or rank_of(verdict) or verdict.tensor.dtype != tf.bool:
            raise Declined("its condition is not a boolean scalar")
        return per_row(rows, verdict).tensor

    def _step(
        self, step: tf.Tensor, state: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        loop, bundle = self._loop, self._bundle
        if self._counted:
            count, parts = self._counted.narrowed(bundle, state, step)
        else:
            count, parts = narrowed_by(state[-1], bundle, state[:-1])
        going, ended = (list(side) for side in zip(*parts, strict=True))
        rows = Rows(count, policy=self._rows.policy)
        carried = bundle.rebuilt(rows, going)
        values = {loop.body.args[s].output: v for s, v in self._arguments(carried, step).items()}
        values |= {node.output: PerRow(piece(step)) for node, piece in self._reads.items()}
        self._call.evaluate(self._work, rows, values)
        for place, slot in enumerate(loop.states):
            result = materialised(rows, read(values, loop.body.results[slot].inputs[0]))
            carried[place] = state_after = _like_before(rows, result, carried[place])
            going[bundle.first_value + place] = state_after.tensor
        places = (read(values, loop.writes[slot].inputs[1]) for slot in self._indexed)
        pieces = [
            *(item_of_each(rows, read(values, write.inputs[2])) for write in loop.writes.values()),
            *(tf.cast(item_of_each(rows, place), tf.int64) for place in places),
            *(ended[bundle.first_value + loop.states.index(slot)] for slot in self._kept),
        ]
        if self._counted:
            return going, [*pieces, *ended[-1:] * bool(self._kept)]
        return [*going, self._goes_on(rows, carried, step + 1)], [*pieces, ended[-1], going[-1]]

    def outputs(self) -> list[Lifted | None]:
        call, loop, rows, counted = self._call, self._loop, self._rows, self._counted
        state = self._bundle.tensors
        dtypes = [
            *(write.inputs[2].dtype for write in loop.writes.values()),
            *[tf.int64] * len(self._indexed),
            *(call.node.outputs[slot].dtype for slot in self._kept),
            *[tf.int64] * (bool(self._kept) if counted else 2),
        ]
        if counted:
            state = self._bundle.picked(state, counted.order)
        else:
            state = [*state, self._goes_on(rows, self._first, tf.constant(0))]
        like = [state[self._bundle.first_value + loop.states.index(slot)] for slot in self._kept]
        last, joined = run_steps(
            lambda step, state: step < counted.step_count if counted else tf.reduce_any(state[-1]),
            self._step,
            state,
            dtypes,
            dict(enumerate(like, len(loop.writes) + len(self._indexed))),
        )
        rows.indexes_values = True
        pieces = iter(joined)
        items, indices, finals = (
            {slot: next(pieces)[0] for slot in slots}
            for slots in (loop.writes, self._indexed, self._kept)
        )
        outputs: list[Lifted | None] = [None] * len(call.inputs)
        trips: tf.Tensor = self._trips
        if self._kept or not counted:
            ids, counts = next(pieces)
            places = inverse_permutation(tf.concat([ids, last[len(self._bundle.tensors) - 1]], 0))
            # A row is among the ended ones of the first step that it does not take.
            steps = row_ids(splits_from_lengths(counts), rows.count)
            trips = tf.gather(steps, places) if trips is None else trips
            for slot, ended in finals.items():
                place = loop.states.index(slot)
                tensor, first = (
                    tf.concat([ended, last[self._bundle.first_value + place]], 0),
                    self._first[place],
                )
                partition = first.partition if isinstance(first, Flat) else None
                tensor = in_row_order(tensor, places, partition)
                outputs[slot] = (
                    first.with_tensor(tensor) if isinstance(first, Flat) else PerRow(tensor)
                )
        entry_rows = counted.entry_rows if counted else next(pieces)[0]
        for slot, write in loop.writes.items():
            where = indices[slot] if slot in indices else self._places(write.inputs[1])
            grows = write.attr("resize_if_index_out_of_bounds", False)
            before = as_list(rows, call.inputs[slot])
            outputs[slot] = written(before, Writes(entry_rows, where, items[slot]), grows)
        for slot, stride in loop.counters.items():
            count = self._start(slot) + trips * stride
            outputs[slot] = PerRow(tf.cast(count, call.node.outputs[slot].dtype))
        for slot in loop.captures:
            outputs[slot] = call.inputs[slot]
        return outputs


def _reads_one_item(node: Node) -> bool:
    """Whether it is `items[index]`, along the first axis."""
    if node.op == "GatherV2":
        axis = constant_of(node.inputs[2])
        is_scalar = shape_of(node.inputs[1]).rank == 0
        return is_scalar and axis is not None and not axis and not node.attr("batch_dims")
    if node.op == "StridedSlice":
        masks = [node.attr(f"{mask}_mask") for mask in ("shrink_axis", "ellipsis", "new_axis")]
        return masks == [1, 0, 0] and shape_of(node.inputs[1]) == [1]
    return node.op == "TensorListGetItem"


def _like_before(rows: Rows, after: Dense, before: Lifted) -> Varying:
    state = varying(rows, after)
    if isinstance(before, Flat) and isinstance(state, Flat):
        is_steady = state.axis == before.axis and state.partition.equals(before.partition)
    else:
        is_steady = type(state) is type(before)
    if not is_steady or state.tensor.shape[1:] != before.tensor.shape[1:]:  # type: ignore[union-attr]
        raise Declined("the shape of its state may change from step to step")
    return state


def _loop(call: Call) -> Result:
    if not call.rows.policy.detour:
        raise Declined("a loop whose sizes change from step to step would not compile")
    return _InnerLoop(call).outputs()


RULES: dict[str, LiftingRule] = for_ops(LOOPS, _loop)
