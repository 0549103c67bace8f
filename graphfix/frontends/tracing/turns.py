"""`tune=True`: the forms of one trace take turns on its real calls, until one has won."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import tensorflow as tf

from graphfix import _tf_private
from graphfix.errors import Declined
from graphfix.frontends.failures import cause_of
from graphfix.frontends.tracing.concrete import transformed
from graphfix.frontends.tracing.switching import (
    TRACING_FAILURES,
    Retraceable,
    Traced,
    require_replaceable,
)
from graphfix.frontends.tuning import contest, likeness
from graphfix.frontends.tuning.effects import Effects, effects_of, hold_back
from graphfix.frontends.tuning.forms import UNDER_DETERMINISM, Form, objection
from graphfix.frontends.tuning.undo import Batches, restore_variables, save_variables
from graphfix.ir.graph import Module
from graphfix.report.measures import Tuning
from graphfix.report.report import Report

_QUIET_CALLS = 3  # A trace that is hardly used, as for an epoch's last batch, gets no other forms.


class Tunable(Retraceable, Protocol):
    """The tf.function whose trace is tuned."""

    # For a Keras step: how many batches a call takes from the iterator that it is given.
    steps_per_call: Callable[[], int] | None

    def publish(self, report: Report) -> None: ...


class Turns:
    """`first` is the default form. `run_first` runs it, if its calls have a switch of their own."""

    def __init__(
        self,
        first: Traced,
        forms: Sequence[Form],
        run_first: Callable[[Any, list[Any]], Any] | None = None,
    ) -> None:
        assert first.report is not None
        self._first, self._report, self._forms = first, first.report, forms
        self._run_first = run_first or (lambda function, inputs: first.run(inputs))
        self._contest = contest.Contest(forms)
        self._traces = {forms[0]: first}
        self._effects: dict[Form, Effects] = {}
        self._settled: Traced | None = None
        self._calls = 0
        self._lock = threading.Lock()
        self._report.tuning = self._contest.summary()
        if self._is_deterministic():
            self._refuse(UNDER_DETERMINISM)

    def __call__(self, function: Tunable, inputs: list[Any]) -> Any:
        # A tape's backward pass is neither timed nor known to compile.
        if self._settled is self._first or _tf_private.is_recording():
            return self._run_first(function, inputs)
        if self._settled is not None:
            return self._settled.run(inputs)
        if not self._lock.acquire(blocking=False):
            return self._run_first(function, inputs)
        try:
            self._calls += 1
            if self._calls == _QUIET_CALLS + 1:
                self._prepare(function)
            if self._calls <= _QUIET_CALLS or self._settled is not None:
                return self._run_first(function, inputs)
            try:
                return self._take_turn(function, inputs)
            finally:
                self._sum_up(function)
        finally:
            self._lock.release()

    def _is_deterministic(self) -> bool:
        options = self._forms[0].options
        return bool(options and options.deterministic) or _tf_private.is_op_determinism_enabled()

    def _refuse(self, reason: str) -> None:
        self._report.tuning, self._settled = Tuning(refused=reason), self._first

    def _prepare(self, function: Tunable) -> None:
        """Traces all forms at once, so that they see the same state of Python."""
        default = self._forms[0]
        try:
            if self._is_deterministic():
                raise Declined(UNDER_DETERMINISM)
            require_replaceable(function, self._first)
        except Declined as declined:
            self._refuse(str(declined))
            return
        self._effects[default] = self._effects_of(function, self._first.module)
        for form in self._forms[1:]:
            try:
                self._traces[form] = self._make(function, form)
            except Declined as declined:
                self._contest.drop(form, str(declined))
            except TRACING_FAILURES as error:
                self._contest.drop(form, f"it cannot be traced: {cause_of(error)}")
        self._sum_up(function)

    def _make(self, function: Tunable, form: Form) -> Traced:
        first = self._first
        if reason := objection(form, self._forms[0], self._report):
            raise Declined(reason)
        made = function.retrace(first, form)
        if made.kinds != first.kinds:
            raise Declined("it returns other kinds of tensor")
        if likeness.generators(made.module) != likeness.generators(first.module):
            raise Declined("it would draw other random numbers, since XLA has its own")
        own = likeness.fingerprint(made.module)
        for other, traced in self._traces.items():
            if likeness.fingerprint(traced.module) == own:
                raise Declined(f"it is the same graph as {other.name}")

        def prepare_to_fail(module: Module) -> None:
            effects = self._effects[form] = self._effects_of(function, module)
            hold_back(module.main, effects.lasting)

        made.concrete = transformed(made.concrete, prepare_to_fail)
        captures = made.concrete.captured_inputs
        if any(tensor.dtype == tf.resource and tensor.is_packed for tensor in captures):
            raise Declined("its variables are packed, and could not be restored")
        return made

    def _effects_of(self, function: Tunable, module: Module) -> Effects:
        given = len(self._first.concrete.inputs) - len(self._first.concrete.captured_inputs)
        return effects_of(module, range(given if function.steps_per_call else 0))

    def _take_turn(self, function: Tunable, inputs: list[Any]) -> Any:
        """If the form fails, all that it did is taken back, and the default one makes the call."""
        form = self._contest.next()
        traced, effects = self._traces[form], self._effects[form]
        tensors = [*inputs, *traced.concrete.captured_inputs]
        try:
            # For the default form too, so that all meet the same state of the caches.
            saved = save_variables(effects, tensors)
        except tf.errors.ResourceExhaustedError:
            self._refuse("there is no memory for a copy of the variables that it updates")
            return self._first.run(inputs)
        steps = function.steps_per_call or (lambda: 1)
        batches = {
            id(tensors[place]): Batches(tensors[place], fetch, fetch.count or steps())
            for place, fetch in effects.iterators.items()
        }

        def call_of(traced: Traced) -> Callable[[], Any]:
            parts = (
                [batches[id(t)].iterator() if id(t) in batches else t for t in part]
                for part in (inputs, traced.concrete.captured_inputs)
            )
            return partial(_tf_private.call_flat, traced.concrete, *parts)

        if not all(taken.is_full for taken in batches.values()):
            return call_of(self._first)()  # The data has run out.
        try:
            result, seconds = contest.timed(call_of(traced))
        except tf.errors.OpError as error:
            # Only a form with compiled parts has held its lasting effects back.
            may_have_acted = effects.lasting and not likeness.compiled_graphs(traced.module)
            if traced is self._first or may_have_acted:
                raise
            failure = cause_of(error)
        else:
            fetched = (t for taken in batches.values() for batch in taken.taken for t in batch)
            self._contest.record(form, seconds, _size_of([*inputs, *fetched]))
            return result
        restore_variables(saved)
        result = call_of(self._first)()  # If this fails too, the input is at fault.
        self._contest.drop(form, f"it failed with {failure}")
        return result

    def _sum_up(self, function: Tunable) -> None:
        if self._settled is not None:
            return
        self._report.tuning = self._contest.summary()
        if self._contest.winner is not None:
            self._settled = won = self._traces[self._contest.winner]
            self._traces, self._effects = {}, {}
            function.publish(contest.concluded(won.report, self._report, self._report.tuning))


def _size_of(tensors: Sequence[Any]) -> int:
    return sum(tensor.shape.num_elements() or 0 for tensor in tensors)
