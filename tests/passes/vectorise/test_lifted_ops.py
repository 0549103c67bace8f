"""Each lifted op against the stock loop: values, errors and gradients.

A body gets x of shape [n, 3], ids of shape [n] in [0, 3), and the row's own vector v of shape [3].
Bodies that stock cannot run on empty rows stand alone, so that they do not hide the others there.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from graphfix.passes.vectorise.decompositions import DECOMPOSITIONS
from graphfix.passes.vectorise.interpreter import RULES as LIFTED
from graphfix.passes.vectorise.rules import encoding, lists, loops

from graphfix.ops.table import RECORDS
from tests.support.compare import stock_and_optimized
from tests.support.graphs import ops_in, ops_on_host
from tests.support.loops import LENGTHS, WIDTH, assert_vectorised, mapped, ragged, ragged_spec

W = np.random.default_rng(1).normal(size=(WIDTH, 4))
CUBE = np.random.default_rng(2).normal(size=(WIDTH, 2, 2))
KERNEL = np.random.default_rng(3).normal(size=(4, WIDTH, 2))
with tf.device("/CPU:0"):
    TABLE = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.int64([0, 2]), np.int64([7, 9])), -1
    )


def n(x):
    return tf.shape(x)[0]


def real(x):
    return tf.cast(x, tf.float64)


def local(x, ids):
    """Indices into the row itself."""
    return (ids * 7) % tf.maximum(n(x), 1)


def normalised(op, x):
    """As Keras's layer norm uses the op: each of the row's vectors is a channel."""
    channels = {"scale": tf.ones([n(x)]), "offset": tf.zeros([n(x)]), "mean": [], "variance": []}
    images = tf.reshape(x, [1, n(x), WIDTH, 1])
    return getattr(tf.raw_ops, op)(x=images, data_format="NCHW", **channels)[0][0]


def on_images(x, *_):
    """Some of these ops have no gradient, and most take only float32."""
    images = tf.cast(x, tf.float32)[:, :, None, None] * np.float32(W[..., None])
    ops, fixed, size = tf.raw_ops, tf.stop_gradient(images), [2, 5]
    volumes, kernel = images[:, None], tf.constant(CUBE[:2, :, None], tf.float32)
    shear = {
        "transforms": [[1, 0.2, 0, 0, 1, 0.4, 0, 0]],
        "output_shape": size,
        "interpolation": "BILINEAR",
    }
    squares = tf.nn.space_to_depth(images[:, :2], 2)
    spots, window = tf.concat([images, -images], 3), {"strides": [1] * 4, "padding": "SAME"}
    without_gradient = [
        tf.image.adjust_contrast(fixed, 0.5),
        ops.ResizeArea(images=fixed, size=size),
        ops.ImageProjectiveTransformV2(images=fixed, **shear),
        ops.ImageProjectiveTransformV3(images=fixed, fill_value=1.0, **shear),
        tf.image.extract_patches(fixed, [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
    ]
    return [
        *(pool(images, 2, 1, "SAME") for pool in (tf.nn.avg_pool2d, tf.nn.max_pool2d)),
        *(pool(volumes, 2, 1, "SAME") for pool in (tf.nn.avg_pool3d, tf.nn.max_pool3d)),
        *(op(images, kernel, [1] * 4, "SAME") for op in (tf.nn.conv2d, tf.nn.depthwise_conv2d)),
        tf.nn.conv3d(volumes, kernel[None], [1] * 5, "SAME"),
        *(tf.image.resize(images, size, method) for method in ("bilinear", "nearest", "bicubic")),
        tf.nn.depth_to_space(squares * 2, 2),
        tf.nn.conv2d_transpose(spots, kernel, [n(x), 6, 8, 1], 2),
        ops.DepthwiseConv2dNativeBackpropInput(
            input_sizes=tf.shape(images), filter=kernel, out_backprop=spots, **window
        ),
        *map(tf.stop_gradient, without_gradient),
    ]


def windows(x, padding, *strides):
    pair, rows = tf.stack([x, tf.sin(x)]), x[None, None]
    return [
        made
        for stride in strides
        for made in (
            tf.nn.conv1d(x[None], KERNEL, stride, padding)[0],
            tf.nn.conv1d(pair, KERNEL[:2], stride, padding)[1],
            tf.nn.depthwise_conv2d(rows, KERNEL[None], [1, stride, stride, 1], padding)[0, 0],
            *(pool(pair, 3, stride, padding)[1] for pool in (tf.nn.avg_pool1d, tf.nn.max_pool1d)),
        )
    ]


def sets(ids, v):
    own, other = (ids * n(ids) % 7)[None], tf.cast(v * 3, tf.int32)[None]
    made = [f(own, other) for f in (tf.sets.intersection, tf.sets.union, tf.sets.difference)]
    made.append(tf.sets.difference(own[:, 1:], own + 1, aminusb=False))
    return [
        part
        for one in made
        for part in (one.indices, one.dense_shape, tf.sets.size(one), tf.sparse.to_dense(one)[0])
    ]


def by_parts(x, ids):
    parts = tf.dynamic_partition(x, ids, 3)
    places = tf.dynamic_partition(tf.range(n(x)), ids, 3)
    changed = [tf.sin(parts[0]), parts[1] * 2, parts[2] - 1, -x[:1]]
    return tf.dynamic_stitch([*places, tf.range(n(x[:1]))], changed)


BODIES = {
    "sets": lambda x, ids, v: sets(ids, v),
    "list difference": lambda x, ids, v: tuple(tf.raw_ops.ListDiff(x=ids, y=ids[:2] - 1)),
    "partitions": lambda x, ids, v: tf.dynamic_partition(x, ids, 3),
    "a partition that may not exist": lambda x, ids, v: tf.dynamic_partition(
        x, ids * (n(x) // 6), 2
    ),
    "permutations": lambda x, ids, v: (
        tf.math.invert_permutation(tf.argsort(ids, stable=True)),
        tf.reverse_sequence(x[None], [n(x) * 2 // 3], 1)[0],
    ),
    "what may be no permutation": lambda x, ids, v: tf.math.invert_permutation(
        tf.range(n(x)) % 5 - n(x) // 60
    ),
    "repeats": lambda x, ids, v: (tf.repeat(x, ids, axis=0), tf.repeat(v, [n(x), 0, 2])),
    "stitching": lambda x, ids, v: by_parts(x, ids),
    "dilation": lambda x, ids, v: [
        tf.nn.convolution(tf.stack([x, -x])[:count], KERNEL[:3], 1, "SAME", dilations=rate)[-1]
        for count, rate in ((1, 2), (2, 3))
    ],
    "frames": lambda x, ids, v: tf.signal.frame(x, 3, 2, axis=0),
    "spectra": lambda x, ids, v: (
        tf.signal.irfft(tf.signal.rfft(x, [4]) * 2j),
        tf.math.real(tf.signal.ifft(tf.signal.fft(tf.complex(x, x * x)) * 1j)),
    ),
    "nth element": lambda x, ids, v: tf.raw_ops.NthElement(input=x, n=1),
    "spacing": lambda x, ids, v: tf.linspace(v[0], v[1], n(x)) * x[:, 0],
    "a broadcast that may not fit": lambda x, ids, v: tf.broadcast_to(x[:5], [n(x), WIDTH]),
    "a broadcast of a row of one": lambda x, ids, v: tf.broadcast_to(x[:1], [n(x), WIDTH]),
    "windows": lambda x, ids, v: windows(x, "SAME", 1, 2, 3),
    "windows that may not fit": lambda x, ids, v: windows(
        tf.concat([x, W.T[:2]], 0), "VALID", 1, 2
    ),
    "windows with a border of their own": lambda x, ids, v: (
        tf.nn.conv1d(tf.pad(x, [[3, 0], [0, 0]])[None], KERNEL, 1, "VALID")[0] + x[:, :2],
        tf.nn.conv2d(x[None, ..., None], KERNEL[:, :, None], 2, [[0, 0], [4, 1], [0, 0], [0, 0]])[
            0
        ],
        tf.nn.conv2d(tf.stop_gradient(x[None, None]), KERNEL[None], 1, "SAME", dilations=2)[0, 0],
    ),
    "pointwise": lambda x, ids, v: (
        tf.tanh(x) * W[:, 0] + v - real(ids)[:, None],
        tf.where(x > 0, x, v),
        tf.where(ids > 0, 1.0, 0.5),
        tf.compat.v1.where(ids > 0, x, -x),
        tf.nn.bias_add(x, W[:, 1]) + tf.nn.bias_add(x, v),
        tf.add_n([x, x * x, tf.zeros_like(x)]),
        tf.clip_by_value(x, -0.55, 0.55),
        tf.nn.silu(v * 2 + W[:, 0]),
        tf.cast(x, tf.int32) == ids[:, None],
        tf.transpose(tf.transpose(x) * v[:, None] + real(ids)),
        x[:, None, :] - W.T,
    ),
    "matmul": lambda x, ids, v: (
        x @ W,
        tf.linalg.matvec(x, v),
        tf.linalg.matvec(x, W[:, 0]),
        tf.transpose(tf.matmul(W, x, transpose_a=True, transpose_b=True)),
        x @ (v[:, None] * W),
        v[None] @ W,
        tf.tensordot(x, CUBE, 1),
        tf.einsum("nd,dij->nji", x, CUBE),
        tf.einsum("nd,nd->n", x, x + 1),
        tf.einsum("ni,nj->nij", x, x),
        x[:, None, :] @ W,
        x[:, :, None] @ x[:, None, :],
    ),
    "contracting rows": lambda x, ids, v: (
        tf.matmul(x, x, transpose_a=True),
        tf.transpose(x) @ tf.tanh(x @ W),
        tf.tensordot(x, x, [[0], [0]]),
        tf.einsum("n,nd->d", real(ids), x),
        tf.einsum("nd,ne->ed", x, x @ W),
        tf.einsum("nd,d->", x, v),
        tf.einsum("nd->d", x),
        tf.linalg.matvec(x, x[:, 0], transpose_a=True),
        tf.matmul(x, x, transpose_a=True) + tf.linalg.diag(v),
        tf.linalg.solve(tf.matmul(x, x, transpose_a=True) + np.eye(WIDTH), v[:, None]),
    ),
    "matrices": lambda x, ids, v: (
        tf.linalg.band_part(square := v[:, None] * v + np.eye(WIDTH), 1, 0),
        *(f(square) for f in (tf.linalg.cholesky, tf.linalg.det, tf.linalg.inv)),
        tf.linalg.slogdet(square)[1],
        tf.linalg.triangular_solve(square, v[:, None]),
        tf.linalg.diag_part(square) + tf.raw_ops.MatrixDiagPart(input=square),
        tf.raw_ops.ConjugateTranspose(x=x[:, None], perm=[0, 2, 1]),
    ),
    "normalisation": lambda x, ids, v: [
        normalised(op, tf.cast(tf.stop_gradient(x), tf.float32))
        for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
    ],
    "reductions": lambda x, ids, v: (
        *(f(x, 0) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_min)),
        *(f(x) for f in (tf.reduce_sum, tf.reduce_max, tf.nn.l2_loss)),
        *(f(x, 1) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max)),
        tf.reduce_sum(x, keepdims=True),
        tf.reduce_max(tf.transpose(x), 1, keepdims=True),
        tf.reduce_any(x > 1, 0),
        tf.reduce_all(x > -1),
        *(f(ids - 1) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_min)),
        tf.reduce_sum(v),
    ),
    # Apart, since TensorFlow's gradient of a product works out its shapes on the host.
    "product": lambda x, ids, v: (tf.reduce_prod(x, 0), tf.reduce_prod(x), tf.reduce_prod(ids + 1)),
    "means": lambda x, ids, v: (tf.reduce_mean(x, 0), tf.reduce_mean(x), x - tf.reduce_mean(x, 0)),
    "integer mean": lambda x, ids, v: tf.reduce_mean(tf.concat([ids * -3, [1]], 0)),
    "softmax": lambda x, ids, v: (
        tf.nn.softmax(x),
        tf.nn.softmax(x, 0),
        tf.nn.log_softmax(x[:, 0]),
        tf.nn.softmax(v),
    ),
    "logsumexp": lambda x, ids, v: (tf.reduce_logsumexp(x, 0), tf.reduce_logsumexp(x, 1)),
    "argmax": lambda x, ids, v: (
        tf.argmax(x),
        tf.argmin(x[:, 0], output_type=tf.int32),
        tf.argmax(x, 1),
        tf.argmax(ids),
        tf.gather(x, tf.argmax(x[:, 1])),
        tf.argmax(v),
    ),
    "scans": lambda x, ids, v: (
        tf.cumsum(x),
        tf.cumsum(x[:, 0], exclusive=True, reverse=True),
        tf.cumsum(x, 1),
        tf.cumsum(ids),
        tf.cumsum(ids, exclusive=True),
        tf.reverse(x, [0]),
        tf.reverse(x, [1, 0]),
    ),
    "sorting": lambda x, ids, v: (
        tf.sort(x[:, 0]),
        tf.sort(tf.cast(x, tf.float32), 0, "DESCENDING"),
        tf.argsort(x[:, 1]),
        tf.argsort(ids, stable=True),
        tf.sort(x, 1),
    ),
    "top k": lambda x, ids, v: (
        *tf.math.top_k(x[:, 0], 2),
        *tf.math.top_k(tf.cast(tf.transpose(x), tf.float32), 2),
        *tf.math.top_k(x, 2),
    ),
    "top k of the row's choice": lambda x, ids, v: tuple(
        tf.math.top_k(x[:, 0], tf.minimum(n(x), 3))
    ),
    "lengths": lambda x, ids, v: (
        tf.shape(x),
        tf.size(x, tf.int64),
        x / real(n(x)),
        x * real(tf.range(n(x)))[:, None],
        tf.range(1, n(x) + 4, 2),
        tf.range(n(x), 0, -1),
        x[:, 0] * tf.range(n(x), dtype=tf.float64),
        tf.fill([n(x), 2], v[0]),
        tf.ones([n(x) * 2], tf.float64),
        tf.broadcast_to(v, tf.shape(x)),
        tf.one_hot(ids, 3),
        tf.one_hot(1, n(x)),
        tf.sequence_mask(n(x), 4),
    ),
    "reshape": lambda x, ids, v: (
        tf.reshape(x, [-1]),
        tf.reshape(x, [n(x), 1, WIDTH]),
        tf.reshape(tf.reshape(x, [-1]), [-1, WIDTH]) + x,
        tf.reshape(x @ W, [n(x), 2, -1]),
        tf.reshape(x @ W, [-1, 2]),
        tf.reshape(tf.transpose(x), [-1]),
        tf.transpose(tf.reshape(x, [WIDTH, -1])),
        tf.reshape(v, [1, -1]),
        tf.squeeze(x[None, :, None], [0, 2]),
        tf.transpose(tf.stack([x, -x]), [1, 2, 0]),
    ),
    "reshape that may fail": lambda x, ids, v: tf.reshape(tf.concat([x, x[:2]], 0), [-1, 2]),
    "joining": lambda x, ids, v: (
        tf.concat([x, x * x], 0),
        tf.concat([v[None], x, tf.zeros([2, WIDTH], tf.float64)], 0),
        tf.concat([x, real(ids)[:, None]], 1),
        tf.stack([x[:, 0], real(ids)], 1),
        *tf.unstack(x, axis=1)[1:],
        *tf.split(x, [1, 2], 1),
        *tf.split(tf.concat([x, -x], 0), 2),
        tf.tile(x, [2, 2]),
        tf.tile(v[None], [n(x), 1]),
        tf.pad(x, [[1, 2], [0, 1]], constant_values=7),
        tf.pad(x, [[0, 70 - n(x)], [0, 0]]),
    ),
    "slices": lambda x, ids, v: (
        *(x[1:], x[:2], x[:-1], x[-2:], x[::2], x[::-1], x[3:0:-2], x[1:, 1:], x[..., 0]),
        x[1:] - x[:-1],
        x[: n(x) // 2],
        x[:, n(x) % 3],
        v[: n(x)],
        tf.constant(np.arange(5.0))[: n(x)],
        tf.slice(x, [0, 1], [-1, 2]),
        tf.concat([x[:1], x[:-1]], 0) * x,
    ),
    "elements": lambda x, ids, v: (x[0], x[-1], x[n(x) // 2, 1], v[ids[0]]),
    "slices that may fail": lambda x, ids, v: (
        tf.slice(x, [1, 0], [1, 2]),
        tf.slice(x, [1, 0], [n(x) - 1, -1]),
        *tf.split(x, [2, -1]),
        x[1],
    ),
    "gathers": lambda x, ids, v: (
        tf.gather(W, ids),
        tf.gather(v, ids),
        tf.gather(x, local(x, ids)),
        tf.gather_nd(x, tf.stack([local(x, ids), ids], 1)),
        tf.boolean_mask(x, ids > 0),
        tf.boolean_mask(x, x > 0),
        tf.where(x > 0),
    ),
    "gathers on other axes": lambda x, ids, v: (
        tf.gather(x, [2, 0], axis=1),
        tf.gather(x, ids, batch_dims=1),
        tf.gather(x, tf.argsort(v), axis=1),
        tf.gather(v[:, None] * W, tf.argsort(W), batch_dims=1),
        tf.transpose(tf.gather(tf.transpose(x), local(x, ids), axis=1)),
        tf.transpose(tf.gather(W, ids, axis=1)),
    ),
    "gathers by column": lambda x, ids, v: (
        tf.transpose(tf.gather(tf.transpose(x), tf.argsort(tf.transpose(x)), batch_dims=1)),
        tf.gather(tf.transpose(x), [[0, 1], [1, 1], [1, 0]], batch_dims=1),
    ),
    "a gather that may leave its row": lambda x, ids, v: tf.gather(x, ids),
    "a negative gather": lambda x, ids, v: tf.gather(x, tf.where(n(x) == 1, -1, 0) + 0 * ids),
    "segments": lambda x, ids, v: (
        tf.math.unsorted_segment_sum(x, ids, 3),
        tf.math.unsorted_segment_sum(x, local(x, ids) - 1, n(x)) + x,
        tf.math.unsorted_segment_max(x, ids - 1, 2),
        tf.math.unsorted_segment_mean(x, local(x, ids), n(x)),
        tf.math.segment_sum(x, tf.cumsum(ids)),
        tf.math.segment_max(x, tf.cumsum(ids)),
    ),
    "a segment id that may leave its row": lambda x, ids, v: tf.math.unsorted_segment_sum(
        x, ids, n(x)
    ),
    "counts and scatters": lambda x, ids, v: (
        tf.math.bincount(ids),
        tf.math.bincount(ids, minlength=2, maxlength=2),
        tf.math.bincount(local(x, ids), minlength=n(x), dtype=tf.float64),
        tf.scatter_nd(ids[:, None], x, [3, WIDTH]),
        tf.tensor_scatter_nd_add(v, ids[:, None], x[:, 0]),
    ),
    "scatters into the row": lambda x, ids, v: (
        tf.scatter_nd(local(x, ids)[:, None], x, tf.shape(x)),
        tf.tensor_scatter_nd_add(x, local(x, ids)[:, None], x * x),
    ),
    "slices of broadcasts": lambda x, ids, v: [
        cut
        for whole in (
            tf.broadcast_to(x[:, None], [n(x), 2, WIDTH]),
            tf.broadcast_to(v, [n(x), 2, WIDTH]),
            tf.broadcast_to(x[:, :1, None], [n(x), 2, WIDTH]),
            tf.broadcast_to(W[:2, :WIDTH], [n(x), 2, WIDTH]),
            tf.broadcast_to(W[None, :2, :WIDTH], [n(x), 2, WIDTH]),
            tf.broadcast_to(v, [2, 2, WIDTH]),
        )
        for cut in (whole[..., 1:], whole[..., -1], whole[..., None, ::-2], whole[:, :1, 2:2])
    ],
    "slices around a broadcast's ragged axis": lambda x, ids, v: (
        tf.broadcast_to(tf.stack([x[:, :1], -x[:, 1:2]]), [2, n(x), WIDTH])[1],
        tf.reduce_sum(tf.broadcast_to(x, [2, n(x), WIDTH])[..., 1:], 0),
        tf.broadcast_to(tf.stack([v, -v])[:, None], [2, n(x), WIDTH])[1, :, 2],
    ),
    "overwriting scatters": lambda x, ids, v: [
        put(x, tf.range(n(x) // 2)[:, None] * 2, tf.sin(x[: n(x) // 2]))
        for put in (tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)
    ],
    "search": lambda x, ids, v: [
        tf.searchsorted(tf.cumsum(x * x + 1, 1), x + 2, side) for side in ("left", "right")
    ],
    "decompositions": lambda x, ids, v: (
        tf.linalg.eigvalsh(tf.matmul(x, x, True) + np.diag([1, 2, 4])),
        tf.linalg.svd(W[:, :3] + v, compute_uv=False),
        tf.linalg.qr(W[:, :3] + v).r,
    ),
    "a scatter that may leave its row": lambda x, ids, v: tf.tensor_scatter_nd_add(
        x, ids[:, None], x
    ),
    "cross-entropy": lambda x, ids, v: (
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x),
        tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(ids, 3, dtype=tf.float64), x),
        tf.nn.sigmoid_cross_entropy_with_logits(real(ids > 0), x[:, 0]),
        tf.nn.sparse_softmax_cross_entropy_with_logits(n(x) % 3, v),
    ),
    "cross-entropy over the row": lambda x, ids, v: tf.nn.sparse_softmax_cross_entropy_with_logits(
        n(x) // 2, x[:, 0]
    ),
    "cond": lambda x, ids, v: (
        tf.cond(n(x) > 0, lambda: x[0] * v, lambda: -v),
        tf.cond(v[0] > 0, lambda: tf.sqrt(v[0]) * x, lambda: x + 1) + x,
        tf.cond(n(x) > 2, lambda: x[2:], lambda: tf.concat([x, v[None]], 0)),
        tf.cond(n(x) > 1, lambda: tf.cond(x[1, 0] > 0, lambda: 1, lambda: n(x)), lambda: 0),
    ),
    "stretching a row of one": lambda x, ids, v: (x - x[:1], x[-1:] * real(ids)[:, None] + v),
    "lengths that may not match": lambda x, ids, v: x + x[:2],
    "assert": lambda x, ids, v: (
        tf.debugging.assert_greater(n(x), 0, "empty"),
        tf.debugging.assert_less(x, real(9)),
        x * 2,
    )[-1],
    "unique": lambda x, ids, v: (*tf.unique(ids), *tf.unique_with_counts(ids, tf.int64)),
    "switch": lambda x, ids, v: (
        tf.switch_case(n(x) - 1, [lambda: x, lambda: x[1:] * v, lambda: tf.sin(x)]),
        tf.switch_case(n(x) % 2, [lambda: v, lambda: (tf.debugging.assert_less(n(x), 99), -v)[1]]),
    ),
    "table": lambda x, ids, v: TABLE.lookup(tf.cast(ids, tf.int64)),
    "nested function": lambda x, ids, v: tf.function(lambda y: tf.reduce_sum(y * v, 0))(x),
}

ON_HOST = {  # A GPU has no kernel for these in float64, or TensorFlow's gradient asks for the host.
    "table": {"Cast", "LookupTableFindV2"},
    "sets": {"Cast", "GatherV2", "Pack", "SparseToSparseSetOperation", "Transpose"},
    "nth element": {"NthElement"},
    "product": {"GatherV2", "Prod"},
    "cross-entropy": {"LogicalOr", "SparseSoftmaxCrossEntropyWithLogits"},
}

SIGNATURE = [
    ragged_spec(WIDTH),
    ragged_spec(dtype=tf.int32),
    tf.TensorSpec([None, WIDTH], tf.float64),
]


def batches():
    for seed, lengths in enumerate(LENGTHS):
        rng = np.random.default_rng(seed)
        x = ragged(lengths, WIDTH, seed=seed)
        ids = x.with_flat_values(rng.integers(0, 3, sum(lengths), np.int32))
        yield x, ids, tf.constant(rng.normal(size=(len(lengths), WIDTH)))


@pytest.mark.parametrize("name", BODIES)
def test_body(name):
    assert_vectorised(lambda *batch: mapped(BODIES[name], batch), SIGNATURE, batches())


def draws(x, *_):
    return tf.random.categorical(x[None, :, 0], 500)[0], tf.random.categorical(x, 500)


def test_draws_keep_their_distribution():
    logits = np.array([[0, 1, -np.inf], [2, 0, 1], [np.nan, 0, 0], [1, 1, 3], [-1, 0, 1]])
    rows = tf.RaggedTensor.from_row_lengths(np.tile(logits, [40, 1]), [3, 2] * 40)
    stock, ours = stock_and_optimized(lambda x: mapped(draws, [x]), SIGNATURE[:1], target="cpu")

    def shares(along, across):
        drawn = along.numpy().reshape(40, 2, -1), across.values.numpy().reshape(40, 5, -1)
        return np.concatenate([np.eye(3)[own].mean((0, 2)) for own in drawn])

    got, want = shares(*ours(rows)), shares(*stock(rows))
    np.testing.assert_allclose(got, want, atol=0.03)  # Six standard deviations.
    assert ((got == 0) == (want == 0)).all()
    assert [f.action for f in ours.report.findings if f.code == "row-loop"] == ["rewritten"]


def test_images():
    inputs = [[tf.cast(x, tf.float32)] for x, _, _ in batches()][:1]
    assert_vectorised(
        lambda x: mapped(on_images, [x]), [ragged_spec(WIDTH, dtype=tf.float32)], inputs
    )


def test_each_lifted_op_is_in_a_body_or_has_a_record():
    specs = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in SIGNATURE]
    bodies = *BODIES.values(), on_images, draws
    traces = (tf.function(body, specs, autograph=False) for body in bodies)
    tried = {op for trace in traces for op in ops_in(trace.get_concrete_function())}
    # These move rows in and out of a loop, so the tests of whole maps and of inner loops have them.
    movers = {*encoding.RULES, *lists.RULES, *loops.RULES}
    assert not {*LIFTED, *DECOMPOSITIONS} - tried - RECORDS.keys() - movers


@pytest.mark.parametrize("name", BODIES)
def test_the_forms_for_a_gpu(gpu, name):
    with tf.device("/CPU:0"):
        ours = assert_vectorised(
            lambda *b: mapped(BODIES[name], b), SIGNATURE, batches(), target="gpu"
        )
    if "may" not in name:  # The others take the first batch.
        assert ops_on_host(ours, *next(batches())) <= ON_HOST.get(name, set())


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_layers(library):
    layers = library.layers
    embed, dense, norm = (
        layers.Embedding(3, WIDTH),
        layers.Dense(4, "relu"),
        layers.LayerNormalization(),
    )

    def body(x, ids):
        return norm(dense(embed(ids) + x))

    body(tf.ones([2, WIDTH], tf.float32), tf.constant([0, 1]))
    weights = [weight for layer in (embed, dense, norm) for weight in layer.weights]
    variables = [w if isinstance(w, tf.Variable) else w.value for w in weights]
    signature = [ragged_spec(WIDTH, dtype=tf.float32), SIGNATURE[1]]
    inputs = [(tf.cast(x, tf.float32), ids) for x, ids, _ in batches()]
    assert_vectorised(lambda *batch: mapped(body, batch), signature, inputs, variables)
