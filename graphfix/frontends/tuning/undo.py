"""Keeps what a call is about to change, so that another form can make the call instead."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from graphfix.frontends.tuning.effects import Effects, Fetch


def save_variables(effects: Effects, tensors: Sequence[Any]) -> list[tuple[Any, tf.Tensor]]:
    """Real copies: a mere read would leave the copying to the update, which is being timed."""
    saved = []
    for place, dtype in effects.variables.items():
        handle = tensors[place]
        with tf.device(handle.device):
            if tf.raw_ops.VarIsInitializedOp(resource=handle):
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                saved.append((handle, tf.raw_ops.DeepCopy(x=value)))
    return saved


def restore_variables(saved: Sequence[tuple[Any, tf.Tensor]]) -> None:
    for handle, value in saved:
        with tf.device(handle.device):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


class Batches:
    """Those that a call will take from an iterator. They are taken first, to be given again."""

    def __init__(self, iterator: tf.Tensor, fetch: Fetch, count: int) -> None:
        self._iterator, self._shapes = iterator, fetch.shapes
        self._structure = {"output_types": fetch.types, "output_shapes": fetch.shapes}
        self.taken: list[list[tf.Tensor]] = []
        with tf.device(iterator.device), suppress(tf.errors.OutOfRangeError):
            for _ in range(count):
                self.taken.append(tf.raw_ops.IteratorGetNext(iterator=iterator, **self._structure))
        self.is_full = len(self.taken) == count

    def iterator(self) -> tf.Tensor:
        """A new one for each attempt."""
        if not self.taken:
            return self._iterator
        with tf.device("/CPU:0"):
            datasets = [
                tf.raw_ops.TensorDataset(components=batch, output_shapes=self._shapes)
                for batch in self.taken
            ]
            order = tf.raw_ops.RangeDataset(
                start=0, stop=len(datasets), step=1, output_types=[tf.int64], output_shapes=[[]]
            )
            dataset = tf.raw_ops.DirectedInterleaveDataset(
                selector_input_dataset=order, data_input_datasets=datasets, **self._structure
            )
            handle = tf.raw_ops.AnonymousIteratorV3(**self._structure)
            tf.raw_ops.MakeIterator(dataset=dataset, iterator=handle)
        return handle
