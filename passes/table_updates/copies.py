"""Once a variable has been gathered from or scattered to, each access to all of it copies it first.

Keras 3's Embedding reads its table whole, so after a sparse update every lookup makes such a copy.
`DisableCopyOnRead` ends that state, until the next gather or scatter.
"""

from __future__ import annotations

from graphfix.ext import Action, Context, Graph, Node, Pass, Severity, Stage, Value
from graphfix.ext.analysis import live_nodes

from ..common.choice import SETTLED
from ..sparse_gradients.building import require_runnable
from ..sparse_gradients.variables import SPARSE_ACCESSES
from .sweeps import handle_of, table_spec

_LEAST_ELEMENTS = 1 << 16
_WHOLE_ACCESSES = ("AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp", "ResourceApply")
_RELEASE = "DisableCopyOnRead"


class TableCopies(Pass):
    """Keeps TensorFlow from copying a large variable that is accessed both whole and by rows."""

    name = "table_copies"
    stage = Stage.SPEED_UP
    order = 70

    def run(self, context: Context) -> None:
        for graph in context.uncompiled_functions():
            for handle, accesses in _accesses(graph).items():
                # The new op suits neither XLA nor `vectorized_map`, which may call a mere reader.
                writes = any(node.has_effect for node in accesses)
                if writes and any(node.op.startswith(SPARSE_ACCESSES) for node in accesses):
                    with context.attempt(accesses[0]):
                        _release(context, handle, accesses)


def _accesses(graph: Graph) -> dict[Value, list[Node]]:
    found: dict[Value, list[Node]] = {}
    for node in live_nodes(graph):
        if node.op.startswith((*SPARSE_ACCESSES, *_WHOLE_ACCESSES)) and not node.has_attr(SETTLED):
            spec = table_spec(handle_of(node))
            if spec is not None and spec.shape.num_elements() >= _LEAST_ELEMENTS:
                found.setdefault(handle_of(node), []).append(node)
    return found


def _release(context: Context, handle: Value, accesses: list[Node]) -> None:
    whole = [node for node in accesses if node.op.startswith(_WHOLE_ACCESSES)]
    whole = [node for node in whole if all(other.op != _RELEASE for other in node.controls)]
    for node in whole:
        graph = node.graph
        release = graph.add(
            _RELEASE, f"{node.name}/release", [handle], node.controls, {}, node.device
        )
        release.origin = node
        graph.add_controls(node, [release])
        require_runnable(context, [release])
        message = "this variable is also accessed by rows, so TensorFlow copies all of it here"
        context.record(node, "table-copy", Severity.SLOW, Action.REWRITTEN, message, cause=handle)
