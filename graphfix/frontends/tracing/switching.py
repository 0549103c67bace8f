"""Lets the eager calls of one trace run other forms of it, which are traced when they are needed.

A saved function, a ConcreteFunction and a caller's graph always get the trace itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import tensorflow as tf

from graphfix import _tf_private
from graphfix.errors import Declined, GraphfixError
from graphfix.frontends.failures import FAILURES
from graphfix.frontends.tracing.concrete import read_concrete
from graphfix.frontends.tuning.forms import Form
from graphfix.frontends.tuning.likeness import bond, fingerprint
from graphfix.ir.graph import Module
from graphfix.report.report import Report

# With what the user's code may raise when it is traced once more.
TRACING_FAILURES = (*FAILURES, GraphfixError, AssertionError, AttributeError, RuntimeError)


@dataclass
class Traced:
    concrete: Any
    report: Report | None  # None for stock.
    unedited: Any = None  # Of a first trace: the ConcreteFunction before it was rewritten.
    row_length: float = 0.0  # That of the call that caused it.

    @cached_property
    def module(self) -> Module:
        return read_concrete(self.concrete)[0]

    @property
    def kinds(self) -> list[tuple[type, Any]]:
        """Of its results. Under `sparse_outputs`, one form may find IndexedSlices and one not."""
        leaves = tf.nest.flatten(self.concrete.structured_outputs)
        return [(type(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]

    def run(self, inputs: list[Any]) -> Any:
        captures = self._fixed_captures or self.concrete.captured_inputs
        return _tf_private.call_flat(self.concrete, inputs, captures)

    @cached_property
    def _fixed_captures(self) -> list[Any] | None:
        """Listing those of a large model takes as long as a small step."""
        is_fixed = not self.concrete.graph.deferred_external_captures
        return self.concrete.captured_inputs if is_fixed else None


class Retraceable(Protocol):
    """A tf.function, during a call for which it has picked the trace `like`."""

    def retrace(self, like: Traced, form: Form | None, row_length: float | None = None) -> Traced:
        """A trace of the same signature in another form, or for rows of another length."""

    def trace_again(self, like: Traced) -> Any:
        """What `like.unedited` would be if it were traced now."""


def require_replaceable(function: Retraceable, first: Traced) -> None:
    """Declines unless a new trace would carry on exactly where `first` is."""
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1 and tf.distribute.get_replica_context() is not None:
        raise Declined("each replica calls it, and they all have to use one form")
    jobs = {tf.DeviceSpec.from_string(d.name).job for d in tf.config.list_logical_devices()}
    if jobs - {None, "localhost"}:
        raise Declined("all workers of a cluster have to use one form")
    if reason := bond(first.module):
        raise Declined(reason)
    try:
        again = function.trace_again(first)
    except TRACING_FAILURES as error:
        raise Declined(f"a second trace raised {type(error).__name__}") from error
    # Python may have drawn a number, or read a global that has changed since.
    if _identity(again) != _identity(first.unedited):
        raise Declined("its Python code gives another graph each time that it is traced")


def _identity(concrete: Any) -> tuple[bytes, list[Any]]:
    captures = [
        id(tensor) if tensor.dtype in (tf.resource, tf.variant) else _content(tensor)
        for tensor in concrete.graph.external_captures
    ]
    return fingerprint(read_concrete(concrete)[0]), captures


def _content(tensor: Any) -> Any:
    """A trace may make an equal tensor anew. Another graph's tensor has no value to compare."""
    if tf.is_symbolic_tensor(tensor):
        return id(tensor)
    with tf.device("/CPU:0"):
        return hash(tf.io.serialize_tensor(tensor).numpy())
