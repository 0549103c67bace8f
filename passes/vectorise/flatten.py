"""The TensorFlow code that stands in for a whole map."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix.ext import Context, Declined, Node, Value, require
from graphfix.ext.analysis import live_nodes, topological
from graphfix.ext.ops import facts
from graphfix.ext.sizes import constant_of, variable_spec

from ..common.gradients import dense_gradient, is_differentiable, tie
from ..common.partitions import with_rank
from . import boundary
from .counters import as_counter
from .interpreter import run_nodes
from .lifting.guards import blank, guarded
from .lifting.partition import Policy, Rows
from .lifting.values import Encoded, Lifted, Same, Sizes, materialised
from .long_rows import refuse_long_rows
from .recognise import MapLoop, through_identities
from .totals import is_summed_product, sum_over_rows

_READS_WITH_DENSE_GRADIENT = ("ReadVariableOp", "ResourceGatherNd")

_Results = tuple[dict[int, list[tf.Tensor]], list[tf.Tensor]]  # Each list's parts, and each sum.


class FlatMap:
    """`inputs` are the values that `code` takes. It returns the loop's outputs at `slots`."""

    def __init__(self, context: Context, loop: MapLoop, policy: Policy) -> None:
        self._context = context
        self._loop, node = loop, loop.node
        self.policy = policy
        # A list that the body never reads still gets zeros for a gradient.
        made = [s for s in loop.captures if _maker(node.inputs[s]).op == "TensorListFromTensor"]
        self._sources = {s: _list_source(node.inputs[s]) for s in (*made, *loop.reads.values())}
        self._reserved = {slot: _reservation(node.inputs[slot]) for slot in loop.writes}
        self._captures = [slot for slot in loop.captures if slot not in self._sources]
        counters = {
            slot: as_counter(node.callee("body").args[slot].output) for slot in self._captures
        }
        self._counters = {slot: counter for slot, counter in counters.items() if counter}
        values = [
            *(v for v in loop.limits if isinstance(v, Value) and v.node.graph is node.graph),
            *(node.inputs[slot] for slot in (*self._captures, *loop.totals)),
            *(value for _, parts in self._sources.values() for value in parts),
            *(value for reserve in self._reserved.values() for value in reserve.inputs),
        ]
        self.inputs = list(dict.fromkeys(values))
        self.slots = [*loop.counters, *loop.writes, *loop.totals]

    @property
    def has_variants(self) -> bool:
        kinds = [kind for kind, _ in self._sources.values()]
        written = [write.attr("element_dtype") for write in self._loop.writes.values()]
        return tf.variant in written or any(kind != "dense" for kind in kinds)

    def code(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        loop, body = self._loop, self._loop.node.callee("body")
        given = self._given(tensors)
        count = self._row_count(given)
        kinds: dict[int, str] = {}

        def on_rows(capture: Callable[[tf.Tensor], tf.Tensor]) -> _Results:
            inputs = list(map(capture, tensors))
            results = self._on_rows(capture(count), self._given(inputs), kinds)
            return _finished(results, inputs)  # type: ignore[no-any-return]

        def on_none(results: _Results) -> _Results:
            written = {s: boundary.no_rows(kinds[s], own, count) for s, own in results[0].items()}
            return written, list(map(blank, results[1]))

        if body in self.policy.guards:
            written, sums = guarded(count, on_rows, on_none)
        else:
            written, sums = self._on_rows(count, given, kinds)
        totals = [given[loop.node.inputs[s]] + t for s, t in zip(loop.totals, sums, strict=True)]
        for slot, parts in written.items():
            self._fit_to_list(count, slot, kinds[slot], parts, given)
        written, totals = _finished([written, totals], tensors)
        lists = [
            boundary.as_list(
                kinds[slot],
                written[slot],
                _splits_dtype(write),
                given[self._reserved[slot].inputs[0]],
            )
            for slot, write in loop.writes.items()
        ]
        counts = [tf.cast(count, body.args[slot].output.dtype) for slot in loop.counters]
        return [*counts, *lists, *totals]

    def _given(self, tensors: Sequence[tf.Tensor]) -> dict[Value, tf.Tensor]:
        """The loop's gradients for its inputs were dense, whatever the body did with them."""
        return dict(zip(self.inputs, map(dense_gradient, tensors), strict=True))

    def _on_rows(
        self, count: tf.Tensor, given: dict[Value, tf.Tensor], kinds: dict[int, str]
    ) -> _Results:
        """Runs the body, and notes in `kinds` what kind of tensor each written list makes."""
        loop, body = self._loop, self._loop.node.callee("body")
        rows = Rows(count, body, self.policy)
        values: dict[Value, Lifted] = {}
        for index in (*(body.args[slot].output for slot in loop.counters), *loop.list_lengths):
            values[index] = Sizes([rows.counter], index.dtype, is_scalar=True)
        for slot in self._captures:
            values[body.args[slot].output] = Same(given[loop.node.inputs[slot]])
        for slot, counter in self._counters.items():
            values |= counter.advance(given[loop.node.inputs[slot]], count)
        items = {
            slot: _rows_of(rows, kind, [given[v] for v in parts])
            for slot, (kind, parts) in self._sources.items()
        }
        values.update({read.output: items[slot] for read, slot in loop.reads.items()})
        run_nodes(self._row_work(), rows, values)
        for value, handle in given.items():
            _read_if_unread(value, handle)
        self._refuse_unprofitable(rows)

        written = {}
        for slot, write in loop.writes.items():
            kinds[slot], written[slot] = _batched(
                rows, values[write.inputs[2]], self._reserved[slot]
            )
        sums = [sum_over_rows(rows, add, term, values) for add, term in loop.totals.values()]
        for check in rows.last_checks:
            check()
        return written, sums

    def _row_count(self, given: dict[Value, tf.Tensor]) -> tf.Tensor:
        loop, cond = self._loop, self._loop.node.callee("cond")
        values: dict[Value, Lifted] = {v: Same(tensor) for v, tensor in given.items()}
        values |= {
            cond.args[slot].output: values[loop.node.inputs[slot]] for slot in self._captures
        }
        once = Rows(tf.constant(1))
        inside = [v.node for v in loop.limits if isinstance(v, Value) and v.node.graph is cond]
        run_nodes(topological(inside), once, values)
        limits = [
            materialised(once, values[limit]).tensor if isinstance(limit, Value) else limit
            for limit in dict.fromkeys(loop.limits)
        ]
        count = functools.reduce(tf.minimum, [tf.cast(limit, tf.int32) for limit in limits])
        return tf.maximum(with_rank(count, 0), 0)

    def _row_work(self) -> list[Node]:
        """The body without the nodes that move rows in and out, and the identities around them."""
        loop, body = self._loop, self._loop.node.callee("body")
        carriers = {*loop.writes.values(), *(add for add, _ in loop.totals.values())}
        carriers |= {length.node for length in loop.list_lengths}
        carriers |= {body.args[slot] for slot in (*self._sources, *loop.writes, *loop.totals)}
        done = {*loop.reads, *(n for c in self._counters.values() for n in (*c.reads, *c.updates))}
        done |= {term.node for add, term in loop.totals.values() if is_summed_product(add, term)}
        return [
            node
            for node in live_nodes(body)
            if node not in done and not (node.outputs and _maker(node.output) in carriers)
        ]

    def _refuse_unprofitable(self, rows: Rows) -> None:
        if not self._sources and not rows.reads_own_rows and not self.has_variants:
            raise Declined("it does not walk over the rows of any tensor")
        if self._loop.totals and not rows.reads_ragged_rows:
            raise Declined("it adds up dense parts one at a time, which keeps its memory low")
        if rows.reads_ragged_rows and rows.indexes_values:
            refuse_long_rows(self._context, self._loop.node.callee("body"))

    def _fit_to_list(
        self,
        count: tf.Tensor,
        slot: int,
        kind: str,
        parts: list[tf.Tensor],
        given: dict[Value, tf.Tensor],
    ) -> None:
        """A list that was reserved longer than the loop runs has zeros for the rest."""
        size, limits = self._reserved[slot].inputs[1], self._loop.limits
        known = constant_of(size)
        if all(
            limit == size or (known is not None and _known_limit(limit) == int(known))
            for limit in limits
        ):
            return
        spare = given[size] - count
        if not self._loop.writes[slot].attr("resize_if_index_out_of_bounds", False):
            require(spare >= 0, "a loop writes past the end of its TensorArray")
        if kind != "dense":
            require(spare <= 0, "a loop leaves a part of its ragged or sparse result unwritten")
        elif known is None or int(known) > 0:
            paddings = [[0, tf.maximum(spare, 0)], *[[0, 0]] * (parts[0].shape.rank - 1)]
            padded = tf.pad(parts[0], paddings, constant_values=tf.zeros([], parts[0].dtype))
            parts[0] = tf.ensure_shape(padded, [None, *parts[0].shape[1:]])


def _maker(value: Value) -> Node:
    return through_identities(value).node


def _known_limit(limit: Value | int) -> int | None:
    known = constant_of(limit) if isinstance(limit, Value) else limit
    return None if known is None else int(known)


def _list_source(value: Value) -> tuple[str, Sequence[Value]]:
    """What kind of tensor a list was made from, and that tensor's components."""
    maker = _maker(value)
    if maker.op != "TensorListFromTensor":
        raise Declined("it reads a list whose making cannot be seen")
    if maker.inputs[0].dtype != tf.variant:
        return "dense", maker.inputs[:1]
    encoder = _maker(maker.inputs[0])
    if encoder.op == "RaggedTensorToVariant" and encoder.attr("batched_input"):
        return "ragged", encoder.inputs
    if encoder.op == "SerializeManySparse":
        return "sparse", encoder.inputs
    raise Declined("it reads variants whose contents are not known")


def _reservation(value: Value) -> Node:
    reserve = _maker(value)
    if reserve.op != "TensorListReserve":
        raise Declined("it writes to a list that may already hold something")
    return reserve


def _rows_of(rows: Rows, kind: str, parts: list[tf.Tensor]) -> Lifted:
    if kind == "ragged":
        return boundary.ragged_rows(rows, parts[:-1], parts[-1])
    return (
        boundary.sparse_rows(rows, *parts)
        if kind == "sparse"
        else boundary.dense_rows(rows, *parts)
    )


def _batched(rows: Rows, item: Lifted, reserve: Node) -> tuple[str, list[tf.Tensor]]:
    if not isinstance(item, Encoded):
        stated = constant_of(reserve.inputs[0])
        dims = stated.tolist() if stated is not None and stated.ndim else None
        return "dense", boundary.batched_dense(rows, materialised(rows, item), dims)
    batch = boundary.batched_ragged if item.kind == "ragged" else boundary.batched_sparse
    return item.kind, batch(rows, item.parts)


def _splits_dtype(write: Node) -> tf.DType:
    """A row with no splits of its own does not say. Its decoder takes either."""
    encoder = _maker(write.inputs[2])
    return encoder.attr("Tsplits", tf.int64)


def _read_if_unread(value: Value, handle: tf.Tensor) -> None:
    """The loop gave zeros even to a variable whose shape alone it used."""
    held = variable_spec(value) if value.dtype == tf.resource else None
    is_read = any(op.type in _READS_WITH_DENSE_GRADIENT for op in handle.consumers())
    if held is not None and held.dtype.is_floating and not is_read:
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=held.dtype)


def _finished(results: Any, inputs: Sequence[tf.Tensor]) -> Any:
    """The results, after every check, and zero-filling the gradients that the loop did."""
    tensors = tf.nest.flatten(results)
    operations = tensors[0].graph.get_operations()
    floats = [index for index, tensor in enumerate(tensors) if is_differentiable(tensor)]
    if floats:
        reached = _gradient_reaches([tensors[index] for index in floats])
        # A variable gets its zeros through what was read from it.
        reads = [op.outputs[0] for op in operations if op.type in _READS_WITH_DENSE_GRADIENT]
        sources = [t for t in (*inputs, *reads) if is_differentiable(t) and t.ref() not in reached]
        tied = tie([tensors[index] for index in floats], sources)
        for index, tensor in zip(floats, tied, strict=True):
            tensors[index] = tensor
    checks = [op for op in operations if op.type == "Assert"]
    with tf.control_dependencies(checks):
        gated = [tf.identity(tensor) for tensor in tensors] if checks else tensors
    return tf.nest.pack_sequence_as(results, gated)


def _gradient_reaches(outputs: list[tf.Tensor]) -> set[object]:
    seen, pending = {tensor.ref() for tensor in outputs}, list(outputs)
    while pending:
        op = pending.pop().op
        is_open = facts(op.type).has_gradient and op.type != "PadV2"  # Its filler gets none.
        is_open &= "_gradient_op_type" not in op.node_def.attr  # It may pass over any input.
        for tensor in op.inputs if is_open else ():
            if tensor.ref() not in seen and is_differentiable(tensor):
                seen.add(tensor.ref())
                pending.append(tensor)
    return seen
