"""Float ops that are a short formula in others."""

from __future__ import annotations

import math
from collections.abc import Callable

import tensorflow as tf

from graphfix.ext import Match

from .integers import take_along_last
from .rules import converter_rule


def _unless_zero(test: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(test == 0, tf.zeros([], value.dtype), value)


def _where_positive(x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 0, value, tf.zeros([], value.dtype))


def _log1p(x: tf.Tensor) -> tf.Tensor:
    whole = tf.maximum(1 + x, -1)  # The maximum keeps optimisers from regrouping the sum.
    lost = tf.stop_gradient((x - (whole - 1)) / whole)  # What the sum rounded off.
    return tf.math.log(whole) + tf.where(tf.abs(x) < 0.5, lost, tf.zeros([], x.dtype))


_FORMULAS: dict[str, Callable[..., tf.Tensor]] = {
    "AddN": lambda terms: sum(terms[1:], terms[0]),
    "ClipByValue": lambda x, low, high: tf.maximum(tf.minimum(x, high), low),
    "IsInf": lambda x: tf.abs(x) > x.dtype.max,  # TFLite makes an infinite constant finite.
    "L2Loss": lambda x: tf.reduce_sum(tf.square(x)) / 2,
    "Log1p": _log1p,
    "MulNoNan": lambda x, y: _unless_zero(y, x * y),
    "ReluGrad": lambda gradient, x: _where_positive(x, gradient),
    "RsqrtGrad": lambda y, gradient: -0.5 * gradient * y * y * y,
    "SigmoidGrad": lambda y, gradient: gradient * y * (1 - y),
    "SqrtGrad": lambda y, gradient: 0.5 * gradient / y,
    "TanhGrad": lambda y, gradient: gradient * (1 - y * y),
}


@converter_rule(*_FORMULAS, limits="real numbers only")
def by_formula(node: Match, *inputs: tf.Tensor) -> tf.Tensor:
    """Spells the op out."""
    if tf.nest.flatten(inputs)[0].dtype not in (tf.float32, tf.float64, tf.int32, tf.int64):
        node.decline("it takes real numbers of 32 or 64 bits")
    return _FORMULAS[node.op](*inputs)


@converter_rule("PreventGradient")
def identity_without_gradient(node: Match, x: tf.Tensor) -> tf.Tensor:
    """An identity whose gradient still raises, since none is registered under its name."""
    with x.graph.gradient_override_map({"Identity": "GraphfixPreventedGradient"}):
        return tf.identity(x)


@converter_rule("BiasAdd", "BiasAddGrad", limits="channels last")
def bias_by_broadcast(node: Match, x: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """Adds the bias, or sums over all other axes."""
    if node.attr("data_format") != "NHWC" or x.shape.rank is None:
        node.decline("the channels are not known to be the last axis")
    return tf.reduce_sum(x, list(range(x.shape.rank - 1))) if bias is None else x + bias


@converter_rule("SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy_by_gather(
    node: Match, logits: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Picks each label's log-probability. A label that is out of range gives NaN, as on a GPU."""
    logits, labels = tf.ensure_shape(logits, [None, None]), tf.expand_dims(labels, 1)
    classes = tf.shape(logits, labels.dtype)[1]
    inside = tf.minimum(tf.maximum(labels, 0), classes - 1)
    poison = tf.where(inside == labels, tf.zeros([], logits.dtype), math.nan)
    logs = tf.nn.log_softmax(logits)
    loss = poison - take_along_last(node, logs, tf.cast(inside, tf.int32))
    return loss[:, 0], tf.exp(logs) - tf.cast(tf.range(classes) == labels, logits.dtype) + poison
