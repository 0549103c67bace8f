"""`graphfix.verify`: runs a program and its rewritten form side by side."""

from __future__ import annotations

import dataclasses
import functools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.engine.options import Options
from graphfix.engine.registry import select
from graphfix.errors import GraphfixError, InputError
from graphfix.frontends.api import Rewritten, rewrite, rewrite_file
from graphfix.frontends.tracing.decorator import OptimizedFunction, optimize
from graphfix.frontends.tracing.densification import DensificationWarning
from graphfix.runners import samples
from graphfix.runners.programs import FAILURES, FunctionProgram, Inputs, Outcome, Program, cause_of
from graphfix.runners.rounding import NUDGES, nudger
from graphfix.runners.sources import bind, is_path, open_programs, read_arrays
from graphfix.verifier.bisection import first_cause
from graphfix.verifier.differences import Comparison, blind_spot, is_empty
from graphfix.verifier.timing import EMULATED_TIMES, is_emulating, time_both
from graphfix.verifier.verification import Difference, Verification

_RUN = "the run"
_NO_TWIN = "no CPU twin"  # The emulated GPU's words.
_GRADIENT_FAILURES = (*FAILURES, AttributeError, AssertionError, GraphfixError)


def verify(
    original: Any,
    rewritten: Any,
    inputs: Any = None,
    *,
    signature: str | None = None,
    time: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Compares outputs, gradients and variable updates, and leaves the variables as they were.

    The two are functions, GraphDefs or paths. `inputs` is a tuple of arguments, a dict of named
    ones or the path of an .npz file; without it, inputs are made up from the signature. `options`
    are those of the rewrite, which is made again in part to name the cause of a difference.
    """
    if not tf.executing_eagerly():
        raise InputError("verify runs what it compares: call it eagerly, outside tf.function")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance is a number from 0 up, not {tolerance!r}")
    rewritten = rewritten.graph if isinstance(rewritten, Rewritten) else rewritten
    if isinstance(rewritten, OptimizedFunction):
        options = {**vars(rewritten._graphfix_options), **options}
    parsed = Options.parse(options)
    select(parsed)
    before = open_programs(original, parsed.outputs, signature, every_version=True)
    after = open_programs(rewritten, parsed.outputs, signature, every_version=True)
    if {type(program) for program in before.values()} != set(map(type, after.values())):
        raise InputError("a GraphDef can be compared only with a GraphDef")
    if len(before) == len(after) == 1 and "" in {*before, *after}:
        after = dict(zip(before, after.values(), strict=True))

    result, comparison = Verification(), Comparison(tolerance, parsed.sparse_outputs)
    given = read_arrays(inputs) if is_path(inputs) else inputs
    faulty: list[tuple[str, _Reference]] = []
    for name, (batches, made_up) in _batches(before, given, result).items():
        if name not in after:
            result.differences.append(Difference("the signature", "it is missing", name))
            continue
        check = _Check(name, before[name], after[name], comparison, result)
        references = [found for forms in batches if (found := check.reference(forms, made_up))]
        faulty += [(name, reference) for reference in references if check.differs(reference)]
        if references:
            check.admit_blind_spots(references, made_up)
        if time and references:
            check.time(references[-1])
    if faulty:
        name, reference = faulty[0]
        lenient = dataclasses.replace(parsed, strict=False)
        redo = _rewriter(original, rewritten, lenient, signature, name)
        _name_cause(result, reference, redo, comparison)
    if not (result.compared or result.doubts or result.differences):
        result.doubts.append("the original has no output and no variable")
    if inputs is None:
        _note(result.notes, "the inputs were made up from the signature; pass real ones too")
    if original is rewritten:
        result.notes.append("the two are one object, so this says nothing about a rewrite")
    return result


def _batches(
    programs: dict[str, Program], given: Any, result: Verification
) -> dict[str, tuple[Sequence[Iterable[Inputs]], bool]]:
    """For each signature its batches, and whether they are made up.

    So they are for a signature that the given inputs do not fit, if they fit another.
    """
    found: dict[str, tuple[Sequence[Iterable[Inputs]], bool]] = {}
    misfits: dict[str, InputError] = {}
    for name, program in programs.items():
        try:
            if given is not None:
                found[name] = [[bind(program, given)]], False
        except InputError as error:
            misfits[name] = error
    if misfits and not found:
        raise next(iter(misfits.values()))
    result.notes += [f"{name} ran on made-up inputs, since {why}" for name, why in misfits.items()]
    return {name: found.get(name) or (samples.batches(p), True) for name, p in programs.items()}


@dataclass
class _Reference:
    """What the original does with one batch."""

    program: Program
    inputs: Inputs
    outcome: Outcome
    differentiated: Program  # On the host, if only its gradient crashes on the device.
    gradients: dict[str, Any]
    unsteady: set[str] = field(default_factory=set)  # Labels on which it disagrees with itself.
    device_failure: str = ""  # Why the other form, too, had to run on the host.

    def __post_init__(self) -> None:
        self._nudged_runs = functools.cache(lambda: self._nudged(self.program.run))
        self._nudged_gradients = functools.cache(
            lambda: self._nudged(self.differentiated.gradients)
        )

    def compare(self, other: Program, comparison: Comparison) -> dict[str, str | None]:
        """For each label: how `other` differs, or None."""
        try:
            other.stand_beside(self.program, self.inputs)
            outcome = self._beside(self.program, other, lambda p: p.run(self.inputs))
        except FAILURES as error:
            return {_RUN: f"only the rewritten form fails, with {cause_of(error)}"}
        given = self.inputs.labelled().values()
        found = comparison.of_outputs(self.outcome, outcome, given, self._nudged_runs)
        if self.gradients:
            try:
                ours = self._beside(self.differentiated, other, lambda p: p.gradients(self.inputs))
            except _GRADIENT_FAILURES as error:
                found["gradients"] = f"only the rewritten form fails, with {cause_of(error)}"
            else:
                found |= comparison.of_gradients(self.gradients, ours, self._nudged_gradients)
        found |= comparison.of_updates(self.outcome, outcome, self._nudged_runs)
        return {label: detail for label, detail in found.items() if label not in self.unsteady}

    def _beside(self, stock: Program, other: Program, run: Callable[[Program], Any]) -> Any:
        """Runs `other`, and on the host if the device fails it as it failed the original."""
        try:
            return run(stock if other is self.program else other)
        except tf.errors.OpError as error:
            if not stock.host and _NO_TWIN not in error.message:
                raise
            returned = run(other.on_host())
            self.device_failure = cause_of(error)
            return returned

    def _nudged(self, run: Callable[[Inputs], Any]) -> list[Any]:
        results = []
        for seed in range(1, NUDGES + 1):
            with self.program.nudged(self.inputs, nudger(seed)) as inputs, suppress(*FAILURES):
                results.append(run(dataclasses.replace(inputs, jitter=seed)))
        return results


@dataclass
class _Check:
    """The comparison of one signature."""

    name: str
    original: Program
    rewritten: Program
    comparison: Comparison
    result: Verification

    def reference(self, forms: Iterable[Inputs], made_up: bool) -> _Reference | None:
        """Runs the original on the first of these inputs that it accepts."""
        failure = ""
        for inputs in forms:
            try:
                if made_up:  # A device, or XLA, may take invalid input without complaint.
                    self.original.on_host().run(inputs)
                program, outcome = self._anywhere(lambda p: p.run(inputs))  # noqa: B023
            except InputError:
                raise
            except FAILURES as error:
                failure = cause_of(error)
                continue
            return _Reference(program, inputs, outcome, *self._gradients(inputs))
        kind = "made-up inputs" if made_up else "the inputs"
        _note(self.result.doubts, f"{self._subject} fails on {kind}, with {failure}", failure)
        return None

    def differs(self, reference: _Reference) -> bool:
        found = reference.compare(self.rewritten, self.comparison)
        if why := reference.device_failure:
            doubt = f"{self._called('the rewritten form')} ran only on the CPU, because of {why}"
            _note(self.result.doubts, doubt, why)
        if any(found.values()):
            again = reference.compare(reference.program, self.comparison)
            reference.unsteady = {label for label, detail in again.items() if detail}
        if reference.unsteady:
            first = min(reference.unsteady)
            doubt = f"{self._subject} differs from itself on a second run, in {first}"
            _note(self.result.doubts, doubt, first)
        known = {(d.signature or "", d.what) for d in self.result.differences}
        steady = {k: detail for k, detail in found.items() if k not in reference.unsteady}
        for label, detail in steady.items():
            _note(self.result.compared, f"{self.name}: {label}" if self.name else label)
            if detail and (self.name, label) not in known:
                self.result.differences.append(Difference(label, detail, self.name or None))
        return any(steady.values())

    def admit_blind_spots(self, references: list[_Reference], made_up: bool) -> None:
        """Agreeing on NaNs, or on no values at all, is no evidence."""
        runs = [{**r.outcome.outputs, **r.outcome.after, **r.gradients} for r in references]
        for label in runs[0]:
            values = [run[label] for run in runs if label in run]
            spots = [
                blind_spot(v) or ("is empty" if made_up and is_empty(v) else "") for v in values
            ]
            if all(spots) and not _is_unchanged(references[0].outcome, label):
                text = f"{label} of {self._subject} {spots[0]}, so it proves nothing"
                is_gradient = label.startswith("gradient")
                (self.result.notes if is_gradient else self.result.doubts).append(text)
        if ops := references[0].program.other_effects(references[0].inputs):
            runs_them = f"{self._subject} runs {', '.join(ops)}"
            self.result.doubts.append(f"{runs_them}, whose effects are not compared or undone")

    def time(self, reference: _Reference) -> None:
        try:
            timing = time_both(
                reference.program, self.rewritten, reference.inputs, self.name or None
            )
        except FAILURES as error:
            _note(self.result.notes, f"nothing was timed, because of {cause_of(error)}")
            return
        self.result.timings.append(timing)
        if is_emulating():
            _note(self.result.notes, EMULATED_TIMES)

    @property
    def _subject(self) -> str:
        return self._called("the original")

    def _called(self, form: str) -> str:
        return f"{form} (signature {self.name})" if self.name else form

    def _gradients(self, inputs: Inputs) -> tuple[Program, dict[str, Any]]:
        try:
            return self._anywhere(lambda p: p.gradients(inputs))
        except _GRADIENT_FAILURES as error:
            why = cause_of(error)
            _note(self.result.notes, f"{self._subject} has no gradients to compare: {why}", why)
            return self.original, {}

    def _anywhere(self, run: Callable[[Program], Any]) -> tuple[Program, Any]:
        """That the original crashes on the device may be the very reason for the rewrite."""
        try:
            return self.original, run(self.original)
        except tf.errors.OpError as error:
            host, why = self.original.on_host(), cause_of(error)
        returned = run(host)
        note = f"{self._subject} ran on the CPU, without XLA, because it fails with {why}"
        _note(self.result.notes, note, why)
        return host, returned


def _is_unchanged(outcome: Outcome, label: str) -> bool:
    """Whether the label is a variable's that the run left alone."""
    sides = outcome.before, outcome.after
    return label in outcome.before and len({np.asarray(s[label]).tobytes() for s in sides}) == 1


def _note(lines: list[str], line: str, detail: str = "") -> None:
    """Adds a line, unless one is there that differs only in its `detail`."""
    stem = line.removesuffix(detail)
    if not any(known.startswith(stem) if detail else known == line for known in lines):
        lines.append(line)


def _rewriter(
    original: Any, rewritten: Any, options: Options, signature: str | None, name: str
) -> Callable[[_Reference, Path], Program]:
    """Makes the rewritten form afresh, in the way that it was made."""
    settings = vars(options)

    def redo(reference: _Reference, scratch: Path) -> Program:
        stock, inputs = reference.program, reference.inputs
        if isinstance(rewritten, OptimizedFunction):
            program = FunctionProgram(optimize(rewritten, **settings))
            program.concrete(inputs)
            return program
        if is_path(original):
            made = Path(tempfile.mkdtemp(dir=scratch), "model")
            rewrite_file(original, made, **settings)
        else:
            graph = stock.concrete(inputs) if isinstance(stock, FunctionProgram) else original
            made = rewrite(graph, **settings).graph
        return open_programs(made, options.outputs, signature, every_version=True)[name]

    return redo


def _name_cause(
    result: Verification,
    reference: _Reference,
    redo: Callable[[_Reference, Path], Program],
    comparison: Comparison,
) -> None:
    def rewrite() -> Callable[[], bool]:
        program = redo(reference, Path(scratch))
        return lambda: any(reference.compare(program, comparison).values())

    with tempfile.TemporaryDirectory(prefix="graphfix-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DensificationWarning)
        try:
            result.cause = first_cause(rewrite)
        except FAILURES as error:
            result.notes.append(f"no rewrite is named, because of {cause_of(error)}")
            return
    if result.cause is None:
        result.notes.append(
            "no rewrite is named, because rewriting the original again does not bring the "
            "difference about; pass the options, and register the rules, that were used"
        )
