"""Padding rules for ops that make, reshape, join or cut tensors."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from graphfix.ext.ops import Family, for_ops, ops_of

from ...common.gradients import dense_gradient
from ...common.seeds import is_seeded
from ..operands import PaddingRule, Site
from ..padded import (
    Padded,
    along,
    as_index,
    buckets,
    fit,
    keep,
    picked,
    positions,
    replaced,
    spread,
    take,
    valid,
    window,
)
from ..sizes import Dim, Size, bucket, derive, is_static, maximum, may_be_negative, minimum, product
from .arithmetic import trimmed


def _identities(site: Site) -> list[Padded]:
    operands = site.all_data()
    tensors = [x.tensor for x in operands]
    copies = tf.identity_n(tensors) if site.node.op == "IdentityN" else [tf.identity(tensors[0])]
    return [Padded(copy, x.dims) for copy, x in zip(copies, operands, strict=True)]


def _ensure_shape(site: Site) -> Padded:
    x, shape = site.data(0), site.node.attr("shape")
    if shape.rank not in (None, x.rank):
        site.decline("the rank of its input is not the one that it ensures")
    known = zip(x.dims, shape.as_list() if shape.rank else [None] * x.rank, strict=True)
    return x.conformed([own if dim is None else site.sizes.match(own, dim) for own, dim in known])


def _fill(site: Site) -> Padded:
    dims = site.shape(0)
    return spread(site.emit(buckets(dims), ...)[0], dims)


def require_unseeded(site: Site) -> None:
    if is_seeded(site.node):
        site.decline("padding would change its seeded numbers")


def _random(site: Site) -> Padded:
    require_unseeded(site)
    return _fill(site)


def _shuffle(site: Site) -> Padded:
    """Rows in the order of random keys, which are wide enough not to tie."""
    require_unseeded(site)
    x = site.data(0)
    keys = Padded(tf.random.uniform(buckets(x.dims[:1]), dtype=tf.float64), x.dims[:1])
    order = tf.math.top_k(keys.masked(-1), bucket(x.dims[0])).indices
    return Padded(tf.stop_gradient(tf.gather(x.tensor, order)), x.dims)


def _broadcast_to(site: Site) -> Padded:
    x, dims = site.data(0), site.shape(1)
    if x.rank > len(dims):
        site.decline("its input has too high a rank")
    for own, wanted in zip(reversed(x.dims), reversed(dims), strict=False):
        if own not in (1, wanted):
            site.sizes.check(lambda a, b: (a == b) | (a == 1), own, wanted)
    aligned = zip(x.dims, dims[len(dims) - x.rank :], strict=True)
    x = x.conformed([wanted if isinstance(d, int) and d != 1 else d for d, wanted in aligned])
    if x.dims == dims:
        return Padded(dense_gradient(x.tensor), dims)
    return spread(site.emit(trimmed(x, dims), buckets(dims))[0], dims)


def _tile(site: Site) -> Padded:
    x = site.data(0)
    for axis, times in enumerate(site.shape(1)):
        own = x.dims[axis]
        dims = replaced(x.dims, axis, own * times)
        if times == 1:
            continue
        if own == 1 or is_static([own, times]):
            x = spread(tf.tile(x.tensor, buckets(replaced([1] * x.rank, axis, times))), dims)
        else:
            # The gradient of a gather adds up in its own type, and that of a tile in float32.
            dtype, places = x.tensor.dtype, positions(dims[axis]) % as_index(maximum(own, 1))
            wide = tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
            x = take(x.holding(tf.cast(x.tensor, wide)), axis, places, dims[axis])
            x = x.holding(tf.cast(x.tensor, dtype))
    return x


def _one_hot(site: Site) -> Padded:
    indices, (depth,), axis = site.data(0), site.shape(1), site.node.attr("axis")
    axis = site.axis(axis, indices.rank + 1)
    dims = [*indices.dims[:axis], depth, *indices.dims[axis:]]
    return Padded(site.emit(indices.tensor, bucket(depth), ...)[0], dims)


def _reshape(site: Site) -> Padded:
    x = site.data(0)
    return reshaped(site, x, _resolved(site, x.dims, site.shape(1)))


def reshaped(site: Site, x: Padded, dims: list[Dim]) -> Padded:
    if dims == x.dims:
        # The op also turns IndexedSlices into a dense gradient.
        return Padded(dense_gradient(x.tensor), dims)
    old, new = ([dim for dim in side if dim != 1] for side in (x.dims, dims))
    before: list[Dim] = []
    while old and new and old[0] == new[0]:
        before.append(new.pop(0))
        del old[0]
    if old or new:
        site.sizes.match(product(x.dims), product(dims))
    if is_static([*old, *new]):
        tensor = x.tensor
    elif is_static([*old[1:], *new[1:]]):
        # The padding is all at the end, both before and after.
        tensor = _regrouped(x.tensor, before, old, [])
        tensor = fit(tensor, len(before), tf.reduce_prod(buckets(new)))
    else:
        tensor = _moved(x.tensor, before, old, new)
    return Padded(tf.reshape(tensor, buckets(dims)), dims)


def _regrouped(
    tensor: tf.Tensor, before: Sequence[Dim], middle: Sequence[Dim], after: Sequence[Dim]
) -> tf.Tensor:
    """The tensor with the axes in the middle flattened into one, padding and all."""
    shape = [*map(bucket, before), tf.reduce_prod(buckets(middle)), *map(bucket, after)]
    return tf.reshape(tensor, tf.stack(shape))


def _moved(tensor: tf.Tensor, before: list[Dim], old: list[Dim], new: list[Dim]) -> tf.Tensor:
    """A reshape across padding: each new position reads the old one of the same true number."""
    after: list[Dim] = []
    while old and new and old[-1] == new[-1]:
        after, old, new = [new[-1], *after], old[:-1], new[:-1]
    number = tf.constant(0)
    for axis, dim in enumerate(new):
        number = number * as_index(dim) + along(positions(dim), axis, len(new))
    # Each whole line before a position adds its padding to the position's place.
    source, stride = number, 1
    for dim in reversed(old[1:]):
        number //= as_index(maximum(dim, 1))
        if isinstance(dim, Size):
            source += number * ((dim.bucket - as_index(dim)) * stride)
        stride *= bucket(dim)
    source = tf.minimum(source, tf.reduce_prod(buckets(old)) - 1)
    taken = picked(_regrouped(tensor, before, old, after), source, len(before))
    return keep(valid([*[1] * len(before), *new, *[1] * len(after)]), taken)


def _resolved(site: Site, old: list[Dim], new: list[Dim]) -> list[Dim]:
    """The new shape, with a size in the place of its -1."""
    if -1 in new:
        at = new.index(-1)
        given, left = replaced(new, at), list(old)
        for dim in list(given):
            if isinstance(dim, Size) and dim in left:
                given.remove(dim)
                left.remove(dim)
        factor = product([dim for dim in left if isinstance(dim, int)])
        divisor = product(given)
        if (
            isinstance(divisor, int)
            and isinstance(factor, int)
            and divisor
            and not factor % divisor
        ):
            missing = product([factor // divisor, *(dim for dim in left if isinstance(dim, Size))])
        else:
            missing = _missing(left, given)
        shared = [dim for dim in old if isinstance(dim, Size) and dim in new]
        if shared and isinstance(missing, Size) and not missing.sizes.per_row:
            missing = derive(_if_zero, product(shared), _missing(old, replaced(new, at)), missing)
        return replaced(new, at, missing)
    if not any(map(may_be_negative, new)):
        return new
    given = [derive(tf.abs, dim) if may_be_negative(dim) else dim for dim in new]
    missing = _missing(old, given)
    return [derive(_or_missing, dim, missing) if may_be_negative(dim) else dim for dim in new]


def _missing(old: list[Dim], given: list[Dim]) -> Dim:
    """If a given size is 0, TensorFlow leaves the zeros out on both sides."""
    divisor = product([maximum(dim, 1) for dim in given])
    if is_static(given) and 0 not in given:
        return product(old) // divisor
    full = product([maximum(dim, 1) for dim in old])
    sides = product(given), full, product(old)
    total = (sides[2] if sides[0] else full) if is_static(sides) else derive(_if_zero, *sides)
    return total // divisor


def _if_zero(size: tf.Tensor, then: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return tf.where(size == 0, then, otherwise)


def _or_missing(size: tf.Tensor, missing: tf.Tensor) -> tf.Tensor:
    return tf.where(size == -1, missing, size)


def _expand_dims(site: Site) -> Padded:
    x = site.data(0)
    (axis,) = site.axes(1, x.rank + 1)
    return Padded(tf.expand_dims(x.tensor, axis), [*x.dims[:axis], 1, *x.dims[axis:]])


def _squeeze(site: Site) -> Padded:
    x = site.data(0)
    axes = [site.axis(axis, x.rank) for axis in site.node.attr("squeeze_dims")]
    if not axes:
        site.decline("the rank of its result depends on the sizes")
    x = x.conformed([site.sizes.match(d, 1) if a in axes else d for a, d in enumerate(x.dims)])
    return Padded(site.emit(x.tensor)[0], [d for a, d in enumerate(x.dims) if a not in axes])


def _transpose(site: Site) -> Padded:
    x = site.data(0)
    order = site.axes(1, x.rank)
    return Padded(site.emit(x.tensor, order)[0], [x.dims[axis] for axis in order])


def _reverse(site: Site) -> Padded:
    x = site.data(0)
    for axis in site.axes(1, x.rank):
        size = x.dims[axis]
        x = take(x, axis, as_index(size) - 1 - positions(size), size)
    return x


def _roll(site: Site) -> Padded:
    x = site.data(0)
    for shift, axis in zip(site.shape(1), site.axes(2, x.rank), strict=True):
        size = x.dims[axis]
        x = take(x, axis, (positions(size) - as_index(shift)) % as_index(maximum(size, 1)), size)
    return x


def _pack(site: Site) -> Padded:
    parts = site.same_shape(*site.all_data())
    dims, axis = parts[0].dims, site.axis(site.node.attr("axis"), parts[0].rank + 1)
    return Padded(
        site.emit(*(x.tensor for x in parts))[0], [*dims[:axis], len(parts), *dims[axis:]]
    )


def _unpack(site: Site) -> list[Padded]:
    x = site.data(0)
    axis = site.axis(site.node.attr("axis"), x.rank)
    x = x.conformed(replaced(x.dims, axis, site.sizes.match(x.dims[axis], site.node.attr("num"))))
    return [Padded(part, replaced(x.dims, axis)) for part in site.emit(x.tensor)]


def _concat(site: Site) -> Padded:
    parts = site.all_data()[:-1]
    if len({x.rank for x in parts}) > 1:
        site.decline("its inputs differ in rank")
    (axis,) = site.axes(-1, parts[0].rank)
    lengths = [x.dims[axis] for x in parts]
    others = zip(*(replaced(x.dims, axis, 0) for x in parts), strict=True)
    dims = [site.sizes.match(*sizes) for sizes in others]
    parts = [x.conformed(replaced(dims, axis, x.dims[axis])) for x in parts]
    dims[axis] = sum(lengths[1:], lengths[0])
    joined = site.emit(*(x.tensor for x in parts), axis)[0]
    if is_static(lengths):
        return Padded(joined, dims)
    if any(operand.passes_slices for operand in site.operands):
        site.decline("padding would make a sparse gradient dense")
    # Each position skips the padding of the parts before it.
    source = place = positions(dims[axis])
    end: Dim = 0
    for length in lengths[:-1]:
        end += length
        source += tf.where(place >= as_index(end), bucket(length) - as_index(length), 0)
    return spread(picked(joined, keep(valid([dims[axis]]), source), axis), dims)


def bordered(site: Site, x: Padded, amounts: list[Dim]) -> tuple[Padded, tf.Tensor]:
    """`x` with zeros before and after its axes, and where the result holds an element of `x`."""
    own = tf.constant(True)
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        site.sizes.check(lambda a, b: (a >= 0) & (b >= 0), before, after)
        end = x.dims[axis] + before
        x = window(x, axis, 0 - before, end + after, zeros=True)
        place = positions(x.dims[axis])
        own &= along((place >= as_index(before)) & (place < as_index(end)), axis, x.rank)
    return x, own


def _pad(site: Site) -> Padded:
    x, own = bordered(site, site.data(0), site.shape(1))
    if site.node.op == "Pad":
        return x
    # The op gives its filler no gradient.
    return Padded(tf.where(own, x.tensor, tf.stop_gradient(site.data(2).tensor)), x.dims)


def _update_slice(site: Site) -> Padded:
    """What the gradient of a slice is traced as under XLA, which keeps the update inside."""
    whole, part = site.data(0), site.data(1)
    amounts: list[Dim] = []
    for size, own, start in zip(whole.dims, part.dims, site.shape(2), strict=True):
        before = 0 if size == own else minimum(maximum(start, 0), size - own)
        amounts += [before, 0 if size == own else size - own - before]
    placed, is_part = bordered(site, part, amounts)
    whole, placed = site.same_shape(whole, placed)
    return Padded(tf.where(is_part, placed.tensor, whole.tensor), whole.dims)


def _mirrored(site: Site, x: Padded) -> Padded:
    amounts, skipped = site.shape(1), int(site.node.attr("mode") == "REFLECT")
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        size, last = x.dims[axis] + before + after, as_index(x.dims[axis]) - 1
        for amount in (before, after):
            site.sizes.check(lambda a, n: (a >= 0) & (a <= n), amount, x.dims[axis] - skipped)
        if size != x.dims[axis]:
            at = positions(size) - as_index(before)
            at = tf.where(at < 0, skipped - 1 - at, tf.minimum(at, 2 * last + 1 - skipped - at))
            x = take(x, axis, at, size)
    return x


def _mirror_gradient(site: Site) -> Padded:
    amounts = site.shape(1)
    sides = zip(site.data(0).dims, amounts[::2], amounts[1::2], strict=True)
    dims = [size - before - after for size, before, after in sides]
    return site.pulled_back(lambda x: _mirrored(site, x), dims, 0)


def _reverse_sequence(site: Site) -> Padded:
    x = site.data(0)
    lengths = site.led_by(site.data(1), [x.dims[site.axis(site.node.attr("batch_dim"), x.rank)]])
    # Masked, since nothing checks that the lengths stay out of the padding.
    return spread(site.emit(x.masked(), lengths.masked())[0], x.dims)


RULES: dict[str, PaddingRule] = {
    **for_ops("Identity IdentityN", _identities),
    **for_ops(ops_of(Family.RANDOM), _random),
    **for_ops("Pad PadV2", _pad),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand_dims,
    "Fill": _fill,
    "MirrorPad": lambda site: _mirrored(site, site.data(0)),
    "MirrorPadGrad": _mirror_gradient,
    "OneHot": _one_hot,
    "Pack": _pack,
    "RandomShuffle": _shuffle,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "ReverseV2": _reverse,
    "Roll": _roll,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
    "XlaDynamicUpdateSlice": _update_slice,
}
