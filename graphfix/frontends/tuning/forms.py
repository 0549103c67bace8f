"""The forms of a program that tuning compares. Plain options select each of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from graphfix.engine.options import Options
from graphfix.errors import InputError
from graphfix.ir.functions import LOOPS
from graphfix.report.findings import Severity
from graphfix.report.report import Report
from graphfix.targets.names import resolve_target
from graphfix.targets.target import Fallback, Target

UNDER_DETERMINISM = "under determinism the form must not depend on the clock"


@dataclass(frozen=True)
class Form:
    name: str  # "stock", "rewrite", "xla" or "chains".
    options: Options | None  # None for stock.
    jit_compile: bool = False


def require_tunable(target: Target) -> None:
    if target.fallback is Fallback.HOST_BLOCKS or not target.is_installed:
        raise InputError(f"tuning times this machine, so its target cannot be {target.name}")


def candidates(options: Options, jit_compile: bool = False) -> list[Form]:
    """The first is the default: the form that these options give without tuning."""
    target = resolve_target(options.target, jit_compile)
    require_tunable(target)
    stated = target.name if options.target == "auto" else options.target
    device = resolve_target("auto").name if target.compiles else stated
    plain = dataclasses.replace(options, target=device, chains=False)
    forms = {
        "rewrite": Form("rewrite", plain),
        "stock": Form("stock", None, jit_compile),
        "xla": Form("xla", dataclasses.replace(plain, target="xla"), jit_compile),
        "chains": Form("chains", dataclasses.replace(plain, chains=True)),
    }
    own = forms.pop("xla" if target.compiles else "chains" if options.chains else "rewrite")
    return [dataclasses.replace(own, jit_compile=jit_compile), *forms.values()]


def objection(form: Form, default: Form, report: Report) -> str | None:
    """Why the form cannot stand in for the default one, whose report this is."""
    assert default.options is not None
    options = default.options
    if options.lazy_updates and (form.options is None or form.options.target != options.target):
        return "it may not update the same rows under lazy_updates"
    if form.options is not None:
        return None
    # The hook takes a loop over variants away before there is a gradient of it to crash.
    if any(
        found.severity == Severity.CRASH or (found.severity == Severity.HOST and found.op in LOOPS)
        for found in report.findings
    ):
        return "it may crash on this target"
    on_host = resolve_target(options.target).is_host and not form.jit_compile
    if options.validate and not on_host:
        return "it lacks the checks of validate"
    if options.strict and any(found.severity == Severity.HOST for found in report.findings):
        return "it falls back to the host, which strict forbids"
    return None
