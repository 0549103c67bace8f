"""True sizes, which the host works out before a region starts, and their buckets.

Every axis of a padded tensor is as long as the bucket of its true size. So axes of equal size are
equally long. Under XLA, 0 and 1 are buckets of their own, and emptiness and broadcasting are
unchanged. That is not so for the sizes in `rows.py`, which differ by row.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeAlias

import tensorflow as tf

from graphfix.ext import Declined, Node, require
from graphfix.ext.building import tagging
from graphfix.ext.sizes import Symbolic

INSIDE = "_graphfix_compiled"  # The tag of the ops that go into the region.
HOST = "/device:CPU:0"
SMALLEST = 8
_MAX_FACTOR = 2**16
LARGEST = 2**31 - 1  # XLA's kernels index with int32.
_serials = itertools.count()


def bucket_table(ratio: float) -> list[int]:
    table = [0, 1, SMALLEST]
    while table[-1] < LARGEST:
        # The floor on the step keeps the table short for a ratio near 1.
        step = max(math.ceil(table[-1] * (ratio - 1)), table[-1] // 64)
        table.append(min(table[-1] + step, LARGEST))
    return table


@contextmanager
def outside() -> Iterator[None]:
    """For ops that run before or after the region, also from within its loops."""
    *nested, root = _open_graphs()
    with ExitStack() as stack:
        if nested:
            stack.enter_context(root.as_default())
            stack.enter_context(root.control_dependencies(None))
        stack.enter_context(tagging(INSIDE, present=False))
        yield


def _open_graphs() -> list[tf.Graph]:
    """The loop body that is being traced, and those around it, out to the region's own."""
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].outer_graph.building_function:
        graphs.append(graphs[-1].outer_graph)
    return graphs


def is_stale(made: Any) -> bool:
    """Whether it is a tensor of a loop body that has been left."""
    return isinstance(made, tf.Tensor) and made.graph not in _open_graphs()


class TrueSizes:
    """Makes the sizes of one region, each of them once."""

    per_row = False  # Whether one padded tensor will stand for rows of several sizes.

    def __init__(self, ratio: float, has_effects: bool) -> None:
        self._has_effects = has_effects
        self.table = bucket_table(ratio)
        self.subject = ""  # The node that a failed check names.
        self.taken: tf.Tensor | None = None  # In a branch or a loop: whether it runs, if known.
        # The bytes that the code works through: each number, times the sizes that it stands under.
        self.bytes: Counter[tuple[Size, ...]] = Counter()
        self.bucketed: list[Size] = []  # Those whose bucket was asked for.
        # If given, it has an element where nothing is padded. XLA sees that, and drops the masks.
        self.exactness: tf.Tensor | None = None
        self._made: dict[Hashable, Any] = {}
        self._equal: dict[Size, Size] = {}

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """For work on sizes, which is not worth a trip to an accelerator."""
        with outside(), tf.device(HOST):
            yield

    def bucket_of(self, true: tf.Tensor) -> tf.Tensor:
        """The region takes this as a constant, so it compiles once for each value."""
        table = self.once("table", lambda: tf.constant(self.table, tf.int64))
        # No search, so that XLA can work it out if it compiles a caller.
        return tf.cast(tf.reduce_min(tf.where(table >= true, table, LARGEST)), tf.int32)

    def count(self, dims: Sequence[Dim], dtype: tf.DType) -> None:
        term = tuple(dim for dim in dims if isinstance(dim, Size))
        self.bytes[term] += dtype.size * math.prod(dim for dim in dims if isinstance(dim, int))

    def check_indices(self, op: str, hold: Callable[[], tf.Tensor]) -> None:
        """For a rule that keeps a bad index from the kernel. XLA's would not have raised."""

    @contextmanager
    def only_if(self, taken: tf.Tensor | None) -> Iterator[None]:
        """For a branch or a loop's body. Where it does not run, its sizes need not fit."""
        around = self.taken
        if taken is not None:
            with self.arithmetic():
                self.taken = taken if around is None else around & taken
        try:
            yield
        finally:
            self.taken = around

    @property
    def can_check_late(self) -> bool:
        """Whether a check may read a result of the region, and so fail only after it has run."""
        return not self._has_effects and len(_open_graphs()) == 1

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made or is_stale(self._made[key]):
            self._made[key] = make()
        return self._made[key]

    def check(self, condition: Callable[..., Any], *dims: Dim, always: bool = False) -> None:
        """Padding would hide that sizes do not fit, so the host fails as the op would have."""
        if all(isinstance(dim, int) for dim in dims):
            if not condition(*dims):
                raise Declined("its shapes do not fit together")
            return
        relate(*dims)
        message = f"{self.subject}: the shapes of the inputs do not fit together"
        taken = None if always else self.taken

        def make() -> Any:
            fits = condition(*map(true_size, dims))
            return require(fits if taken is None else fits | ~taken, message)

        with self.arithmetic():
            self.once((condition.__code__, dims, None if taken is None else taken.ref()), make)

    def match(self, *dims: Dim) -> Dim:
        """The size that all of these have to be."""
        chosen = next((dim for dim in dims if isinstance(dim, int)), dims[0])
        for dim in dims:
            if dim != chosen:
                self.check(lambda a, b: a == b, dim, chosen)
                self._unite(self.name_of(dim), self.name_of(chosen))
        return chosen

    def name_of(self, dim: Any) -> Any:
        """The one that stands for all sizes that equal `dim` in any step that does not fail."""
        while dim in self._equal:
            dim = self._equal[dim]
        return dim

    def _unite(self, a: Dim, b: Dim) -> None:
        is_always_checked = self.taken is None and not self.per_row
        if is_always_checked and isinstance(a, Size) and isinstance(b, Size) and a is not b:
            older, newer = sorted([a, b], key=lambda size: size.serial)
            self._equal[newer] = older
            older.parts |= newer.parts

    def broadcast(self, *shapes: Sequence[Dim]) -> list[Dim]:
        rank = max(map(len, shapes))
        aligned = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
        return [self._broadcast_axis(dims) for dims in zip(*aligned, strict=True)]

    def _broadcast_axis(self, dims: Sequence[Dim]) -> Dim:
        joined: Dim = next((dim for dim in dims if isinstance(dim, int) and dim != 1), 1)
        for dim in dims:
            if dim == 1 or (isinstance(joined, Size) and joined.covers(dim)):
                continue
            if joined == 1 or (isinstance(dim, Size) and dim.covers(joined)):
                joined = dim
            elif isinstance(joined, Size) and isinstance(dim, Size):
                self.check(lambda a, b: (a == b) | (a == 1) | (b == 1), joined, dim)
                parts = joined.parts | dim.parts
                joined = self.once(parts, lambda: derive(_not_one, joined, dim))  # noqa: B023
                joined.parts = parts
            else:
                self.check(lambda a, b: (a == b) | (a == 1), dim, joined)
        return joined


def _not_one(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.where(a == 1, b, a)


class Size(Symbolic):
    """An integer that only the running host knows."""

    def __init__(self, sizes: TrueSizes, compute: Callable[[], tf.Tensor], signed: bool) -> None:
        self.sizes, self.serial = sizes, next(_serials)
        self.signed = signed  # Whether it may be negative, as the -1 of a reshape is.
        self.parts = frozenset([self])  # The sizes that were broadcast to give this one.
        self.chosen = False  # Whether it depends on the branch that a cond takes.
        self.roots = frozenset([self])  # The sizes that this one is computed from.
        # The sizes whose buckets have to be in the same order as they are, and equal if they are.
        self.family = {self}
        self._compute = compute

    @cached_property
    def true(self) -> tf.Tensor:
        with self.sizes.arithmetic():
            return self._compute()

    @cached_property
    def bucket(self) -> tf.Tensor:
        with self.sizes.arithmetic():
            if self.signed:  # The bucket outlives the branch that first asks for it.
                self.sizes.check(lambda size: size >= 0, self, always=True)
            self.sizes.bucketed.append(self)
            return self.sizes.bucket_of(self.true)

    def covers(self, other: Dim) -> bool:
        return isinstance(other, Size) and other.parts <= self.parts

    def combine(self, node: Node, op: str, a: Dim, b: Dim) -> Dim | None:
        is_large = any(isinstance(n, int) and abs(n) > _MAX_FACTOR for n in (a, b))
        if op == "Mul" and is_large and node.output.dtype == tf.int32:
            return None  # The product may be meant to wrap around, as that of a hash is.
        return _ARITHMETIC[op](a, b) if op in _ARITHMETIC else None

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else derive(tf.add, self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self if other == 0 else derive(tf.subtract, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return derive(tf.subtract, other, self)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else derive(tf.multiply, self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return self if other == 1 else derive(tf.math.floordiv, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return derive(tf.math.floordiv, other, self)

    __radd__, __rmul__ = __add__, __mul__


Dim: TypeAlias = "int | Size"


def derive(function: Callable[..., tf.Tensor], *dims: Dim) -> Size:
    """`function` of true sizes, at least one of which is not static."""
    sizes = next(dim.sizes for dim in dims if isinstance(dim, Size))
    signed = function is tf.subtract or any(map(may_be_negative, dims))
    size: Size = sizes.once(
        (function, dims), lambda: Size(sizes, lambda: function(*map(true_size, dims)), signed)
    )
    size.chosen = any(map(is_chosen, dims))
    size.roots = frozenset(root for dim in dims if isinstance(dim, Size) for root in dim.roots)
    own = [dim for dim in dims if isinstance(dim, Size)]
    if len(own) == 1 or function not in (tf.add, tf.multiply):
        relate(size, *own)
    return size


def relate(*dims: Dim) -> None:
    first, *others = (dim for dim in dims if isinstance(dim, Size))
    for other in others:
        small, large = sorted([first.family, other.family], key=len)
        for member in () if small is large else small:
            large.add(member)
            member.family = large


def is_chosen(dim: Dim) -> bool:
    return isinstance(dim, Size) and dim.chosen


def may_be_negative(dim: Dim) -> bool:
    return dim.signed if isinstance(dim, Size) else dim < 0


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    larger = derive(tf.maximum, a, b)
    larger.signed = may_be_negative(a) and may_be_negative(b)
    return larger


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return a if a == b else derive(tf.minimum, a, b)


def product(dims: Sequence[Dim]) -> Dim:
    total: Dim = math.prod(dim for dim in dims if isinstance(dim, int))
    for dim in dims:
        total = total if isinstance(dim, int) else dim * total
    return total


def true_size(dim: Dim) -> tf.Tensor:
    return dim.true if isinstance(dim, Size) else tf.constant(dim, tf.int64)


def bucket(dim: Dim) -> tf.Tensor | int:
    return dim.bucket if isinstance(dim, Size) else dim


def may_differ(own: Dim, wanted: Dim) -> bool:
    """Whether two sizes that have to be equal may be padded to different lengths."""
    if isinstance(own, Size) and isinstance(wanted, Size):
        return own != wanted and own.sizes.taken is not None
    return isinstance(own, int) != isinstance(wanted, int)


def is_static(dims: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Maximum": maximum,
    "Minimum": minimum,
}
