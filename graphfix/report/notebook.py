"""A report as a notebook shows it: a section that folds for each place, and no script."""

from __future__ import annotations

from html import escape

from graphfix.report import wording
from graphfix.report.findings import Findings, Severity, counted, printable
from graphfix.report.grouping import Entry, by_place, entries

_PLACES_OPEN = 3
_ENTRIES_SHOWN = 200  # A notebook stores its outputs.

# Each is legible under white text, on a light or a dark page.
COLOURS = {
    Severity.CRASH: "#c62828",
    Severity.HOST: "#b35900",
    Severity.RECOMPILE: "#8e3aa8",
    Severity.MEMORY: "#3457b2",
    Severity.SLOW: "#0b7285",
    Severity.HARMLESS: "#5c6770",
}


def html(report: Findings) -> str:
    ranked = entries(report.findings)
    counts = wording.severity_counts(report)
    badges = " ".join(_badge(severity, f": {count:,}") for severity, count in counts.items())
    parts = [f"<p><b>{_text(wording.headline(report))}</b></p><p>{badges}</p>"]
    if measured := wording.measured(report):
        parts.append(f"<p>{'<br>'.join(map(_text, measured))}</p>")
    for index, (place, own) in enumerate(by_place(ranked[:_ENTRIES_SHOWN]).items()):
        count = counted(sum(len(entry.findings) for entry in own), "finding")
        parts.append(
            f"<details{' open' * (index < _PLACES_OPEN)}><summary><code>{_text(place)}</code> "
            f"{_badge(own[0].first.severity)} {count}</summary>"
            f"<ul>{''.join(_entry(report, entry) for entry in own)}</ul></details>"
        )
    if others := sum(len(entry.findings) for entry in ranked[_ENTRIES_SHOWN:]):
        parts.append(f"<p>and {others:,} more; <code>.show(verbose=True)</code> prints all</p>")
    parts += [f"<p><b>note:</b> {_text(note)}</p>" for note in report.notes]
    # Without these classes a notebook reads what stands between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _entry(report: Findings, entry: Entry) -> str:
    first, others = entry.first, entry.node_count - 1
    lines = [
        f"{_badge(first.severity)} {_text(first.message)} <code>[{_text(first.code)}]</code>",
        *map(_text, wording.setting(entry)),
        f"at <code>{_text(wording.node_name(first))}</code>"
        + f" and {others:,} more" * (others > 0),
        *map(_text, wording.outcome(report, first)),
    ]
    return f"<li>{'<br>'.join(lines)}</li>"


def _badge(severity: Severity, suffix: str = "") -> str:
    style = f"background:{COLOURS[severity]};color:#fff;border-radius:3px;padding:0 .4em"
    return f'<span style="{style}">{severity.value}{suffix}</span>'


def _text(text: str) -> str:
    return escape(printable(text))
