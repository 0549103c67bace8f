"""A small use of each op. Its inputs are fed, with open sizes; what `call` holds is constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.ops.record import Family
from graphfix.ops.table import ops_of

raw = tf.raw_ops
DATA_TYPES = ("float32", "float64", "int32", "int64", "bool")
INDEX_TYPES = ("int32", "int64")


@dataclass
class Given:
    """Makes the inputs of one trial."""

    dtype: str
    index: str
    rank: int
    n: int = 5  # The size of the first axis.
    extreme: bool = False  # Infinities, or integers that no narrower type holds.
    random: Any = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, 3, 2, 2, 3, 2, 2)[: self.rank]

    def x(self, *shape: int, scalar: bool = False) -> np.ndarray:
        sizes = () if scalar else shape or self.shape
        values = np.array(self.random.choice([-7.5, -3, -2, -1.25, 0.5, 1, 2, 2, 4.5, 6], sizes))
        if self.dtype == "bool":
            return np.asarray(values > 0)
        result = values.astype(self.dtype)
        if result.dtype.kind != "f":
            result[result == 0] = 5
        if self.extreme and result.dtype.kind == "f":
            result.reshape(-1)[::3] = np.inf * np.sign(result.reshape(-1)[::3])
        elif self.extreme:
            result *= 2**31 + 2**30 + 1 if self.dtype == "int64" else 2**24 + 1
        return result

    def i(self, values: Any) -> np.ndarray:
        return np.array(values, self.index)

    def c(self, values: Any) -> tf.Tensor:
        return tf.constant(values, self.index)

    def ids(self, *values: int) -> np.ndarray:
        """One for each row."""
        return self.i(values[: self.n])

    def flags(self, *shape: int) -> np.ndarray:
        return np.asarray(self.random.random(shape or self.shape) < 0.5)


@dataclass
class Sample:
    op: str
    call: Callable[..., Any]  # Of a Given and the fed tensors.
    inputs: Callable[[Given], Sequence[np.ndarray]]
    ranks: Sequence[int] = (2, 1, 3, 4, 5, 6, 7)  # The first is tried with every type.
    indices: Sequence[str] = ("int32",)
    types: Sequence[str] = DATA_TYPES
    fixed: bool = False  # Only the first size of the first input is open.
    # Other uses of the op, which a converter may get wrong though it takes this one.
    forms: dict[str, Sample] = field(default_factory=dict)


SAMPLES: dict[str, Sample] = {}


def one(g: Given) -> list[np.ndarray]:
    return [g.x()]


def add(ops: str, call: Callable[..., Any], inputs: Any = one, **settings: Any) -> None:
    """`call` takes the raw op, with its inputs by position, a Given and the fed tensors."""
    for op in ops.split():
        SAMPLES[op] = Sample(op, _bound(op, call), inputs, **settings)


def form(ops: str, name: str, call: Any = None, inputs: Any = None) -> None:
    for op in ops.split():
        base = SAMPLES[op]
        other = _bound(op, call) if call else base.call
        base.forms[name] = Sample(op, other, inputs or base.inputs)


def _bound(op: str, call: Callable[..., Any]) -> Callable[..., Any]:
    function = getattr(raw, op).__wrapped__
    return lambda g, *inputs: call(function, g, *inputs)


def plain(op: Any, g: Given, *inputs: tf.Tensor) -> Any:
    return op(*inputs)


def with_attrs(*constants: Any, **attrs: Any) -> Callable[..., Any]:
    return lambda op, g, *inputs: op(*inputs, *constants, **attrs)


def at(*constants: Any, **attrs: Any) -> Callable[..., Any]:
    """With these constants, in the index type, after the fed inputs."""
    return lambda op, g, *inputs: op(*inputs, *map(g.c, constants), **attrs)


def pair(g: Given) -> list[np.ndarray]:
    return [g.x(), g.x()]


def broadcast_pair(g: Given) -> list[np.ndarray]:
    return [g.x(), g.x(*g.shape[:-1], 1)]


INDEXED: dict[str, Any] = {"indices": INDEX_TYPES}
FLOATS: dict[str, Any] = {"types": ("float32", "float64")}
MATRIX: dict[str, Any] = {"ranks": (2,)}
VECTOR: dict[str, Any] = {"ranks": (1,)}

# Arithmetic
for name in sorted(ops_of(Family.ELEMENTWISE) - {"AsString"}):
    add(name, plain, pair if name.endswith("Grad") else one, ranks=(2,))
add(" ".join(sorted(ops_of(Family.BROADCASTING))), plain, broadcast_pair)
add("Pow LeftShift RightShift", plain, lambda g: [g.x(), np.full(g.shape, 2, g.dtype)])
add("AddN", lambda op, g, *xs: op(xs), pair)
add("Cast", lambda op, g, x: op(x, g.index), indices=DATA_TYPES, ranks=(2, 7))
add("Bucketize", with_attrs([-2.0, 1.0, 4.0]))
add("CheckNumerics", with_attrs("message"))
add("BiasAdd", plain, lambda g: [g.x(), g.x(g.shape[-1])], ranks=(2, 3, 4, 5))
add("BiasAddGrad L2Loss Softmax LogSoftmax", plain, **FLOATS)
add("ClipByValue", lambda op, g, x: op(x, tf.cast(1, x.dtype), tf.cast(3, x.dtype)))
add("SelectV2", plain, lambda g: [g.flags(*g.shape[:-1], 1), g.x(), g.x(scalar=True)])
add("Select", plain, lambda g: [g.flags(), g.x(), g.x()])
form("Select", "a vector of conditions", inputs=lambda g: [g.flags(g.n), g.x(), g.x()])
add("Sum Mean Prod Max Min All Any EuclideanNorm", at(0), **INDEXED)
add("ArgMax ArgMin", lambda op, g, x: op(x, 0, g.index), **INDEXED)
add("Cumsum Cumprod", at(0), **INDEXED)
form("Cumsum Cumprod", "exclusive or reverse", at(0, exclusive=True, reverse=True))
add("TopKV2", plain, lambda g: [g.x(*g.shape[1:], g.n), np.int32(g.n)])
add("MatMul", with_attrs(transpose_b=True), lambda g: [g.x(), g.x(4, 3)], **MATRIX)
add(
    "BatchMatMul BatchMatMulV2",
    with_attrs(adj_y=True),
    pair,
    ranks=(3, 2, 4, 5, 6),
    types=DATA_TYPES[:4],
)
add("Einsum", lambda op, g, *xs: op(xs, "abc,adc->abd"), pair, ranks=(3,), **FLOATS)
add(
    "SparseSoftmaxCrossEntropyWithLogits",
    plain,
    lambda g: [g.x(), g.ids(0, 2, 1, 1, 0)],
    **MATRIX,
    **INDEXED,
)
add("SoftmaxCrossEntropyWithLogits", plain, lambda g: [g.x(), np.eye(g.n, 3, 0, g.dtype)], **MATRIX)

# Shapes and movement
add("Shape Size", lambda op, g, x: op(x, g.index), ranks=(2, 7), **INDEXED)
add("ShapeN", lambda op, g, *xs: op(xs, g.index), pair, ranks=(2, 7), **INDEXED)
add("Rank", plain, ranks=(2, 7))
add("IdentityN", lambda op, g, *xs: op(xs), pair, ranks=(2, 7))
add("EnsureShape", lambda op, g, x: op(x, [None] * g.rank), ranks=(2, 7))
add("Reshape", plain, lambda g: [g.x(), g.i(g.shape[::-1])], **INDEXED)
add("ExpandDims", at(0), **INDEXED)
add("Squeeze", with_attrs([0]), lambda g: [g.x()[None]])
add("Transpose", lambda op, g, x: op(x, g.c(list(range(g.rank))[::-1])), **INDEXED)
add("ReverseV2", at([0]), **INDEXED)
add("BroadcastTo", plain, lambda g: [g.x(1, *g.shape[1:]), g.i(g.shape)], **INDEXED)
add("Tile", plain, lambda g: [g.x(), g.i([2] + [1] * (g.rank - 1))], **INDEXED)
add("Fill", plain, lambda g: [g.i(g.shape), g.x(scalar=True)], **INDEXED)
add("Range", plain, lambda g: [np.array(v, g.dtype) for v in (2, 2 + 2 * g.n, 2)], **VECTOR)
add("ConcatV2", lambda op, g, *xs: op(xs, g.c(0)), lambda g: [g.x(), g.x(2, *g.shape[1:])])
add("Pack", lambda op, g, *xs: op(xs, 1), pair)
add("Unpack", with_attrs(2), lambda g: [g.x(2, *g.shape[:-1])])
add("Split", lambda op, g, x: op(0, x, 2), lambda g: [g.x(2 * g.n, *g.shape[1:])])
add("SplitV", with_attrs(0, 2), lambda g: [g.x(), g.i([g.n // 2, g.n - g.n // 2])], **INDEXED)
add("Pad", plain, lambda g: [g.x(), g.i([[1, 2]] * g.rank)], **INDEXED)
add("PadV2", plain, lambda g: [g.x(), g.i([[1, 2]] * g.rank), g.x(scalar=True)], **INDEXED)
add("MirrorPad", lambda op, g, x: op(x, g.c([[1, 1]] * g.rank), "REFLECT"), **INDEXED)
add(
    "Slice",
    plain,
    lambda g: [g.x(), g.i([g.n // 2] + [0] * (g.rank - 1)), g.i([g.n // 2, *g.shape[1:]])],
    **INDEXED,
)
form("Slice", "a size that may be -1", plain, lambda g: [g.x(), g.i([2, 0]), g.i([-1, 2])])
add("StridedSlice", at([1]), lambda g: [g.x(), g.i([1]), g.i([-1])], **INDEXED)
form("StridedSlice", "a new axis", lambda op, g, x, *_: x[:, None])
form("StridedSlice", "an ellipsis", lambda op, g, x, *_: x[..., 1:])
add(
    "StridedSliceGrad",
    lambda op, g, shape, x: op(shape, g.c([1]), g.c([0]), g.c([1]), x, end_mask=1),
    lambda g: [g.i([g.n + 1, *g.shape[1:]]), g.x()],
    **INDEXED,
)
add("MatrixBandPart", at(-1, 0), **MATRIX, **INDEXED)
add("MatrixDiagV3", lambda op, g, x: tf.linalg.diag(x), **VECTOR)
add("MatrixDiagPartV3", lambda op, g, x: tf.linalg.diag_part(x), **MATRIX)
add("MatrixSetDiagV3", with_attrs(0), lambda g: [g.x(g.n, g.n), g.x(g.n)], **MATRIX)
add("ReverseSequence", with_attrs(1), lambda g: [g.x(), g.ids(3, 0, 2, 1, 3)], **MATRIX, **INDEXED)
add("BroadcastArgs BroadcastGradientArgs", plain, lambda g: [g.i([4, 1]), g.i([3])], **INDEXED)

# Indexing
add("GatherV2", at(0), lambda g: [g.x(), g.ids(4, 0, 0, 2, 1)], **INDEXED)
form(
    "GatherV2",
    "batch axes",
    at(1, batch_dims=1),
    lambda g: [g.x(), g.i([[2, 0], [1, 1], [0, 2], [0, 0], [2, 1]])],
)
add("Gather", plain, lambda g: [g.x(), g.ids(4, 0, 0, 2, 1)], **INDEXED)
add("GatherNd", plain, lambda g: [g.x(), g.ids(4, 0, 0, 2, 1)[:, None]], **INDEXED)
add(
    "ScatterNd",
    plain,
    lambda g: [g.ids(4, 0, 0, 2, 4)[:, None], g.x(), g.i([6, *g.shape[1:]])],
    **INDEXED,
)
for names, rows in [("Update", (4, 0, 1, 2, 5)), ("Add Sub Max Min", (4, 0, 0, 2, 4))]:
    add(
        " ".join(f"TensorScatter{name}" for name in names.split()),
        plain,
        lambda g, rows=rows: [g.x(6, *g.shape[1:]), g.ids(*rows)[:, None], g.x()],
        **INDEXED,
    )
add("Where", plain, lambda g: [g.x() * g.flags()])
add("Unique UniqueWithCounts", lambda op, g, x: op(x, g.index), **VECTOR, **INDEXED)
add(
    "OneHot",
    lambda op, g, ids, depth: op(ids, depth, tf.cast(1, g.dtype), tf.cast(0, g.dtype)),
    lambda g: [g.ids(2, 0, 5, 1, 2), np.int32(3)],
    **VECTOR,
    **INDEXED,
)
form("OneHot", "negative ids", inputs=lambda g: [g.ids(2, -1, 5, -2, 2), np.int32(3)])
add("InvertPermutation", plain, lambda g: [g.ids(4, 0, 1, 3, 2)], types=("int32",), **INDEXED)
add(
    "UpperBound LowerBound",
    lambda op, g, x, y: op(x, y, g.index),
    lambda g: [np.sort(g.x(2, 6)), g.x(2, g.n)],
    **MATRIX,
    **INDEXED,
)
add("DynamicPartition", with_attrs(3), lambda g: [g.x(), g.ids(2, 0, 0, 2, 0)])
add(
    "DynamicStitch ParallelDynamicStitch",
    lambda op, g, a, b, x, y: op([a, b], [x, y]),
    lambda g: [g.ids(6, 2, 3, 5, 4), g.i([1, 0]), g.x(), g.x(2, *g.shape[1:])],
)

# Segments, and sparse and ragged tensors
UNSORTED = "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd"
add(UNSORTED, plain, lambda g: [g.x(), g.ids(1, 0, 0, 2, 1), g.i(3)], **INDEXED)
form(UNSORTED, "empty segments", inputs=lambda g: [g.x(), g.ids(3, 0, 0, 2, 3), g.i(6)])
form(UNSORTED, "negative ids", inputs=lambda g: [g.x(), g.ids(-1, -1, 0, -1, 1), g.i(2)])
form(UNSORTED, "a matrix of ids", inputs=lambda g: [g.x(), g.i(g.flags()), g.i(2)])
add(
    "SparseToDense",
    with_attrs(validate_indices=False),
    lambda g: [g.i([[0, 1], [3, 0], [2, 2]][: g.n]).reshape(-1, 2), g.i([4, 3]), *_entries(g)],
    **MATRIX,
    **INDEXED,
)


def _entries(g: Given) -> list[np.ndarray]:
    return [g.x(min(g.n, 3)), g.x(scalar=True)]


def _listed(op: Any, g: Given, x: tf.Tensor, item: Sequence[int | None] = (3,)) -> tf.Tensor:
    count = tf.shape(x)[0]
    items = tf.TensorArray(x.dtype, count, element_shape=item)
    steps = tf.while_loop(
        lambda i, _: i < count, lambda i, a: (i + 1, a.write(i, x[i])), (0, items)
    )
    return steps[1].stack()


add("TensorListReserve", _listed, fixed=True, **MATRIX)
form("TensorListReserve", "items of open size", lambda op, g, x: _listed(op, g, x, [None]))

# Layers
IMAGES: dict[str, Any] = {"ranks": (4,), "fixed": True, **FLOATS}
VOLUMES: dict[str, Any] = {**IMAGES, "ranks": (5,)}


def _filtered(op: Any, g: Given, x: tf.Tensor) -> tf.Tensor:
    return op(x, g.x(*[2] * (g.rank - 2), g.shape[-1], 4), [1] * g.rank, "SAME")


add("Conv2D DepthwiseConv2dNative", _filtered, **IMAGES)
add("Conv3D", _filtered, **VOLUMES)
add("MaxPool AvgPool", with_attrs([1, 2, 2, 1], [1, 1, 1, 1], "SAME"), **IMAGES)
add("MaxPool3D AvgPool3D", with_attrs([1, 2, 2, 2, 1], [1] * 5, "VALID"), **VOLUMES)
add("ResizeBilinear ResizeNearestNeighbor", at([4, 5], half_pixel_centers=True), **IMAGES)
add("LRN", with_attrs(1), **IMAGES)
add("SpaceToDepth", with_attrs(2), lambda g: [g.x(g.n, 4, 4, 2)], **IMAGES)
add("DepthToSpace", with_attrs(2), lambda g: [g.x(g.n, 2, 2, 4)], **IMAGES)
add("SpaceToBatchND", at([2, 2], [[1, 0], [0, 0]]), **IMAGES)
add("BatchToSpaceND", at([2, 2], [[1, 0], [0, 0]]), lambda g: [g.x(4 * g.n, 2, 2, 3)], **IMAGES)
add(
    "Conv2DBackpropInput",
    lambda op, g, x: op([tf.shape(x)[0], 3, 2, 4], g.x(2, 2, 4, 2), x, [1] * 4, "SAME"),
    **IMAGES,
)
add(
    "FusedBatchNormV3",
    lambda op, g, x: op(x, *np.abs(g.x(4, 2)), is_training=False)[0],
    **IMAGES,
)
