"""Runs the generic suite on every record."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from graphfix.engine.registry import all_rules
from tests.support import records
from tests.support.graphs import ops_in
from tests.support.records import Record

RECORDS = records.all_records()


def for_each(chosen):
    return pytest.mark.parametrize("record", chosen, ids=lambda record: record.id)


def test_every_rule_has_a_record():
    # tests/passes/converters runs the others through their converters.
    names = {rule.name for rule in all_rules() if not rule.for_converters}
    assert names == {record.rule for record in RECORDS}


@for_each(RECORDS)
def test_rule(record):
    # One test for all checks, so that they share the record's traces in one process.
    records.check_values(record)
    records.check_static_and_unknown_shapes(record)
    records.check_legality(record)
    records.check_invalid_input_fails(record)
    if record.xla:
        records.check_compiles(record)
    if record.gradients:
        records.check_gradients(record)
    if record.strategy is not None:
        records.check_generated_examples(record)


@for_each([record for record in RECORDS if record.host_kernel])
@pytest.mark.parametrize("device", ["CPU", None], ids=["on a CPU", "anywhere"])
def test_rule_between_regions(record, device, monkeypatch):
    monkeypatch.setattr("graphfix.engine.driver.live_device_type", lambda module: device)
    record = dataclasses.replace(record, base="xla", replaces_kernel=False, _functions={})
    records.check_values(record)
    records.check_invalid_input_fails(record)
    if record.gradients:
        records.check_gradients(record)
    records.check_generated_examples(record)
    ours = record.functions(list(map(tf.constant, record.examples[0])))[1]
    assert (record.host_kernel in ops_in(ours.get_concrete_function())) == bool(device)


def planted(replacement):
    graphfix.rule("Softsign", name="planted")(lambda node, x: replacement(x))
    return Record("planted", tf.nn.softsign, [(np.array([-2.0, 0.5, 3.0]),)])


def test_the_suite_passes_a_right_rule():
    record = planted(lambda x: x / (1 + tf.abs(x)))
    records.check_values(record)
    records.check_gradients(record)


def test_the_suite_catches_a_wrong_value():
    with pytest.raises(AssertionError, match="Not equal"):
        records.check_values(planted(lambda x: x / (1 + x * x)))


def test_the_suite_catches_a_wrong_gradient():
    record = planted(lambda x: x / tf.stop_gradient(1 + tf.abs(x)))
    records.check_values(record)
    with pytest.raises(AssertionError, match="Not equal"):
        records.check_gradients(record)


def test_the_suite_catches_a_gradient_of_another_kind():
    record = planted(lambda x: tf.gather(x, [0, 1, 2]) / (1 + tf.abs(tf.gather(x, [0, 1, 2]))))
    with pytest.raises(AssertionError, match="IndexedSlices"):
        records.check_gradients(record)


def test_the_suite_catches_a_rule_that_does_not_fire():
    with pytest.raises(AssertionError, match="planted"):
        records.check_values(planted(tf.nn.softsign))
