"""A report as lines of text: plain for a pipe, and in colour for a terminal."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

from graphfix.report import wording
from graphfix.report.findings import Action, Finding, Findings, Severity, printable
from graphfix.report.grouping import Entry, by_place, entries, rank

SCREEN_LINES = 40  # Where no terminal says how many it has.
_MIN_SCREEN_LINES = 22
_PROMPT_LINES = 2
_NAME_LENGTH = 90
_NOTES_SHOWN = 4
_KINDS_TALLIED = 6
_OPS_TALLIED = 2

_STYLES = {
    Severity.CRASH: "bold red",
    Severity.HOST: "bold yellow",
    Severity.RECOMPILE: "bold magenta",
    Severity.MEMORY: "bold blue",
    Severity.SLOW: "bold cyan",
    Severity.HARMLESS: "green",
}


@dataclass(frozen=True)
class Line:
    indent: int = 0
    spans: Sequence[tuple[str, str]] = ()  # Each is a text and its style.

    @property
    def text(self) -> str:
        return "".join(printable(text) for text, _ in self.spans)

    def height(self, width: int | None) -> int:
        if width is None or self.indent + len(self.text) <= width:
            return 1
        return len(textwrap.wrap(self.text, max(width - self.indent, 1), break_on_hyphens=False))


def plain(report: Findings, verbose: bool) -> str:
    lines = everything(report) if verbose else one_screen(report)
    return "\n".join(" " * line.indent + line.text for line in lines)


def show(report: Findings, verbose: bool, file: IO[str] | None) -> None:
    from rich.console import Console

    file = sys.stdout if file is None else file
    console = Console(file=file, force_jupyter=False)
    if not console.is_terminal:
        # A name from a graph may hold what the stream cannot encode.
        encoding = getattr(file, "encoding", None) or "utf-8"
        text = plain(report, verbose).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=file)
        return
    height = max(console.height - _PROMPT_LINES, _MIN_SCREEN_LINES)
    lines = everything(report) if verbose else one_screen(report, height, console.width)
    console.print(coloured(lines))


def coloured(lines: Sequence[Line]) -> Any:
    """A renderable of rich's. It is assembled from spans, so nothing is read as markup."""
    from rich.console import Group
    from rich.padding import Padding
    from rich.text import Text

    def padded(line: Line) -> Padding:
        text = Text.assemble(*((printable(text), style) for text, style in line.spans))
        return Padding(text, (0, 0, 0, line.indent), expand=False)

    return Group(*(padded(line) if line.spans else Text() for line in lines))


def everything(report: Findings) -> list[Line]:
    places = _places(report, entries(report.findings), verbose=True)
    return [*_summary(report), *places, *_notes(report.notes)]


def one_screen(
    report: Findings, height: int = SCREEN_LINES, width: int | None = None
) -> list[Line]:
    """The worst entries in full, as many as fit, and a tally of the others."""
    ranked = entries(report.findings)
    varied, repeats = _varied(ranked)
    notes = report.notes
    if len(notes) > _NOTES_SHOWN:
        notes = [*notes[: _NOTES_SHOWN - 1], f"-v shows {len(notes) - _NOTES_SHOWN + 1} more notes"]

    def showing(count: int) -> list[Line]:
        chosen = set(varied[:count])
        places = _places(report, [entry for entry in ranked if entry in chosen], verbose=False)
        others = [finding for entry in (*varied[count:], *repeats) for finding in entry.findings]
        return [*_summary(report), *places, *_tally(report, others), *_notes(notes)]

    # An entry takes three lines or more.
    for count in range(min(len(varied), height // 3), 1, -1):
        lines = showing(count)
        if sum(line.height(width) for line in lines) <= height:
            return lines
    return showing(1)


def _varied(ranked: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The order in which entries get room, and the harmless repeats, which never do.

    The worst comes first, then one of each kind that is left for the user. Among equally bad
    entries, one of each kind comes before the second of any.
    """
    seen: Counter[tuple[Any, ...]] = Counter()
    turns: dict[Entry, tuple[Any, ...]] = {}
    repeats = []
    for entry in ranked:
        is_harmless = entry.first.severity == Severity.HARMLESS
        kind = rank(entry.first), entry.first.code, "" if is_harmless else entry.first.op
        seen[kind] += 1
        if is_harmless and seen[kind] > 1:
            repeats.append(entry)
        else:
            is_left = not is_harmless and entry.first.action != Action.REWRITTEN
            waits = bool(turns) and not (is_left and seen[kind] == 1)
            turns[entry] = waits, entry.urgency, seen[kind]
    return sorted(turns, key=turns.__getitem__), repeats


def _summary(report: Findings) -> list[Line]:
    spans = []
    for severity, count in wording.severity_counts(report).items():
        spans += [(", ", ""), (severity.value, _STYLES[severity]), (f": {count:,}", "")]
    headline = Line(0, [(wording.headline(report), "bold")])
    lines = [headline, Line(2, spans[1:])] if spans else [headline]
    for index, text in enumerate(wording.measured(report)):
        lines.append(Line(2, [(text, "")]) if index else Line(0, [(text, "bold")]))
    return lines


def _places(report: Findings, chosen: Sequence[Entry], verbose: bool) -> list[Line]:
    lines = []
    for place, own in by_place(chosen).items():
        lines += [Line(), Line(0, [(place, "bold underline")])]
        for entry in own:
            first = entry.first
            lines.append(Line(2, _labelled(first, first.message)))
            lines += [Line(4, [(text, "")]) for text in wording.setting(entry)]
            lines += [Line(4, [(f"at {name}", "dim")]) for name in _nodes(entry, verbose)]
            lines += [Line(4, [(text, "")]) for text in wording.outcome(report, first)]
    return lines


def _labelled(finding: Finding, text: str) -> list[tuple[str, str]]:
    severity = finding.severity
    return [(severity.value, _STYLES[severity]), (f": {text} ", ""), (f"[{finding.code}]", "dim")]


def _nodes(entry: Entry, verbose: bool) -> list[str]:
    if verbose:
        return wording.node_names(entry)
    name, others = wording.node_name(entry.first), entry.node_count - 1
    name = name.removeprefix(f"{entry.first.layer}/") if entry.first.layer else name
    name = entry.first.node if len(name) > _NAME_LENGTH else name
    if len(name) > _NAME_LENGTH:
        name = f"{name[: _NAME_LENGTH // 2]}...{name[-_NAME_LENGTH // 2 :]}"
    return [f"{name} and {others:,} more" if others else name]


def _tally(report: Findings, findings: Sequence[Finding]) -> list[Line]:
    if not findings:
        return []
    kinds: dict[tuple[Any, ...], list[Finding]] = {}
    for finding in sorted(findings, key=rank):
        kinds.setdefault((finding.severity, finding.code, finding.action), []).append(finding)
    lines = [Line(), Line(0, [(f"and {len(findings):,} more; -v shows all", "bold")])]
    groups = list(kinds.values())
    for group in groups[:_KINDS_TALLIED]:
        ops = [op for op, _ in Counter(finding.op for finding in group).most_common()]
        names = ", ".join([*ops[:_OPS_TALLIED], *["..."] * bool(ops[_OPS_TALLIED:])])
        text = f"{len(group):,} {wording.verb(report, group[0].action)} ({names})"
        lines.append(Line(2, _labelled(group[0], text)))
    rest = sum(map(len, groups[_KINDS_TALLIED:]))
    return [*lines, Line(2, [(f"{rest:,} of other kinds", "")])] if rest else lines


def _notes(notes: Sequence[str]) -> list[Line]:
    return [Line(), *(Line(0, [("note: ", "bold"), (note, "")]) for note in notes)] if notes else []
