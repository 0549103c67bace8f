"""What the user can do about the op that keeps a loop."""

from __future__ import annotations

from graphfix.ext import Declined, Node
from graphfix.ext.gradients import has_custom_gradient
from graphfix.ext.ir import LOOPS

from ..common.seeds import is_seeded
from .interpreter import Blocked
from .recognise import Differentiated


def way_out(declined: Declined | None) -> str | None:
    if isinstance(declined, Differentiated):
        return "trace the step under graphfix.optimize, which vectorises it before the tape sees it"
    return _for_op(declined.node) if isinstance(declined, Blocked) else None


def _for_op(node: Node) -> str:
    if has_custom_gradient(node) and node.graph.module.producer is not None:
        return "put graphfix.optimize on the function before saving it"
    if has_custom_gradient(node):
        return "pass the custom gradient all that it reads as arguments, or use tf.stop_gradient"
    if node.op in LOOPS:
        return "give the inner loop a state of one shape, and read no TensorArray that it writes"
    if node.op.startswith("Stateless") or is_seeded(node):
        return "draw the random numbers before the map, and pass them in with the rows"
    if node.op.startswith(("Assign", "ResourceScatter")):
        return "return each row's update from the body, and apply their sum after the map"
    if node.op == "PrintV2":
        return "return what it prints from the body, and print that after the map"
    if "PyFunc" in node.op:
        return "call the Python function once, on the whole batch, or write it in TensorFlow ops"
    return f"compute {node.op} before or after the map, with an op that takes a batch"
