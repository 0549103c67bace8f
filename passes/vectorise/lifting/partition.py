"""A size that differs from row to row, and the layout of flat values that it implies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

from graphfix.ext import Graph, Node, require
from graphfix.ext.building import tagged

from ...common.partitions import SORTED, row_ids, row_lengths, splits_from_lengths

_Made = TypeVar("_Made")


@dataclass
class Policy:
    """How one map is lifted. Its branches and inner loops go by the same."""

    # The body and the branches that run only if they have rows.
    guards: set[Graph] = field(default_factory=set)
    # Lifts some of the nodes that have no flat form in another way, and returns those.
    detour: Callable[..., list[Node]] | None = None
    # For a padded block, whose memory is bounded already and whose sizes need no stretching.
    is_block: bool = False
    uses_host_ops: bool = False  # It runs on a CPU, and XLA will not compile it.


class Rows:
    """The rows that the body is run on: all of the loop's, or those that take one branch."""

    def __init__(
        self, count: tf.Tensor, function: Graph | None = None, policy: Policy | None = None
    ) -> None:
        self.count = count  # An int32 scalar.
        self.policy = policy or Policy()
        has_rows = function in self.policy.guards or bool(tf.get_static_value(count))
        self.unguarded = None if has_rows else function  # It runs even if `count` is 0.
        self._made: dict[Hashable, Any] = {}
        self.last_checks: list[Callable[[], None]] = []  # Made once all else has been built.
        # What the body was seen to do, for the decision whether lifting it pays.
        self.reads_own_rows = self.reads_ragged_rows = self.indexes_values = False

    @cached_property
    def counter(self) -> Partition:
        """The loop's index, as a size so that `i + 1` is seen for what it is."""
        return Partition(self, tf.range(tf.cast(self.count, tf.int64)), minimum=0)

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """`make()`, or what it gave before. Sizes are known to be equal by being one object."""
        if key not in self._made:
            self._made[key] = make()
        made: _Made = self._made[key]
        return made

    def require(self, condition: tf.Tensor | bool, message: str) -> None:
        """A check that the loop made for each row, and so not at all when there was none."""
        if condition is True:
            return
        holds = tf.convert_to_tensor(condition)
        known = tf.get_static_value(holds)
        if known is None or not known.all():
            holds = holds if holds.shape.rank == 0 else tf.reduce_all(holds)
            require(holds | tf.equal(self.count, 0), message)

    def uniform(self, size: int | tf.Tensor) -> Partition:
        def make() -> Partition:
            lengths, minimum = (
                tf.fill([self.count], wide(size)),
                size if isinstance(size, int) else 0,
            )
            partition = Partition(self, lengths, self.count * narrow(size), minimum)
            partition.uniform = size
            return partition

        return self.once(("uniform", key_of(size)), make)


class Partition:
    """An int64 per row. As the length of a ragged axis, it says which flat values are whose."""

    def __init__(
        self,
        rows: Rows,
        lengths: tf.Tensor,
        total: tf.Tensor | None = None,
        minimum: int | None = None,
    ) -> None:
        self.rows = rows
        self.lengths = lengths
        self.minimum = minimum  # What every length is known to reach. None: it may be negative.
        self.uniform: int | tf.Tensor | None = None  # The length of every row, if they agree.
        self.base, self.offset = self, 0  # These lengths are those of `base`, plus `offset`.
        self.source: Any = None  # The body's integer value that this was made from.
        self.parent: Partition | None = None  # In a branch: the same lengths, for all rows.
        self._total = total
        self._equal_to: Partition | None = None
        self._derived: dict[Any, Partition] = {}

    @classmethod
    def from_splits(cls, rows: Rows, splits: tf.Tensor, total: tf.Tensor) -> Partition:
        splits = tf.cast(splits, tf.int64)
        partition = cls(rows, splits[1:] - splits[:-1], total, minimum=0)
        partition.splits = splits
        return partition

    @property
    def canonical(self) -> Partition:
        """One partition for all that are known to be equal, so that they share their row ids."""
        return self if self._equal_to is None else self._equal_to.canonical

    def equals(self, other: Partition) -> bool:
        mine, theirs = self.canonical, other.canonical
        same_base = mine.base.canonical is theirs.base.canonical
        return mine is theirs or (same_base and mine.offset == theirs.offset)

    def require_equal(self, other: Partition, message: str) -> Partition:
        if not self.equals(other):
            self.rows.require(tf.equal(self.lengths, other.lengths), message)
            other.canonical._equal_to = self.canonical
        return self.canonical

    def as_axis(self, op: str) -> Partition:
        """For a number that the body computed and now uses as a size."""
        if self.minimum is None or self.minimum < 0:
            self.rows.require(self.lengths >= 0, f"{op}: a size is negative")
            self.minimum = 0
        return self.canonical

    @cached_property
    def splits(self) -> tf.Tensor:
        return splits_from_lengths(tf.maximum(self.lengths, 0))

    @cached_property
    def starts(self) -> tf.Tensor:
        return self.splits[:-1]

    @cached_property
    def ends(self) -> tf.Tensor:
        return self.splits[1:]

    @property
    def total(self) -> tf.Tensor:
        """The number of flat values, as int32. It comes from a shape where it can, for XLA."""
        if self._total is None:
            self._total = tf.cast(self.splits[-1], tf.int32)
        return self._total

    @cached_property
    def ids(self) -> tf.Tensor:
        """The row of each flat value."""
        self.rows.indexes_values = True
        if self.uniform is not None:
            return self.flat_indices // tf.maximum(wide(self.uniform), 1)
        if not self.rows.policy.uses_host_ops:
            return row_ids(self.splits, self.total)
        # Each row counts up from its number times 2**32, which is 3 times as fast as a running sum.
        marked = self.counting_from(self.rows.counter.lengths * 2**32)
        return tagged(tf.bitwise.right_shift(marked, 32), SORTED)

    @cached_property
    def flat_indices(self) -> tf.Tensor:
        return tf.range(wide(self.total))

    @cached_property
    def positions(self) -> tf.Tensor:
        """The place of each flat value in its row."""
        if not self.rows.policy.uses_host_ops:
            return self.flat_indices - self.spread(self.starts)
        return self.counting_from(tf.zeros_like(self.lengths))

    def counting_from(self, firsts: tf.Tensor) -> tf.Tensor:
        """Firsts [7, 0] and lengths [3, 2] give [7, 8, 9, 0, 1]."""
        if not self.rows.policy.uses_host_ops:
            return self.flat_indices + self.spread(firsts - self.starts)
        self.rows.indexes_values = True
        ends, step = firsts + row_lengths(self.splits), tf.ones([], tf.int64)
        numbers = tf.raw_ops.RaggedRange(starts=firsts, limits=ends, deltas=step).rt_dense_values
        numbers.set_shape([tf.get_static_value(self.total)])
        return numbers

    def spread(self, per_row: tf.Tensor) -> tf.Tensor:
        """Integers of the rows, for each flat value."""
        return self.rows.once(("spread", self, per_row.ref()), lambda: tf.gather(per_row, self.ids))

    def plus(self, amount: int) -> Partition:
        base, offset = self.base, self.offset + amount
        if offset == 0:
            return base
        if ("plus", offset) not in base._derived:
            total = None if base._total is None else base._total + offset * self.rows.count
            minimum = None if base.minimum is None else base.minimum + offset
            derived = Partition(self.rows, base.lengths + offset, total, minimum)
            derived.base, derived.offset = base, offset
            base._derived["plus", offset] = derived
        return base._derived["plus", offset]

    def shortened(self, amount: int) -> Partition:
        """What `row[amount:]` leaves."""
        if self.minimum is not None and self.minimum >= amount:
            return self.plus(-amount)
        if ("shortened", amount) not in self._derived:
            lengths = tf.maximum(self.lengths - amount, 0)
            self._derived["shortened", amount] = Partition(self.rows, lengths, minimum=0)
        return self._derived["shortened", amount]

    def times(self, factor: int | tf.Tensor) -> Partition:
        """`factor` is a size, and so not negative."""
        if isinstance(factor, int) and factor == 1:
            return self
        key = "times", key_of(factor)
        if key not in self._derived:
            total = None if self._total is None else self._total * narrow(factor)
            minimum = None if self.minimum is None or self.minimum < 0 else 0
            self._derived[key] = Partition(self.rows, self.lengths * wide(factor), total, minimum)
        return self._derived[key]


Fixed: TypeAlias = "int | tf.Tensor"  # A size that is the same for every row.
Size: TypeAlias = "int | tf.Tensor | Partition"


def key_of(size: Size | None) -> Hashable:
    return size.ref() if isinstance(size, tf.Tensor) else size


def wide(size: Size) -> tf.Tensor:
    """As int64: a scalar, or one number per row."""
    if isinstance(size, Partition):
        return size.lengths
    return tf.constant(size, tf.int64) if isinstance(size, int) else tf.cast(size, tf.int64)


def narrow(size: Fixed) -> Fixed:
    """For use in a shape: a GPU keeps int32 in host memory, where shapes are read."""
    return size if isinstance(size, int) else tf.cast(size, tf.int32)


def product(sizes: list[Fixed]) -> Fixed:
    result: Fixed = 1
    for size in sizes:
        result = (
            narrow(size) if is_one(result) else result if is_one(size) else result * narrow(size)
        )
    return result


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def known_equal(a: Size, b: Size) -> bool:
    if isinstance(a, Partition) and isinstance(b, Partition):
        return a.equals(b)
    return a == b if isinstance(a, int) and isinstance(b, int) else a is b


def is_dimension(size: tf.Tensor) -> bool:
    """Whether the scalar is a tensor's dimension, or a product of some, and so not negative."""
    if size.op.type == "Const":
        return bool(0 <= tf.get_static_value(size) < 2**31)
    if size.op.type in ("Mul", "Cast"):
        return all(map(is_dimension, size.op.inputs))
    return bool(size.op.type in ("StridedSlice", "Unpack") and size.op.inputs[0].op.type == "Shape")
