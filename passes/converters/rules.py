"""What the rules for converters share."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix.ext import Match, Rule, rule


def converter_rule(*ops: str, limits: str = "") -> Callable[[Callable[..., Any]], Rule]:
    """A rule that no device needs, or that would be slower there than the host."""
    make = rule(*ops, limits=limits)
    return lambda function: dataclasses.replace(make(function), for_converters=True)


def rank_of(node: Match, tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        node.decline("the rank of an input is not known")
    return int(tensor.shape.rank)


def constant(node: Match, tensor: tf.Tensor, what: str) -> Any:
    known = tf.get_static_value(tensor)
    if known is None:
        node.decline(f"{what} is not a constant")
    return known


def sizes_of(node: Match, tensor: tf.Tensor) -> list[Any]:
    """An int for each size that is known, and a scalar for the others."""
    shape, axes = tf.shape(tensor), range(rank_of(node, tensor))
    return [shape[axis] if tensor.shape[axis] is None else tensor.shape[axis] for axis in axes]


def again(node: Match, inputs: Sequence[Any], **changed: Any) -> Any:
    """The node's op on other inputs, with some attributes changed."""
    op = getattr(tf.raw_ops, node.op)
    names = [name for name in inspect.signature(op).parameters if name != "name"]
    attrs = {name: changed.get(name, node.attr(name)) for name in names[len(inputs) :]}
    return op(**dict(zip(names, inputs, strict=False)), **attrs)
