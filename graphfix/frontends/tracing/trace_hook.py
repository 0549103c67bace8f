"""Runs the passes that ask for it on each loop as it is traced, before a tape can see it.

TensorFlow is patched only while an optimized function is being traced, and a patch acts only on
graphs that are nested in that trace. Other threads, and the user's cached functions, get stock.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine.driver import Driver
from graphfix.frontends.patching import Place, patched
from graphfix.frontends.tracing.concrete import SUPERSEDED, transformed
from graphfix.frontends.tracing.live_ops import rewrite_region, variant_ancestry
from graphfix.ir import ops
from graphfix.ir.functions import CASES, CONDS


class _Trace:
    """The state of one trace of an optimized function."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.rewrites = 0
        self.replacements: set[tf.Operation] = set()
        self.private_caches: dict[int, Any] = {}
        self.rewritten_callees: dict[Any, Any] = {}

    def rewrite(self, op: tf.Operation) -> list[tf.Tensor] | None:
        outputs = rewrite_region(op, partial(self.driver.run_tracing_passes, on_one_loop=True))
        if outputs is not None:
            self.rewrites += 1
            self.replacements.update(output.op for output in outputs)
        return outputs


_traces: weakref.WeakKeyDictionary[tf.Graph, _Trace] = weakref.WeakKeyDictionary()


@contextmanager
def hooked(driver: Driver) -> Iterator[None]:
    """Hooks the trace of the default graph."""
    if not driver.tracing_passes:
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    _traces[graph] = _Trace(driver)
    try:
        with _patches():
            yield
    finally:
        del _traces[graph]


def _current_trace() -> _Trace | None:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph not in _traces:
        graph = getattr(graph, "outer_graph", None)
    return None if graph is None else _traces[graph]


def _build_loop(
    trace: _Trace, stock: Callable[..., Any], inputs: Any, cond: Any, body: Any, **settings: Any
) -> Any:
    if _tf_private.is_gradient_body(body):
        return stock(inputs, cond, body, **settings)
    if not _tf_private.higher_order_tape_watches(inputs):
        outputs = stock(inputs, cond, body, **settings)
        return trace.rewrite(outputs[0].op) or outputs
    # Under nested tapes TensorFlow differentiates a loop at once, so look at an unrecorded twin.
    # Capture first: a tape then learns which tensor stands for a variable or an outer value.
    inputs = [tf.compat.v1.get_default_graph().capture(tensor) for tensor in inputs]
    with _tf_private.stop_recording():
        twin = stock(inputs, cond, body, **settings)[0].op
    rewritten = trace.rewrite(twin)
    if rewritten is not None:
        return rewritten
    _tf_private.set_op_attr(twin, SUPERSEDED, ops.encode_attr([]))
    trace.rewrites += 1
    cond.name += "_recorded"
    body.name += "_recorded"
    return stock(inputs, cond, body, **{**settings, "name": settings["name"].rstrip("/")})


def _decode_variant(trace: _Trace, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lets the passes join a rewritten loop to the op that unpacks its results."""
    decoded = stock(*args, **kwargs)
    op = tf.nest.flatten(decoded)[0].op
    if trace.replacements.isdisjoint(variant_ancestry(op)):
        return decoded
    outputs = trace.rewrite(op)
    return decoded if outputs is None else tf.nest.pack_sequence_as(decoded, outputs)


def _declare_shapes(
    trace: _Trace, stock: Callable[..., Any], op: tf.Operation, name: str, shapes: Any
) -> None:
    """A cond's gradient would declare the first branch's shapes, and rewrites would trust them."""
    if op.type in CASES | CONDS:
        shapes = [*(output.shape for output in op.outputs), *shapes[len(op.outputs) :]]
    stock(op, name, shapes)


def _make_stand_in(trace: _Trace, stock: Callable[..., Any], dtype: Any, shape: Any) -> tf.Tensor:
    """Under XLA, a branch stands in for what another keeps, with 0 for each size that varies.

    The gradient is to be traced for any size, since the cond may not be compiled after all.
    """
    varying = tf.TensorShape([size or None for size in shape.as_list()] if shape.rank else shape)
    tensor = stock(dtype=dtype, shape=varying)
    _tf_private.set_op_attr(tensor.op, "shape", ops.encode_attr(shape))
    return tensor


class _Overlay:
    """A nested function's cache, with the traces that the hook changed kept out of it."""

    def __init__(self, trace: _Trace, cache: Any) -> None:
        self._trace, self._shared, self._rewrites = trace, cache, trace.rewrites
        self._private = trace.private_caches.setdefault(
            id(cache), (cache, _tf_private.FunctionCache())
        )[1]
        self.generalize = cache.generalize

    def lookup(self, *key: Any) -> Any:
        return self._shared.lookup(*key) or self._private.lookup(*key)

    def add(self, *entry: Any) -> None:
        changed = self._trace.rewrites != self._rewrites
        (self._private if changed else self._shared).add(*entry)

    def __len__(self) -> int:
        return len(self._shared)


def _define_function(
    trace: _Trace, stock: Callable[..., Any], args: Any, kwargs: Any, options: Any
) -> Any:
    if type(options.function_cache) is not _tf_private.FunctionCache:
        return stock(args, kwargs, options)  # It has no cache, or is itself optimized.
    overlay = _Overlay(trace, options.function_cache)
    concrete = stock(args, kwargs, dataclasses.replace(options, function_cache=overlay))
    # A cached trace, or one that calls a loaded function, has loops that the hook has not seen.
    if concrete not in trace.rewritten_callees:
        passes = partial(trace.driver.run_tracing_passes, on_one_loop=False)
        rewritten = transformed(concrete, passes) if _tf_private.has_loops(concrete) else concrete
        trace.rewritten_callees[concrete] = rewritten
    # The function that calls a changed one has changed too.
    trace.rewrites += trace.rewritten_callees[concrete] is not concrete
    return trace.rewritten_callees[concrete]


@contextmanager
def _patches() -> Iterator[None]:
    hooks: list[tuple[Place, Callable[..., Any]]] = [
        (_tf_private.BUILD_LOOP, _build_loop),
        (_tf_private.DECLARE_SHAPES, _declare_shapes),
        (_tf_private.MAKE_STAND_IN, _make_stand_in),
        (_tf_private.DEFINE_FUNCTION, _define_function),
        *((place, _decode_variant) for place in _tf_private.DECODE_VARIANT),
    ]
    with ExitStack() as stack:
        for place, hook in hooks:
            stack.enter_context(patched(place, partial(_only_in_a_trace, hook)))
        yield


def _only_in_a_trace(hook: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        trace = _current_trace()
        return stock(*args, **kwargs) if trace is None else hook(trace, stock, *args, **kwargs)

    return dispatch
