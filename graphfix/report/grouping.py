"""Sorts findings into the places of the user's program, worst first."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphfix.report.findings import Action, Finding, Severity

_MAX_SCOPES = 20  # Name scopes are cut off at the depth that gives at most this many.
_MAX_DEPTH = 3  # Below it the scopes are mostly TensorFlow's own.
_GRADIENT_SCOPE = re.compile("^(gradient_tape|gradients)/")  # A layer's gradient goes with it.
_SEVERITIES = list(Severity)
_GRAVE = (Severity.CRASH, Severity.RECOMPILE)
_SITE = re.compile(r".*[/\\](site|dist)-packages[/\\]")


@dataclass(eq=False)
class Entry:
    """The findings at one place that differ only in their node, or if harmless in their op."""

    place: str
    findings: list[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def node_count(self) -> int:
        return sum(1 + len(finding.others) for finding in self.findings)

    @property
    def share(self) -> float | None:
        shares = [finding.share for finding in self.findings if finding.share is not None]
        return sum(shares) if shares else None

    @property
    def inside(self) -> str | None:
        """The layer and the library's line, where the user's own line only calls them."""
        line, layer = self.first.library_source, self.first.layer
        parts = [f"layer {layer}"] if layer else []
        parts += [shortened(line)] if line else []
        return ", ".join(parts) or None

    @property
    def urgency(self) -> tuple[int, float, tuple[int, bool]]:
        """What still crashes or recompiles leads. Then come crashes, and then what costs most."""
        severity, is_left = self.first.severity, self.first.action == Action.LEFT
        tier = 0 if is_left and severity in _GRAVE else 1 if severity == Severity.CRASH else 2
        return tier, -(self.share or 0), rank(self.first)


def rank(finding: Finding) -> tuple[int, bool]:
    """Worst first, and of two alike the one that is left for the user."""
    return _SEVERITIES.index(finding.severity), finding.action == Action.REWRITTEN


def entries(findings: Sequence[Finding]) -> list[Entry]:
    """Worst first, and otherwise in the order in which they were found."""
    depth = _scope_depth([finding for finding in findings if finding.source is None])
    found: dict[tuple[str, Finding], Entry] = {}
    for finding in sorted(findings, key=rank):
        place = _relative(finding.source) if finding.source else _scope(finding, depth)
        found.setdefault((place, _gist(finding)), Entry(place, [])).findings.append(finding)
    return sorted(found.values(), key=lambda entry: entry.urgency)


def by_place(chosen: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Each place comes where its first entry does."""
    places: dict[str, list[Entry]] = {}
    for entry in chosen:
        places.setdefault(entry.place, []).append(entry)
    return places


def _gist(finding: Finding) -> Finding:
    gist = dataclasses.replace(finding, node="", function=None, layer=None, others=(), share=None)
    if finding.severity == Severity.HARMLESS:
        return dataclasses.replace(gist, op="", message=finding.message.removeprefix(finding.op))
    return gist


def _relative(source: str) -> str:
    try:
        return source.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return source


def shortened(source: str) -> str:
    """Without the folder that it is imported from, as in "spektral/layers/base.py:12"."""
    folders = (os.path.join(folder, "") for folder in sys.path if folder)
    return min(
        (_relative(source), _SITE.sub("", source), *map(source.removeprefix, folders)), key=len
    )


def _scope(finding: Finding, depth: int) -> str:
    scopes = _GRADIENT_SCOPE.sub("", finding.node).split("/")[:-1][:depth]
    if scopes:
        return f"scope {'/'.join(scopes)}"
    return f"function {finding.function}" if finding.function else "top level"


def _scope_depth(findings: Sequence[Finding]) -> int:
    for depth in range(1, _MAX_DEPTH):
        if len({_scope(finding, depth + 1) for finding in findings}) > _MAX_SCOPES:
            return depth
    return _MAX_DEPTH
