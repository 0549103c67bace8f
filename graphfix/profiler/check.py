"""`graphfix.check`."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphfix import _tf_private
from graphfix.engine import progress
from graphfix.engine.options import Options
from graphfix.errors import Declined, InputError
from graphfix.frontends import api
from graphfix.frontends.failures import FAILURES, cause_of
from graphfix.frontends.tracing.concrete import copied, read_concrete
from graphfix.frontends.tracing.decorator import optimize
from graphfix.frontends.tuning.effects import effects_of
from graphfix.ir.graph import Module
from graphfix.ir.reader import read_graph_def
from graphfix.profiler.op_times import op_times
from graphfix.profiler.shares import NOTABLE, shares
from graphfix.report.findings import Action, Finding, Severity
from graphfix.report.measures import Profile
from graphfix.report.report import Report
from graphfix.runners.programs import FunctionProgram, Inputs, Program
from graphfix.runners.sessions import GraphProgram
from graphfix.runners.sources import bind_fitting, is_path, open_programs, read_arrays
from graphfix.verifier.timing import EMULATED_TIMES, is_emulating, time_both

_NOTICEABLY_SLOWER = 1.2


def check(
    source: Any,
    target: str | os.PathLike[str] = "gpu",
    *,
    inputs: Any = None,
    signature: str | None = None,
    profile: bool = True,
    **options: Any,
) -> Report:
    """Reports what `rewrite`, or for a function `optimize`, would do, and changes nothing.

    A function without an `input_signature` needs `inputs`: example arguments or TensorSpecs. Given
    real ones, as a tuple, a dict or an .npz file, it also times a step, unless `profile` is off.
    """
    options["target"] = target
    is_traced_here = callable(source) and not isinstance(source, _tf_private.ConcreteFunction)
    given = read_arrays(inputs) if is_path(inputs) and not is_traced_here else inputs
    report = api.check(source, given if is_traced_here else None, options)
    has_specs = any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(given))
    if profile and given is not None and not has_specs and tf.executing_eagerly():
        with tempfile.TemporaryDirectory(prefix="graphfix-") as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The report says what these would.
            try:
                forms = _both_forms(source, {**options, "strict": False}, signature, Path(scratch))
                _measure(report, *_best_fit(*forms, given))
            except (Declined, *FAILURES) as error:
                if isinstance(error, InputError) and not is_traced_here:
                    raise
                cause = error if isinstance(error, Declined) else f"of {cause_of(error)}"
                report.notes.append(f"nothing was timed, because {cause}")
    return report


def _both_forms(
    source: Any, options: dict[str, Any], signature: str | None, scratch: Path
) -> tuple[dict[str, Program], dict[str, Program]]:
    """The stock programs and the rewritten ones, by signature."""
    if is_path(source):
        api.rewrite_file(source, rewritten := scratch / "model", **options)
    elif isinstance(source, tf.compat.v1.GraphDef):
        rewritten = api.rewrite(source, **options).graph
    elif isinstance(source, _tf_private.ConcreteFunction):
        source = copied(source)
        rewritten = api.rewrite(source, **options).graph
    else:
        rewritten = optimize(source, **options)
        source = rewritten.as_stock()  # The user's own function gains no trace.
    outputs = Options.parse(options).outputs
    return open_programs(source, outputs, signature), open_programs(rewritten, outputs, signature)


def _best_fit(
    before: dict[str, Program], after: dict[str, Program], given: Any
) -> tuple[Program, Program, Inputs]:
    """The signature that takes most of the inputs."""
    name, inputs = max(bind_fitting(before, given).items(), key=lambda item: len(item[1].kwargs))
    return before[name], after[name], inputs


def _measure(report: Report, stock: Program, rewritten: Program, inputs: Inputs) -> None:
    module = _module(stock, inputs)
    if isinstance(stock, FunctionProgram):  # A GraphDef runs in a session of its own.
        effects = effects_of(module)
        if lasting := ["IteratorGetNext"] * len(effects.iterators) + [*effects.lasting.values()]:
            raise Declined(f"a run of {lasting[0]} cannot be taken back")
    progress.step("timing a step")
    runs = _runs(stock, inputs)
    # A compiled step has no ops to time, and a failing one has to run elsewhere.
    is_whole = module.main.is_compiled or not runs
    with (stock.on_host() if is_whole else stock).warm(inputs) as step:
        times = op_times(step)
    before, after = time_both(stock if runs else rewritten, rewritten, inputs, None).seconds
    result = _module(rewritten, inputs)
    is_rebuilt = any(graph.is_compiled for graph in (result.main, *result.functions.values()))
    own, elsewhere = shares(report.problems, module, None if is_rebuilt else result, times)
    report.revise({finding: _weighed(finding, share) for finding, share in own.items()})
    report.profile = Profile(_device(), before if runs else None, after, elsewhere)
    if is_emulating():
        report.notes.append(EMULATED_TIMES)
    elif report.target not in ("xla", _device().lower()):
        report.notes.append(
            f"the times are this {_device()}'s, and the rewrite is for {report.target}"
        )
    elif runs and after > _NOTICEABLY_SLOWER * before:
        report.notes.append("the rewrite is slower here: pass tune=True, or leave graphfix out")


def _weighed(finding: Finding, share: float) -> Finding:
    is_settled = finding.action == Action.REWRITTEN and finding.severity == Severity.SLOW
    advice = None if is_settled and share < NOTABLE else finding.advice
    return dataclasses.replace(finding, share=share, advice=advice)


def _runs(program: Program, inputs: Inputs) -> bool:
    try:
        with program.warm(inputs) as step:
            step()
    except tf.errors.OpError:
        return False
    return True


def _module(program: Program, inputs: Inputs) -> Module:
    if isinstance(program, GraphProgram):
        return read_graph_def(program.graph_def)
    assert isinstance(program, FunctionProgram)
    return read_concrete(program.concrete(inputs))[0]


def _device() -> str:
    if is_emulating():
        return "emulated GPU"
    return "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
