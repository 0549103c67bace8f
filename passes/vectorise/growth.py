"""Tells when an op makes so much of a row that all rows' results should not be held at once."""

from __future__ import annotations

import math

from graphfix.ext import Declined, Node, Value
from graphfix.ext.ir import RESULT
from graphfix.ext.sizes import shape_of

from .lifting.call import Call, Result
from .lifting.values import Flat, Lifted, PerRow, Same, open_axes

_TYPICAL_SIZE = 64  # Stands for a size that is not static.
_GROWTH = 16
_LARGE_ITEM, _HUGE_ITEM = 1 << 12, 1 << 20  # Elements, for one row or one flat value.
_EXITS = (RESULT, "RaggedTensorToVariant", "TensorListSetItem")


class Grows(Declined):
    """The op has a flat form, but one that takes too much memory."""


def weight_of(value: Value) -> float:
    """A guess at the number of elements, for one row."""
    shape = shape_of(value)
    if shape.rank is None:
        return math.inf
    return math.prod(_TYPICAL_SIZE if size is None else size for size in shape)


def heavy_weight(node: Node, inputs: list[Lifted]) -> float:
    """The weight from which a value is far larger than what the row brought to this node."""
    own = (v for v, lifted in zip(node.inputs, inputs, strict=True) if not isinstance(lifted, Same))
    return _GROWTH * max(map(weight_of, own), default=1)


def refuse_growth(call: Call, result: Result) -> None:
    """People also use a loop to keep one large intermediate in memory at a time."""
    if not isinstance(result, (PerRow, Flat)) or call.rows.policy.is_block:
        return
    item, value = result.tensor.shape[1:].num_elements() or 0, call.node.output
    heavy = heavy_weight(call.node, call.inputs)
    can_slice = call.rows.policy.detour is not None and item >= _LARGE_ITEM
    if (
        item > _HUGE_ITEM
        or open_axes(result) > max(map(open_axes, call.inputs))
        or (can_slice and weight_of(value) >= heavy and not _is_returned(value, heavy))
    ):
        raise Grows("its result is large, or of unknown size, and all rows' would be held at once")


def _is_returned(value: Value, heavy: float) -> bool:
    """Whether something as large leaves the body, so that the loop held all rows' as well."""
    seen, pending = {value}, [value]
    while pending:
        for user in pending.pop().users:
            if user.op in _EXITS:
                return True
            large = [v for v in user.outputs if v not in seen and weight_of(v) >= heavy]
            seen.update(large)
            pending += large
    return False
