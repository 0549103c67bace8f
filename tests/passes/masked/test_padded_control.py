"""Conds and loops inside a padded region."""

import numpy as np
import pytest
import tensorflow as tf
from graphfix.passes.masked.rules import lists

import graphfix
from tests.support.compare import assert_same, with_gradients
from tests.support.graphs import ops_in
from tests.support.loops import ragged, ragged_spec

WEIGHT = tf.constant(np.random.default_rng(0).normal(size=(3, 3)) / 2)
SIGNATURE = [ragged_spec(3), tf.TensorSpec([], tf.int32)]
# All in one bucket of rows and one of values, and with each value of the integer.
BATCHES = [
    (ragged(lengths, 3, seed=n) + 0.05, tf.constant(n))
    for n, lengths in enumerate([[2, 0, 3], [1, 4, 1, 1, 1], [1, 1]])
]


def features(x):
    """The padding is infinite."""
    return tf.math.log(tf.abs(x.flat_values) * 2 + 1e4 * x.flat_values**2) / 4


def centred(values):
    return tf.tanh((values - tf.reduce_mean(values, 0)) @ WEIGHT)


def cond_on_an_input(x, n):
    h = features(x)
    return tf.reduce_mean(tf.cond(n > 0, lambda: centred(h), lambda: h * 2), 0)


def cond_on_a_result(x, n):
    h = features(x)
    chosen = tf.cond(
        tf.reduce_mean(h) > 0.8, lambda: centred(h), lambda: tf.exp(h) / tf.reduce_sum(tf.exp(h), 0)
    )
    return chosen, tf.reduce_max(chosen)


def branches_of_different_sizes(x, n):
    h = features(x)
    return tf.reduce_mean(tf.cond(n > 0, lambda: tf.concat([h, h * h], 0), lambda: h[1:]), 0)


def nested_cases(x, n):
    h = features(x)

    def inner():
        return tf.cond(tf.reduce_sum(h) > 0, lambda: centred(h), lambda: -h)

    return tf.cumsum(tf.switch_case(n, [lambda: h / tf.reduce_sum(h), inner]), reverse=True)


def guarded_by_its_branch(x, n):
    """The host would fail on both the division and the index."""
    h = features(x)

    def share():
        return h * tf.cast(6 // n, h.dtype) + h[1 // n * 100 % 2]

    return tf.reduce_mean(tf.cond(n > 0, share, lambda: h * h), 0)


def message_passing(x, n):
    ids = x.value_rowids()

    def step(count, h):
        pooled = tf.math.unsorted_segment_mean(h, ids, x.nrows())
        return count + 1, centred(h + tf.gather(pooled, ids))

    h = tf.while_loop(lambda count, _: count < n, step, (0, features(x)), maximum_iterations=3)[1]
    return tf.reduce_mean(h, 0)


def until_it_settles(x, n):
    def is_large(h):
        return tf.reduce_mean(h * h) > 0.05

    return tf.while_loop(is_large, lambda h: [h * 0.5], [features(x)], maximum_iterations=9)[0]


def recurrence(x, n):
    """Both the number of steps and the size of each are padded."""
    steps = tf.transpose(x.to_tensor(1.0), [1, 0, 2])
    count = tf.shape(steps)[0]
    inputs = tf.TensorArray(x.dtype, count).unstack(steps)

    def step(t, state, states):
        state = centred(state + inputs.read(t))
        return t + 1, state, states.write(t, state)

    start = 0, tf.zeros_like(steps[0]), tf.TensorArray(x.dtype, count)
    _, last, states = tf.while_loop(lambda t, *_: t < count, step, start, maximum_iterations=count)
    return last, tf.reduce_mean(states.stack(), 0)


def undefined_in_the_other_branch(x, n):
    h = features(x) * tf.cast(n, x.dtype)
    return tf.cond(n > 0, tf.function(lambda: tf.math.log(h * h) / h), lambda: h + 1)


CONDS = [
    cond_on_an_input,
    cond_on_a_result,
    branches_of_different_sizes,
    nested_cases,
    guarded_by_its_branch,
    undefined_in_the_other_branch,
]
LOOPS = [message_passing, until_it_settles, recurrence]


def pair(program, **options):
    stock = tf.function(program, input_signature=SIGNATURE, autograph=False)
    compiled = tf.function(program, input_signature=SIGNATURE, autograph=False, jit_compile=True)
    return stock, graphfix.optimize(compiled, **options)


def recompiles(function):
    found = (f for f in function.report.findings if f.code.startswith("recompiles"))
    return [(finding.action.value, " ".join(finding.reasons)) for finding in found]


def assert_one_padded_region(function):
    assert recompiles(function) == [("rewritten", "")]


def why_outside(function):
    return " ".join(f.message for f in function.report.findings if f.code == "varying-shape")


def assert_agree(ours, stock):
    for args in BATCHES:
        assert_same(ours(*args), stock(*args))


@pytest.mark.parametrize("program", CONDS + LOOPS)
def test_a_tape_inside(program):
    stock, ours = pair(with_gradients(program))
    assert_agree(ours, stock)
    assert_one_padded_region(ours)


@pytest.mark.parametrize("program", CONDS)
def test_a_tape_outside(program):
    stock, ours = pair(program)
    assert_agree(with_gradients(ours), with_gradients(stock))
    assert_one_padded_region(ours)


def test_a_tape_outside_on_the_emulated_gpu(gpu):
    stock, ours = pair(cond_on_a_result)
    assert_agree(with_gradients(ours), with_gradients(stock))
    assert_one_padded_region(ours)


def test_a_second_derivative():
    ours = pair(with_gradients(cond_on_an_input))[1]
    eager = with_gradients(with_gradients(cond_on_an_input))
    assert_agree(with_gradients(ours), eager)
    assert_one_padded_region(ours)


def test_each_list_rule_has_a_program():
    step = with_gradients(recurrence)
    traced = tf.function(step, SIGNATURE, autograph=False, jit_compile=True)
    assert {*lists.RULES, *lists.MEASURES} <= set(ops_in(traced.get_concrete_function()))


@pytest.mark.parametrize("nested", [False, True])
def test_a_variable_gets_no_nan_from_a_branch_that_is_not_taken(nested):
    gain = tf.Variable([0.0, 1.0, 2.0], dtype=tf.float64)

    def inverse():
        return 1 / gain

    def program(x, n):
        h, read = features(x), tf.function(inverse) if nested else inverse
        return tf.cond(n > 5, lambda: h * read(), lambda: h * gain)

    stock, ours = pair(program)
    assert_agree(with_gradients(ours, [gain]), with_gradients(stock, [gain]))
    assert_one_padded_region(ours)


def test_an_unused_result_sends_back_zeros():
    gain = tf.Variable([0.5, 1.0, 2.0], dtype=tf.float64)

    def program(x, n):
        h = features(x)
        return tf.cond(n > 0, lambda: (h * 2, h * gain), lambda: (h, -h))[0]

    stock, ours = pair(program)
    assert_agree(with_gradients(ours, [gain]), with_gradients(stock, [gain]))
    assert_one_padded_region(ours)


def test_the_gradient_of_a_variable_that_a_loop_reads():
    weight = tf.Variable(WEIGHT)

    def program(x, n):
        def step(count, h):
            return count + 1, centred(h @ weight)

        start = 0, features(x)
        return tf.while_loop(lambda count, _: count < n, step, start, maximum_iterations=3)[1]

    stock, ours = pair(with_gradients(program, [weight]))
    assert_agree(ours, stock)
    assert_one_padded_region(ours)


def test_a_loop_updates_a_variable_in_order():
    def run(jit):
        total = tf.Variable([1.0, 2.0, 3.0], dtype=tf.float64)

        def program(x, n):
            def step(count, h):
                total.assign_add(tf.reduce_mean(h, 0))
                return count + 1, tf.tanh(h * total)

            total.assign(total * 0.5)
            h = tf.while_loop(lambda count, _: count < n, step, (0, features(x)))[1]
            return h * total

        function = pair(program)[jit]
        return function, [(function(*args), total.value()) for args in BATCHES]

    (ours, got), (_, want) = run(True), run(False)
    assert_same(got, want)
    assert_one_padded_region(ours)


def test_an_update_in_a_branch_is_not_padded_and_runs_only_there():
    total = tf.Variable([0.0, 0.0, 0.0], dtype=tf.float64)

    def program(x, n):
        h = features(x)
        return tf.cond(n > 1, lambda: h * total.assign_add(tf.reduce_sum(h, 0)), lambda: h * h)

    stock, ours = pair(program)
    assert_same(ours(*BATCHES[1]), stock(*BATCHES[1]))
    assert not total.numpy().any()
    assert "AssignAddVariableOp" in why_outside(ours)


def test_a_cond_that_passes_a_sparse_gradient_runs_outside():
    table = tf.Variable(WEIGHT)

    def program(x, n):
        ids = x.value_rowids() % 3
        return tf.cond(n > 0, lambda: tf.gather(table, ids), lambda: -tf.gather(table, ids)) * 2

    stock, ours = pair(program)
    assert_agree(with_gradients(ours, [table]), with_gradients(stock, [table]))
    assert "sparse gradient" in why_outside(ours)


def pooled(x):
    """Stock XLA lacks this op, so the function cannot be left as it is."""
    return tf.math.segment_sum(features(x), x.value_rowids())


def growing(x, n):
    def step(count, h):
        return count + 1, tf.reshape(tf.stack([h, tf.sin(h)]), [-1, 3])

    return tf.while_loop(lambda count, _: count < n, step, (0, pooled(x)))[1]


def sized_by_a_result(x, n):
    h = pooled(x)
    return tf.cumsum(tf.cond(h[0, 0] > 0, lambda: h[1::2], lambda: tf.tile(h * h, [2, 1])))


def sized_by_another_cond(x, n):
    h = pooled(x)
    first = tf.cond(n > 0, lambda: tf.concat([h, h], 0), lambda: h * h)
    return tf.cond(first[0, 0] * tf.cast(n, h.dtype) == 0, lambda: first * h, lambda: tf.sin(first))


def kept_for_a_later_branch(x, n):
    def step(count, h):
        return count + 1, tf.cond(count > 0, lambda: h * 2, lambda: centred(h[1:] - h[:-1]))

    return tf.while_loop(lambda count, _: count <= n, step, (0, pooled(x)))[1]


@pytest.mark.parametrize(
    "program", [growing, sized_by_a_result, sized_by_another_cond, kept_for_a_later_branch]
)
@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_what_may_change_its_size_runs_outside_with_padded_bodies(program, tape):
    if tape == "inside":
        stock, ours = pair(with_gradients(program))
        assert_agree(ours, stock)
    else:
        stock, ours = pair(program)
        assert_agree(with_gradients(ours), with_gradients(stock))
    assert ("rewritten", "") in recompiles(ours)
    assert {"If", "While"} & {
        op.removeprefix("Stateless") for op in ops_in(ours.get_concrete_function())
    }


def spelt_out(h, n):
    return tf.sin(h) * tf.cast(tf.strings.length(tf.strings.as_string(n)), h.dtype)


@pytest.mark.parametrize("buckets", [True, False])
@pytest.mark.parametrize("branch", [spelt_out, lambda h, n: tf.nn.softmax(h, 0)])
def test_a_cond_and_its_gradient_are_not_compiled_apart(branch, buckets):
    """One branch has an op that XLA lacks, and the other's gradient needs a constant from it."""

    def program(x, n):
        h = features(x)
        return tf.reduce_mean(tf.cond(n > 0, lambda: centred(h), lambda: branch(h, n)), 0)

    stock, ours = pair(with_gradients(program), buckets=buckets)
    assert_agree(ours, stock)
    assert "xla_regions" in ours.report.fired


def test_an_assert_in_a_padded_branch_is_reported_as_dropped():
    def program(x, n):
        def checked():
            tf.debugging.Assert(tf.reduce_all(h < 1e9), [h])
            return h * 2

        h = features(x)
        return tf.cond(n > 0, checked, lambda: -h)

    stock, ours = pair(program)
    assert_agree(ours, stock)
    assert_one_padded_region(ours)
    assert "dropped-assert" in {finding.code for finding in ours.report.findings}


def test_conds_in_a_loop_whether_their_sizes_vary_or_not():
    def program(x, n):
        def step(count, h):
            gain = tf.cond(count > 0, lambda: tf.sin(WEIGHT[0, 0]), lambda: WEIGHT[1, 1])
            return count + 1, tf.cond(count % 2 > 0, lambda: centred(h), lambda: h * gain)

        return tf.while_loop(lambda count, _: count <= n, step, (0, features(x)))[1]

    stock, ours = pair(program)
    assert_agree(ours, stock)
    assert_one_padded_region(ours)


# Sizes of 0 and 1, and pairs of sizes that lie in different buckets.
EDGES = [
    (ragged(lengths, 3, seed=n) + 0.05, tf.constant(n))
    for lengths in ([0, 0], [1], [4, 5])
    for n in (0, 1)
]


def first_if_any(x, n):
    h = tf.sin(x.flat_values)
    return tf.cond(tf.size(h) > 0, lambda: h - h[0], lambda: h * 2)


def a_gradient_of_either_size(x, n):
    h = tf.sin(x.flat_values)
    return tf.cond(n > 0, lambda: tf.tanh(h[1:]), lambda: tf.tanh(h))


def the_same_choice_twice(x, n):
    h = tf.sin(x.flat_values)
    chosen = tf.cond(n > 0, lambda: h[1:] * 2, lambda: tf.tanh(h))
    return tf.cond(n > 0, lambda: chosen + h[:-1], lambda: chosen * h)


def as_many_steps_as_values(x, n):
    return tf.scan(lambda a, b: tf.tanh(a * b), x.flat_values, tf.ones([3], x.dtype))


@pytest.mark.parametrize(
    "program",
    [
        first_if_any,
        with_gradients(a_gradient_of_either_size),
        the_same_choice_twice,
        with_gradients(as_many_steps_as_values),
    ],
)
def test_sizes_need_not_fit_what_does_not_run(program):
    stock, ours = pair(program)
    for args in EDGES:
        assert_same(ours(*args), stock(*args))
    assert_one_padded_region(ours)


def test_sizes_have_to_fit_the_branch_that_is_taken():
    def program(x, n):
        h = features(x)
        return tf.cond(n > 0, lambda: h + h[1:], lambda: h * 2)

    stock, ours = pair(program)
    assert_same(ours(*BATCHES[0]), stock(*BATCHES[0]))
    for function in (stock, ours):
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(*BATCHES[1])


def a_case_for_each_size(x, n):
    h = tf.sin(x.flat_values)
    branches = [lambda: tf.reduce_sum(h), lambda: tf.reduce_sum(tf.math.top_k(h[:, 0], 2)[0])]
    return tf.switch_case(tf.cast(tf.shape(h)[0] > 1, tf.int32), branches)


def a_guarded_divisor(x, n):
    h = tf.sin(x.flat_values)
    return tf.cond(n > 0, lambda: tf.reduce_sum(h[: tf.shape(h)[0] // n]), lambda: tf.reduce_sum(h))


def a_divisor_in_a_loop(x, n):
    def step(count, h):
        return count + 1, h + tf.reduce_sum(h[: tf.shape(h)[0] // n], 0)

    return tf.while_loop(lambda count, _: count < n, step, (0, tf.sin(x.flat_values)))[1]


def named_like_a_gradient(x, n):
    h = tf.sin(x.flat_values)
    chosen = tf.cond(tf.reduce_sum(h) > 0, lambda: h[1:] * 2, lambda: h * h, name="clip_grad")
    return tf.reduce_sum(chosen, 0)


def the_last_of_a_list(x, n):
    h = tf.concat([tf.sin(x.flat_values), WEIGHT], 0)
    items = tf.raw_ops.TensorListFromTensor(tensor=h, element_shape=[3])
    last = tf.raw_ops.TensorListPopBack(
        input_handle=items, element_shape=[3], element_dtype=h.dtype
    )
    return last.tensor * 2


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (a_case_for_each_size, "switch_case"),
        (a_guarded_divisor, "not known before the region starts"),
        (a_divisor_in_a_loop, "not known before the region starts"),
        (named_like_a_gradient, "may differ in size"),
        (the_last_of_a_list, "list of fixed length"),
    ],
)
def test_what_padding_would_break_is_not_padded(program, reason):
    stock, ours = pair(program)
    for args in EDGES[2:]:
        assert_same(ours(*args), stock(*args))
    left = " ".join(why for action, why in recompiles(ours) if action == "left")
    assert reason in left + why_outside(ours)


def test_a_list_gets_no_nan_from_a_branch_that_is_not_taken():
    def program(x, n):
        h = features(x)
        items = tf.TensorArray(h.dtype, tf.shape(h)[0]).unstack(h * tf.cast(n, h.dtype))
        return tf.cond(n > 0, lambda: h / items.stack(), lambda: h * h)

    stock, ours = pair(program)
    assert_agree(with_gradients(ours), with_gradients(stock))
    assert_one_padded_region(ours)


def test_a_saved_region_with_a_cond_and_a_loop(tmp_path):
    def program(x, n):
        return branches_of_different_sizes(x, n), until_it_settles(x, n)

    model = tf.Module()
    model.step = tf.function(program, SIGNATURE, autograph=False, jit_compile=True)
    tf.saved_model.save(model, str(tmp_path / "stock"))
    report = graphfix.rewrite_file(tmp_path / "stock", tmp_path / "once", target="xla")
    graphfix.rewrite_file(tmp_path / "once", tmp_path / "twice", target="xla")
    loaded = tf.saved_model.load(str(tmp_path / "once"))
    assert_agree(loaded.step, pair(program)[0])
    assert [f.action for f in report.findings if f.code.startswith("recomp")] == ["rewritten"]
    once, twice = ((tmp_path / name / "saved_model.pb").read_bytes() for name in ("once", "twice"))
    assert once == twice
