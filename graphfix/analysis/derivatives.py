"""Whose gradient a node has, and whether the node is itself part of a gradient."""

from __future__ import annotations

import re

from graphfix import _tf_private
from graphfix.analysis.provenance import is_imported, traced_frames, users_node
from graphfix.ir.functions import CALLS
from graphfix.ir.graph import Node

_AUTODIFF = re.compile(r"tensorflow[/\\]python[/\\]\w+[/\\](backprop|gradients_util|\w+_grad)\.py$")
# In a file, and for a function, the names that TensorFlow gives are the only record that it leaves.
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
_FUNCTION_ENDING = re.compile(r"(_rewritten)*(_grad_\d+)?(_rewritten)*$")
_GRADIENT_FUNCTION = re.compile(r"(true|false|branch\d+|body)_\d+(_rewritten)*_grad_\d+")


def has_custom_gradient(node: Node) -> bool:
    """Whether the node's gradient may be something other than its derivative.

    That of `tf.nn.silu`, and of `tf.tanh` in float64, is not. A file does not tell them apart.
    """
    name = node.attr("_gradient_op_type", "")
    if not name or node.op in CALLS:
        return False
    is_from_file = node.graph.module.producer is not None
    return is_from_file or not _tf_private.is_stock_derivative(name)


def is_gradient(node: Node) -> bool:
    """Whether TensorFlow made the node as it differentiated another."""
    if node.callees:
        return any(map(_GRADIENT_FUNCTION.search, node.callees))
    node = users_node(node)
    frames = traced_frames(node)
    if frames and not is_imported(frames):
        return any(_AUTODIFF.search(frame.file) for frame in frames)
    return bool(_GRADIENT_SCOPE.search(node.name))


def is_gradient_of(backward: Node, loop: Node) -> bool:
    """For two loops."""
    stems = {_FUNCTION_ENDING.sub("", node.attr("body")) for node in (backward, loop)}
    return backward is not loop and is_gradient(backward) and len(stems) == 1
