"""Lists whose items have a size that only the loop knows, such as the batch of a recurrence."""

from __future__ import annotations

from functools import partial

import tensorflow as tf

from graphfix.ext import Action, Context, Declined, Node, Pass, Severity, Stage, Value, replace
from graphfix.ext.analysis import callers
from graphfix.ext.ir import LOOPS, RESULT
from graphfix.ext.sizes import shape_of


class SizeLists(Pass):
    """For a converter that needs a list's sizes ahead: takes them from the first item written.

    The list starts as a tensor with 0 for each open size, and the first write widens it.
    """

    name = "size_lists"
    stage = Stage.LEGALISE
    order = 60

    def run(self, context: Context) -> None:
        for node in context.nodes("TensorListReserve") if context.target.converts else ():
            obstacle = context.obstacle(node)
            if obstacle is None:
                continue
            with context.attempt(node) as attempt:
                loop, write = _only_write(node)
                context.record(
                    node, obstacle.code, Severity.CRASH, Action.REWRITTEN, obstacle.reason
                )
                _rebuild(context, node, loop, write)
            if attempt.failure is not None:
                reason = f"{self.name} declined: {attempt.failure}"
                context.declines.setdefault(node, []).append(reason)


def _uses(value: Value) -> list[tuple[Node, int]]:
    """Its readers, behind any identities."""
    found = []
    for user, slot in value.uses:
        found += _uses(user.output) if user.op == "Identity" else [(user, slot)]
    return found


def _only_use(value: Value, *ops: str) -> tuple[Node, int]:
    uses = _uses(value)
    if len(uses) != 1 or uses[0][0].op not in ops:
        raise Declined("it takes a list that one loop writes, and that is then only stacked")
    return uses[0]


def _only_write(reserve: Node) -> tuple[Node, Node]:
    """Stacking proves that the items have one shape. Any other reader could see them differ."""
    loop, slot = _only_use(reserve.output, *LOOPS)
    body = loop.callee("body")
    write, _ = _only_use(body.args[slot].output, "TensorListSetItem")
    result, _ = _only_use(write.output, RESULT)
    readers = {user.op for user, _ in _uses(loop.outputs[slot])}
    if (
        result is not body.results[slot]
        or loop.callee("cond").args[slot].uses
        or readers - {"TensorListStack"}
        or write.attr("resize_if_index_out_of_bounds", False)
    ):
        raise Declined("the list grows, or is read in another way than by stacking it")
    if len(callers(reserve.graph.module)[body]) > 1:
        raise Declined("several loops share the body")
    return loop, write


def _rebuild(context: Context, reserve: Node, loop: Node, write: Node) -> None:
    item = shape_of(write.inputs[2])
    if item.rank is None:
        raise Declined("the rank of its items is not known")
    tensors = (v for v in loop.inputs if v.dtype not in (tf.variant, tf.resource, tf.string))
    varying = next((v for v in tensors if not shape_of(v).is_fully_defined()), reserve.inputs[1])
    start = partial(_start, write.inputs[2].dtype, item.as_list())
    replace(reserve, context.build(start, [*reserve.inputs, varying], like=reserve).outputs)
    written = partial(_written, item.as_list())
    replace(write, context.build(written, write.inputs, like=write).outputs)


def _as_list(tensor: tf.Tensor, item: list[int | None]) -> tf.Tensor:
    shape = tf.constant([-1 if size is None else size for size in item], tf.int32)
    return tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=shape)


def _start(
    dtype: tf.DType, item: list[int | None], shape: tf.Tensor, count: tf.Tensor, varying: tf.Tensor
) -> tf.Tensor:
    stated = tf.cast(tf.broadcast_to(shape, [len(item)]), tf.int32)
    # A zero that the converter cannot fold, or it would fix the list's type to that size.
    nothing = tf.minimum(tf.minimum(count, tf.size(varying)), 0)
    sizes = [tf.maximum(stated[i], nothing) if n is None else n for i, n in enumerate(item)]
    return _as_list(tf.zeros([count + nothing, *sizes], dtype), item)


def _written(
    item: list[int | None], items: tf.Tensor, index: tf.Tensor, value: tf.Tensor
) -> tf.Tensor:
    shape = tf.constant([-1 if size is None else size for size in item], tf.int32)
    held = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=shape, element_dtype=value.dtype
    )
    wanted = tf.concat([tf.shape(held)[:1], tf.shape(value)], 0)
    # Only a list with nothing in it grows. For any other, an item of a new size fails.
    missing = tf.reduce_prod(wanted) * tf.cast(tf.size(held) == 0, tf.int32)
    flat = tf.concat([tf.reshape(held, [-1]), tf.zeros([missing], value.dtype)], 0)
    # Not by slices: TFLite's default delegate takes `held[:0]` for all of it.
    is_written = tf.reshape(tf.range(wanted[0]) == index, [-1, *[1] * len(item)])
    return _as_list(tf.where(is_written, tf.expand_dims(value, 0), tf.reshape(flat, wanted)), item)
