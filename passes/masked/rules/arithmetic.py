"""Padding rules for pointwise ops, reductions and products."""

from __future__ import annotations

import math
from itertools import zip_longest

import tensorflow as tf

from graphfix.ext.ops import Fails, Family, facts, for_ops, ops_of, product_axes

from ...common.gradients import dense_gradient, is_differentiable
from ..operands import PaddingRule, Site
from ..padded import (
    Padded,
    along,
    as_index,
    buckets,
    fit,
    keep,
    masks_by_multiplying,
    positions,
    replaced,
    spread,
    take,
    valid,
)
from ..sizes import Dim, Size, bucket, is_static, maximum, may_differ, product, true_size

# A gradient of zero passes through these as zero, once a product's padding is zero.
_PASS_ZERO_BACK = ("Maximum", "Minimum", "Mul")


def _same_shape(site: Site) -> Padded:
    operands = site.same_shape(*site.all_data())
    return Padded(site.emit(*(x.tensor for x in operands))[0], operands[0].dims)


def _bitcast(site: Site) -> Padded:
    if site.node.attr("T").size != site.node.attr("type").size:
        site.decline("it adds or removes an axis")
    return _same_shape(site)


def _broadcasting(site: Site) -> Padded:
    operands = site.all_data()
    dims = site.sizes.broadcast(*(x.dims for x in operands))
    op = facts(site.node.op)
    is_simple = op.adds or site.node.op in _PASS_ZERO_BACK
    if site.sizes.per_row and is_simple and any(_is_spread(x, dims) for x in operands):
        # One mask on the result does for all operands, none of which is broadcast beforehand.
        factors = [x.holding(x.masked()) if op.linear_in else x for x in operands]
        return spread(site.emit(*(trimmed(x, dims) for x in factors))[0], dims)
    tensors = [stretched(x, dims) for x in operands]
    if site.sizes.per_row and op.fails is Fails.ON_INTEGERS and tensors[1].dtype.is_integer:
        tensors[1] = tf.where(valid(dims), tensors[1], tf.ones([], tensors[1].dtype))
    return Padded(site.emit(*tensors)[0], dims)


def trimmed(x: Padded, dims: list[Dim]) -> tf.Tensor:
    """`x`, as long as the padded `dims` on each axis, or 1 long."""
    tensor = x.tensor
    for axis, (own, joined) in enumerate(zip(x.dims, dims[len(dims) - x.rank :], strict=True)):
        if isinstance(own, Size) and own.sizes.per_row and own != joined:
            # A row whose size is 1 is padded too, so the kernel would not stretch it.
            x = take(x, axis, keep(as_index(own) != 1, positions(joined)), joined)
            tensor = x.tensor
        elif isinstance(own, Size) and may_differ(own, joined):
            tensor = fit(tensor, axis, tf.where(own.bucket == 1, 1, bucket(joined)))
    return tensor


def stretched(x: Padded, dims: list[Dim]) -> tf.Tensor:
    """`x`, ready to broadcast to `dims` without a gradient coming back from the padding."""
    tensor = trimmed(x, dims)
    if not _is_spread(x, dims):
        return tensor
    return spread(tf.broadcast_to(tensor, buckets(dims)), dims).tensor


def _is_spread(x: Padded, dims: list[Dim]) -> bool:
    """Whether broadcasting to `dims` copies elements that have a gradient into the padding."""
    if not is_differentiable(x.tensor) or x.tensor.op.type == "Const":
        return False
    own = [1] * (len(dims) - x.rank) + x.dims
    return not all(
        isinstance(joined, int) or d == joined for d, joined in zip(own, dims, strict=True)
    )


def _select(site: Site) -> Padded:
    x, y = site.same_shape(site.data(1), site.data(2))
    condition = site.data(0)
    condition = site.led_by(condition, x.dims[: condition.rank])
    return Padded(site.emit(condition.tensor, x.tensor, y.tensor)[0], x.dims)


def _bias_add(site: Site) -> Padded:
    _require_channels_last(site)
    x = site.data(0)
    bias = site.led_by(site.data(1), x.dims[-1:])
    return Padded(x.tensor + stretched(bias, x.dims), x.dims)


def _bias_add_grad(site: Site) -> Padded:
    _require_channels_last(site)
    return Padded(site.emit(site.data(0).masked())[0], site.data(0).dims[-1:])


def _require_channels_last(site: Site) -> None:
    if site.node.attr("data_format", "NHWC") != "NHWC":
        site.decline("its channels do not come last")


def _combined(site: Site, axes: list[int]) -> tf.Tensor:
    """The first input, made safe for the op to combine along `axes`."""
    x = site.data(0)
    if is_static([x.dims[axis] for axis in axes]):
        return x.tensor
    return x.masked(facts(site.node.op).identity(x.tensor.dtype))


def _reduce(site: Site) -> Padded:
    shape = site.operands[1].reduces_to if site.node.op == "Sum" else None
    if shape is None:
        return _reduced(site)
    if site.operands[1].elements is None:
        return _undo_broadcast(site, shape)
    return _renamed(site, _reduced(site), shape)


def _renamed(site: Site, x: Padded, shape: list[Dim | None]) -> Padded:
    """The gradient of a broadcast has its input's sizes. Saying so spares its reshape a gather."""
    axes, sizes = [a for a, dim in enumerate(x.dims) if dim != 1], [d for d in shape if d != 1]
    if None in shape or len(shape) != site.data(0).rank or len(axes) != len(sizes):
        return x
    for axis, size in zip(axes, sizes, strict=True):
        if size is not None and x.dims[axis] != size:
            site.sizes.match(x.dims[axis], size)
            x = Padded(fit(x.tensor, axis, bucket(size)), replaced(x.dims, axis, size))
    return x


def _reduced(site: Site) -> Padded:
    op, x, keeps = site.node.op, site.data(0), site.node.attr("keep_dims", False)
    axes = site.axes(1, x.rank)
    dims = [1 if a in axes else d for a, d in enumerate(x.dims) if keeps or a not in axes]
    tensor, count = _combined(site, axes), product([x.dims[axis] for axis in sorted(set(axes))])
    if isinstance(count, int):
        return Padded(site.emit(tensor, ...)[0], dims)
    if op == "Mean":
        return Padded(_mean(x, axes, keeps, count), dims)
    if op in ("ArgMax", "ArgMin") and site.sizes.per_row:
        site.sizes.check(lambda n: n > 0, count)
    elif op in ("ArgMax", "ArgMin") and tensor.dtype.is_floating:
        # The stock kernel skips a NaN. After one, XLA may settle on the padding.
        tensor = keep(~tf.math.is_nan(tensor), tensor, facts(op).identity(tensor.dtype))
    result = site.emit(tensor, ...)[0]
    if op in ("Max", "Min") and tensor.dtype.is_floating:
        # Where all elements are the neutral one, the padding would tie and share the gradient.
        ties = result == facts(op).identity(tensor.dtype)
        if site.sizes.per_row:  # As on flat values, such a row gets no gradient.
            return Padded(tf.where(ties, tf.stop_gradient(result), result), dims)
        result = tf.where(
            ties & (true_size(count) > 0), _mean(x, axes, keeps, maximum(count, 1)), result
        )
    return Padded(result, dims)


def _mean(x: Padded, axes: list[int], keeps: bool, count: Dim) -> tf.Tensor:
    dtype = x.tensor.dtype
    if dtype.is_integer:
        wide = tf.uint64 if dtype.is_unsigned else tf.int64
        total = tf.reduce_sum(tf.cast(x.masked(), wide), axes, keeps)
        divisor = true_size(maximum(count, 1))
        return tf.cast(tf.truncatediv(total, tf.cast(divisor, wide)), dtype)
    wide = tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
    total = tf.reduce_sum(tf.cast(x.masked(), wide), axes, keeps)
    return tf.cast(total / tf.cast(true_size(count), wide), dtype)


def _undo_broadcast(site: Site, shape: list[Dim | None]) -> Padded:
    """The sum in the gradient of a broadcast. Its axes are those where `shape` turns out 1."""
    x = site.data(0)
    # The axes stay here. That is the same to a reshape, and to the one in a second derivative.
    readers = (
        r for user in site.node.users for r in (user.users if user.op == "Shape" else [user])
    )
    reshaped = all(reader.op == "Reshape" for reader in readers)
    if x.rank < len(shape) or not (reshaped or site.node.attr("keep_dims")):
        site.decline("its axes are not static")
    dims = [own if to is None else to for own, to in zip_longest(x.dims, shape)]
    if dims == x.dims:
        return x
    tensor = x.masked()
    for axis, (own, wanted) in enumerate(zip(x.dims, dims, strict=True)):
        if own == wanted:
            continue
        site.sizes.check(lambda a, b: (a == b) | (b == 1), own, wanted)
        if site.sizes.per_row and isinstance(wanted, Size):
            total = tf.reduce_sum(tensor, axis, keepdims=True)
            is_sum = along((as_index(wanted) == 1) & (positions(wanted) == 0), axis, x.rank)
            tensor = tf.where(is_sum, total, fit(tensor, axis, wanted.bucket))
            continue
        known = tensor.shape.as_list()
        known[axis] = 1 if wanted == 1 else None
        if isinstance(wanted, int):
            axes = [axis] if wanted == 1 else []
        else:
            axes = tf.range(axis, axis + tf.cast(wanted.bucket == 1, tf.int32))
        tensor = tf.reduce_sum(tensor, axes, keepdims=True)
        tensor.set_shape(known)
        if wanted != 1 and may_differ(own, wanted):
            tensor = fit(tensor, axis, bucket(wanted))
    return Padded(tensor, dims)


def _scan(site: Site) -> Padded:
    x = site.data(0)
    return spread(site.emit(_combined(site, site.axes(1, x.rank)), ...)[0], x.dims)


def _softmax(site: Site) -> Padded:
    x = site.data(0)
    if is_static(x.dims[-1:]):
        return Padded(site.emit(x.tensor)[0], x.dims)
    if masks_by_multiplying(x.tensor.dtype):
        ones = tf.cast(valid(x.dims), x.tensor.dtype)
        logits = x.masked() + (ones - 1) / ones  # Adds 0 or -inf.
    else:
        logits = x.masked(-math.inf)
    return spread(site.emit(logits)[0], x.dims)


def _top_k(site: Site) -> list[Padded]:
    """Of equal elements the first is taken, so the padding loses every tie."""
    x, (count,) = site.data(0), site.shape(1)
    site.sizes.check(lambda k, n: k <= n, count, x.dims[-1])
    dims, tensor = [*x.dims[:-1], count], _combined(site, [x.rank - 1])
    if isinstance(x.dims[-1], int):
        if isinstance(count, int):
            return [Padded(top, dims) for top in site.emit(tensor, count)]
        tops = site.emit(tensor, tf.minimum(count.bucket, x.dims[-1]))
        return [spread(fit(top, x.rank - 1, count.bucket), dims) for top in tops]
    if site.sizes.per_row or not tensor.dtype.is_floating:
        return [spread(top, dims) for top in site.emit(tensor, bucket(count))]
    # XLA ranks a NaN whose sign is set below the padding.
    keys = tf.stop_gradient(keep(~tf.math.is_nan(tensor), tensor, math.inf))
    indices = site.emit(keys, bucket(count))[1]
    values = tf.gather(dense_gradient(tensor), indices, batch_dims=x.rank - 1, axis=x.rank - 1)
    return [spread(values, dims), Padded(indices, dims)]


def _search(site: Site) -> Padded:
    rows, values = site.all_data()
    if rows.rank != 2 or values.rank != 2:
        site.decline("an input of it is no matrix")
    values = site.led_by(values, rows.dims[:1])
    found = site.emit(rows.masked(facts("Min").identity(rows.tensor.dtype)), values.tensor)[0]
    return Padded(tf.minimum(found, tf.cast(true_size(rows.dims[1]), found.dtype)), values.dims)


def _cross(site: Site) -> Padded:
    a, b = site.same_shape(*site.all_data())
    dims = [*a.dims[:-1], site.sizes.match(a.dims[-1], 3)]
    return Padded(site.emit(a.conformed(dims).tensor, b.conformed(dims).tensor)[0], dims)


def _l2_loss(site: Site) -> Padded:
    return Padded(site.emit(site.data(0).masked())[0], [])


def _product(site: Site) -> Padded:
    operands = site.all_data()
    terms, result, batch = product_axes(site.node, [x.rank for x in operands])
    if any(len(term) != x.rank for term, x in zip(terms, operands, strict=True)):
        site.decline("an input of it has too few axes")
    met: dict[str, list[Dim]] = {}
    for names, x in zip(terms, operands, strict=True):
        for name, dim in zip(names, x.dims, strict=True):
            met.setdefault(name, []).append(dim)
    size = {name: site.sizes.match(*dims) for name, dims in met.items() if name not in batch}
    size.update({name: site.sizes.broadcast(*([dim] for dim in met[name]))[0] for name in batch})
    factors = []
    for names, x in zip(terms, operands, strict=True):
        own = zip(names, x.dims, strict=True)
        x = x.conformed([dim if name in batch else size[name] for name, dim in own])
        factors.append(trimmed(Padded(x.masked(), x.dims), [size[name] for name in names]))
    return spread(site.emit(*factors)[0], [size[name] for name in result])


RULES: dict[str, PaddingRule] = {
    **for_ops(ops_of(Family.ELEMENTWISE) - {"Identity"}, _same_shape),
    **for_ops(ops_of(Family.BROADCASTING) | {"ClipByValue"}, _broadcasting),
    **for_ops(ops_of(Family.REDUCTION) | {"ArgMax", "ArgMin"}, _reduce),
    **for_ops(ops_of(Family.SCAN), _scan),
    **for_ops(ops_of(Family.SOFTMAX), _softmax),
    **for_ops(ops_of(Family.PRODUCT), _product),
    **for_ops("BiasAdd BiasAddV1", _bias_add),
    **for_ops("LowerBound UpperBound", _search),
    "BiasAddGrad": _bias_add_grad,
    "Bitcast": _bitcast,
    "Cross": _cross,
    "L2Loss": _l2_loss,
    "Select": _select,
    "TopKV2": _top_k,
}
