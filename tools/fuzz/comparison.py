"""Runs one program in stock TensorFlow and under graphfix, and compares everything that it did."""

from __future__ import annotations

import inspect
import re
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import graphfix
from tests.support.compare import assert_same, densified, floats_in
from tests.support.graphs import grappler, ops_in
from tests.support.tables import any_table_is_large

from .halves import assert_as_exact
from .inputs import argument, floats, with_first_id
from .library import spec_of
from .pieces import VOCABULARY, WIDTH
from .programs import HALVES, Program, Setup
from .worker import Outcome

_VARIABLES = {"t": "table", "table": "table", "w": "w", "m": "m", "v": "v"}


class StockFails(Exception):
    """Stock TensorFlow cannot run the program, so there is nothing to compare with."""


class NotDeterministic(StockFails):
    """The program itself has an op that the device refuses under determinism."""


def _inputs(program: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(program).parameters if name not in _VARIABLES]


def _batches(program: Callable[..., Any], setup: Setup) -> list[list[Any]]:
    with tf.device("/CPU:0"):
        return [
            [argument(name, rows, setup) for name in _inputs(program)] for rows in setup.batches
        ]


def _with_gradients(
    function: Callable[..., Any], variables: list[Any], setup: Setup
) -> Callable[..., Any]:
    """Seeds the tape with a cosine of each result: one op, where tracing a loss takes twenty."""
    seed = tf.ones_like if setup.positive else tf.cos

    def differentiated(*args: Any) -> Any:
        sources = [*floats_in(args), *variables]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = function(*args)
            ends = floats_in([densified(leaf) for leaf in tf.nest.flatten(result)])
        if not ends:
            return result, [None] * len(sources)
        return result, tape.gradient(ends, sources, [seed(end) for end in ends])

    return differentiated


def _model(program: Callable[..., Any], setup: Setup, example: list[Any]) -> Any:
    """A module with fresh variables, and the program, with its inner tapes, as `step`."""
    rng = np.random.default_rng(0)
    model = tf.Module()
    model.table = tf.Variable(floats(rng, setup, VOCABULARY, WIDTH))
    model.w = tf.Variable(floats(rng, setup, WIDTH, WIDTH))
    model.m, model.v = (
        tf.Variable(abs(floats(rng, setup, VOCABULARY, WIDTH)) + 1, False) for _ in "mv"
    )
    variables, names = [model.table, model.w], _inputs(program)
    parameters = inspect.signature(program).parameters
    state = {name: getattr(model, _VARIABLES[name]) for name in parameters if name in _VARIABLES}

    def forward(*args: Any) -> Any:
        return program(**dict(zip(names, args, strict=True)), **state)

    differentiated = forward
    for _ in range(setup.tapes.count("inside")):
        differentiated = _with_gradients(differentiated, variables, setup)

    def step(*args: Any) -> Any:
        result = differentiated(*args)
        if not setup.trains:
            return result
        for variable, gradient in zip(variables, result[1][-2:], strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                variable.scatter_sub(tf.IndexedSlices(gradient.values / 9, gradient.indices))
            elif gradient is not None:
                variable.assign_sub(gradient / 9)
        return result[0]

    signature = [
        tf.type_spec_from_value(value) if setup.static else spec_of(name, setup.dtype)
        for name, value in zip(names, example, strict=True)
    ]
    model.step = tf.function(step, input_signature=signature, autograph=False)
    return model


def _run(model: Any, setup: Setup, args: list[Any]) -> Any:
    variables, step = [model.table, model.w], model.step
    for _ in range(setup.tapes.count("outside")):
        step = _with_gradients(step, variables, setup)
    return step(*args), [tf.constant(variable.numpy()) for variable in _state(model)]


def _state(model: Any) -> list[Any]:
    return [model.table, model.w, model.m, model.v]


def _restore(model: Any, values: list[Any]) -> None:
    for variable, value in zip(_state(model), values, strict=True):
        variable.assign(value)


def _stock_results(model: Any, setup: Setup, batches: list[list[Any]]) -> dict[int, Any]:
    """By the index of the batch. A batch on which stock fails leaves no trace."""
    results, failure = {}, None
    for index, args in enumerate(batches):
        before = [variable.numpy() for variable in _state(model)]
        try:
            results[index] = _run(model, setup, args)
        except (tf.errors.OpError, ValueError) as error:
            if "Function instantiation" in str(error):
                raise  # The gradient is left half built, and a later call would run that.
            failure = error
            _restore(model, before)
    if not results:
        raise StockFails(failure)
    return results


def compare(program: Callable[..., Any], setup: Setup) -> set[str]:
    """Raises if graphfix differs from stock TensorFlow. Returns the rules that fired."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(), _mode(setup):
        warnings.simplefilter("ignore")
        saved, fixed = str(Path(scratch, "saved")), str(Path(scratch, "fixed"))
        batches = _batches(program, setup)
        with tf.device("/CPU:0"):
            try:
                stock = traced = _model(program, setup, batches[0])
                with tf.device(None):
                    stock.step.get_concrete_function()
                    if setup.route == "file":
                        tf.saved_model.save(stock, saved, signatures={})
                if setup.route == "file":
                    stock = tf.saved_model.load(saved)
                with grappler(False):
                    wanted = _stock_results(stock, setup, batches)
            except Exception as error:
                raise StockFails(f"{type(error).__name__}: {error}") from error
        if setup.target is None:
            return set()
        options = {"target": setup.target, "validate": setup.validate, "strategy": setup.strategy}
        with tf.device(None if _is_on_gpu(setup) else "/CPU:0"):
            if setup.route == "file":
                report = graphfix.rewrite_file(saved, fixed, **options)
                ours = tf.saved_model.load(fixed)
            else:
                ours = _model(program, setup, batches[0])
                step = ours.step
                if setup.jit_compile:
                    code, signature = step.python_function, step.input_signature
                    step = tf.function(code, signature, autograph=False, jit_compile=True)
                ours.step = graphfix.optimize(step, **options)
                if setup.jit_compile and _is_left_to_xla(ours.step):
                    return set()
            for index, want in wanted.items():
                try:
                    _check_batch(program, setup, ours, index, batches[index], want)
                except (AssertionError, tf.errors.InvalidArgumentError):
                    _blame_grappler(program, setup, ours, index)
                    raise
                _restore(ours, want[1])  # Training would amplify one step's rounding in the next.
            if setup.deterministic and _is_on_gpu(setup):
                assert _scatters(ours) <= _scatters(traced), "a new scatter copies its table"
            if setup.validate:
                _check_refusal(
                    stock, ours, batches[max(wanted, key=lambda k: sum(setup.batches[k]))]
                )
    return set((report if setup.route == "file" else ours.step.report).fired)


@contextmanager
def _mode(setup: Setup) -> Iterator[None]:
    if setup.deterministic:
        tf.config.experimental.enable_op_determinism()
    try:
        with any_table_is_large(huge=setup.dtype == "float32"):
            yield
    finally:
        disable_op_determinism()


def _is_on_gpu(setup: Setup) -> bool:
    is_profile = setup.target not in (None, "cpu", "xla", "tpu")
    return is_profile and bool(tf.config.list_logical_devices("GPU"))


def _check_batch(
    program: Callable[..., Any], setup: Setup, ours: Any, index: int, args: list[Any], want: Any
) -> None:
    try:
        got = _run(ours, setup, args)
    except tf.errors.UnimplementedError as error:
        if "etermini" in error.message and _stock_refuses(program, setup, index):
            raise NotDeterministic(error.message) from error
        raise
    except LookupError:
        # A nested function that is traced under two tapes is differentiated whole at once.
        try:
            _run_afresh(program, setup, index)
        except LookupError as error:
            raise StockFails(error) from error
        raise
    if setup.dtype in HALVES:
        _check_halves(program, setup, index, got, want)
        return
    try:
        assert_same(got, want)
    except AssertionError:
        if setup.route != "file" or "outside" not in setup.tapes:
            raise
        # Once loaded, stock can lose the gradient of a variable that a nested loop reads.
        with tf.device("/CPU:0"):
            assert_same(got, _run_afresh(program, setup, index))


def _blame_grappler(program: Callable[..., Any], setup: Setup, ours: Any, index: int) -> None:
    """Raises StockFails if Grappler alone makes stock go wrong in just the same way."""

    def outcome(run: Callable[[], Any]) -> Any:
        try:
            return run()
        except tf.errors.InvalidArgumentError as error:
            return tf.constant(re.sub(r"(?s).*\n(.*)\n\t \[\[\{\{node.*", r"\1", error.message))

    def are_same(*outcomes: Any) -> bool:
        with suppress(AssertionError, ValueError, TypeError):
            assert_same(*outcomes)
            return True
        return False

    args = _batches(program, setup)[index]
    if setup.dtype in HALVES or setup.route == "file":
        return
    with tf.device("/CPU:0"):
        plain = outcome(lambda: _run_afresh(program, setup, index))
        optimised = outcome(lambda: _run(_model(program, setup, args), setup, args))
    if not are_same(optimised, plain) and are_same(
        outcome(lambda: _run(ours, setup, args)), optimised
    ):
        raise StockFails("Grappler changes stock's result in the same way")


def _check_halves(
    program: Callable[..., Any], setup: Setup, index: int, got: Any, on_cpu: Any
) -> None:
    """Devices differ in which sums they widen, so stock sets the standard on the target's own."""
    standards = [on_cpu]
    if _is_on_gpu(setup):
        with suppress(tf.errors.OpError):
            on_gpu = _run_afresh(program, setup, index)
            # An older GPU leaves to the CPU some of what the installed one runs.
            standards = [on_gpu, on_cpu] if str(setup.target).startswith("gpu@") else [on_gpu]
    try:
        assert_same(got, standards[0])
    except AssertionError:
        with tf.device("/CPU:0"):
            exact = _run_afresh(program, replace(setup, dtype="float64"), index)
            assert_as_exact(got, standards, exact, setup.dtype)


def _run_afresh(program: Callable[..., Any], setup: Setup, index: int) -> Any:
    """Stock's results for one batch, on the current device."""
    args = _batches(program, setup)[index]
    with grappler(False):
        return _run(_model(program, setup, args), setup, args)


def _stock_refuses(program: Callable[..., Any], setup: Setup, index: int) -> bool:
    """Any error counts, since another one may come before the refusal."""
    try:
        _run_afresh(program, setup, index)
    except tf.errors.OpError:
        return True
    return False


def _scatters(model: Any) -> int:
    """Under determinism, a GPU copies the whole variable to the host for each of these."""
    return sum(
        op.startswith("ResourceScatter") for op in ops_in(model.step.get_concrete_function())
    )


def _check_refusal(stock: Any, ours: Any, args: list[Any]) -> None:
    """Under `validate`, an id that stock refuses is refused on every target."""
    with tf.device("/CPU:0"), grappler(False):
        bad = with_first_id(args, VOCABULARY + 5)
        if not _refuses(stock, bad):
            return
    if _refuses(ours, bad):
        return
    # A rewrite may drop a gather of which only the shape is read, and its check with it.
    with tf.device("/CPU:0"), grappler(False):
        state, results = [variable.numpy() for variable in _state(stock)], []
        for good in (0, VOCABULARY - 1):
            _restore(stock, state)
            results.append(stock.step(*with_first_id(args, good)))
        try:
            assert_same(*results)
        except AssertionError:
            raise AssertionError("an id that stock refuses was accepted under validate") from None


def _refuses(model: Any, args: list[Any]) -> bool:
    try:
        model.step(*args)
    except tf.errors.InvalidArgumentError:
        return True
    return False


def _is_left_to_xla(function: Any) -> bool:
    """Any fault in a function that graphfix leaves as it is would be XLA's own."""
    function.get_concrete_function()
    return not function.report.fired


def judge(program: Program) -> Outcome:
    source = program.function_source()
    scope: dict[str, Any] = {}
    exec(compile(program.imports() + source, "<program>", "exec"), scope)
    setup = _without_documented_differences(source, program.setup)
    while True:
        try:
            return Outcome("same", fired=compare(scope["program"], setup))
        except NotDeterministic:
            setup = replace(setup, deterministic=False)
        except StockFails as error:
            if not setup.tapes:
                return Outcome("stock fails", str(error))
            # Many ops lack a gradient, or a second one.
            setup = replace(setup, tapes=setup.tapes[:-1], trains=False)
        except Exception as error:
            return Outcome("differs", "".join(traceback.format_exception(error, limit=-4)))


def _without_documented_differences(source: str, setup: Setup) -> Setup:
    if setup.target in ("gpu", "gpu@2.15") and re.search(r"segment_m..\(with_nan", source):
        # There the op is left to CUDA's kernel, which ignores NaN with or without graphfix.
        setup = replace(setup, target="gpu@2.4")
    if "with_nan" in source:
        # XLA's maximum passes over NaN, in a function that was compiled without graphfix too.
        setup = replace(setup, jit_compile=False)
    if "outside" in setup.tapes and re.search("map_fn|while_loop|for_", source):
        # An outer tape cannot enter a loop that XLA compiles.
        setup = replace(setup, jit_compile=False)
    if len(re.findall("map_fn|while_loop|for_", source)) > 1 and "outside" in setup.tapes[1:]:
        # Stock can take minutes over the second derivative of a loop in a loop.
        setup = replace(setup, tapes=setup.tapes[:1])
    if "sparse.add" in source and setup.tapes == ("outside", "outside"):
        # Stock drops the second derivative of SparseAdd.
        setup = replace(setup, tapes=("outside",))
    return setup
