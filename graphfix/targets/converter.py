"""The targets `tflite` and `onnx`: what a converter takes, and its runtime computes rightly.

`python -m tools.converters` writes the lists, by converting and running a sample of each op.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphfix.analysis.constants import constant_of
from graphfix.analysis.shapes import shape_of
from graphfix.ir import ops
from graphfix.ir.functions import CALLS, CONDS, LOOPS
from graphfix.ir.graph import Node, Value
from graphfix.targets.quirks import CUDA, Quirk
from graphfix.targets.target import Fallback, Obstacle, Target, is_numeric

_LISTS = Path(__file__).with_name("converters")

# On a node: no operand is empty, no id is negative, and no segment is empty.
GUARDED = "_graphfix_guarded"
# The code for an op that converts, and then goes wrong for rare input only.
FAULT = "kernel-fault"
# The code for an op that the converter has a handler for, which no sample has tried.
UNTRIED = "untried-op"

# A converter inlines calls, freezes variables, drops checks and turns a loop's lists into tensors.
_CONSUMED = CALLS | CONDS | LOOPS
_CONSUMED |= frozenset(
    """Assert Const Identity IdentityN NoOp Placeholder PlaceholderWithDefault ReadVariableOp
    TensorListFromTensor TensorListGetItem TensorListLength TensorListSetItem TensorListStack
    VarHandleOp VariableV2""".split()
)
_ONCE_FROZEN = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd"}

_FAULTS = {
    "empty": "tensors with no elements",
    "extreme": "infinite or very large values",
}


def _rank(node: Node, slot: int) -> int | None:
    rank: int | None = shape_of(node.inputs[slot]).rank
    return rank


def _may_be_negative(sizes: Value) -> bool:
    known = constant_of(sizes)
    return known is None or bool((known < 0).any())


# Whether a node may be of the form that a sample has under this name.
_FORMS: dict[str, Callable[[Node], bool]] = {
    "a vector of conditions": lambda node: _rank(node, 0) == 1 and _rank(node, 1) != 1,
    "a matrix of ids": lambda node: _rank(node, 1) != 1,
    "a new axis": lambda node: bool(node.attr("new_axis_mask")),
    "a size that may be -1": lambda node: _may_be_negative(node.inputs[2]),
    "an ellipsis": lambda node: bool(node.attr("ellipsis_mask")),
    "batch axes": lambda node: bool(node.attr("batch_dims")),
    "empty segments": lambda node: not node.has_attr(GUARDED),
    "exclusive or reverse": lambda node: node.attr("exclusive") or node.attr("reverse"),
    "items of open size": lambda node: _may_be_negative(node.inputs[0]),
    "negative ids": lambda node: not node.has_attr(GUARDED),
}


def converter_names() -> list[str]:
    return sorted((path.stem for path in _LISTS.glob("*.json")), reverse=True)


@cache
def _op_list(name: str) -> dict[str, Any]:
    data: dict[str, Any] = json.loads((_LISTS / f"{name}.json").read_text())
    return data


class ConverterTarget(Target):
    """A runtime with no host behind it, so a node that it lacks fails the whole conversion."""

    fallback = Fallback.REFUSAL

    def __init__(self, name: str) -> None:
        super().__init__(name, name)
        self.quirks = {Quirk.IGNORES_NAN: CUDA[Quirk.IGNORES_NAN]}
        listed = _op_list(name)
        self.made_with = ", ".join(" ".join(item) for item in listed["made_with"].items())
        self._ops: dict[str, Any] = listed["ops"]
        self._untried = frozenset(listed["untried"])

    def obstacle(self, node: Node) -> Obstacle | None:
        found = super().obstacle(node)
        proto = _frozen(node.proto)
        if found is not None or proto.op in _CONSUMED or proto.op not in self._ops:
            return found
        entry = self._ops[proto.op]
        for form in entry.get("bad_forms", ()):
            if _FORMS[form](node):
                reason = f"{self.name} refuses {node.op} with {form}, or gets it wrong"
                return Obstacle("no-kernel", reason, crashes=True)
        shapes = [shape_of(value) for value in (*node.inputs, *node.outputs)]
        rank = max(shape.rank or 0 for shape in shapes)
        if rank > entry.get("max_rank", rank):
            reason = f"{self.name} has {node.op} for at most {entry['max_rank']} axes, not {rank}"
            return Obstacle("no-kernel", reason, crashes=True)
        faults = set(self._kernel(proto)["faults"])
        if node.has_attr(GUARDED) or all(shape.num_elements() for shape in shapes):
            faults.discard("empty")
        if faults:
            inputs = " and for ".join(_FAULTS[fault] for fault in sorted(faults))
            return Obstacle(FAULT, f"on {self.name}, {node.op} fails or differs for {inputs}")
        return None

    def kernel_obstacle(self, proto: ops.NodeDef) -> Obstacle | None:
        proto = _frozen(proto)
        if proto.op in _CONSUMED or self._kernel(proto):
            return None
        if proto.op in self._untried:
            reason = f"{self.name} has a handler for {proto.op}, which graphfix has not tried"
            return Obstacle(UNTRIED, reason, numeric=is_numeric(proto))
        if proto.op not in self._ops:
            reason = f"{proto.op} is not among the ops that are known to convert to {self.name}"
            return Obstacle("no-kernel", reason, True, is_numeric(proto))
        kernels = self._ops[proto.op]["kernels"]
        names = kernels[0]["allow"] if kernels else ()
        types = ", ".join(f"{name}={_dtype(proto, name)}" for name in names)
        reason = f"{self.name} has no working {proto.op}{types and ' for '}{types}"
        return Obstacle("no-kernel", reason, True, is_numeric(proto))

    def runs(self, op: str, **attrs: Any) -> bool:
        # Rules ask this to choose a type to count in, and would turn to float64, which a converter
        # may lack altogether. Other rules build these ops for int64.
        is_built = op.startswith("UnsortedSegment") and attrs.get("T") == tf.int64
        return is_built or super().runs(op, **attrs)

    def _kernel(self, proto: ops.NodeDef) -> dict[str, Any]:
        """The entry for the node's types, or an empty one."""
        for kernel in self._ops.get(proto.op, {}).get("kernels", ()):
            if all(
                _dtype(proto, name) in (None, *kernel["allow"][name]) for name in kernel["allow"]
            ):
                return dict(kernel)
        return {}


def _dtype(proto: ops.NodeDef, name: str) -> str | None:
    attr = ops.find_attr(proto, name)
    return None if attr is None else str(tf.as_dtype(attr.type).name)


def _frozen(proto: ops.NodeDef) -> ops.NodeDef:
    """What a gather from a variable is, once the variable is a constant."""
    if proto.op not in _ONCE_FROZEN:
        return proto
    attrs = {"Tparams" if name == "dtype" else name: attr for name, attr in proto.attr.items()}
    return ops.NodeDef(op=_ONCE_FROZEN[proto.op], attr=attrs)
