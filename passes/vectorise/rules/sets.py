"""Operations on the set of a row's values. The kernel for sparse sets takes all rows at once."""

from __future__ import annotations

import tensorflow as tf

from graphfix.ext import Declined

from ..lifting.call import Call, LiftingRule, Result
from ..lifting.forms import flat
from ..lifting.partition import is_one, wide
from ..lifting.values import Dense, Flat, Sizes, rank_of, shape_of_row
from .indexing import partition_of_ids


def _operation(call: Call) -> Result:
    first, second = (_as_sparse(call, value) for value in call.values)
    indices, values, _ = tf.raw_ops.SparseToSparseSetOperation(
        **{f"set1_{name}": part for name, part in first.items()},
        **{f"set2_{name}": part for name, part in second.items()},
        set_operation=call.attr("set_operation"),
        validate_indices=False,
    )
    members = partition_of_ids(call.rows, indices[:, 0])
    places = Flat(tf.pad(indices[:, 1:], [[0, 0], [1, 0]]), members)
    return [places, Flat(values, members), Sizes([1, members], tf.int64)]


def _as_sparse(call: Call, value: Dense) -> dict[str, tf.Tensor]:
    if rank_of(value) != 2 or not is_one(shape_of_row(value)[0]):
        raise Declined("only one set of each row is lifted, as in `row[None]`")
    members = flat(call.rows, value, axis=1)
    partition = members.partition
    return {
        "indices": tf.stack([partition.ids, partition.positions], 1),
        "values": tf.reshape(members.tensor, [-1]),
        "shape": tf.stack([wide(call.rows.count), wide(partition.total)]),
    }


RULES: dict[str, LiftingRule] = {"DenseToDenseSetOperation": _operation}
