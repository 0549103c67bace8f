"""On a CPU a map's loop beats its flat form on very long rows, so each call gets the faster one."""

from __future__ import annotations

import threading
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.context import LONG_ROW
from graphfix.errors import Declined
from graphfix.frontends.tracing.switching import (
    TRACING_FAILURES,
    Retraceable,
    Traced,
    require_replaceable,
)
from graphfix.frontends.tuning.likeness import fingerprint


def mean_row_length(arguments: Any) -> float:
    """Of the innermost rows of the ragged argument that has the shortest ones."""
    means = [
        (batch.flat_values.shape[0] or 0) / max((batch.nested_row_splits[-1].shape[0] or 0) - 1, 1)
        for batch in tf.nest.flatten(arguments)
        if isinstance(batch, tf.RaggedTensor) and not tf.is_symbolic_tensor(batch.flat_values)
    ]
    return min(means, default=0.0)


class RowSwitch:
    def __init__(self, first: Traced) -> None:
        self._first = first
        self._other: Traced | None = None  # `first` itself, if the length makes no difference.
        self._lock = threading.RLock()

    def __call__(self, function: Retraceable, inputs: list[Any]) -> Any:
        if self._other is self._first:
            return self._first.run(inputs)
        # An eager tape fails on a loop over ragged rows, as it does in stock TensorFlow.
        is_taped = _tf_private.is_recording()
        length = 0.0 if is_taped else mean_row_length(_tf_private.current_call.get()[1])
        if (length >= LONG_ROW) == (self._first.row_length >= LONG_ROW):
            return self._first.run(inputs)
        if self._other is None and is_taped:  # An open tape would change how loops are traced.
            return self._first.run(inputs)
        if self._other is None:
            with self._lock:
                self._other = self._other or self._trace_other(function, length)
        return self._other.run(inputs)

    def _trace_other(self, function: Retraceable, length: float) -> Traced:
        first = self._first
        assert first.report is not None
        try:
            require_replaceable(function, first)
            other = function.retrace(first, None, length)
        except (Declined, *TRACING_FAILURES) as error:
            first.report.notes.append(f"long and short rows share one form, because {error}")
            return first
        if other.kinds != first.kinds or fingerprint(other.module) == fingerprint(first.module):
            return first
        kind = (
            f"{LONG_ROW:,} values or more" if length >= LONG_ROW else f"under {LONG_ROW:,} values"
        )
        how = "keep a loop" if length >= LONG_ROW else "run a vectorised form"
        first.report.notes.append(f"eager calls whose rows have {kind} on average {how}")
        return other
