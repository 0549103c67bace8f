"""The stored form of a report. `report.schema.json` describes it for other programs."""

from __future__ import annotations

import dataclasses
from typing import Any

from graphfix.errors import InputError
from graphfix.report.findings import Action, Finding, Findings, Severity
from graphfix.report.measures import Profile, Trial, Tuning
from graphfix.stored_json import choice, field, parse, strings

# It goes up when a field is removed or changes its meaning. A reader ignores fields that are new.
FORMAT_VERSION = 1
# A finding is stored without these where they are empty.
_NEWER_FIELDS: dict[str, Any] = {"layer": None, "library_source": None, "others": [], "share": None}


def encode(report: Findings) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "target": report.target,
        "applied": report.applied,
        "findings": [_fields(finding) for finding in report.findings],
        "notes": report.notes,
        **({"tuning": dataclasses.asdict(report.tuning)} if report.tuning else {}),
        **({"profile": dataclasses.asdict(report.profile)} if report.profile else {}),
    }


def _fields(finding: Finding) -> dict[str, Any]:
    items = dataclasses.asdict(finding).items()
    return {name: x for name, x in items if name not in _NEWER_FIELDS or x not in (None, ())}


def decode(text: str | bytes) -> dict[str, Any]:
    """The fields of a Report."""
    try:
        data = parse(text, FORMAT_VERSION)
        return {
            "target": field(data, "target", str),
            "applied": field(data, "applied", bool),
            "findings": [_finding(entry) for entry in field(data, "findings", list)],
            "notes": list(strings(data, "notes")),
            "tuning": _tuning(data["tuning"]) if "tuning" in data else None,
            "profile": _profile(data["profile"]) if "profile" in data else None,
        }
    except ValueError as error:
        raise InputError(f"not a graphfix report: {error}") from error


def _tuning(entry: Any) -> Tuning:
    trials = (
        Trial(
            field(trial, "form", str),
            field(trial, "options", dict, type(None)),
            field(trial, "jit_compile", bool),
            field(trial, "calls", int),
            field(trial, "seconds", float, int, type(None)),
            field(trial, "dropped", str, type(None)),
        )
        for trial in field(entry, "trials", list)
    )
    winner, refused = (field(entry, name, str, type(None)) for name in ("winner", "refused"))
    return Tuning(tuple(trials), winner, refused)


def _profile(entry: Any) -> Profile:
    shares = field(entry, "elsewhere", dict)
    return Profile(
        field(entry, "device", str),
        field(entry, "before", float, int, type(None)),
        field(entry, "after", float, int),
        {op: field(shares, op, float, int) for op in shares},
    )


def _finding(entry: Any) -> Finding:
    optional = ("function", "source", "rule", "advice", "layer", "library_source")
    entry = {**_NEWER_FIELDS, **entry} if isinstance(entry, dict) else entry
    return Finding(
        severity=Severity(choice(entry, "severity", [item.value for item in Severity])),
        action=Action(choice(entry, "action", [item.value for item in Action])),
        reasons=strings(entry, "reasons"),
        dropped_checks=strings(entry, "dropped_checks"),
        others=strings(entry, "others"),
        share=field(entry, "share", float, int, type(None)),
        **{name: field(entry, name, str) for name in ("code", "message", "node", "op")},
        **{name: field(entry, name, str, type(None)) for name in optional},
    )
