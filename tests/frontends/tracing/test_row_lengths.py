"""On a CPU, each eager call of a map runs the form that suits its own rows."""

import pytest
import tensorflow as tf

import graphfix
from graphfix import _tf_private
from tests.frontends import rows
from tests.support.compare import assert_same

SHORT, LONG = rows.batch(), rows.batch([3000, 2000])


@pytest.fixture
def ran(monkeypatch):
    """The functions that the switch has called."""
    called, call = [], _tf_private.call_flat
    monkeypatch.setattr(_tf_private, "call_flat", lambda f, *a: called.append(f) or call(f, *a))
    return called


def loops(function):
    return any(op.type in rows.LOOPS for op in function.graph.get_operations())


def pooled(batch, scale=lambda row: row):
    row = tf.TensorSpec([rows.WIDTH])
    return tf.map_fn(lambda x: tf.reduce_max(scale(x), 0), batch, fn_output_signature=row)


def both(function):
    stock = tf.function(function, input_signature=[rows.SPEC])
    return stock, graphfix.optimize(stock, target="cpu")


@pytest.mark.parametrize("batches", [[SHORT, LONG] * 2, [LONG, SHORT] * 2], ids=["short", "long"])
def test_the_first_batch_does_not_decide_for_the_others(ran, batches):
    gain = tf.Variable([1.0, 2.0, -1.0])
    stock, ours = both(lambda batch: pooled(batch, lambda row: row * gain))
    for batch in batches:
        assert_same(ours(batch), stock(batch))
    assert [loops(function) for function in ran] == [batch is LONG for batch in batches]
    assert ran[:2] == ran[2:]
    assert ours.get_concrete_function() is ran[0]
    assert "eager calls whose rows have" in str(ours.report)


@pytest.mark.parametrize("first", [SHORT, LONG], ids=["short", "long"])
def test_a_tape_gets_the_flat_form_since_it_would_fail_on_the_loop(first):
    gain = tf.Variable([1.0, 2.0, -1.0])
    _, ours = both(lambda batch: pooled(batch, lambda row: row * gain))
    ours(first), ours(SHORT), ours(LONG)
    with tf.GradientTape(persistent=True) as tape:
        results = ours(LONG), tf.reduce_max(LONG * gain, 1)
    assert_same(*((result, tape.gradient(result, gain)) for result in results))


def test_nothing_more_is_traced_until_other_rows_come():
    traces = []
    _, ours = both(lambda batch: traces.append(None) or pooled(batch))
    ours(SHORT), ours(rows.batch([1000, 2000]))
    assert len(traces) == 1


def test_a_pointwise_map_has_one_form(ran):
    _, ours = both(lambda batch: rows.mapped(batch, tf.tanh))
    ours(SHORT), ours(LONG)
    assert (ran[0] is ran[1], ours.report.notes) == (True, [])


def test_a_python_value_that_has_changed_since_the_trace_is_not_picked_up():
    settings = {"scale": 2.0}
    stock, ours = both(lambda batch: settings["scale"] * pooled(batch))
    assert_same(ours(SHORT), stock(SHORT))
    settings["scale"] = 3.0
    assert_same(ours(LONG), stock(LONG))
    assert "long and short rows share one form" in str(ours.report)


def test_seeded_numbers_go_on():
    stock, ours = both(lambda batch: pooled(batch) + tf.random.uniform([], seed=1))
    for batch in (SHORT, LONG, SHORT):
        assert_same(ours(batch), stock(batch))


def test_each_map_keeps_its_loop_from_a_length_of_its_own(ran):
    def smoothed(row):
        return tf.nn.avg_pool1d(row[None], 3, 1, "SAME")[0]

    stock, ours = both(lambda batch: pooled(batch) + pooled(batch, smoothed))
    for batch in (SHORT, rows.batch([600, 700]), LONG, SHORT):
        assert_same(ours(batch), stock(batch))
    counts = [sum(op.type in rows.LOOPS for op in f.graph.get_operations()) for f in ran]
    assert counts == [0, 1, 2, 0]
