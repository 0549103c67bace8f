"""A custom gradient in a map's body still sees one row at a time, though no loop is left."""

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from tests.support.compare import assert_same, with_gradients
from tests.support.loops import (
    LENGTHS,
    WIDTH,
    assert_vectorised,
    has_loop,
    mapped,
    ragged,
    ragged_spec,
)

SIGNATURE = [ragged_spec(WIDTH)]
BATCHES = [[ragged(lengths, WIDTH)] for lengths in LENGTHS]


@tf.custom_gradient
def clipped(x):
    return tf.round(x), lambda upstream: tf.clip_by_norm(upstream, 0.5)


@tf.custom_gradient
def scaled(x, factor, power):
    """Two results, an integer argument, and a closure over what it computed on the way."""
    total = tf.reduce_sum(tf.square(x)) + 1

    def gradient(first, second):
        return tf.cumsum(first) / total, tf.sign(tf.reduce_sum(first, 0)) * second, None

    return (x * factor, total * tf.cast(power, total.dtype)), gradient


@pytest.fixture
def weight():
    return tf.Variable(np.linspace(1, 2, WIDTH))


BODIES = {
    "of a row": lambda x, weight: clipped(x * weight) * x,
    "of a shared weight": lambda x, weight: x * clipped(weight * 3),
    "of several": lambda x, weight: scaled(x, weight * 1, tf.shape(x)[0]),
    "in a branch": lambda x, weight: tf.cond(
        tf.shape(x)[0] > 2, lambda: clipped(x) * x[2], lambda: x * weight
    ),
    "in an inner map": lambda x, weight: tf.map_fn(lambda v: clipped(v * weight), x),
}


@pytest.mark.parametrize("name", BODIES)
def test_with_a_tape_inside(name, weight):
    def step(rows):
        return mapped(lambda x: BODIES[name](x, weight), [rows])

    assert_vectorised(step, SIGNATURE, BATCHES, [weight])


def test_with_a_tape_outside_and_after_saving(weight, tmp_path):
    def step(rows):
        return mapped(lambda x: tf.reduce_sum(clipped(x * weight) * x, 0), [rows])

    want = tf.function(with_gradients(step, [weight]))(*BATCHES[0])
    model = tf.Module()
    model.weight, model.step = weight, graphfix.optimize(tf.function(step, SIGNATURE), target="cpu")
    assert not has_loop(model.step)
    assert_same(with_gradients(model.step, [weight])(*BATCHES[0]), want)
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(with_gradients(loaded.step, [loaded.weight])(*BATCHES[0]), want)


SAVED_BODIES = {
    "of a row": lambda x: tf.nn.silu(x),
    "of pairs": lambda x: tf.nn.silu(tf.matmul(x, x, transpose_b=True)) @ x,
    "in a branch": lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: tf.nn.silu(x), lambda: x),
    "of several": lambda x: scaled(x, x * 2, tf.shape(x)[0])[0],
    "that reads nothing": clipped,
    "in a function": lambda x: tf.function(tf.nn.silu)(x),
}


@pytest.mark.parametrize("name", SAVED_BODIES)
def test_in_a_file_the_loop_stays_only_for_a_gradient_that_works(name, weight, tmp_path):
    def step(rows):
        return mapped(lambda x: tf.reduce_sum(SAVED_BODIES[name](x * weight) + x, 0), [rows])

    model = tf.Module()
    model.weight, model.step = weight, tf.function(step, SIGNATURE)
    tf.saved_model.save(model, str(tmp_path / "stock"))
    graphfix.rewrite_file(tmp_path / "stock", tmp_path / "fixed", target="cpu")
    stock, fixed = (tf.saved_model.load(str(tmp_path / folder)) for folder in ("stock", "fixed"))
    for batch in BATCHES:
        assert_same(fixed.step(*batch), stock.step(*batch))

    def gradients(loaded):
        return tf.function(with_gradients(loaded.step, [loaded.weight]))(*BATCHES[0])

    report = graphfix.check(tmp_path / "fixed", target="cpu")
    works = name in ("that reads nothing", "in a function")
    assert any(finding.code == "row-loop" for finding in report.findings) == works
    if works:
        assert_same(gradients(fixed), gradients(stock))
        return
    with pytest.raises((TypeError, AssertionError)):
        gradients(stock)
    with pytest.raises(LookupError, match="does not survive saving"):
        gradients(fixed)
