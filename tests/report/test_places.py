"""Where a finding points, and how many nodes it stands for."""

import dataclasses
import importlib
import sys

import keras
import pytest
import tensorflow as tf

import graphfix
from graphfix.report.excerpts import excerpt
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.grouping import entries

ROWS = tf.RaggedTensorSpec([None, None], tf.float32)
LIBRARY = """import keras


class Pad(keras.layers.Layer):
    def call(self, rows):
        return rows.to_tensor()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "padding-1.0.dist-info").mkdir()
    (tmp_path / "padding").mkdir()
    (tmp_path / "padding" / "__init__.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("padding")
    del sys.modules["padding"]


def test_a_library_node_and_its_gradient_point_at_the_users_call(library):
    layer = library.Pad(name="widen")
    layer(tf.ragged.constant([[1.0]]))  # Building it in a trace would take the scope's name.

    def step(rows):
        with tf.GradientTape() as tape:
            tape.watch(rows.values)
            padded = layer(rows)
        return tape.gradient(padded, rows.values)

    report = graphfix.check(step, "gpu", inputs=ROWS)
    call = f"{__file__}:{step.__code__.co_firstlineno + 3}"
    assert any(finding.node.startswith("gradient_tape/") for finding in report.problems)
    places = {(f.source, f.layer, f.library_source) for f in report.problems}
    assert places == {(call, "widen", f"{library.__file__}:6")}
    assert "in layer widen, padding/__init__.py:6" in str(report)


def test_nodes_with_one_cause_have_one_finding():
    def clean(text):
        return tf.strings.lower(tf.strings.lower(tf.strings.lower(text)))

    (finding,) = graphfix.check(clean, "gpu", inputs=tf.TensorSpec([None], tf.string)).findings
    assert (finding.node, *finding.others) == ("StringLower", "StringLower_1", "StringLower_2")


def test_a_layer_on_the_nodes_of_a_graph_is_not_moved_to_its_edges():
    dense, ids = keras.layers.Dense(64), tf.TensorSpec([None], tf.int32)
    dense.build([None, 64])

    def step(x, senders, receivers):
        with tf.GradientTape() as tape:
            messages = tf.tanh(tf.gather(dense(x), senders))
            loss = tf.reduce_sum(tf.math.unsorted_segment_sum(messages, receivers, tf.shape(x)[0]))
        return tape.gradient(loss, dense.trainable_variables)

    assert not graphfix.check(step, "gpu", inputs=(tf.TensorSpec([None, 64]), ids, ids)).problems


def test_what_still_recompiles_leads_and_then_what_costs_most():
    slow = Finding("slow-op", Severity.SLOW, Action.REWRITTEN, "slow", "a", "Op", share=0.7)
    host = dataclasses.replace(slow, severity=Severity.HOST, share=0.1)
    crash = dataclasses.replace(slow, severity=Severity.CRASH, share=0.0)
    again = dataclasses.replace(crash, severity=Severity.RECOMPILE, action=Action.LEFT)
    assert [e.first for e in entries([host, crash, slow, again])] == [again, crash, slow, host]


def test_a_stored_model_cannot_put_any_file_on_the_page(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("outside.py", "work/notes.txt", "work/model.py"):
        (tmp_path / name).write_text("first\nsecond\n")
    assert excerpt(f"{tmp_path}/work/model.py:2")["lines"] == ["first", "second"]
    for name in ("outside.py:1", "work/notes.txt:1", "work/model.py:3", "work/../outside.py:1"):
        assert excerpt(f"{tmp_path}/{name}") is None
