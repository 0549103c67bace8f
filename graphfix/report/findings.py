"""What graphfix found, and what it did about it, as plain data."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from graphfix.report.measures import Profile, Tuning
from graphfix.report.sketches import Change


class Severity(str, enum.Enum):
    """What stock TensorFlow does with a node, worst first."""

    CRASH = "crashes"
    HOST = "falls back to the host"
    RECOMPILE = "recompiles"
    MEMORY = "wastes memory"
    SLOW = "runs slowly"
    HARMLESS = "harmless"


class Action(str, enum.Enum):
    REWRITTEN = "rewritten"
    PINNED = "pinned"
    LEFT = "left"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    action: Action
    message: str  # What is the matter.
    node: str
    op: str
    function: str | None = None  # None at the top level.
    source: str | None = None  # "file:line" in the user's code.
    rule: str | None = None  # The rule or pass that acted.
    reasons: tuple[str, ...] = ()  # Why no rule did better.
    advice: str | None = None
    dropped_checks: tuple[str, ...] = ()  # Checks of values that `validate` would keep.
    layer: str | None = None  # The Keras layers that lead to the node, as in "model/dense".
    library_source: str | None = None  # "file:line" in the library that `source` calls.
    others: tuple[str, ...] = ()  # The further nodes that have this cause.
    share: float | None = None  # Of the stock step's time, if that was profiled.


@dataclass
class Findings:
    """The data of a Report."""

    target: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    applied: bool = True  # False from `check`, whose actions are those that `rewrite` would take.
    # What the HTML page draws. It is not part of the JSON.
    changes: dict[Finding, Change] = field(default_factory=dict, repr=False, compare=False)
    tuning: Tuning | None = None
    profile: Profile | None = None

    def revise(self, revised: Mapping[Finding, Finding]) -> None:
        """Replaces findings, and keeps their pictures."""
        self.findings = [revised.get(finding, finding) for finding in self.findings]
        self.changes = {revised.get(old, old): change for old, change in self.changes.items()}

    @property
    def problems(self) -> list[Finding]:
        """The findings that are not harmless, whether or not they were mended."""
        return [finding for finding in self.findings if finding.severity != Severity.HARMLESS]

    @property
    def remaining(self) -> list[Finding]:
        """The problems that rewriting does not mend."""
        return [finding for finding in self.problems if finding.action != Action.REWRITTEN]

    @property
    def fired(self) -> set[str]:
        """The names of the rules and passes that rewrote something."""
        return {f.rule for f in self.findings if f.rule and f.action == Action.REWRITTEN}


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a graph cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
