"""Rewrites for a converter, converts with the stock one, and runs the result in its runtime."""

import inspect
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

import graphfix
from graphfix.engine.registry import all_rules
from graphfix.targets import converter
from tests.passes.converters.programs import FLOATS, IDS, PROGRAMS, ROWS, floats, segments
from tests.support.compare import assert_same, with_gradients
from tools.converters import runtimes
from tools.converters.samples import SAMPLES

LISTS = {
    path.stem: json.loads(path.read_text())
    for path in Path(converter.__file__).with_name("converters").glob("*.json")
}


@pytest.fixture(params=sorted(LISTS))
def target(request):
    listed = LISTS["tflite"]["made_with"]["tensorflow"]
    if [*map(int, tf.__version__.split(".")[:2])] < [*map(int, listed.split(".")[:2])]:
        pytest.skip("the op lists are those of newer converters")
    return request.param


@pytest.fixture(scope="module")
def converted():
    """In a process of its own, since tf2onnx fails beside the emulated GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(runtimes.results, *arguments).result()


def saved(function, folder, target, variables=()):
    root = tf.Module()
    root.weights = list(variables)
    return graphfix.save(root, str(folder), function.get_concrete_function(), target=target)


def refused(report):
    return [finding for finding in report.remaining if finding.severity == "crashes"]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.call.__name__)
def test_a_program_converts_and_gives_the_stock_result(program, target, converted, tmp_path):
    stock = runtimes.named(program.call, program.specs)
    report = saved(stock, tmp_path, target)
    assert not refused(report), report.text(verbose=True)
    assert program.fired[target] <= report.fired
    examples = list(map(program.arrays, program.examples))
    for inputs, got in zip(examples, converted(target, tmp_path, examples), strict=True):
        want = stock(*inputs)
        assert_same(dict(zip(sorted(want), map(tf.constant, got), strict=True)), want)


@pytest.mark.parametrize("call", [segments, floats])
def test_the_rewritten_model_keeps_its_gradients_and_needs_no_second_rewrite(call):
    program = next(program for program in PROGRAMS if program.call is call)
    stock = tf.function(call, input_signature=program.specs, autograph=False)
    ours = graphfix.optimize(stock, target="onnx")
    inputs = [tf.constant(array) for array in program.arrays(program.examples[0])]
    assert_same(with_gradients(ours)(*inputs), with_gradients(stock)(*inputs))
    assert program.fired["onnx"] <= ours.report.fired
    graph_def = ours.get_concrete_function().graph.as_graph_def()
    assert not graphfix.check(graph_def, target="onnx").fired


def test_the_formula_for_log1p_keeps_the_digits_of_a_small_number():
    ours = graphfix.optimize(tf.function(lambda x: tf.math.log1p(x) / x), target="onnx")
    assert_same(ours(tf.constant([1e-9, -1e-7, 3e-6])), tf.ones([3]))
    assert "by_formula" in ours.report.fired


def test_a_prevented_gradient_still_raises():
    ours = graphfix.optimize(lambda x: tf.raw_ops.PreventGradient(input=x), target="onnx")
    assert_same(ours(tf.ones([2])), tf.ones([2]))
    assert "identity_without_gradient" in ours.report.fired
    with pytest.raises(LookupError):
        with_gradients(ours)(tf.ones([2]))


def test_a_variable_whose_shape_is_read_can_be_frozen(target, converted, tmp_path):
    table = tf.Variable([[1.0, 2.0], [3.0, 4.0]])

    def step(ids):
        shape = tf.raw_ops.VariableShape(input=table.handle)
        return tf.math.unsorted_segment_sum(tf.gather(table, ids), ids, shape[0])

    stock, ids = runtimes.named(step, [IDS]), tf.constant([1, 1], tf.int64)
    assert "state_variable_shapes" in saved(stock, tmp_path, target, [table]).fired
    assert_same(tf.constant(converted(target, tmp_path, [[ids.numpy()]])[0][0]), step(ids))


def test_check_names_the_line_that_will_not_convert(target):
    def model(x):
        tf.debugging.assert_positive(tf.math.lgamma(x))  # Dropped, with what it reads.
        return tf.math.digamma(x)

    report = graphfix.check(runtimes.named(model, [FLOATS]).get_concrete_function(), target=target)
    (finding,) = report.remaining
    assert finding.op == "Digamma"
    assert finding.source.endswith(f"test_converters.py:{inspect.getsourcelines(model)[1] + 2}")


def test_a_list_that_is_read_item_by_item_is_left_with_the_reason():
    def model(x):
        def write(i, items):
            return i + 1, items.write(i, x[: i + 1])

        items = tf.TensorArray(tf.float32, 2, infer_shape=False)
        return tf.while_loop(lambda i, _: i < 2, write, (0, items))[1].read(0)

    report = graphfix.check(runtimes.named(model, [ROWS]).get_concrete_function(), target="tflite")
    assert ["size_lists declined" in finding.reasons[0] for finding in refused(report)] == [True]


def test_every_rule_for_converters_is_run_by_a_program():
    fired = {name for program in PROGRAMS for names in program.fired.values() for name in names}
    assert {rule.name for rule in all_rules() if rule.for_converters} <= fired


def test_each_listed_op_has_a_sample_and_each_form_is_recognised():
    for listed in LISTS.values():
        assert listed["ops"].keys() <= SAMPLES.keys()
    assert {form for sample in SAMPLES.values() for form in sample.forms} == set(converter._FORMS)
