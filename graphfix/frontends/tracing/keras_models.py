"""`graphfix.optimize_model`: Keras builds its steps with optimized functions.

Under `jit_compile` Keras compiles a function that it hides in a closure, and that very function
has to be split around what XLA lacks. So the steps are not wrapped from outside. Instead, while one
model makes its step, the module that defines the trainer sees a `tf` with another `function`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.options import Options
from graphfix.errors import Declined, InputError
from graphfix.frontends.patching import patched
from graphfix.frontends.tracing.decorator import Latest, OptimizedFunction, Twin, checked_options
from graphfix.frontends.tracing.switching import Traced
from graphfix.frontends.tracing.turns import Turns
from graphfix.frontends.tuning.forms import Form, candidates
from graphfix.report.report import Report

Model = TypeVar("Model")

_KINDS = ("train", "test", "predict")
_KERAS_PACKAGES = ("keras", "tf_keras")


def optimize_model(model: Model, *, tune: bool = False, **options: Any) -> Model:
    """Makes `fit`, `evaluate` and `predict` of a Keras model run rewritten graphs.

    Changes the model in place and returns it. `model.graphfix_reports` then maps "train", "test"
    and "predict" to the report of that step's latest trace.
    """
    trainers = _trainer_modules(model)
    parsed = checked_options(options, tune)
    reports: dict[str, Report] = {}
    # Keras would wrap, track and save what is assigned in the ordinary way.
    assign = partial(object.__setattr__, model)
    assign("graphfix_reports", reports)
    for kind in _KINDS:
        assign(f"make_{kind}_function", _StepMaker(model, kind, trainers, parsed, tune, reports))
        assign(f"{kind}_function", None)
    return model


def _trainer_modules(model: Any) -> list[Any]:
    owners = (cls for cls in type(model).__mro__ if "make_train_function" in vars(cls))
    names = [cls.__module__ for cls in owners if cls.__module__.split(".")[0] in _KERAS_PACKAGES]
    if not names:
        raise TypeError(f"optimize_model takes a Keras model, not {type(model).__name__}")
    modules = [sys.modules[name] for name in names if hasattr(sys.modules[name], "tf")]
    if not modules:
        raise InputError("optimize_model needs Keras's TensorFlow backend: set KERAS_BACKEND")
    return modules


class _StepMaker:
    """Stands in for a model's `make_train_function`, or one of its two siblings."""

    def __init__(
        self,
        model: Any,
        kind: str,
        trainers: list[Any],
        options: Options,
        tunes: bool,
        reports: dict[str, Report],
    ) -> None:
        self._model, self._kind, self._trainers = model, kind, trainers
        self.options, self.tunes, self._reports = options, tunes, reports
        self.latest = Latest(listener=self._show)
        self.step: tuple[Report, bool] | None = None  # The last one traced, and if it is compiled.
        self._has_step = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, attribute = self._model, f"{self._kind}_function"
        previous = getattr(model, attribute)
        self._has_step = False
        if previous is None:
            self.latest = Latest(listener=self._show)
        with self.intercepting():
            made = getattr(type(model), f"make_{attribute}")(model, *args, **kwargs)
        current = getattr(model, attribute)
        if current is previous or self._has_step or isinstance(current, _Caller):
            return made
        if isinstance(current, _tf_private.Function):  # A subclass made its own.
            setattr(model, attribute, self._optimized(current, is_own=True))
            return getattr(model, attribute)
        if model.run_eagerly or not model.jit_compile:
            warnings.warn(f"the model's {attribute} has no graph to rewrite", stacklevel=2)
        return made

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._trainers:
                stack.enter_context(patched((module, "tf"), _TensorFlow))
            stack.callback(_maker.reset, _maker.set(self))
            yield

    def function(self, stock: Any) -> Any:
        """The step is the compiled function if there is one, or else the first that Keras makes."""
        calls_step = not _tf_private.is_compiled(stock) and (
            self._model.jit_compile or self._has_step
        )
        if calls_step:
            caller = _Caller.like(stock)
            caller.maker = self
            return _tf_private.decorate_like(stock.python_function, caller)
        self._has_step = True
        return self._optimized(stock)

    @property
    def steps_per_call(self) -> Callable[[], int] | None:
        """None where tf_keras changes the number from another thread."""
        if getattr(self._model, "autotune_steps_per_execution", False):
            return None
        return lambda: int(tf.convert_to_tensor(self._model.steps_per_execution))

    def _optimized(self, stock: Any, is_own: bool = False) -> Any:
        step = _Step.like(stock)
        step.configure(self.options, self.latest, self.tunes)
        step.maker, step.steps_per_call = self, None if is_own else self.steps_per_call
        return _tf_private.decorate_like(stock.python_function, step)

    def _show(self, report: Report) -> None:
        self._reports[self._kind] = report
        if self.options.target != "auto" or self.tunes or self._model.jit_compile:
            return
        layers = _tf_private.layers_of(self._model)
        barred = [type(x).__name__ for x in layers if not getattr(x, "supports_jit", True)]
        if barred:
            report.notes.append(
                f"Keras turns jit_compile off for a model with the layer {barred[-1]}, so XLA was "
                'not tried: pass target="xla" to compile the rest, or tune=True to time both'
            )


_maker: ContextVar[_StepMaker | None] = ContextVar("maker", default=None)


class _TensorFlow:
    """The module `tf`, for a trainer. Other models and threads get the stock `function` from it."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def function(self, func: Callable[..., Any] | None = None, **settings: Any) -> Any:
        if func is None:
            return partial(self.function, **settings)
        stock, maker = self._module.function(func, **settings), _maker.get()
        return stock if maker is None else maker.function(stock)


@dataclass
class _Retracing:
    """While a caller is traced again for tuning: the form that its step takes."""

    maker: _StepMaker
    form: Form | None
    twins: dict[OptimizedFunction, Twin] = field(default_factory=dict)


_retracing: ContextVar[_Retracing | None] = ContextVar("retracing", default=None)


class _Step(OptimizedFunction):
    maker: _StepMaker

    def inherit(self, parent: Any, shares_report: bool = True) -> None:
        super().inherit(parent, shares_report)
        self.maker = parent.maker

    def publish(self, report: Report) -> None:
        self.maker.step = report, self.compiles
        super().publish(report)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        retracing = _retracing.get()
        if retracing is None or retracing.maker is not self.maker:
            return super().__call__(*args, **kwargs)
        if self not in retracing.twins:
            retracing.twins[self] = self.in_form(retracing.form)
        return retracing.twins[self](*args, **kwargs)


class _Caller(_tf_private.InterceptedFunction):
    """Stays as it is traced. tf_keras makes the compiled step only while it traces the caller.

    Only the caller's calls can be timed, so it is the one that is tuned, by its step's forms.
    """

    maker: _StepMaker
    is_twin = False

    @property
    def steps_per_call(self) -> Callable[[], int] | None:
        return self.maker.steps_per_call

    def publish(self, report: Report) -> None:
        self.maker.latest.publish(report)

    def inherit(self, parent: Any, shares_report: bool = True) -> None:
        self.maker, self.is_twin = parent.maker, parent.is_twin

    def trace(self, python_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.maker.intercepting():
            return python_function(*args, **kwargs)

    def finish(self, concrete: Any) -> None:
        if self.maker.tunes and self.maker.step is not None and not self.is_twin:
            report, compiles = self.maker.step
            forms = candidates(self.maker.options, compiles)
            _tf_private.divert(concrete, self, Turns(Traced(concrete, report, concrete), forms))

    def retrace(self, like: Traced, form: Form | None, row_length: float | None = None) -> Traced:
        twin, retracing = _Caller.like(self), _Retracing(self.maker, form)
        twin.maker, twin.is_twin = self.maker, True
        token = _retracing.set(retracing)
        try:
            concrete = twin.trace_like(like.concrete)
        finally:
            _retracing.reset(token)
        if not retracing.twins:
            raise Declined("Keras calls the step from another thread")
        return Traced(concrete, [*retracing.twins.values()][-1].report)

    def trace_again(self, like: Traced) -> Any:
        return self.retrace(like, None).concrete
