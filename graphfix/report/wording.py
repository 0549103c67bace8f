"""The sentences of a report, which the terminal, the notebook and the page share."""

from __future__ import annotations

from collections import Counter

from graphfix.report.findings import Action, Finding, Findings, Severity, counted
from graphfix.report.tuning import Trial


def headline(report: Findings) -> str:
    counts = Counter(finding.action for finding in report.findings)
    parts = [f"{counts[action]:,} {verb(report, action)}" for action in Action if counts[action]]
    text = f"graphfix, target {report.target}: {', '.join(parts) or 'nothing to do'}"
    if not report.problems:
        return text
    left = len(report.remaining)
    return f"{text}; {counted(left, 'problem') if left else 'no problem'} left for you"


def severity_counts(report: Findings) -> dict[Severity, int]:
    counts = Counter(finding.severity for finding in report.findings)
    return {severity: counts[severity] for severity in Severity if counts[severity]}


def tuning(report: Findings) -> list[str]:
    """A verdict, and then a line for each form."""
    found = report.tuning
    if found is None:
        return []
    if found.refused is not None:
        return [f"not tuned, because {found.refused}"]
    won = [trial for trial in found.trials if trial.form == found.winner]
    if won:
        compiled = any(trial.jit_compile for trial in found.trials)
        verdict = f"tuned: {won[0].form} wins. Without tuning, {_selection(won[0], compiled)}"
    elif any(trial.calls for trial in found.trials):
        verdict = "tuning has not settled yet"
    else:
        return ["tuning has not begun: it needs eager calls, outside a GradientTape"]
    return [verdict, *map(_trial, found.trials)]


def _selection(trial: Trial, was_compiled: bool) -> str:
    if trial.options is None:
        return "leave graphfix out"
    stated = (f'{k}="{v}"' if isinstance(v, str) else f"{k}={v}" for k, v in trial.options.items())
    ending = ", and turn jit_compile off" if was_compiled and not trial.jit_compile else ""
    return f"pass {', '.join(stated)}{ending}"


def _trial(trial: Trial) -> str:
    if trial.dropped is not None:
        return f"{trial.form}: dropped, because {trial.dropped}"
    if trial.seconds is None:
        return f"{trial.form}: not timed"
    return f"{trial.form}: {trial.seconds * 1e3:,.2f} ms, from {counted(trial.calls, 'call')}"


def verb(report: Findings, action: Action) -> str:
    done = "left alone" if action == Action.LEFT else action.value
    return done if report.applied else f"would be {done}"


def node_name(finding: Finding) -> str:
    return f"{finding.node} in {finding.function}" if finding.function else finding.node


def outcome(report: Findings, finding: Finding) -> list[str]:
    """What was done, why nothing better was, and what is left for the user."""
    by = f" by {finding.rule}" if finding.rule and finding.action == Action.REWRITTEN else ""
    return [
        f"{verb(report, finding.action)}{by}",
        *(f"because {reason}" for reason in finding.reasons),
        *(f"not checked without validate: {check}" for check in finding.dropped_checks),
        *([f"you can: {finding.advice}"] if finding.advice else []),
    ]
