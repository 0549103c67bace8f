"""Every op that has a padding rule, against stock TensorFlow. No other op is ever padded."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from graphfix.passes.masked.rules import RULES

import graphfix
from graphfix.ops.table import RECORDS
from tests.support.compare import assert_same, with_gradients
from tests.support.graphs import ops_in

raw = tf.raw_ops
WEIGHT = tf.constant(np.random.default_rng(0).normal(size=(3, 3)))
SIGNATURE = [
    tf.TensorSpec([None, 3], tf.float64),  # n by 3
    tf.TensorSpec([None, None], tf.float64),  # n by m
    tf.RaggedTensorSpec([None, None], tf.int32, ragged_rank=1),  # Rows of indices below n.
]


def batch(n, m):
    rng = np.random.default_rng(n)
    lengths = rng.integers(1, 4, n)
    ids = rng.integers(0, max(n, 1), lengths.sum()).astype("int32")
    x, y = (tf.constant(rng.uniform(0.2, 0.9, shape)) for shape in ((n, 3), (n, m)))
    return x, y, tf.RaggedTensor.from_row_lengths(ids, lengths, validate=False)


def unary(x, y, ids):
    names = """Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor
    LeakyRelu Lgamma Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike Erfinv Ndtri
    BesselI0e BesselI1e"""
    terms = [tf.acosh(x + 1), tf.cast(tf.cast(x, tf.float32) > 0.5, tf.float64)]
    # In 2.15, XLA's own gradient of this one has only the precision of float32.
    terms.append(tf.math.digamma(tf.stop_gradient(x) if tf.__version__.startswith("2.15") else x))
    for op in (getattr(raw, name) for name in names.split()):
        terms.append(op(**{next(iter(inspect.signature(op).parameters)): x}))
    tests = tf.math.is_finite(x) & ~tf.math.is_inf(x) | tf.math.is_nan(x)
    slopes = tf.reduce_sum(tf.math.polygamma(1.0, tf.cast(tf.stop_gradient(x), tf.float32)), 0)
    bins = raw.Bucketize(input=x, boundaries=[0.5])
    return tf.reduce_sum(tf.add_n(terms), 0), tests, slopes, bins


def unary_gradients(x, y, ids):
    terms = [op(y=x, dy=x * x) for op in (raw.ReciprocalGrad, raw.RsqrtGrad, raw.SigmoidGrad)]
    terms += [op(y=x, dy=x * x) for op in (raw.SqrtGrad, raw.TanhGrad)]
    terms += [op(gradients=x, outputs=-x * x) for op in (raw.EluGrad, raw.SeluGrad)]
    by_feature = (raw.LeakyReluGrad, raw.Relu6Grad, raw.ReluGrad, raw.SoftplusGrad)
    terms += [op(gradients=x, features=x - 0.5) for op in by_feature]
    unordered = tf.stop_gradient(raw.SoftsignGrad(gradients=x, features=x - 0.5))
    return tf.reduce_sum(tf.add_n([*terms, unordered]), 0)


def complex_numbers(x, y, ids):
    z = tf.math.conj(tf.complex(x, x[:, :1]))
    return tf.reduce_sum(tf.math.real(z) * tf.math.imag(z) + tf.abs(z) + tf.math.angle(z), 0)


def binary(x, y, ids):
    """The column is broadcast along a padded axis, where 0 / 0 waits for its gradient."""
    column = x[:, :1] + 1
    ops = [raw.Add, raw.AddV2, raw.Div, raw.DivNoNan, raw.Maximum, raw.Minimum, raw.Mul, raw.Sub]
    ops += [raw.MulNoNan, raw.Pow, raw.RealDiv, raw.SquaredDifference, raw.Atan2]
    ops += [raw.Xdivy, raw.Xlog1py, raw.Xlogy]
    return tf.reduce_sum(tf.add_n([op(x=column, y=y) for op in ops]) / tf.reduce_max(y, 0), 0)


def comparisons(x, y, ids):
    a, b = tf.cast(y * 20, tf.int32), tf.cast(x[:, :1] * 9, tf.int32)
    bits = tf.bitwise.invert((a & b) + (a | b) * (a ^ b)) + a // b + a % b
    shifts = (raw.LeftShift, raw.RightShift, raw.TruncateDiv, raw.TruncateMod)
    bits += tf.add_n([op(x=a, y=b) for op in shifts])
    tests = tf.stack([a < b, a <= b, a > b, a >= b, tf.equal(a, b), tf.not_equal(a, b)])
    picked = tf.where(tests[0], y, x[:, :1]), raw.Select(condition=x[:, 0] > 0.5, x=y, y=-y)
    return bits, tf.reduce_all(tests, 1), tf.reduce_any(~tests, 2), picked


def reductions(x, y, ids):
    y = -y
    ops = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod)
    reduced = [op(y, axis) for op, axis in zip(ops, (0, None, 1, 0, 1), strict=True)]
    scans = tf.cumsum(y, reverse=True), tf.math.cumprod(y, axis=1, reverse=True)
    softmaxes = tf.nn.softmax(y), tf.nn.log_softmax(y), tf.nn.softmax(x * x)
    return reduced, scans, softmaxes, tf.argmax(y, 1), tf.argmin(-y, 0), tf.nn.l2_loss(y)


def rarer_reductions(x, y, ids):
    y = tf.math.log(y)
    scans = [tf.math.cumulative_logsumexp(y, 1, reverse=reverse) for reverse in (False, True)]
    return scans, tf.reduce_mean(tf.cast(y * 9, tf.int32), 1), tf.math.reduce_euclidean_norm(y, 1)


def rankings(x, y, ids):
    """Some labels lie in the padding, some scores tie, and one row is not finite."""
    scores = tf.cast(
        tf.round(y * -5) / tf.cast(tf.range(tf.shape(y)[0]), y.dtype)[:, None], "float32"
    )
    hits = tf.math.in_top_k(tf.argmin(y, 1) * 2, scores, 2)
    return hits, tuple(tf.math.top_k(tf.math.log(x), tf.minimum(tf.shape(y)[1], 3)))


def products(x, y, ids):
    x, y = tf.math.log(x), tf.math.log(y)  # The padding is infinite.
    mixed = tf.matmul(y, x, transpose_a=True)
    batched = tf.matmul(y[:, :, None], x[:, None, :]) @ WEIGHT
    third = raw.BatchMatMulV3(x=y[None], y=y, adj_y=True, Tout=tf.float64)
    biased = tf.nn.bias_add(y, tf.reduce_sum(y, 0)), raw.BiasAddGrad(out_backprop=y)
    return mixed, batched, third, biased, tf.einsum("...i,...j->...j", y, x)


def per_example(x, y, ids):
    labels = tf.argmax(x, 1)
    sparse = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x * x)
    dense = raw.SoftmaxCrossEntropyWithLogits(
        features=x * x, labels=tf.one_hot(labels, 3, dtype=x.dtype)
    )
    image = tf.math.log(x[:, :, None, None] * x[:, None, :, None])
    mapped = tf.nn.conv2d(image, WEIGHT[:, :, None, None], 1, "SAME")
    pooled = tf.nn.avg_pool2d(mapped, 2, 1, "VALID") + tf.nn.max_pool2d(mapped, 2, 1, "VALID")
    return sparse, dense[0], pooled, tf.math.top_k(x * x, 2)[0]


def varying_classes(x, y, ids):
    logits = tf.math.log(y) * 30
    sparse = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(y, 1), logits)
    # These labels do not sum to 1, which the op's gradient takes for granted.
    dense = raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=y * y)
    shared = raw.SoftmaxCrossEntropyWithLogits(features=x * x, labels=WEIGHT[:1])
    return sparse, dense[0], tf.stop_gradient(shared[0])


def matrices(x, y, ids):
    y = tf.math.log(y)
    diagonal = tf.linalg.diag_part(y)
    placed = tf.linalg.diag(diagonal), tf.linalg.set_diag(y, diagonal * 2), tf.linalg.diag(x * x)
    systems = x[:, :, None] * x[:, None, :] + tf.eye(3, dtype=x.dtype)
    solved = tf.linalg.inv(systems), tf.linalg.solve(systems, x[:, :, None])
    results = tf.linalg.band_part(y, 1, 0), *placed, *solved, tf.linalg.cholesky(systems)
    return results, tf.reduce_sum(tf.linalg.cross(x, tf.roll(tf.math.log(x), [2, -1], [0, 1])), 0)


def triangles(x, y, ids):
    x = tf.math.log(x)
    shared = tf.linalg.triangular_solve(WEIGHT * x[0], x[:, :, None])
    system = tf.exp(-tf.square(x[:, :1] - x[:, 0])) + tf.eye(tf.shape(x)[0], dtype=x.dtype)
    solved = tf.linalg.cholesky_solve(tf.linalg.cholesky(system), x), tf.linalg.solve(system, x)
    fixed = tf.stop_gradient(system)  # Stock XLA's own gradient of these is off by 1e-6.
    solved += tf.linalg.det(fixed), tf.linalg.slogdet(fixed)[1]
    return shared, solved, tf.linalg.tensor_diag_part(tf.linalg.tensor_diag(x[:, 0]) + x[:, :1])


def counting(x, y, ids):
    at, n = tf.argmax(y * y, 1), tf.shape(y, tf.int64)[1]
    weights = tf.stop_gradient(x[:, 0] + 1)
    counts = [
        raw.DenseBincount(input=at, size=n, weights=given, binary_output=binary)
        for given, binary in ((weights, False), (weights[:0], False), (weights[:0], True))
    ]
    edges = tf.cumsum(y, 1)
    queries = tf.concat([x * 3, x * np.inf], 1)
    found = [tf.searchsorted(edges, queries, side) for side in ("left", "right")]
    return tf.stop_gradient(counts), found


def convolution_gradients(x, y, ids):
    image, kernel = x[:, :, None, None] * x[:, None, :, None], WEIGHT[:, :, None, None]
    with tf.GradientTape() as tape:
        tape.watch([image, kernel])
        mapped = tf.nn.conv2d(tf.math.log(image), kernel, 1, "SAME")
        pooled = tf.nn.avg_pool2d(mapped, 2, 1, "VALID") ** 2
    window = {"ksize": [1, 1, 1, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
    # XLA has no gradient of this op for float64.
    routed = raw.MaxPoolGrad(orig_input=image, orig_output=image, grad=mapped, **window)
    return tape.gradient(pooled, [image, kernel]), tf.stop_gradient(routed)


def sequences(x, y, ids):
    steps, kernel = tf.math.log(y)[:, :, None], WEIGHT[:2, None, :]
    with tf.GradientTape() as tape:
        tape.watch([steps, kernel])
        mapped = [tf.nn.conv1d(steps, kernel, 1, padding) ** 2 for padding in ("SAME", "VALID")]
    best = tf.math.top_k(-y, 2), tf.sort(-y)
    return mapped, tape.gradient(mapped, [steps, kernel]), tf.nest.flatten(best)


def with_inner_gradient(function, *sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = function(*sources)
        waves = [tf.sin(result) for result in results]
    return results, tape.gradient(waves, sources)


def strided_convolutions(x, y, ids):
    """With a stride, the border before the image depends on its true size."""

    def convolve(image, kernel):
        explicit = [[0, 0], [2, 1], [0, 2], [0, 0]]
        return (
            tf.nn.conv2d(image, kernel, [2, 3], "SAME"),
            tf.nn.conv2d(image, kernel[:2, :2], 2, "VALID"),
            tf.nn.conv2d(image, kernel, 2, explicit),
            tf.nn.depthwise_conv2d(image, kernel, [1, 2, 2, 1], "SAME"),
        )

    kernel = tf.stack([WEIGHT, WEIGHT**2], -1)[..., None]
    return with_inner_gradient(convolve, tf.stack([tf.math.log(y), y], -1)[None], kernel)


def dilated_convolutions(x, y, ids):
    def convolve(steps, kernel):
        return [tf.nn.convolution(steps, kernel, padding="SAME", dilations=3)]

    return with_inner_gradient(convolve, tf.math.log(y)[:, :, None], WEIGHT[:, None, :2])


def pooling(x, y, ids):
    def maxima(image):
        return [tf.nn.max_pool2d(image, 3, [1, 2], "SAME"), tf.nn.max_pool2d(image, 2, 2, "VALID")]

    image = tf.math.log(y)[None, :, :, None]
    means = with_inner_gradient(lambda i: [tf.nn.avg_pool2d(i, [3, 4], [1, 2], "SAME")], image)
    # Of equal elements, the first gets the gradient.
    routed = with_inner_gradient(maxima, tf.floor(image * 2))[1][0]
    return means, maxima(image), tf.stop_gradient(routed)


def mirrors(x, y, ids):
    def mirror(y):
        reflected = tf.pad(y, [[0, 0], [1, tf.shape(y)[1] // 2]], "REFLECT")
        flipped = tf.reverse_sequence(y, tf.argmax(y, 1) + 1, 1, 0)
        return tf.pad(y, [[1, 2], [0, 2]], "SYMMETRIC"), reflected, flipped

    return with_inner_gradient(mirror, tf.math.log(y))


def computed_indices(x, y, ids):
    def pick(y):
        return y[:, tf.argmax(y[0])], y[-1 - tf.argmax(y[:, 0])]

    return with_inner_gradient(pick, tf.math.log(y))


def computed_sizes(x, y, ids):
    y, (n, m) = tf.math.log(y), tf.unstack(tf.shape(y))
    half = tf.cast(tf.math.ceil(0.5 * tf.cast(n, tf.float32)), tf.int32)
    rest = tf.split(y, tf.stack([1, tf.minimum(m - 9, 0) // 9]), 1, num=2)
    wrapped = tf.constant([1103515245]) * 5 % 7 + 1  # The product overflows.
    tiled = tf.tile(y[0], wrapped)
    return y[:half], y * tf.linspace(tf.constant(0, y.dtype), 1, m), rest, tiled


def shapes(x, y, ids):
    x, y, (n, m) = x * x, y * y, tf.unstack(tf.shape(y))
    flat = tf.reshape(y, [-1])
    reshaped = flat, tf.reshape(flat, [m, n]), tf.reshape(x, [-1]), tf.reshape(y, [n, 1, -1])
    tiled = tf.tile(x, [2, m]), tf.tile(x[:1], [m, 1]), tf.broadcast_to(x[:, :1], [2, n, m])
    moved = tf.transpose(y), tf.squeeze(tf.expand_dims(y, 1), 1), tf.reverse(y, [0, 1])
    same = tf.identity_n([tf.ensure_shape(x, [None, 3]), y])
    return reshaped, tiled, moved, same, tf.fill([m, n], tf.reduce_sum(x)) * 2


def joins(x, y, ids):
    x, y, m = x * x, y * y, tf.shape(y)[1]
    joined = tf.concat([y, x, y], 1), tf.concat([x, x], 1), tf.concat([WEIGHT, x], 0)
    split = tf.split(joined[0], [m, -1], 1), tf.split(tf.concat([x, -x], 0), 2)
    padded = tf.pad(y, [[1, m], [m, 0]]), tf.pad(x, [[1, 2], [0, 1]], constant_values=3.0)
    return joined, split, tf.stack(tf.unstack(x, axis=1)), padded


def slices(x, y, ids):
    y, m = y * y, tf.shape(y)[1]
    strided = y[1:, :-1], y[-1], y[::-1, m // 2 :], y[..., None, 1::2], y[:4], y[-3:, 0]
    back = raw.StridedSliceGrad(
        shape=tf.shape(y), begin=[1, 0], end=[0, 0], strides=[1, 2], dy=y[1:, ::2], end_mask=3
    )
    return (
        strided,
        back,
        tf.slice(y, [0, m // 2], [-1, m - m // 2]),
        tf.slice(x * x, [1, 1], [-1, 2]),
    )


def indexing(x, y, ids):
    x, y, n, at = tf.math.log(x), y * y, tf.shape(x)[0], ids.flat_values
    rows, pairs = tf.gather(x, at), tf.stack([at, at % 3], 1)
    best = tf.gather(y, tf.argmax(y, 1), batch_dims=1)
    ops = (raw.UnsortedSegmentSum, raw.UnsortedSegmentProd)
    segments = [op(data=rows, segment_ids=at - 1, num_segments=n) for op in ops]
    for op in (raw.UnsortedSegmentMax, raw.UnsortedSegmentMin):
        segments.append(tf.gather(op(data=rows, segment_ids=at, num_segments=n), at))
    picked = tf.gather_nd(x, pairs)
    scattered = [
        op(x, pairs, picked) for op in (tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub)
    ]
    for op in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min):
        scattered.append(op(x, pairs, tf.reverse(picked, [0])))
    updated = tf.tensor_scatter_nd_update(x, tf.range(1, n)[:, None], 2 * x[:-1])
    diagonal = tf.stack([tf.range(n)] * 2, 1)
    dense = tf.compat.v1.sparse_to_dense(diagonal, [n, n], x[:, 0], tf.reduce_sum(y))
    return best, dense, segments, scattered, updated, tf.scatter_nd(pairs, picked, tf.shape(x))


PROGRAMS = [
    unary,
    unary_gradients,
    complex_numbers,
    binary,
    comparisons,
    reductions,
    rarer_reductions,
    rankings,
    products,
    per_example,
    varying_classes,
    matrices,
    triangles,
    counting,
    convolution_gradients,
    sequences,
    strided_convolutions,
    dilated_convolutions,
    pooling,
    mirrors,
    computed_indices,
    computed_sizes,
    shapes,
    joins,
    slices,
    indexing,
]


def padded(program, signature=SIGNATURE, **options):
    stock = tf.function(program, input_signature=signature, autograph=False)
    optimized = graphfix.optimize(stock, target="xla", **options)
    optimized.get_concrete_function()
    recompiles = [f for f in optimized.report.findings if f.code.startswith("recompiles")]
    assert [(f.action.value, f.reasons) for f in recompiles] == [("rewritten", ())]
    return stock, optimized


@pytest.mark.parametrize("program", PROGRAMS)
def test_padding_reaches_no_result_and_no_gradient(program):
    stock, optimized = padded(program)
    for sizes in [(5, 7), (7, 2), (8, 8)]:  # One bucket, from nearly empty to full.
        args = batch(*sizes)
        assert_same(with_gradients(optimized)(*args), with_gradients(stock)(*args))


def updates(table):
    def program(x, y, ids):
        at = ids.flat_values
        before = tf.gather(table, at) * tf.gather(x, at)
        table.scatter_add(tf.IndexedSlices(before, at))
        table.scatter_sub(tf.IndexedSlices(tf.gather(table, at) / 2, at))
        table.scatter_update(tf.IndexedSlices(x[1:] * 2, tf.range(1, tf.shape(x)[0])))
        for scatter in (table.scatter_mul, table.scatter_max, table.scatter_div, table.scatter_min):
            scatter(tf.IndexedSlices(tf.gather(x, at) + 0.5, at))
            before += tf.reduce_sum(table, 0)
        table.assign_add(tf.tile(x[:3], [3, 1]))
        table.assign_sub(tf.tile(x[-3:] ** 2, [3, 1]))
        return before, table.read_value()

    return program


def test_updates_skip_the_padding():
    tables = [tf.Variable(tf.ones([9, 3], tf.float64)) for _ in range(2)]
    optimized = padded(updates(tables[0]))[1]
    assert_same(optimized(*batch(5, 1)), updates(tables[1])(*batch(5, 1)))


def normalisation(ragged):
    """As tf_keras normalises a layer, and then as it normalises a batch when it predicts."""
    x = tf.math.log(ragged.flat_values)
    sources = [x, x[:, 0] + 2]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        normalise = tf.compat.v1.nn.fused_batch_norm
        layer = normalise(x[None, :, :, None], sources[1], x[:, 1], data_format="NCHW")[0]
        totals = tf.reduce_sum(x * x, 0)
        known = normalise(x[:, None, None], totals, totals, -totals, totals, is_training=False)[0]
        loss = tf.reduce_sum(tf.sin(layer)) + tf.reduce_sum(known**2)
    return layer, known, [tf.stop_gradient(g) for g in tape.gradient(loss, sources)]


FLOAT32 = [tf.RaggedTensorSpec([None, None, 3], tf.float32, ragged_rank=1)]


def test_fused_normalisation_which_takes_no_float64():
    ragged = tf.RaggedTensor.from_row_lengths(tf.cast(batch(5, 1)[0], tf.float32), [2, 3])
    stock, optimized = padded(normalisation, FLOAT32)
    assert_same(with_gradients(optimized)(ragged), with_gradients(stock)(ragged))


def noise(x, y, ids):
    draws = (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)
    coins = tf.random.uniform(tf.shape(y * y), 0, 2, tf.int32)
    return [*(draw(tf.shape(y * y)) for draw in draws), tf.cast(coins, tf.float32) * 2]


def test_unseeded_numbers_keep_their_distribution():
    draws = np.stack(padded(noise)[1](*batch(70, 70)))
    assert draws.shape == (4, 70, 70)
    np.testing.assert_allclose(draws.mean((1, 2)), [0.5, 0, 0, 1], atol=0.1)
    np.testing.assert_allclose(draws.std((1, 2)), [0.29, 1, 0.88, 1], atol=0.1)


def draws(x, y, ids):
    chances = tf.math.log(y[:1])
    return tf.random.shuffle(y * y), tf.random.categorical(chances, tf.size(y) * 200)


def test_nothing_is_drawn_from_the_padding():
    x, y, ids = batch(20, 3)
    shuffled, classes = padded(draws)[1](x, y, ids)
    assert sorted(shuffled.numpy().tolist()) == sorted((y * y).numpy().tolist())
    assert (shuffled != y * y).numpy().any()
    np.testing.assert_allclose(np.bincount(classes[0]) / 12000, y[0] / np.sum(y[0]), atol=0.03)


def slice_gradient(x, y, ids):
    with tf.GradientTape() as tape:
        tape.watch(y)
        loss = tf.reduce_sum(tf.sin(tf.slice(y, [tf.shape(y)[0] // 2, 1], [-1, -1])))
    return tape.gradient(loss, y)


def test_the_gradient_of_a_slice_as_it_is_traced_for_xla():
    compiled = tf.function(slice_gradient, input_signature=SIGNATURE, jit_compile=True)
    optimized = graphfix.optimize(compiled)
    for sizes in [(5, 7), (7, 2), (8, 8)]:
        assert_same(optimized(*batch(*sizes)), slice_gradient(*batch(*sizes)))
    assert "xla_regions" in optimized.report.fired and not optimized.report.remaining


def test_each_rule_has_a_program_or_a_record():
    programs = [*PROGRAMS, noise, draws, updates(tf.Variable(tf.ones([9, 3], tf.float64)))]
    traces = [tf.function(p, autograph=False).get_concrete_function(*SIGNATURE) for p in programs]
    traces.append(tf.function(normalisation, autograph=False).get_concrete_function(*FLOAT32))
    traces.append(tf.function(slice_gradient, jit_compile=True).get_concrete_function(*SIGNATURE))
    assert RULES.keys() - RECORDS.keys() - {op for trace in traces for op in ops_in(trace)} == set()


def broadcast_step(x, y, ids):
    with tf.GradientTape() as tape:
        tape.watch([x, y])
        loss = tf.reduce_mean(tf.square(tf.matmul(x, x, transpose_b=True) * y + 1))
    return loss, tape.gradient(loss, [x, y])


@pytest.mark.parametrize("sizes", [(5, 5), (5, 1), (0, 0)])
def test_a_size_may_turn_out_to_be_one_or_zero(sizes):
    stock, optimized = padded(broadcast_step)
    assert_same(optimized(*batch(*sizes)), stock(*batch(*sizes)))


def test_an_empty_batch():
    def program(x, y, ids):
        at, n = ids.flat_values, tf.shape(x)[0]
        pooled = tf.math.unsorted_segment_sum(tf.gather(x * x, at), at, n)
        return pooled, tf.reshape(y * y, [n, -1]), tf.concat([x * x, WEIGHT], 0)[-2:]

    stock, optimized = padded(program)
    assert_same(optimized(*batch(0, 2)), stock(*batch(0, 2)))


def test_the_gradient_of_an_empty_batch_of_empty_rows():
    def program(x, y, ids):
        return tf.reverse(y * y, [1]), tf.concat([y * y, y], 1)

    got, want = (with_gradients(f)(*batch(0, 0)) for f in reversed(padded(program)))
    assert_same(got, want)


def test_the_gradient_of_a_convolution_of_empty_rows():
    """The stock kernel leaves this gradient unset, so there is nothing to compare it with."""
    kernel = tf.Variable(WEIGHT[:, None])
    optimized = padded(lambda x, y, ids: tf.nn.conv1d(y[:, :, None], kernel, 1, "SAME"))[1]
    result, gradients = with_gradients(optimized, [kernel])(*batch(3, 0))
    assert_same((result, gradients[-1]), (tf.zeros([3, 0, 3], tf.float64), tf.zeros_like(kernel)))


def test_the_padding_ties_with_no_infinite_element():
    def program(x, y, ids):
        return tf.reduce_max(y - np.inf, 1), tf.reduce_min(y + np.inf), tf.argmax(y - np.inf, 1)

    def gradient(function, x, y, ids):
        with tf.GradientTape() as tape:
            tape.watch(y)
            results = function(x, y, ids)
        return results, tape.gradient(results[:2], y)

    assert_same(*(gradient(function, *batch(5, 3)) for function in padded(program)))


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_sort_loses_no_nan_to_the_padding(dtype):
    def program(x, y, ids):
        values = tf.cast(y, dtype)
        return tf.sort(values), tf.argsort(values)

    x, _, ids = batch(2, 1)
    y = tf.constant([[1, np.nan, np.inf], [-np.nan, np.inf, -np.inf]], tf.float64)
    values, order = padded(program)[1](x, y, ids)
    np.testing.assert_array_equal(np.sort(values), np.sort(y))
    np.testing.assert_array_equal(np.sort(order), [[0, 1, 2]] * 2)


def test_a_nan_sends_no_argmax_into_the_padding():
    stock, optimized = padded(lambda x, y, ids: (tf.argmax(y * 2, 1), tf.argmin(y * 2, 1)))
    x, _, ids = batch(3, 1)
    y = tf.constant([[1, 2, np.nan], [3, np.nan, 1], [np.nan] * 3], tf.float64)
    assert_same(optimized(x, y, ids), stock(x, y, ids))


def test_a_label_finds_no_class_in_the_padding():
    def program(x, y, ids):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y)[0]), y * y)

    losses = padded(program)[1](*batch(5, 3))
    assert list(np.isnan(losses)) == [False] * 3 + [True] * 2


def test_a_filler_gets_no_gradient():
    def program(x, y, ids):
        return tf.pad(y * y, [[1, 1], [0, 0]], constant_values=tf.reduce_sum(x) * 2)

    got, want = (with_gradients(f)(*batch(5, 3)) for f in reversed(padded(program)))
    assert_same(got, want)


def test_a_sparse_gradient_passes_a_join_of_inputs():
    def program(x, y, ids):
        return tf.tanh(tf.gather(tf.concat([x, x], 0), ids.flat_values * 2))

    got, want = (with_gradients(f)(*batch(5, 3)) for f in reversed(padded(program)))
    assert isinstance(want[1][0], tf.IndexedSlices)
    assert_same(got, want)


def test_the_gradient_of_a_product_is_padded():
    def program(x, y, ids):
        with tf.GradientTape() as tape:
            tape.watch(y)
            products = tf.reduce_prod(y, 0)
        return tape.gradient(products, y)

    stock, optimized = padded(program)
    assert_same(optimized(*batch(5, 3)), stock(*batch(5, 3)))


def test_sizes_that_share_a_bucket_but_do_not_fit_still_fail():
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
        padded(broadcast_step)[1](*batch(5, 6))


def test_a_band_that_is_wider_than_its_matrix_still_fails():
    for function in padded(lambda x, y, ids: tf.linalg.band_part(y * y, 6, 0)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(*batch(5, 7))


def test_second_order_gradients():
    def program(x, y, ids):
        return tf.reduce_sum(tf.nn.softmax(tf.slice(x * x, [0, 0], [-1, 1]) / y), 0) ** 2

    stock, optimized = (with_gradients(with_gradients(f)) for f in padded(program))
    assert_same(optimized(*batch(5, 3)), stock(*batch(5, 3)))


def test_the_second_gradient_of_a_segment_product_divides_by_no_padding():
    def program(x, y, ids):
        return tf.math.unsorted_segment_prod(x * 2, tf.range(tf.shape(x)[0]) // 2, 3)

    stock, optimized = (with_gradients(with_gradients(f)) for f in padded(program))
    assert_same(optimized(*batch(5, 3)), stock(*batch(5, 3)))


def test_the_second_gradient_of_a_transposed_convolution():
    def program(x, y, ids):
        shape = [tf.shape(y)[0], 2 * tf.shape(y)[1], 3]
        return tf.nn.conv1d_transpose(tf.math.log(y)[:, :, None], WEIGHT[:, :, None], shape, 2)

    stock, optimized = (with_gradients(with_gradients(f)) for f in padded(program))
    assert_same(optimized(*batch(5, 3)), stock(*batch(5, 3)))
