"""On a CPU a map's loop beats its flat form on very long rows, so each call gets the faster one."""

from __future__ import annotations

import threading
from bisect import bisect
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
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
    def __init__(self, first: Traced, turning_lengths: list[float]) -> None:
        self._first, self._turns = first, turning_lengths
        # By how many of those lengths a call reaches. Where that makes no difference, they are one.
        self._forms = {bisect(self._turns, first.row_length): first}
        self._lock = threading.RLock()

    def __call__(self, function: Retraceable, inputs: list[Any]) -> Any:
        if not self._turns:
            return self._first.run(inputs)
        # An eager tape fails on a loop over ragged rows, as it does in stock TensorFlow.
        is_taped = _tf_private.is_recording()
        length = 0.0 if is_taped else mean_row_length(_tf_private.current_call.get()[1])
        band = bisect(self._turns, length)
        if band not in self._forms and not is_taped:  # An open tape changes how loops are traced.
            with self._lock:
                if band not in self._forms:
                    self._forms[band] = self._trace_other(function, length)
        return self._forms.get(band, self._first).run(inputs)

    def _trace_other(self, function: Retraceable, length: float) -> Traced:
        first = self._first
        assert first.report is not None
        try:
            require_replaceable(function, first)
            other = function.retrace(first, None, length)
        except (Declined, *TRACING_FAILURES) as error:
            first.report.notes.append(f"long and short rows share one form, because {error}")
            self._forms = dict.fromkeys(range(len(self._turns) + 1), first)
            return first
        if other.kinds != first.kinds:
            return first
        own = fingerprint(other.module)
        for known in self._forms.values():
            if own == fingerprint(known.module):
                return known
        band = bisect(self._turns, length)
        if length > first.row_length:
            kind, how = f"{self._turns[band - 1]:,} values or more", "keep a loop"
        else:
            kind, how = f"under {self._turns[band]:,} values", "run a vectorised form"
        first.report.notes.append(f"eager calls whose rows have {kind} on average {how}")
        return other
