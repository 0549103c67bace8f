"""Bodies that have no flat form, against the stock loop: values, errors and gradients.

A body gets x of shape [n, 3], y of shape [m, 3], and ids of shape [n] in [0, 3).
"""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix
from graphfix.ext.sizes import shape_of
from tests.support.compare import assert_same, stock_and_optimized, with_gradients
from tests.support.graphs import nodes_in, ops_on_host
from tests.support.loops import LENGTHS, WIDTH, assert_batched, mapped, ragged, ragged_spec

W = np.random.default_rng(1).normal(size=(WIDTH, WIDTH))
KERNEL = np.random.default_rng(2).normal(size=(3, WIDTH, 2))
SIGNATURE = [ragged_spec(WIDTH), ragged_spec(WIDTH), ragged_spec(dtype=tf.int32)]


def n(x):
    return tf.shape(x)[0]


def batches():
    for seed, lengths in enumerate(LENGTHS):
        x, y = ragged(lengths, WIDTH, seed=seed), ragged(lengths[::-1], WIDTH, seed=seed + 9)
        ids = np.random.default_rng(seed).integers(0, 3, sum(lengths), np.int32)
        yield x, y, x.with_flat_values(ids)


def scores(x, y):
    return tf.matmul(x, y, transpose_b=True)


def squares(x, y):
    return tf.reduce_sum(tf.square(x[:, None] - y[None]), -1)


def attend(x, y):
    return tf.nn.softmax(scores(x @ W, y)) @ y


def causal(x):
    visible = tf.linalg.band_part(tf.ones([n(x), n(x)], tf.float64), -1, 0)
    return tf.nn.softmax(scores(x, x) - 1e9 * (1 - visible)) @ x


def channels_of_pairs(gaps, x):
    sides = tf.where(gaps > 0.05, gaps * W[0], 1 + tf.sin(gaps) / 2)
    return (
        tf.reduce_sum(sides[..., 0] * sides[..., 2] + tf.reduce_prod(sides[..., 1:], -1), 1),
        tf.reduce_sum(sides / tf.reduce_sum(sides, -1, keepdims=True) * x[:, None], 0),
        tf.reduce_sum(tf.square(sides), [1, -1]),
        tf.reduce_sum(tf.reduce_max(sides, 1, keepdims=True) - sides[..., ::-1], [0, 1]),
        tf.reduce_sum(tf.cast(tf.argmax(sides, -1), x.dtype), 1),
    )


def forces(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(tf.tanh(tf.reduce_sum(tf.exp(-squares(x, x)), 1)))
    return tape.gradient(energy, x)


def cell(state, x):
    return tf.sin(tf.linalg.matvec(W, state) + x)


def counted(x):
    def step(i, state, states):
        return i + 2, cell(state, x[-1 - i]), states.write(i // 2, state)

    states = tf.TensorArray(tf.float64, 0, dynamic_size=True, element_shape=[WIDTH])
    i, state, states = tf.while_loop(lambda i, *_: i < n(x), step, (0, W[0], states))
    return i, state, states.stack()


def halved(x, y):
    """A row that has ended would take the logarithm of a negative number in its next step."""

    def step(i, left, x):
        return i + 1, left - 1, x * tf.math.log(left) + tf.reduce_sum(y, 0)

    return tf.while_loop(lambda i, left, x: left > 0.05, step, (0, tf.reduce_sum(x[:, 0]), x))


def kernel(x):
    return tf.exp(-squares(x, x)) + tf.eye(n(x), dtype=tf.float64)


def neighbours_within(x, y):
    distances = squares(x, y)
    pairs = tf.where(distances < 4.005)
    messages = tf.gather(y, pairs[:, 1]) * tf.gather_nd(distances, pairs)[:, None]
    return pairs, tf.math.unsorted_segment_sum(messages, pairs[:, 0], n(x))


def balanced(x, y, goes_on):
    """Sinkhorn's iteration, which would divide 0 by 0 in any padding."""

    def step(i, plan):
        plan /= tf.reduce_sum(plan, 1, keepdims=True)
        return i + 1, plan / tf.reduce_sum(plan, 0, keepdims=True)

    count, plan = tf.while_loop(goes_on, step, (0, tf.exp(-squares(x, y) / 8)))
    return count, plan @ y


def ranked(x):
    links = tf.nn.softmax(-squares(x, x))
    return tf.while_loop(lambda i, _: i < 3, lambda i, p: (i + 1, links @ p + 1), (0, x))[1]


BODIES = {
    "attention": lambda x, y, ids: (attend(x, x), attend(x, y), causal(x)),
    "pairs": lambda x, y, ids: (
        tf.reduce_sum(tf.sqrt(squares(x, x) + tf.eye(n(x), dtype=tf.float64)), 1),
        tf.reduce_sum(tf.math.log(tf.norm(2 + tf.sin(x[:, None] * y), axis=-1)), 0),
        tf.reduce_mean(x[:, None] / (2 + tf.sin(y))),
        tf.reduce_sum(tf.maximum(x[:, None], y), 1),
        tf.reduce_sum(tf.range(n(x))[:, None] % (ids + 1) + tf.range(n(y))[:, None, None] // n(y)),
    ),
    "pairs with few channels": lambda x, y, ids: channels_of_pairs(x[:, None] - y, x),
    "extremes": lambda x, y, ids: tf.reduce_max(scores(x, y), 1),
    "best match": lambda x, y, ids: tf.gather(y, tf.argmax(-squares(x, y), 1)),
    "neighbours": lambda x, y, ids: tf.gather(x, tf.math.top_k(-squares(x, x), 2).indices),
    "masked pairs": lambda x, y, ids: tf.boolean_mask(x[:, None] - x, ids[:, None] > ids),
    "adjacency": lambda x, y, ids: (
        tf.scatter_nd(tf.stack([ids % n(x), tf.range(n(x))], 1), x[:, 0], [n(x), n(x)]) @ x,
        tf.gather_nd(scores(x, x), tf.stack([tf.range(n(x)), ids % n(x)], 1)),
    ),
    "an index that may be in the padding": lambda x, y, ids: tf.gather(scores(x, y), ids, axis=1)[
        0
    ],
    "lengths that may not match": lambda x, y, ids: tf.reduce_sum(scores(x, x) + scores(y, y), 0),
    "a row that is stretched": lambda x, y, ids: tf.reduce_sum(
        scores(x, y) * scores(x[: 1 + n(x) % 2 * n(x)], y), 1
    ),
    "assert": lambda x, y, ids: (
        tf.debugging.assert_less(squares(x, y), tf.constant(25, tf.float64)),
        tf.function(attend)(x, y),
    )[1],
    "convolution": lambda x, y, ids: [
        tf.nn.conv1d((scores(x, x) @ x)[None], KERNEL, stride, "SAME")[0] for stride in (1, 2, 3)
    ],
    "pooling": lambda x, y, ids: [
        pool(tf.concat([x, W], 0)[None, :, :, None], [3, 2], 2, padding)[0]
        for pool in (tf.nn.avg_pool2d, tf.nn.max_pool2d)
        for padding in ("SAME", "VALID")
    ],
    "dilation along two axes": lambda x, y, ids: tf.reduce_sum(
        tf.nn.atrous_conv2d(scores(x, y)[None, ..., None], KERNEL[:, :, None], 2, "SAME")[0], 1
    ),
    "transposed convolution": lambda x, y, ids: [
        tf.nn.conv1d_transpose(tf.concat([x, W], 0)[None, :, :2], KERNEL, [1, size, 3], *how)[0]
        for size, *how in [(2 * n(x) + 5 + n(y) % 2, 2, "SAME"), (3 * n(x) + 10, 3, "VALID")]
    ],
    "transposed convolution of one size": lambda x, y, ids: tf.nn.conv1d_transpose(
        tf.stack([x[:, :2], x[:, 1:]], 1), KERNEL, [n(x), 4, 3], 2
    ),
    "pairs that are searched for": lambda x, y, ids: neighbours_within(x, y),
    "linear systems": lambda x, y, ids: (
        tf.linalg.cholesky_solve(tf.linalg.cholesky(kernel(x)), x),
        tf.linalg.solve(kernel(x), x) + tf.linalg.inv(kernel(x)) @ x,
        tf.linalg.det(kernel(x)) + tf.linalg.slogdet(kernel(x))[1],
    ),
    "overwritten pairs": lambda x, y, ids: (
        tf.tensor_scatter_nd_update(scores(x, y), tf.stack([ids % n(x), ids % n(y)], 1), x[:, 0])
        @ y
    ),
    "overwritten values": lambda x, y, ids: [
        put(x, (ids % n(x))[:, None], tf.sin(x))
        for put in (tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)
    ],
    "search": lambda x, y, ids: tf.searchsorted(tf.sort(x[:, 0]), y[:, 0], "right"),
    "loop over pairs": lambda x, y, ids: (balanced(x, y, lambda i, _: i < n(x) % 3), ranked(x)),
    "pairs until they settle": lambda x, y, ids: balanced(
        x, x, lambda i, plan: tf.reduce_max(tf.abs(tf.reduce_sum(plan, 1) - 1)) > 0.01
    ),
    "running": lambda x, y, ids: (tf.math.cumulative_logsumexp(x), tf.math.cumprod(2 + tf.sin(x))),
    "gradient inside": lambda x, y, ids: forces(x),
    "scan": lambda x, y, ids: (
        tf.scan(cell, x, W[0]),
        tf.scan(cell, y, tf.reduce_sum(x, 0), reverse=True),
    ),
    "fold": lambda x, y, ids: (tf.foldl(cell, x), tf.foldr(cell, y, W[1])),
    "counted loop": lambda x, y, ids: counted(x),
    "loop on data": lambda x, y, ids: halved(x, y),
    "attention in a loop": lambda x, y, ids: tf.while_loop(
        lambda i, x: i < n(y) % 3, lambda i, x: (i + 1, attend(x, x)), (0, x)
    )[1],
}


@pytest.mark.parametrize("name", BODIES)
def test_body(name):
    assert_batched(lambda *batch: mapped(BODIES[name], batch), SIGNATURE, batches())


@pytest.mark.parametrize(
    ("name", "target"),
    [("best match", "gpu"), ("loop on data", "gpu"), ("extremes", "xla"), ("fold", "xla")],
)
def test_the_forms_for_a_device(gpu, name, target):
    with tf.device("/CPU:0"):
        some = list(batches())[:2]
        ours = assert_batched(
            lambda *b: mapped(BODIES[name], b), SIGNATURE, some, target=target, validate=True
        )
    assert target == "xla" or not ops_on_host(ours, *some[0])


def test_the_gradient_of_a_recurrence_for_a_variable_is_compiled():
    kernel = tf.Variable(tf.eye(WIDTH, dtype=tf.float64))

    def step(rows):
        def last(row):
            return tf.foldl(lambda h, x: tf.tanh(h @ kernel + x), row, tf.ones_like(kernel[:1]))

        with tf.GradientTape() as tape:
            states = tf.map_fn(last, rows, fn_output_signature=tf.TensorSpec(None, tf.float64))
        return tape.gradient(states, kernel)

    batch = ragged([3, 1, 4], WIDTH)
    ours = graphfix.optimize(step, target="xla")
    assert_same(ours(batch), tf.function(step)(batch))
    assert "vectorise" in ours.report.fired
    assert not [f for f in ours.report.remaining if f.code.startswith("recompiles")]


def test_steps_over_pairs_may_read_a_variable():
    weight = tf.Variable(W)

    def body(x, y, ids):
        links = tf.nn.softmax(-squares(x, x))

        def step(i, h):
            earlier = tf.cast(tf.range(n(h))[:, None] >= tf.range(n(h)), h.dtype)
            return i + 1, tf.tanh((links * earlier) @ h @ weight)

        return tf.while_loop(lambda i, _: i < n(y) % 3, step, (0, x))[1]

    assert_batched(lambda *batch: mapped(body, batch), SIGNATURE, batches(), [weight])


def test_the_state_of_a_loop_over_pairs_may_grow_by_a_broadcast():
    def body(x):
        links = scores(x, x)

        def step(i, u):
            return i + 1, u + tf.reduce_sum(links * u, 1)

        return tf.while_loop(lambda i, _: i < 2, step, (0, x[:1, 0]))[1]

    stock, ours = stock_and_optimized(lambda x: mapped(body, [x]), SIGNATURE[:1], target="cpu")
    assert_same(ours(ragged([3, 1, 2], WIDTH)), stock(ragged([3, 1, 2], WIDTH)))
    assert [f for f in ours.report.findings if f.code == "row-loop" and f.action == "left"]


def test_a_cpu_works_on_pairs_with_their_channels_first():
    ours = assert_batched(
        lambda x, y, _: mapped(lambda x, y: tf.reduce_sum(squares(x, y), 1), [x, y]),
        SIGNATURE,
        batches(),
    )
    squared = [node for node in nodes_in(ours.get_concrete_function()) if node.op == "Square"]
    assert [shape_of(node.output).as_list() for node in squared] == [[None, WIDTH, None, None]]


def test_second_derivatives():
    def body(x):
        return tf.foldl(cell, attend(x, x), W[0])

    def step(values):
        rows = tf.RaggedTensor.from_row_lengths(values, [3, 1, 4], validate=False)
        return tf.map_fn(lambda i: body(rows[i]), tf.range(3), fn_output_signature=tf.float64)

    values = ragged([8], WIDTH).values
    stock, ours = stock_and_optimized(with_gradients(step), target="cpu")
    assert_same(with_gradients(ours)(values), with_gradients(stock)(values))
    assert [f.action for f in ours.report.findings if f.code == "row-loop"] == ["rewritten"]


def test_slices_under_a_small_budget():
    def body(x, y, ids):
        return attend(x, y)

    assert_batched(lambda *b: mapped(body, b), SIGNATURE, batches(), memory_budget=0.01)


def test_large_rows_among_small_ones_run_without_masks():
    def body(x, y):
        pairs = tf.reshape(tf.nn.silu(scores(x, y)), [-1])
        return tf.function(attend)(x, y), pairs[::97], tf.reduce_sum(tf.sin(scores(x, x)), 0)

    lengths = ([3, 400, 2, 300, 350], [2, 300, 4, 1, 200]), ([300], [400]), ([400, 2], [0, 3])
    inputs = [[ragged(own, WIDTH, seed=len(own)) for own in pair] for pair in lengths]
    assert_batched(lambda *batch: mapped(body, batch), SIGNATURE[:2], inputs)


def test_a_nan_stays_in_its_row():
    def body(x):
        return attend(x, x), tf.scan(cell, x, W[0])

    rows = ragged([2, 5, 3, 4], WIDTH)
    rows = rows.with_flat_values(tf.tensor_scatter_nd_update(rows.values, [[8, 1]], [np.nan]))
    ours = assert_batched(lambda x: mapped(body, [x]), SIGNATURE[:1], [[rows]])
    assert np.isnan(ours(rows)[1][0]).any(axis=1).tolist() == [False] * 7 + [True] * 3 + [False] * 4


def test_patches_of_a_shared_image():
    kernel = tf.Variable(np.random.default_rng(0).normal(size=(3, 3, WIDTH, 2)))

    def patches(boxes, image):
        def features(box):
            patch = image[box[0] : box[2], box[1] : box[3]][None]
            same, strided = (tf.nn.conv2d(patch, kernel, step, "SAME")[0] for step in (1, 2))
            return tf.RaggedTensor.from_tensor(same), tf.reduce_max(strided, [0, 1])

        return mapped(features, [boxes])

    image = tf.constant(np.random.default_rng(1).normal(size=(9, 8, WIDTH)))
    boxes = tf.constant([[0, 0, 9, 8], [2, 3, 3, 4], [-4, 1, 20, -2], [1, 1, 5, 4]])
    signature = [tf.TensorSpec([None, 4], tf.int32), tf.TensorSpec([None, None, WIDTH], tf.float64)]
    assert_batched(patches, signature, [(boxes, image), (boxes[:0], image)], [kernel])


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_layers(library):
    layers, tokens = library.layers, library.Input([None, WIDTH])
    hidden = layers.Conv1D(4, 3, padding="causal", activation="tanh")(tokens)
    hidden = layers.MultiHeadAttention(2, 2)(hidden, hidden)
    hidden = layers.LSTM(2, return_sequences=True, recurrent_activation="tanh")(hidden)
    model = library.Model(tokens, layers.GRU(2, reset_after=False)(hidden))
    variables = [w if isinstance(w, tf.Variable) else w.value for w in model.trainable_weights]
    inputs = [[ragged(lengths, WIDTH, dtype=np.float32)] for lengths in LENGTHS[::2][:2]]
    signature = [ragged_spec(WIDTH, dtype=tf.float32)]
    assert_batched(lambda x: mapped(lambda r: model(r[None])[0], [x]), signature, inputs, variables)


@pytest.mark.parametrize("in_file", [False, True])
def test_dropout_of_keras_3_keeps_its_values_and_its_seed(in_file, tmp_path):
    def model():
        drop = partial(keras.layers.Dropout(0.4, seed=5, dtype="float64"), training=True)
        module = tf.Module()
        module.seed = drop.func.seed_generator.state.value

        def body(x):
            pairs = drop(tf.nn.softmax(scores(x, x))) @ x
            return tf.sin(drop(tf.cos(pairs))), tf.sin(drop(tf.reduce_sum(tf.sin(x @ W), 0)))

        def step(x):
            return drop(x.values), mapped(body, [x]), drop(x.values), module.seed.read_value()

        module.run = tf.function(step if in_file else with_gradients(step), SIGNATURE[:1])
        return module

    stock, ours = model(), model()
    if in_file:
        tf.saved_model.save(ours, str(tmp_path / "in"))
        report = graphfix.rewrite_file(tmp_path / "in", tmp_path / "out", target="cpu")
        ours = tf.saved_model.load(str(tmp_path / "out"))
    else:
        ours.run = graphfix.optimize(ours.run, target="cpu")
    for lengths in (LENGTHS[0], LENGTHS[2], LENGTHS[5]):
        assert_same(ours.run(ragged(lengths, WIDTH)), stock.run(ragged(lengths, WIDTH)))
    assert "vectorise" in (report if in_file else ours.run.report).fired


@pytest.mark.parametrize("count", [None, 512])
def test_a_large_intermediate_is_not_held_for_all_rows(count):
    def nearest(points, centres):
        return mapped(lambda x: tf.reduce_min(tf.reduce_sum((centres - x) ** 2, 1)), [points])

    rng = np.random.default_rng(0)
    inputs = [(tf.constant(rng.normal(size=(k, 8))), rng.normal(size=(512, 8))) for k in (70, 1)]
    signature = [tf.TensorSpec([rows, 8], tf.float64) for rows in (None, count)]
    ours = assert_batched(nearest, signature, inputs, memory_budget=1)
    concrete = ours.get_concrete_function()
    assert not [op for op in concrete.graph.get_operations() if op.type == "Pow"]
    assert "Pow" in {node.op for node in nodes_in(concrete)}


def test_one_op_runs_row_by_row_and_the_rest_is_batched():
    def body(x, y, ids):
        corners = tf.cast(tf.concat([x[:, :2], x[:, :2] + 1 + tf.sin(x[:, 1:])], 1), tf.float32)
        kept = tf.image.non_max_suppression(corners, tf.cast(x[:, 0], tf.float32), 3)
        return tf.tanh(tf.gather(x, kept) @ W) * tf.reduce_sum(y, 0)

    assert_batched(
        lambda *batch: mapped(body, batch), SIGNATURE, batches(), looped=["NonMaxSuppressionV3"]
    )


def test_eigenvalues_of_a_ragged_size_keep_their_loop():
    def body(x):
        return tf.tanh(tf.linalg.eigvalsh(kernel(tf.sin(x @ W))))

    step = with_gradients(lambda x: mapped(body, [x]))
    stock, ours = stock_and_optimized(step, SIGNATURE[:1], target="cpu")
    assert_same(ours(ragged([3, 2], WIDTH)), stock(ragged([3, 2], WIDTH)))
    assert [f.action for f in ours.report.findings if f.code == "row-loop"] == ["left"]


def test_a_file_needs_no_graphfix(tmp_path):
    def body(x, y, ids):
        return tf.reduce_sum(tf.scan(cell, attend(x, y), W[0]), 0)

    model = tf.Module()
    model.run = tf.function(lambda *batch: mapped(body, batch), SIGNATURE)
    tf.saved_model.save(model, str(tmp_path / "in"))
    report = graphfix.rewrite_file(tmp_path / "in", tmp_path / "out", target="cpu")
    assert "vectorise" in report.fired
    loaded, batch = tf.saved_model.load(str(tmp_path / "out")), next(batches())
    assert_same(
        with_gradients(loaded.run)(*batch),
        tf.function(with_gradients(model.run.python_function))(*batch),
    )


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "64", True])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(graphfix.InputError, match="memory_budget"):
        stock_and_optimized(tf.sin, memory_budget=budget)
