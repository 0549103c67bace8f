"""`graphfix rewrite --tune`: times the forms of a stored model, and writes the fastest."""

from __future__ import annotations

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from graphfix.engine import progress
from graphfix.engine.options import Options
from graphfix.errors import Declined, InputError, StrictError
from graphfix.frontends.api import rewrite_file
from graphfix.frontends.failures import FAILURES, cause_of
from graphfix.frontends.files import models
from graphfix.frontends.tuning.contest import Contest, timed
from graphfix.frontends.tuning.forms import UNDER_DETERMINISM, Form, candidates, objection
from graphfix.report.findings import Severity
from graphfix.report.measures import Tuning
from graphfix.report.report import Report
from graphfix.runners.sources import bind_fitting, open_programs, read_arrays


def choose(arguments: argparse.Namespace, options: Options) -> tuple[Options | None, Tuning]:
    """The options of the fastest form, or None for stock. The forms run in a scratch folder."""
    forms, arrays = candidates(options), read_arrays(arguments.inputs)
    default, contest = forms[0], Contest(forms)
    if options.deterministic:
        return default.options, Tuning(refused=UNDER_DETERMINISM)
    with tempfile.TemporaryDirectory(prefix="graphfix-") as scratch, ExitStack() as stack:
        entrants = _Entrants(arguments, arrays, default, Path(scratch), stack)
        calls = {}
        for form in forms:
            try:
                calls[form] = entrants.enter(form)
            except (Declined, StrictError) as error:
                if form == default:
                    raise
                contest.drop(form, str(error))
        while contest.winner is None:
            form = contest.next()
            progress.step(f"timing {form.name}", contest.progress)
            contest.record(form, timed(calls[form])[1])
    return contest.winner.options, contest.summary()


@dataclasses.dataclass
class _Entrants:
    arguments: argparse.Namespace
    arrays: dict[str, Any]
    default: Form
    scratch: Path
    stack: ExitStack
    report: Report | None = None  # The default form's, which enters first.
    seen: dict[bytes, str] = dataclasses.field(default_factory=dict)

    def enter(self, form: Form) -> Callable[[], Any]:
        """A function that runs the form once. It has done so already."""
        path = self._write(form)
        graph = models.read_model(path).proto.SerializeToString(deterministic=True)
        if self.seen.setdefault(graph, form.name) != form.name:
            raise Declined(f"it is the same graph as {self.seen[graph]}")
        progress.step(f"starting {form.name}")
        try:
            call = self._open(path)
            call()
        except FAILURES as error:
            if form != self.default:
                raise Declined(f"it failed with {cause_of(error)}") from error
            if isinstance(error, InputError):
                raise
            raise InputError(f"the model fails on the inputs, with {cause_of(error)}") from error
        return call

    def _write(self, form: Form) -> Path:
        if self.report and (reason := objection(form, self.default, self.report)):
            raise Declined(reason)
        if form.options is None:
            return Path(self.arguments.model)
        path = self.scratch / form.name
        report = rewrite_file(self.arguments.model, path, **vars(form.options))
        # One batch would never show that.
        if self.report and any(f.severity == Severity.RECOMPILE for f in report.remaining):
            raise Declined("it would compile again for each new size")
        self.report = self.report or report
        return path

    def _open(self, path: Path) -> Callable[[], Any]:
        """Runs each signature that the inputs fit."""
        assert self.default.options is not None
        programs = open_programs(path, self.default.options.outputs, self.arguments.signature)
        bound = bind_fitting(programs, self.arrays).items()
        calls = [self.stack.enter_context(programs[name].warm(inputs)) for name, inputs in bound]
        return lambda: [call() for call in calls]
