"""`check` with inputs. The times are the machine's, so only whose they are is asserted."""

import json
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import graphfix
from graphfix.cli.main import main
from graphfix.frontends.tracing.concrete import read_concrete
from graphfix.profiler.op_times import Op, op_times
from graphfix.profiler.shares import shares
from graphfix.verifier import timing

BATCH = tf.ragged.constant([[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]])


@pytest.fixture(autouse=True)
def _time_briefly(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)


def training():
    gain = tf.Variable(2.0)

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None], tf.float32)])
    def step(rows):
        with tf.GradientTape() as tape:
            peaks = tf.map_fn(
                lambda r: tf.reduce_max(r * gain), rows, fn_output_signature="float32"
            )
            loss = tf.reduce_sum(tf.sin(peaks, name="wave"))
        gain.assign_sub(tape.gradient(loss, gain))
        return tf.cos(rows.to_tensor())

    return step, gain


def test_a_step_is_profiled_and_nothing_changes():
    step, gain = training()
    report = graphfix.check(step, "cpu", inputs=(BATCH,))
    assert gain.numpy() == 2 and step.experimental_get_tracing_count() == 0
    (loop,) = (finding for finding in report.problems if finding.code == "row-loop")
    assert 0 < loop.share <= 1 and loop in report.changes
    assert report.profile.before > 0 and report.profile.after > 0
    assert "after the rewrite" in str(report) and "of the step's time" in str(report)
    assert graphfix.Report.from_json(report.to_json()) == report
    assert graphfix.check(step, "cpu", inputs=(BATCH,), profile=False).profile is None


def test_profiling_a_concrete_function_leaves_its_seeded_numbers():
    def noisy(x):
        return x * tf.random.uniform([3], seed=1)

    x = tf.ones([3])
    checked, untouched = (tf.function(noisy).get_concrete_function(x) for _ in range(2))
    assert graphfix.check(checked, target="cpu", inputs=(x,)).profile is not None
    assert checked(x).numpy().tolist() == untouched(x).numpy().tolist()


def test_a_loop_has_the_time_of_its_body_and_of_its_gradient():
    step, _ = training()
    module = read_concrete(step.get_concrete_function())[0]
    ran = op_times(lambda: step(BATCH))
    inside = [op for op in ran if op.kind in ("Max", "Equal")]  # Forward and backward.
    assert {op.kind for op in inside} == {"Max", "Equal"}
    times = Counter({**dict.fromkeys(inside, 3), Op("wave", "Sin"): len(inside)})
    (loop,) = (f for f in graphfix.check(step, "cpu").problems if f.code == "row-loop")
    assert shares([loop], module, None, times) == ({loop: 0.75}, {"Sin": 0.25})


def test_a_step_that_crashes_in_stock_is_timed_after_the_rewrite(gpu):
    gain = tf.Variable(2.0)

    def step(rows):
        with tf.GradientTape() as tape:
            spec = tf.RaggedTensorSpec([None], ragged_rank=0)
            loss = tf.reduce_sum(tf.map_fn(lambda row: row * gain, rows, fn_output_signature=spec))
        return tape.gradient(loss, gain)

    report = graphfix.check(step, "gpu", inputs=(BATCH,))
    assert report.profile.before is None and "fails now" in str(report)


def test_what_cannot_be_taken_back_is_not_run():
    batches = iter(tf.data.Dataset.range(3))
    report = graphfix.check(lambda x: x + next(batches), inputs=(tf.constant(1, tf.int64),))
    assert report.profile is None and "IteratorGetNext" in report.notes[-1]
    assert next(batches) == 0


def test_a_file_is_profiled_on_the_command_line(tmp_path, capsys):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "counts")])
    def serve(counts):
        return tf.repeat(tf.range(tf.size(counts)), counts)

    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), serve)
    np.savez(tmp_path / "good.npz", counts=np.arange(50, dtype=np.int32))
    np.savez(tmp_path / "bad.npz", count=[1])
    command = ["check", str(tmp_path / "model"), "--target", "cpu", "--json", "--inputs"]
    assert main([*command, str(tmp_path / "good.npz")]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["code"] == "slow-repeat" and finding["share"] > 0
    assert main([*command, str(tmp_path / "bad.npz")]) == 2
    assert "the inputs lack 'counts'" in capsys.readouterr().err
