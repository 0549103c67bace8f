"""A Rule replaces one node by TensorFlow code."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from graphfix.analysis.shapes import shapes_of
from graphfix.errors import Declined
from graphfix.ir.graph import Node
from graphfix.targets.target import Target


class Match:
    """What a rule may know of its node. Nodes that agree in all of it share one trace."""

    def __init__(self, node: Node, target: Target, validate: bool) -> None:
        self._node = node
        self.op = node.op
        self.target = target
        self.validate = validate

    def attr(self, name: str, *default: Any) -> Any:
        """The attribute as a Python value: str, int, float, bool, DType, TensorShape or a list."""
        return self._node.attr(name, *default)

    @property
    def output_shapes(self) -> list[tf.TensorShape]:
        """What is known of the shapes of the node's outputs."""
        return shapes_of(self._node)

    def decline(self, reason: str) -> NoReturn:
        raise Declined(reason)


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    ops: tuple[str, ...]
    function: Callable[..., Any]
    always: bool = False
    limits: str = ""
    for_converters: bool = False  # It builds from the few ops that a converter has.

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]


def rule(
    *ops: str, name: str | None = None, always: bool = False, limits: str = ""
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a Rule of `function(node: Match, *inputs) -> outputs`, written in TensorFlow.

    The rule runs on nodes that the target cannot run. With `always` it runs on the others too,
    which is right only if it is faster. `limits` says in a phrase what it declines.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise TypeError('rule takes the names of ops, as in @rule("SegmentSum")')
    return lambda function: Rule(name or function.__name__, ops, function, always, limits)
