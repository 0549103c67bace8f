"""What `graphfix.optimize` would do to a function, found out on traces that are thrown away."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.analysis.derivatives import is_gradient_of
from graphfix.analysis.provenance import source_line
from graphfix.analysis.reachability import device_graphs, live_nodes, on_host, reachable_graphs
from graphfix.analysis.variants import Variants, describe_crash
from graphfix.engine.driver import Driver
from graphfix.engine.options import Options
from graphfix.errors import InputError
from graphfix.frontends.tracing.concrete import read_concrete
from graphfix.frontends.tracing.densification import stock_warning_withheld
from graphfix.frontends.tracing.row_lengths import mean_row_length
from graphfix.frontends.tracing.trace_hook import hooked
from graphfix.ir.functions import LOOPS
from graphfix.ir.graph import Module, Node
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.report import Report
from graphfix.report.sketches import Change, Where
from graphfix.targets.target import Fallback


class _Rehearsal(_tf_private.InterceptedFunction):
    """A copy of the user's function with a cache of its own, whose traces are never run."""

    options: Options
    is_stock: bool
    row_length: float
    driver: Driver

    def trace(self, python_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.driver = Driver(self.options, self.compiles)
        self.driver.row_length = self.row_length
        hook = nullcontext() if self.is_stock else hooked(self.driver)
        with hook, stock_warning_withheld(self.driver.selection.passes):
            return python_function(*args, **kwargs)

    def finish(self, concrete: Any) -> None:
        """The caller reads the last trace."""


def rehearse(function: Callable[..., Any], inputs: Any, options: Options) -> Driver:
    """`inputs` are example arguments or TensorSpecs: a tuple, a dict of keywords, or None."""
    if not isinstance(function, _tf_private.Function):
        function = tf.function(function)
    args, kwargs = _arguments(function, inputs)

    def traced(is_stock: bool) -> tuple[Module, Driver]:
        twin = _Rehearsal.like(function)
        twin.options, twin.is_stock = options, is_stock
        twin.row_length = mean_row_length((args, kwargs))
        return read_concrete(twin.get_concrete_function(*args, **kwargs))[0], twin.driver

    module, driver = traced(is_stock=False)
    report = driver.report
    loops = [f for f in report.findings if f.op in LOOPS and f.action == Action.REWRITTEN]
    driver.run(module)
    # The hook took these loops away before a tape saw them. Only a stock trace has their gradients.
    if loops and driver.target.fallback is Fallback.PINNING:
        for loop, crash in _crashing_loops(traced(is_stock=True)[0]):
            for finding in loops:
                if finding.node == loop.name and source_line(loop) in (finding.source, None):
                    _raise_to_crash(report, finding, crash)
    return driver


def _arguments(function: Any, inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), inputs
    if inputs is not None:
        return (inputs if isinstance(inputs, (tuple, list)) else (inputs,)), {}
    if function.input_signature is None:
        try:
            inspect.signature(function.python_function).bind()
        except TypeError:
            raise InputError(
                "the function has no input_signature: pass inputs=(...), with example arguments "
                "or TensorSpecs"
            ) from None
    return (), {}


def _crashing_loops(module: Module) -> Iterator[tuple[Node, Node]]:
    """Each loop whose gradient fails on a GPU, with the node that fails."""
    variants = Variants(module)
    live = [node for graph in device_graphs(module) for node in live_nodes(graph)]
    crashes = {n.graph: n for n in live if variants.crashes_on_gpu(n) and not on_host(n)}
    loops = [node for node in live if node.op in LOOPS and not on_host(node)]
    for backward in loops:
        inside = reachable_graphs([backward.callee("body")])
        crash = next((crashes[graph] for graph in inside if graph in crashes), None)
        if crash:
            yield from ((loop, crash) for loop in loops if is_gradient_of(backward, loop))


def _raise_to_crash(report: Report, finding: Finding, crash: Node) -> None:
    message = f"{finding.message}, and {describe_crash(crash)} in its gradient"
    worse = dataclasses.replace(finding, severity=Severity.CRASH, message=message)
    report.revise({finding: worse})
    if worse in report.changes:
        before, after = report.changes[worse]
        boxes = (
            box._replace(where=Where.NOWHERE) if box.is_subject else box for box in before.boxes
        )
        report.changes[worse] = Change(before._replace(boxes=tuple(boxes)), after)
