"""The sentences of a report, which the terminal, the notebook and the page share."""

from __future__ import annotations

from collections import Counter

from graphfix.report.findings import Action, Finding, Findings, Severity, counted
from graphfix.report.grouping import Entry
from graphfix.report.measures import Trial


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


def measured(report: Findings) -> list[str]:
    """A verdict, and then its details."""
    return [*_tuning(report), *_profile(report)]


def _profile(report: Findings) -> list[str]:
    found = report.profile
    if found is None:
        return []
    after = f"{_ms(found.after)} after the rewrite"
    if found.before is None:
        verdict = f"a step on this {found.device} fails now, and takes {after}"
    else:
        gain = found.before / found.after
        verdict = f"a step on this {found.device} takes {_ms(found.before)}, and {after}"
        verdict += f" ({gain:.1f}x as fast)" if gain >= 1 else f" ({1 / gain:.1f}x as slow)"
    ops = ", ".join(f"{op} {percent(share)}" for op, share in found.elsewhere.items())
    return [verdict, *([f"outside the findings, most time goes to {ops}"] if ops else [])]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _tuning(report: Findings) -> list[str]:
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
    return f"{trial.form}: {_ms(trial.seconds)}, from {counted(trial.calls, 'call')}"


def verb(report: Findings, action: Action) -> str:
    done = "left alone" if action == Action.LEFT else action.value
    return done if report.applied else f"would be {done}"


def node_name(finding: Finding) -> str:
    return f"{finding.node} in {finding.function}" if finding.function else finding.node


def node_names(entry: Entry) -> list[str]:
    names = []
    for finding in entry.findings:
        names += [f"{node_name(finding)} ({finding.op})", *finding.others]
    return names


def setting(entry: Entry) -> list[str]:
    """What the nodes cost, and where they are below the user's line."""
    cost = [] if entry.share is None else [f"takes {percent(entry.share)} of the step's time"]
    return [*cost, *([f"in {entry.inside}"] if entry.inside else [])]


def outcome(report: Findings, finding: Finding) -> list[str]:
    """What was done, why nothing better was, and what is left for the user."""
    checks = "; ".join(check.removeprefix(f"{finding.op}: ") for check in finding.dropped_checks)
    by = f" by {finding.rule}" if finding.rule and finding.action == Action.REWRITTEN else ""
    return [
        f"{verb(report, finding.action)}{by}",
        *(f"because {reason}" for reason in finding.reasons),
        *([f"not checked without validate: {checks}"] if checks else []),
        *([f"you can: {finding.advice}"] if finding.advice else []),
    ]
