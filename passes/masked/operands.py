"""What a padding rule is given: a node, and its inputs in the form that it asks for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf

from graphfix.ext import Declined, Graph, Node
from graphfix.ext.building import emit
from graphfix.ext.sizes import FOLDED_TYPES, Symbol, elements

from ..common.gradients import is_differentiable
from .padded import Padded, buckets
from .sizes import Dim, Size, TrueSizes, bucket, is_static, outside

_MAX_PAD_RANK = 6  # Outside XLA, Pad's kernel takes no more axes.
_MAX_SIZES = 8


class Operand:
    """A value that the host has before the region starts, or one that the region computes."""

    def __init__(
        self,
        sizes: TrueSizes,
        host: tf.Tensor | None = None,
        padded: Padded | None = None,
        elements: Any = None,
        symbols: Sequence[Hashable] | None = None,
    ) -> None:
        """Axes of host tensors that have the same symbol are known to be equally long."""
        self.host, self._symbols = host, symbols
        self.sliced = False  # Whether its gradient has to be IndexedSlices.
        # For the axes that undo a broadcast: the shape, with None for an axis that is left alone.
        self.reduces_to: list[Dim | None] | None = None
        self._sizes, self._padded, self._elements = sizes, padded, elements
        self.is_followed = elements is not None  # Whether it was computed from other sizes.
        self._dims = None if padded is None else padded.dims

    @property
    def has_rank(self) -> bool:
        return self.host is None or self.host.shape.rank is not None

    @property
    def is_float(self) -> bool:
        return is_differentiable(self.padded.tensor if self.host is None else self.host)

    @property
    def passes_slices(self) -> bool:
        """Whether the region has to send IndexedSlices back. Padding the rows would make them."""
        return self.sliced and (self.host is None or is_static(self.dims[:1]))

    @property
    def dims(self) -> list[Dim]:
        if self._dims is None:
            host = self.host
            assert host is not None
            if host.dtype != tf.resource and host.shape.rank is None:
                raise Declined("the rank of one of its inputs is not known")
            static = [] if host.dtype == tf.resource else host.shape
            self._dims = [self._size(a) if n is None else n for a, n in enumerate(static)]
        return self._dims

    def _size(self, axis: int) -> Dim:
        def measured() -> Size:
            with outside():
                shape = tf.shape(self.host, tf.int64)
            return Size(self._sizes, partial(_element, shape, (axis,)), False)

        symbol = self._symbols[axis] if self._symbols else None
        size: Size = (
            self._sizes.once(symbol, measured) if isinstance(symbol, Symbol) else measured()
        )
        return size

    def unify(self) -> None:
        """Gives sizes that have since been required to be equal one name, which spares masks."""
        for dims in (self._dims, self.reduces_to):
            if dims is not None:
                dims[:] = map(self._sizes.name_of, dims)
        if self._elements is not None:
            self._elements = elements(np.frompyfunc(self._sizes.name_of, 1, 1)(self._elements))

    @property
    def elements(self) -> Any:
        """An object array of ints and TrueSizes, if this is a few integers that the host has."""
        host = self.host
        if self._elements is None and host is not None and host.dtype in FOLDED_TYPES:
            count = host.shape.num_elements()
            known = tf.get_static_value(host) if host.op.type == "Const" else None
            if known is not None and count <= _MAX_SIZES**2:
                self._elements = np.array(known).astype(object)
            elif count is not None and count <= _MAX_SIZES and host.dtype.is_integer:
                self._elements = np.empty(host.shape, object)
                for at in np.ndindex(*host.shape):
                    self._elements[at] = Size(self._sizes, partial(_element, host, at), True)
        return self._elements

    @property
    def padded(self) -> Padded:
        if self._padded is None:
            assert self.host is not None
            self._padded = Padded(self.host if is_static(self.dims) else self._pad(), self.dims)
        return self._padded

    def _pad(self) -> tf.Tensor:
        tensor, dims = self.host, self.dims
        with outside():
            extra = [
                bucket(d) - tf.cast(d.true, tf.int32) if isinstance(d, Size) else 0 for d in dims
            ]
            if not self.sliced or not isinstance(dims[0], Size):
                return _lengthened(tensor, extra)
            # Unlike a pad, a gather passes IndexedSlices back.
            rows = tf.minimum(tf.range(dims[0].bucket), tf.cast(dims[0].true, tf.int32) - 1)
            tensor = tf.gather(tensor, rows)
            if is_static(dims[1:]):
                return tensor
            return _lengthened(tensor, [0, *extra[1:]])


def _lengthened(tensor: tf.Tensor, extra: Sequence[tf.Tensor | int]) -> tf.Tensor:
    """With so many zeros at the end of each axis."""
    if len(extra) <= _MAX_PAD_RANK:
        return tf.pad(tensor, [[0, count] for count in extra])
    for axis, count in enumerate(extra):
        if tf.is_tensor(count):
            shape = tf.unstack(tf.shape(tensor), len(extra))
            shape[axis] = count
            tensor = tf.concat([tensor, tf.zeros(shape, tensor.dtype)], axis)
    return tensor


def _element(tensor: tf.Tensor, at: tuple[int, ...]) -> tf.Tensor:
    return tf.cast(tensor[at] if at else tensor, tf.int64)


class Site:
    """One node of a region that is being padded."""

    def __init__(
        self, node: Node, operands: Sequence[Operand], sizes: TrueSizes, effects: list[tf.Operation]
    ) -> None:
        self.node = node
        self.operands = operands
        self.sizes = sizes
        self._effects = effects  # The stateful ops of the region so far.

    def decline(self, reason: str) -> NoReturn:
        raise Declined(reason)

    def data(self, slot: int) -> Padded:
        return self.operands[slot].padded

    def all_data(self) -> list[Padded]:
        return [operand.padded for operand in self.operands]

    def shape(self, slot: int) -> list[Dim]:
        """An input that holds sizes, flattened."""
        elements = self.operands[slot].elements
        if elements is None:
            self.decline("it takes a size that is not known before the region starts")
        return list(elements.flat)

    def ints(self, slot: int) -> list[int]:
        """An input that holds axes or the like, flattened."""
        dims = self.shape(slot)
        if not is_static(dims):
            self.decline("an axis or a stride of it is not static")
        return [dim for dim in dims if isinstance(dim, int)]

    def axes(self, slot: int, rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in self.ints(slot)]

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.decline("its axis is out of range")
        return axis % rank

    def same_shape(self, *tensors: Padded) -> list[Padded]:
        """The tensors under one shape, which the op requires them to have."""
        if len({x.rank for x in tensors}) > 1:
            self.decline("its inputs differ in rank")
        dims = [self.sizes.match(*axis) for axis in zip(*(x.dims for x in tensors), strict=True)]
        return [x.conformed(dims) for x in tensors]

    def led_by(self, x: Padded, leading: Sequence[Dim]) -> Padded:
        """`x`, whose first sizes the op requires to be `leading`."""
        if x.rank < len(leading):
            self.decline("an input of it has too low a rank")
        for own, other in zip(x.dims, leading, strict=False):
            self.sizes.match(own, other)
        return x.conformed([*leading, *x.dims[len(leading) :]])

    def pulled_back(
        self, forward: Callable[[Padded], Padded], at: Padded | list[Dim], slot: int
    ) -> Padded:
        """For an op that is the gradient of `forward`, whose result's gradient is in `slot`.

        `at` is the input of `forward`, or only its shape if `forward` is linear.
        """
        gradient = self.data(slot)
        if isinstance(at, Padded):
            x = Padded(tf.identity(at.tensor), at.dims)
        else:
            x = Padded(tf.zeros(buckets(at), gradient.tensor.dtype), at)
        y = forward(x)
        if y.rank != gradient.rank:
            self.decline("the rank of its gradient does not fit its input")
        (result,) = tf.gradients(y.tensor, x.tensor, self.led_by(gradient, y.dims).tensor)
        return Padded(result, x.dims)

    def emit(self, *inputs: Any) -> list[tf.Tensor]:
        """The node's op on other inputs. An Ellipsis stands for the rest of its own."""
        given = list(inputs)
        if given and given[-1] is Ellipsis:
            given[-1:] = [operand.padded.tensor for operand in self.operands[len(given) - 1 :]]
        typed = zip(given, self.node.inputs, strict=True)
        tensors = [_as(tensor, value.dtype) for tensor, value in typed]
        with self.in_order():
            return emit(self.node, tensors)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """XLA turns variables into values, so putting all effects in one line costs nothing."""
        if not self.node.stateful:
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        with graph.control_dependencies(self._effects[-1:]):
            yield
        made = reversed(graph.get_operations())  # Identities may follow a loop.
        self._effects.append(next(op for op in made if op.type != "Identity"))


def _as(tensor: Any, dtype: tf.DType) -> tf.Tensor:
    if tf.is_tensor(tensor) and tensor.op.type == "Const" and tensor.dtype in FOLDED_TYPES:
        # Shape inference does not see the value of what a loop's body captures.
        is_captured = tensor.graph is not tf.compat.v1.get_default_graph()
        tensor = tf.constant(tf.get_static_value(tensor)) if is_captured else tensor
    tensor = tf.convert_to_tensor(tensor, dtype_hint=dtype)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


PaddingRule: TypeAlias = Callable[[Site], "Padded | list[Padded]"]
# Traces a function on operands. For a branch, the tensor says whether it is taken, and a result is
# None where it only stands in for another branch's.
Run: TypeAlias = Callable[[Graph, Sequence[Operand], "tf.Tensor | None"], list[Operand | None]]
