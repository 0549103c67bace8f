"""Padding rules for bands, diagonals and linear systems."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext.ops import for_ops

from ..operands import PaddingRule, Site
from ..padded import Padded, buckets, fit, keep, positions, spread, valid
from ..sizes import Dim, bucket, is_static, minimum
from .arithmetic import stretched


def _matrices(site: Site) -> Padded:
    x = site.data(0)
    if x.rank < 2:
        site.decline("its input is no matrix")
    return x


def _band(site: Site) -> Padded:
    x = _matrices(site)
    for operand, size in zip(site.operands[1:], x.dims[-2:], strict=True):
        if operand.elements is not None:
            site.sizes.check(lambda count, n: count <= n, operand.elements.item(), size)
    return Padded(site.emit(x.tensor, ...)[0], x.dims)


def _require_main_diagonal(site: Site, slot: int) -> None:
    if any(site.ints(slot)):
        site.decline("its diagonal is not the main one")


def _eye(rows: Dim, columns: Dim) -> tf.Tensor:
    return positions(rows)[:, None] == positions(columns)


def _placed(site: Site, diagonal: Padded, dims: list[Dim], rest: tf.Tensor) -> Padded:
    """Matrices of the shape `dims`, with `rest` off the diagonal."""
    diagonal = site.led_by(diagonal, [*dims[:-2], minimum(*dims[-2:])])
    column = fit(diagonal.tensor, diagonal.rank - 1, bucket(dims[-2]))[..., None]
    return spread(tf.where(_eye(*dims[-2:]), column, rest), dims)


def _vector_diagonal(site: Site) -> Padded:
    diagonal = site.data(0)
    if diagonal.rank != 1:
        site.decline("its input is no vector")
    return _placed(site, diagonal, diagonal.dims * 2, tf.zeros([], diagonal.tensor.dtype))


def _diagonal_matrix(site: Site) -> Padded:
    _require_main_diagonal(site, 1)
    diagonal = site.data(0)
    if site.shape(2) + site.shape(3) != [-1, -1]:
        site.decline("its matrix is given a shape of its own")
    dims = [*diagonal.dims, *diagonal.dims[-1:]]
    return _placed(site, diagonal, dims, tf.stop_gradient(site.data(4).tensor))


def _set_diagonal(site: Site) -> Padded:
    _require_main_diagonal(site, 2)
    x = _matrices(site)
    return _placed(site, site.data(1), x.dims, x.tensor)


def _diagonal(site: Site) -> Padded:
    x = _matrices(site)
    if site.node.op != "DiagPart":
        _require_main_diagonal(site, 1)
    elif x.rank == 2:
        x = x.conformed([site.sizes.match(*x.dims)] * 2)
    else:
        site.decline("its input is no matrix")
    size = minimum(*x.dims[-2:])
    sums = tf.reduce_sum(keep(_eye(*x.dims[-2:]), x.masked()), -1)
    return spread(fit(sums, x.rank - 2, bucket(size)), [*x.dims[:-2], size])


def _square(site: Site) -> Padded:
    x = _matrices(site)
    return x.conformed([*x.dims[:-2], *[site.sizes.match(*x.dims[-2:])] * 2])


def _with_identity(x: Padded) -> tf.Tensor:
    """The padding becomes a system of its own, which has a solution and a determinant of 1."""
    if is_static(x.dims):
        return x.tensor
    tensor = tf.where(valid(x.dims), x.tensor, tf.cast(_eye(*x.dims[-2:]), x.tensor.dtype))
    tensor.set_shape(x.tensor.shape)
    return tensor


def _factor(site: Site) -> Padded:
    x = _square(site)
    return spread(site.emit(_with_identity(x))[0], x.dims)


def _determinant(site: Site) -> list[Padded]:
    x = _square(site)
    return [spread(tensor, x.dims[:-2]) for tensor in site.emit(_with_identity(x))]


def _solve(site: Site) -> Padded:
    x, sides = _square(site), site.data(1)
    if sides.rank < 2 or (site.node.op == "MatrixSolve" and sides.rank != x.rank):
        site.decline("its inputs differ in rank")
    if site.node.op != "MatrixSolve":
        batch = site.sizes.broadcast(x.dims[:-2], sides.dims[:-2])
        x, sides = (_for_each(own, batch) for own in (x, sides))
    sides = site.led_by(sides, x.dims[:-1])
    return spread(site.emit(_with_identity(x), sides.masked())[0], sides.dims)


def _for_each(x: Padded, batch: list[Dim]) -> Padded:
    dims = [*batch, *x.dims[-2:]]
    return x if dims == x.dims else Padded(tf.broadcast_to(stretched(x, dims), buckets(dims)), dims)


RULES: dict[str, PaddingRule] = {
    **for_ops("Cholesky MatrixInverse", _factor),
    **for_ops("LogMatrixDeterminant MatrixDeterminant", _determinant),
    **for_ops("MatrixSolve MatrixTriangularSolve", _solve),
    **for_ops("DiagPart MatrixDiagPartV3", _diagonal),
    "Diag": _vector_diagonal,
    "MatrixBandPart": _band,
    "MatrixDiagV3": _diagonal_matrix,
    "MatrixSetDiagV3": _set_diagonal,
}
