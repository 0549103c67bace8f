"""`graphfix.optimize`: a tf.function whose every trace is rewritten before its first call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.driver import Driver
from graphfix.engine.options import Options
from graphfix.engine.registry import select
from graphfix.errors import InputError
from graphfix.frontends.tracing.concrete import transformed
from graphfix.frontends.tracing.densification import stock_warning_withheld, warn_of_costly
from graphfix.frontends.tracing.row_lengths import RowSwitch, mean_row_length
from graphfix.frontends.tracing.switching import Traced
from graphfix.frontends.tracing.trace_hook import hooked
from graphfix.frontends.tracing.turns import Turns
from graphfix.frontends.tuning.forms import Form, candidates, require_tunable
from graphfix.ir.functions import LOOPS
from graphfix.report.report import Report
from graphfix.targets.names import resolve_target


@dataclass
class Latest:
    """The report that the user sees, which a function shares with TensorFlow's copies of it."""

    report: Report | None = None
    warned: set[str] = field(default_factory=set)
    listener: Callable[[Report], None] | None = None

    def publish(self, report: Report) -> None:
        """The trace for an epoch's last batch does not hide what tuning found for the others."""
        if _has_winner(report) or not _has_winner(self.report):
            self.report = report
            if self.listener is not None:
                self.listener(report)


def _has_winner(report: Report | None) -> bool:
    return bool(report and report.tuning and report.tuning.winner)


_drivers: weakref.WeakKeyDictionary[tf.Graph, Driver] = weakref.WeakKeyDictionary()


class OptimizedFunction(_tf_private.InterceptedFunction):
    _graphfix_options: Options
    _graphfix_latest: Latest
    _graphfix_tunes = False
    steps_per_call: Callable[[], int] | None = None

    @property
    def report(self) -> Report | None:
        """What was done to the latest trace. None before the first."""
        return self._graphfix_latest.report

    def publish(self, report: Report) -> None:
        self._graphfix_latest.publish(report)

    def configure(self, options: Options, latest: Latest, tunes: bool = False) -> None:
        self._graphfix_options, self._graphfix_latest = options, latest
        self._graphfix_tunes = tunes

    def inherit(self, parent: OptimizedFunction, shares_report: bool = True) -> None:
        latest = parent._graphfix_latest if shares_report else Latest()
        self.configure(parent._graphfix_options, latest, parent._graphfix_tunes)

    def row_length(self) -> float:
        return mean_row_length(_tf_private.current_call.get()[1])

    def trace(self, python_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        driver = Driver(self._graphfix_options, self.compiles)
        driver.row_length = self.row_length()
        caller = self.caller()
        stays_compiled = self.compiles and not driver.target.compiles
        driver.in_compiled_trace = caller.compiles or stays_compiled
        driver.under_tape = caller.has_tape and not caller.compiles
        _drivers[tf.compat.v1.get_default_graph()] = driver
        with hooked(driver), stock_warning_withheld(driver.selection.passes):
            return python_function(*args, **kwargs)

    def finish(self, concrete: Any) -> None:
        driver = _drivers.pop(concrete.graph)
        rewritten = transformed(concrete, driver.run)
        self.publish(driver.report)
        driver.enforce_strict()
        warn_of_costly(driver.report, self._graphfix_latest.warned)
        first = Traced(concrete, driver.report, _tf_private.copy_of(concrete), driver.row_length)
        _tf_private.become(concrete, rewritten)
        forms = candidates(self._graphfix_options, self.compiles) if self._graphfix_tunes else None
        depends = _may_depend_on_rows(concrete, driver)
        switch = RowSwitch(first, sorted(driver.turning_lengths)) if depends else None
        if forms is not None:
            _tf_private.divert(concrete, self, Turns(first, forms, switch))
        elif switch is not None:
            _tf_private.divert(concrete, self, switch)

    def in_form(self, form: Form | None = None) -> Twin:
        """An untraced copy, by default with this function's own options."""
        twin: Twin = Twin.like(self)
        twin.is_stock = form is not None and form.options is None
        twin.configure((form and form.options) or self._graphfix_options, Latest())
        if form is not None and not form.jit_compile:
            twin.stop_compiling()
        return twin

    def as_stock(self) -> Twin:
        twin = self.in_form()
        twin.is_stock = True
        return twin

    def retrace(self, like: Traced, form: Form | None, row_length: float | None = None) -> Traced:
        twin = self.in_form(form)
        twin.length = like.row_length if row_length is None else row_length
        return Traced(twin.trace_like(like.concrete), twin.report)

    def trace_again(self, like: Traced) -> Any:
        twin = self.in_form()
        twin.length, twin.rewrites = like.row_length, False
        return twin.trace_like(like.concrete)


class Twin(OptimizedFunction):
    """Makes another form of a function's trace, and gives no warning a second time."""

    is_stock = False
    rewrites = True  # Otherwise only the trace hook acts.
    length = 0.0

    def inherit(self, parent: Any, shares_report: bool = True) -> None:
        super().inherit(parent, shares_report)
        self.is_stock, self.rewrites, self.length = parent.is_stock, parent.rewrites, parent.length

    def row_length(self) -> float:
        return self.length

    def caller(self) -> _tf_private.Caller:
        return _tf_private.Caller()  # It serves eager calls that no tape records.

    def trace(self, python_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_stock:
            return super().trace(python_function, *args, **kwargs)
        with stock_warning_withheld(select(self._graphfix_options).passes):
            return python_function(*args, **kwargs)

    def finish(self, concrete: Any) -> None:
        driver = _drivers.pop(concrete.graph, None)
        if driver is not None and self.rewrites:
            rewritten = transformed(concrete, driver.run)
            driver.enforce_strict()
            self.publish(driver.report)
            _tf_private.become(concrete, rewritten)


def _may_depend_on_rows(concrete: Any, driver: Driver) -> bool:
    specs = tf.nest.flatten(concrete.structured_input_signature)
    return (
        driver.target.is_host
        and any(isinstance(spec, tf.RaggedTensorSpec) for spec in specs)
        and any(finding.op in LOOPS for finding in driver.report.findings)
    )


def checked_options(options: dict[str, Any], tune: bool) -> Options:
    """So that a mistake fails at once, and not at the first call."""
    parsed = Options.parse({"target": "auto", **options}).for_a_function()
    if not isinstance(tune, bool):
        raise InputError(f"tune is True or False, not {tune!r}")
    select(parsed)
    if parsed.target != "auto":
        target = resolve_target(parsed.target)
        if tune:
            require_tunable(target)
    return parsed


def optimize(
    function: Callable[..., Any] | None = None, /, *, tune: bool = False, **options: Any
) -> Any:
    """Returns a `tf.function` that computes what `function` does, from a rewritten graph.

    Use it as `@optimize`, `@optimize(target="gpu")` or `optimize(tf.function(f))`. A plain Python
    function is wrapped in `tf.function` first. The result has a `report` of its latest trace.
    With `tune`, several forms take turns on the first calls, and the fastest is kept.
    """
    parsed = checked_options(options, tune)

    def decorate(function: Callable[..., Any]) -> Any:
        if isinstance(function, _tf_private.ConcreteFunction):
            raise TypeError(
                "optimize takes a function; for a ConcreteFunction use graphfix.rewrite"
            )
        if not callable(function):
            raise TypeError(f"optimize takes a function, not {function!r}; options need keywords")
        stock = function if isinstance(function, _tf_private.Function) else tf.function(function)
        optimized = OptimizedFunction.like(stock)
        optimized.configure(parsed, Latest(), tune)
        return _tf_private.decorate_like(stock.python_function, optimized)

    return decorate if function is None else decorate(function)
