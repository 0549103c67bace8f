"""Mends a step that differentiates a compiled function with a loop in it.

The loop's gradient reads TensorLists that the forward call returns, and no list can leave XLA.
"""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Action, Context, Node, Pass, Severity, Stage
from graphfix.ext.analysis import live_nodes
from graphfix.ext.ir import CALLS

from .outline import set_compiled

_MESSAGE = "a TensorList cannot pass into or out of this compiled function, so it runs without XLA"


class CompiledLists(Pass):
    """Runs without XLA a `jit_compile=True` function whose TensorLists would have to leave it."""

    name = "compiled_lists"
    stage = Stage.PLACE
    order = 10

    def run(self, context: Context) -> None:
        if context.target.compiles:
            return  # Its regions are drawn around the lists.
        for graph in context.uncompiled_functions():
            for call in filter(_passes_a_list, live_nodes(graph)):
                advice = 'optimize the calling step with target="xla", which compiles its parts'
                context.record(
                    call, "tensor-list", Severity.CRASH, Action.REWRITTEN, _MESSAGE, advice=advice
                )
                set_compiled(call.callee("f"), False)


def _passes_a_list(node: Node) -> bool:
    is_compiled = node.op in CALLS and node.callee("f").is_compiled
    return is_compiled and any(v.dtype == tf.variant for v in (*node.inputs, *node.outputs))
